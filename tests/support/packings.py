"""Checks an exported group as its user would: on a plain Triton, under one perf_analyzer for each model."""

import os
import re
import subprocess

from tests.support.triton import own_triton
from tritune.agent.host import toolchain


def exported_p99s(folder, group, seconds, factor=1.0, flags=None):
    """Returns each model's p99 in ms, at `factor` times its planned rate. `flags` are further ones, by model."""
    client = toolchain.perf_analyzer("")
    with own_triton(folder / group["repository"]) as server:
        runs = {}
        for name, model in group["models"].items():
            rate = factor * model["request_rate"]
            command = [
                client.path,
                "-m",
                name,
                "-i",
                "grpc",
                "-u",
                server.grpc,
                "--async",
                *(flags or {}).get(name, ()),
            ]
            command += [f"--request-rate-range={rate}", "--request-distribution=poisson", "--max-trials=3"]
            command += [f"--measurement-interval={round(seconds * 1000 / 3.6)}", "--stability-percentage=1000"]
            runs[name] = subprocess.Popen(
                command, env=os.environ | client.environment, stdout=subprocess.PIPE, text=True
            )
        outputs = {name: run.communicate()[0] for name, run in runs.items()}
    return {name: int(re.search(r"p99 latency: (\d+)", text)[1]) / 1000 for name, text in outputs.items()}
