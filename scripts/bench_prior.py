"""Whether the queueing prior helps on a real GPU: python scripts/bench_prior.py FOLDER

FOLDER has ParvaGPU's tables, measured on the slices of an A100: a row for each slice, batch size and number of busy
processes. A process stands for an instance, and one further batch waits. Each slice of each model is replayed under
three goals, with the prior and with a flat one in its place.
"""

import argparse
import csv
import functools
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np

from bench_surfaces import share
from replay import Surface, goal_of, replay
from tritune.coordinator.config.options import Options
from tritune.coordinator.search.surrogate import queueing

NOISE = 0.02
_COLUMNS = "variant,is_default,instance_count,max_batch_size,dynamic_batching,client_batch_size,concurrency,throughput"


def surfaces(path: Path) -> Iterator[Surface]:
    """Yields a table for each slice."""
    lines = defaultdict(list)
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            processes, batch = int(row["Workload Number"]), int(row["Batch size"])
            clients, throughput = (processes + 1) * batch, processes * float(row["Throughput"])
            latency_ms = 1000 * clients / throughput if throughput else 0
            config = f"{processes}x{batch},{int(processes == batch == 1)},{processes},{batch},1"
            lines[row["Mig instance"]].append(f"{config},1,{clients},{throughput},{latency_ms},{1.05 * latency_ms}")
    for own in lines.values():
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as table:
            print(f"{_COLUMNS},latency_avg_ms,latency_p99_ms", *own, sep="\n", file=table, flush=True)
            yield Surface(table.name)


def results(surface: Surface) -> Iterator[tuple[float, int]]:
    """Yields the share of the best and the number of points, under no limit and two latency budgets."""
    quickest_ms = min(row["perf_latency_p99"] for row in surface.rows.values() if row["perf_throughput"])
    for goal in (goal_of(), goal_of(latency_budget=3 * quickest_ms), goal_of(latency_budget=8 * quickest_ms)):
        read = functools.partial(surface.read, noise=NOISE, seed=0)
        run = replay(surface.space, goal, read, options=Options(confirm=0, concurrency_sweep_disable=True))
        yield share(surface, goal, run.pick), len(run.searched)


def flat(theories: np.ndarray, at: object, *_: object) -> np.ndarray:
    return np.zeros((len(theories), len(at)), np.float32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    tables = [one for path in sorted(parser.parse_args().folder.glob("*.csv")) for one in surfaces(path)]
    for name, prior in (("queueing prior", queueing.log_throughput), ("flat prior", flat)):
        with mock.patch.object(queueing, "log_throughput", prior):
            shares, points = zip(*(one for table in tables for one in results(table)), strict=True)
        print(
            f"{name}: {fmean(shares):.3f} of the best in {fmean(points):.1f} points; "
            f"{fmean(one >= 0.97 for one in shares):.0%} of {len(shares)} sweeps reach 0.97",
            flush=True,
        )
