"""How often `tritune compare` fails a plain rerun, and how often it catches a model that is really slower."""

import argparse
import contextlib
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import harness
from tritune.coordinator.checkpoint import contents


def sweep(folder: Path, slowdown: float, confirm: int) -> Path:
    if (folder / "results/summary.json").exists():
        return folder
    timings = {name: value * slowdown for name, value in harness.models.STAGED.items()}
    config = {"model_repository": harness.staged_repository(folder, **timings), "profile_models": "staged"}
    config |= harness.grid(2, 8, 16, (1, 8, 32)) | {"skip_summary_reports": True, "skip_detailed_reports": True}
    harness.profile(folder, config | {"confirm": confirm})
    return folder


def most_stolen(folder: Path) -> float:
    """Says how quiet a virtual machine was: the largest share of a reading's time that its hypervisor kept back."""
    measurements = contents.read(folder / "checkpoints", print).measurements.values()
    return max(one.outcome.conditions.stolen for one in measurements if one.outcome.conditions)


def verdicts(pairs: Iterable[tuple[Path, ...]]) -> str:
    statuses = [subprocess.run([*harness.TRITUNE, "compare", *pair], capture_output=True).returncode for pair in pairs]
    assert set(statuses) <= {0, 1, 3}
    return f"of {len(statuses)} pairs, {statuses.count(1)} fail the gate and {statuses.count(3)} are inconclusive"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--slower-runs", type=int, default=2)
    parser.add_argument("--keep", type=os.path.abspath, help="leave the runs there, and use those that it already has")
    given = parser.parse_args()
    with contextlib.nullcontext(given.keep) if given.keep else tempfile.TemporaryDirectory() as scratch:
        # Half of the runs confirm their finalists, as both kinds of figure must be safe.
        same = [sweep(Path(scratch, f"run-{index}"), 1, 3 * (index % 2)) for index in range(given.runs)]
        print("Most time stolen in each run:", ", ".join(f"{most_stolen(folder):.0%}" for folder in same))
        print(f"Plain reruns: {verdicts(itertools.permutations(same, 2))}", flush=True)
        for percent in (5, 20):
            slower = [
                sweep(Path(scratch, f"slower-{percent}-{index}"), 1 + percent / 100, 3 * (index % 2))
                for index in range(given.slower_runs)
            ]
            print(f"A model that sleeps {percent}% longer: {verdicts(itertools.product(same, slower))}", flush=True)
