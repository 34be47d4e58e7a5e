"""Runs Triton Model Analyzer and tritune on the same Triton, one after the other, and prints the ratios.

The peer is installed into a virtual environment of its own. Its PDFs need wkhtmltopdf.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import harness
from tests.support.gpus import Gpus
from tritune.agent.host import toolchain
from tritune.common.about import cache_dir
from tritune.coordinator.checkpoint import contents

PEER = ("triton-model-analyzer==1.58.0", "protobuf<7")  # It reads a field that protobuf 7 has dropped.
# What the stand-in for NVML lags like. The peer runs without GPU readings, as it needs DCGM.
BOARDS = {
    "quick-gpu": {"period_ms": 167},
    "slow-gpu": {"period_ms": 1000, "only_polls": True},
    "no-gpu": None,
}
RETIMED = {"own_ms": 4, "own_ms_per_item": 0.7, "device_ms": 10, "device_ms_per_item": 0.6}


def install_peer() -> Path:
    folder = cache_dir() / "peer"
    if not (folder / "bin/model-analyzer").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *PEER], check=True)
    return folder / "bin/model-analyzer"


def run_peer(folder: Path, config: dict[str, Any]) -> float:
    triton, client = toolchain.tritonserver(""), toolchain.perf_analyzer("")
    flags = {"http-address": "127.0.0.1", "grpc-address": "127.0.0.1", "metrics-address": "127.0.0.1"}
    flags |= dict(word.lstrip("-").split("=", 1) for word in triton.arguments)
    config = config | {
        "triton_server_path": triton.path,
        "perf_analyzer_path": client.path,
        "triton_server_flags": flags,
    }
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps(config, default=str))
    return harness.timed([install_peer(), "profile", "-f", "config.yaml"], folder, os.environ | triton.environment)


def own_cpu_seconds(samples: list[tuple[float, float]]) -> None:
    """Of coordinator and agent, noted only while perf_analyzer runs."""
    family = psutil.Process().children(recursive=True)
    ours = [one for one in family if {"tritune.coordinator", "tritune.agent"} & set(one.cmdline())]
    if any(one.name() == "perf_analyzer" for one in family):
        samples.append((time.monotonic(), sum(sum(one.cpu_times()[:2]) for one in ours)))


def with_gpus(folder: Path, board: str) -> tuple[dict[str, Any], dict[str, str] | None]:
    """The options and the environment of a sweep on that stand-in for a GPU."""
    if BOARDS[board] is None:
        return {}, None
    gpus = Gpus(folder / "nvml")
    gpus.add(watts=60)
    gpus.follow_work(**BOARDS[board])
    return {"always_report_gpu_metrics": True}, os.environ | gpus.environment


def sweep_on(folder: Path, board: str, config: dict[str, Any]) -> tuple[Path, float]:
    own = Path(tempfile.mkdtemp(dir=folder))
    options, environment = with_gpus(own, board)
    return own, harness.profile(own, config | options, environment=environment)


def utilization_errors(folder: Path) -> list[float]:
    """In points. The truth is the share of the time for which the model's batches took its device."""
    errors = []
    for one in contents.read(folder / "checkpoints", print).measurements.values():
        if one.role != "reference":
            (stage,), (gpu,), timings = one.outcome.stages, one.outcome.gpus, harness.models.STAGED
            busy_ms = timings["device_ms"] / stage.mean_batch + timings["device_ms_per_item"]
            truth = one.outcome.loads[0].metrics["perf_throughput"] * busy_ms / 10
            errors.append(abs(gpu.metrics["gpu_utilization"] - truth))
    return errors


def fixed_grid(folder: Path, repository: str | None, boards: list[str]) -> None:
    variants = {
        "max_batch_size": [8, 16],
        "dynamic_batching": {},
        "instance_group": [{"kind": "KIND_CPU", "count": [1, 2]}],
    }
    model = {"cpu_only": True, "parameters": {"concurrency": [1, 8, 32]}, "model_config_parameters": variants}
    config = {"model_repository": harness.staged_repository(folder, repository), "profile_models": {"staged": model}}
    theirs = run_peer(folder / "peer", config)
    print(f"15 points: the peer takes {theirs:.0f} s")
    for board in boards:
        own, ours = sweep_on(folder, board, config | {"confirm": 0})
        difference = harness.median_difference(harness.throughputs(folder / "peer"), harness.throughputs(own))
        print(f"  {board}: {ours:.1f} s, ratio {ours / theirs:.2f} (target {0.25 if BOARDS[board] else 0.20:.2f})")
        print(f"    Throughput differs by {difference:.1%} (median; target 3%); {harness.time_spent(own)}")
        if BOARDS[board] and not repository:
            errors = utilization_errors(own)
            print(
                f"    Utilisation is off by {statistics.median(errors):.1f} points (median), at most {max(errors):.1f}"
            )
    samples = []
    with harness.watching(lambda: own_cpu_seconds(samples), 0.5):
        sweep_on(folder, boards[0], config | {"confirm": 0})
    cpu = (samples[-1][1] - samples[0][1]) / (samples[-1][0] - samples[0][0])
    print(f"  Coordinator and agent use {cpu:.1%} of a core with {boards[0]} (target 5%)")
    helps = [harness.timed([shutil.which("tritune"), "--help"], folder) for _ in range(9)]
    print(f"  tritune --help takes {statistics.median(helps):.2f} s (target 0.30)", flush=True)


def quick_search(folder: Path, given: str | None, budget: int, boards: list[str]) -> None:
    def check(name: str, winner: Path, load: Any, claim: float) -> None:
        throughput, p99 = harness.long_run(winner, "staged", load, 30)
        print(
            f"    The winner of {name} in a 30 s run: {throughput:.0f} inferences/s ({throughput / claim - 1:+.1%} "
            f"on its claim), p99 {p99:.1f} ms",
            flush=True,
        )

    repository = harness.staged_repository(folder, given, **RETIMED)
    config = {
        "model_repository": repository,
        "profile_models": {"staged": {"cpu_only": True}},
        "latency_budget": budget,
    }
    theirs = run_peer(folder / "peer", config | {"run_config_search_mode": "quick"})
    print(f"Quick search, p99 within {budget} ms: the peer takes {theirs:.0f} s")
    row = next(row for row in harness.inference_rows(folder / "peer") if row["Satisfies Constraints"] == "Yes")
    served = shutil.copytree(repository / "staged", folder / "peer-winner/staged")
    text = (folder / "peer/output_model_repository" / row["Model Config Path"] / "config.pbtxt").read_text()
    (served / "config.pbtxt").write_text(text.replace(row["Model Config Path"], "staged"))
    check("the peer", served.parent, row["Concurrency"], float(row["Throughput (infer/sec)"]))
    for board in boards:
        own, ours = sweep_on(folder, board, config)
        print(f"  {board}: {ours:.0f} s, ratio {ours / theirs:.2f} (target 0.25); {harness.time_spent(own)}")
        best = harness.summary(own)["models"]["staged"]["best"]
        check("tritune", own / "best_model_repository", best["load"]["concurrency"], best["metrics"]["perf_throughput"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("grid", "quick"))
    parser.add_argument("--model-repository", help="one with a model named staged; default: the sleeping test model")
    parser.add_argument("--latency-budget", type=int, default=100)
    parser.add_argument("--boards", nargs="+", choices=BOARDS, default=list(BOARDS), help="one sweep on each")
    given = parser.parse_args()
    if not shutil.which("wkhtmltopdf"):
        print("wkhtmltopdf is absent, so the peer writes no PDFs and looks faster than it is.")
    install_peer()
    if given.only != "quick":
        with tempfile.TemporaryDirectory() as scratch:
            fixed_grid(Path(scratch), given.model_repository, given.boards)
    if given.only != "grid":
        with tempfile.TemporaryDirectory() as scratch:
            quick_search(Path(scratch), given.model_repository, given.latency_budget, given.boards)
