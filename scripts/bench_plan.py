"""Times `--dry-run` on 500 models, against `--dry-run` on one of them."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

MODELS, RUNS = 500, 3


def dry_run_seconds(folder: Path, names: list[str]) -> float:
    words = ["-m", "tritune.coordinator", "profile", "--dry-run", "-m", "models", "--profile-models", ",".join(names)]
    started = time.monotonic()
    subprocess.run([sys.executable, *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


if __name__ == "__main__":
    names = [f"m{number}" for number in range(MODELS)]
    for kind in ("alike", "all different"):
        with tempfile.TemporaryDirectory() as scratch:
            for number, name in enumerate(names):
                batcher = f"dynamic_batching {{ max_queue_delay_microseconds: {number + 1} }}"
                own = {"batch": 4 + number % 61, "count": 1 + number % 3, "extra": batcher} if kind != "alike" else {}
                harness.models.sleeper(Path(scratch, "models"), name, dims=str(number + 1), **own)
            one, many = (min(dry_run_seconds(Path(scratch), some) for _ in range(RUNS)) for some in (names[:1], names))
        print(f"Batching {kind}: {many:.1f} s for {MODELS} models, {many / one:.1f} times the {one:.1f} s for one.")
