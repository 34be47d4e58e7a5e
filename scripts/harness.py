"""What the benchmarks share."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

TRITUNE = [sys.executable, "-m", "tritune.coordinator"]


def profile(folder, config, *arguments, environment=None):
    """Runs a sweep in `folder`, and returns its seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config, default=str))
    return timed([*TRITUNE, "profile", "-f", "config.yaml", *arguments], folder, environment)


def timed(command, folder, environment=None):
    started = time.monotonic()
    with (folder / "log.txt").open("w") as log:
        status = subprocess.run(command, cwd=folder, stdout=log, stderr=log, env=environment).returncode
    if status:
        sys.exit(f"{command[0]} failed:\n{(folder / 'log.txt').read_text()[-3000:]}")
    return time.monotonic() - started


def inference_rows(folder):
    with Path(folder, "results/metrics-model-inference.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def throughputs(folder):
    """By a key that is the same for the same point, whichever tool named the variants."""
    return {
        (row["Model Config Path"].endswith("default"), row["Instance Group"], row["Max Batch Size"], row["Concurrency"]):
        float(row["Throughput (infer/sec)"])
        for row in inference_rows(folder)
    }  # fmt: skip


def summary(folder):
    return json.loads(Path(folder, "results/summary.json").read_text())


def grid(instances, smallest_batch, largest_batch, concurrencies):
    return {
        "run_config_search_mode": "brute",
        "run_config_search_max_instance_count": instances,
        "run_config_search_min_model_batch_size": smallest_batch,
        "run_config_search_max_model_batch_size": largest_batch,
        "concurrency": list(concurrencies),
    }
