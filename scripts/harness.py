"""What the benchmarks share."""

import contextlib
import csv
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # For the test models and the examples.

from tests.support import models  # noqa: E402
from tests.support.triton import own_triton  # noqa: E402
from tritune.agent.host import toolchain  # noqa: E402
from tritune.common.about import cache_dir  # noqa: E402

TRITUNE = [sys.executable, "-m", "tritune.coordinator"]
_POINT_COLUMNS = ("Instance Group", "Max Batch Size", "Concurrency")


def profile(folder: Path, config: dict[str, Any], *arguments: str, environment: dict[str, str] | None = None) -> float:
    """Runs a sweep in `folder`, and returns its seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config, default=str))
    return timed([*TRITUNE, "profile", "-f", "config.yaml", *arguments], folder, environment)


def timed(command: Sequence[Any], folder: Path, environment: dict[str, str] | None = None) -> float:
    started = time.monotonic()
    with (folder / "log.txt").open("w") as log:
        status = subprocess.run(command, cwd=folder, stdout=log, stderr=log, env=environment).returncode
    if status:
        sys.exit(f"{command[0]} failed:\n{(folder / 'log.txt').read_text()[-3000:]}")
    return time.monotonic() - started


def peer_program(name: str) -> Path:
    """Returns the command of another tool, which is installed into a virtual environment of its own."""
    home = cache_dir() / name
    if not (home / "bin" / name).exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", name], check=True)
    return home / "bin" / name


def long_run(
    repository: Path, model: str, concurrency: int | str, seconds: float, *flags: str
) -> tuple[float, float] | None:
    """The throughput and p99 that perf_analyzer finds on a plain Triton. None if the model does not last."""
    client = toolchain.perf_analyzer("")
    with own_triton(repository) as server:
        command = [client.path, "-m", model, "-i", "grpc", "-u", server.grpc, f"--concurrency-range={concurrency}"]
        command += [f"--measurement-interval={round(seconds * 1000 / 3.6)}", "--stability-percentage=1000", *flags]
        output = subprocess.run(command, env=os.environ | client.environment, capture_output=True, text=True).stdout
    throughput, p99 = re.search(r"Throughput: ([\d.]+)", output), re.search(r"p99 latency: (\d+)", output)
    return (float(throughput[1]), int(p99[1]) / 1000) if throughput and p99 else None


@contextlib.contextmanager
def watching(sample: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Calls `sample` again and again while the block runs. Processes and files may vanish under it."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(interval_s):
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                sample()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def inference_rows(folder: Path) -> list[dict[str, str]]:
    with Path(folder, "results/metrics-model-inference.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def throughputs(folder: Path) -> dict[object, float]:
    """By a key that is the same for the same point, whichever tool named the variants."""

    def key(row: dict[str, str]) -> object:
        return (row["Model Config Path"].endswith("default"), *(row[name] for name in _POINT_COLUMNS))

    return {key(row): float(row["Throughput (infer/sec)"]) for row in inference_rows(folder)}


def median_difference(first: dict[object, float], second: dict[object, float]) -> float:
    assert first.keys() == second.keys(), "The two runs measured different points."
    return statistics.median(abs(second[key] / first[key] - 1) for key in first)


def staged_repository(folder: Path, given: str | None = None, **timings: float) -> Path:
    """A repository with the model `staged`: the one given, or the sleeping test model timed alike."""
    return Path(given).resolve() if given else models.sleeper(folder / "models", "staged", **(timings or models.STAGED))


def summary(folder: Path) -> dict[str, Any]:
    return json.loads(Path(folder, "results/summary.json").read_text())


def time_spent(folder: Path) -> str:
    """The mean agent's seconds, from the sweep's own timeline."""
    agents = summary(folder)["timeline"]["agents"].values()
    return ", ".join(f"{name} {statistics.fmean(one[name] for one in agents):.1f}" for name in next(iter(agents)))


def grid(instances: int, smallest_batch: int, largest_batch: int, concurrencies: Iterable[int]) -> dict[str, Any]:
    return {
        "run_config_search_mode": "brute",
        "run_config_search_max_instance_count": instances,
        "run_config_search_min_model_batch_size": smallest_batch,
        "run_config_search_max_model_batch_size": largest_batch,
        "concurrency": list(concurrencies),
    }
