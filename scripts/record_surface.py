"""Records the tables in scripts/surfaces, by brute sweeps: python scripts/record_surface.py [NAME...]

Run it on a quiet machine. A control point is measured before and after, and a table is refused if it drifts.
"""

import csv
import sys
import tempfile
from pathlib import Path

import harness
from replay import COLUMNS

HERE = Path(__file__).resolve().parent
MOST_DRIFT = 0.08
# For each: the most instances, and the sleeping model's timings. The real encoder needs the 'examples' extra.
SURFACES = {
    "host-bound": (7, {"own_ms": 7, "own_ms_per_item": 0.8, "device_ms": 0.4, "device_ms_per_item": 0.08}),
    "cliff": (
        4,
        {"own_ms": 2, "own_ms_per_item": 0.2, "device_ms": 4, "device_ms_per_item": 0.4, "cliff_at": 12, "cliff": 2.5},
    ),
    "linear": (4, {"own_ms": 2, "own_ms_per_item": 0.3, "device_ms": 0.7, "device_ms_per_item": 1.6}),
    "crowded": (5, {"own_ms": 5, "own_ms_per_item": 0.9, "device_ms": 1, "device_ms_per_item": 0.1, "crowding": 0.3}),
    "fixed-cost": (4, {"own_ms": 1.5, "own_ms_per_item": 0.25, "device_ms": 8, "device_ms_per_item": 0.05}),
    "padded": (4, {"own_ms": 3, "own_ms_per_item": 0.3, "device_ms": 3, "device_ms_per_item": 0.35, "padded": 1}),
    "minilm": (2, None),
}


def record(name: str, folder: Path) -> None:
    from tritune.coordinator.checkpoint import contents

    instances, timings = SURFACES[name]
    config = {"model_repository": folder / "models", "profile_models": "encoder", "confirm": 0}
    config |= {"skip_summary_reports": True, "skip_detailed_reports": True}
    if timings:
        harness.models.sleeper(folder / "models", "encoder", **timings)
    else:
        from examples.run import fetch, write_token_ids

        fetch("encoder", folder / "models")
        write_token_ids(folder / "token-ids.json")
        config["perf_analyzer_flags"] = {"input-data": folder / "token-ids.json"}

    def control(when: str) -> float:
        harness.profile(folder / when, config | {"run_config_search_disable": True, "concurrency": 4, "confirm": 2})
        return next(iter(harness.throughputs(folder / when).values()))

    before = control("before")
    harness.profile(folder / "sweep", config | harness.grid(instances, 1, 64, [2**power for power in range(8)]))
    drift = control("after") / before - 1
    print(f"{name}: the control point moved by {drift:+.1%}", flush=True)
    if abs(drift) > MOST_DRIFT:
        return
    found = contents.read(folder / "sweep/checkpoints", print)
    with (HERE / "surfaces" / f"surface-{name}.csv").open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(
            [
                "variant",
                "is_default",
                "instance_count",
                "max_batch_size",
                "dynamic_batching",
                "client_batch_size",
                "concurrency",
                *COLUMNS,
            ]
        )
        for one in (one for one in found.measurements.values() if one.outcome.loads):
            named, metrics = found.variants[one.variant], one.outcome.loads[0].metrics
            shape = named.variant.models[0]
            facts = [
                int(shape.is_default),
                shape.instances,
                shape.max_batch_size,
                int(shape.batching),
                1,
                one.demands[0].load,
            ]
            figures = [f"{metrics[tag]:.3f}" if tag in metrics else "" for tag in COLUMNS.values()]
            table.writerow([named.name.replace("encoder", name), *facts, *figures])


if __name__ == "__main__":
    for chosen in sys.argv[1:] or SURFACES:
        with tempfile.TemporaryDirectory() as scratch:
            record(chosen, Path(scratch))
