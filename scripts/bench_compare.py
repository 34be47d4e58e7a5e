"""How often `tritune compare` fails a plain rerun, and how often it catches a model that is really slower."""

import argparse
import itertools
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import harness


def sweep(folder: Path, slowdown: float, confirm: int) -> Path:
    timings = {name: value * slowdown for name, value in harness.models.STAGED.items()}
    config = {"model_repository": harness.staged_repository(folder, **timings), "profile_models": "staged"}
    config |= harness.grid(2, 8, 16, (1, 8, 32)) | {"skip_summary_reports": True, "skip_detailed_reports": True}
    harness.profile(folder, config | {"confirm": confirm})
    return folder


def alarms(pairs: Iterable[tuple[Path, ...]]) -> str:
    statuses = [subprocess.run([*harness.TRITUNE, "compare", *pair], capture_output=True).returncode for pair in pairs]
    assert set(statuses) <= {0, 1}
    return f"{sum(statuses)} of {len(statuses)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    with tempfile.TemporaryDirectory() as scratch:
        # Half of the runs confirm their finalists, as both kinds of figure must be safe.
        same = [sweep(Path(scratch, f"run-{index}"), 1, 3 * (index % 2)) for index in range(parser.parse_args().runs)]
        print(f"False alarms: {alarms(itertools.permutations(same, 2))} pairs of reruns", flush=True)
        for percent in (5, 20):
            slower = sweep(Path(scratch, f"slower-{percent}"), 1 + percent / 100, 0)
            print(f"Alarms for a model that sleeps {percent}% longer: {alarms((old, slower) for old in same)}")
