"""The output check's share of a sweep's time, on a real Triton: python scripts/bench_output_check.py"""

import json
import tempfile
from pathlib import Path

import harness


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        repository = harness.staged_repository(folder)
        tune = {
            "parameters.device_ms": [8, 4, 6],
            "parameters.own_ms": [6, 3],
            "env:OMP_NUM_THREADS": [1, 2, 4],
            "flag:pinned-memory-pool-byte-size": [1 << 26, 1 << 28],
        }
        cases = {
            "15 fixed points, --confirm 0": harness.grid(2, 8, 16, [1, 4, 16]) | {"confirm": 0},
            "A guided search": {"latency_budget": 100},
            "The same with four tuned settings": {"latency_budget": 100, "profile_models": {"staged": {"tune": tune}}},
        }
        for number, (name, options) in enumerate(cases.items()):
            config = {"model_repository": repository, "profile_models": "staged"} | options
            seconds = harness.profile(folder / str(number), config)
            summary = json.loads((folder / str(number) / "results/summary.json").read_text())
            model = summary["models"]["staged"]
            checking_s = model["output_check"]["seconds"]
            print(
                f"{name}: {checking_s:.1f} s of {seconds:.0f} s, {checking_s / seconds:.1%}; "
                f"{summary['run']['measured']} search points; the winner has {model['best']['settings']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
