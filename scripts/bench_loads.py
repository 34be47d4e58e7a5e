"""Sweeps of models that take 20 s to load: how many loads, and what share of the best.

python scripts/bench_loads.py [replay|live]...

replay  The recorded tables, under each goal of bench_surfaces.py and with 3% noise.
live    A sleeping model on a real Triton. The best is that of the same model's sweep with quick loads, or this sweep's
        own winner if that is better. Each is served in a separate run of 30 s.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import psutil

import harness
from bench_surfaces import goals, share
from replay import Surface, replay
from tritune.common.metrics import P99
from tritune.coordinator.checkpoint import contents

LOAD_S, BUDGET_MS = 20, 100


def replayed(surfaces: dict[str, Surface], seeds: int) -> None:
    everything = []
    for name, surface in surfaces.items():
        results = []
        for goal, seed in ((goal, seed) for goal in goals(surface) for seed in range(seeds)):
            run = replay(surface.space, goal, lambda one, s=surface, n=seed: s.read(one, 0.03, n), load_s=LOAD_S)
            results.append((share(surface, goal, run.pick), run.loads))
        print(f"{name:22}{describe(results)}", flush=True)
        everything += results
    print(f"{'all':22}{describe(everything)} (target 0.97 in at most 8)")


def describe(results: list[tuple[float, int]]) -> str:
    shares, loads = zip(*results, strict=True)
    over = sum(count > 8 for count in loads)
    return (
        f"{fmean(shares):.3f} in {fmean(loads):.1f} loads; at most {max(loads)}, and over 8 in {over} of {len(loads)}"
    )


def live(folder: Path) -> None:
    served = {}
    for load_s in (LOAD_S, 0):
        own = folder / str(load_s)
        repository = harness.staged_repository(own, **harness.models.STAGED, load_s=load_s)
        config = {"model_repository": repository, "profile_models": "staged", "latency_budget": BUDGET_MS}
        seconds = harness.profile(own, config)
        best = harness.summary(own)["models"]["staged"]["best"]
        readings = contents.read(own / "checkpoints", print).measurements.values()
        servers = len({one.outcome.conditions.server_id for one in readings if one.outcome.conditions})
        (agent,) = harness.summary(own)["timeline"]["agents"].values()
        loads = f"{agent['loading'] // load_s:.0f} loads, {servers} of them measured on, " if load_s else ""
        stolen_s = psutil.cpu_times().steal
        served[load_s], p99 = harness.long_run(own / "best_model_repository", "staged", best["load"]["concurrency"], 30)
        print(
            f"Loads of {load_s} s: {loads}{seconds:.0f} s; the winner serves {served[load_s]:.0f} inferences/s at a "
            f"p99 of {p99:.0f} ms (budget {BUDGET_MS}), confirmed: {best['confirmed']}. It is {best['instances']} x "
            f"{best['max_batch_size']} at {best['load']['concurrency']}, and claims {best['metrics'][P99]:.0f} ms. "
            f"A hypervisor kept back {psutil.cpu_times().steal - stolen_s:.1f} s of that run.",
            flush=True,
        )
    print(f"A share of {served[LOAD_S] / max(served.values()):.3f} (target 0.97 in at most 8 loads)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["replay", "live"])
    parser.add_argument("--tables", nargs="+", type=Path, default=sorted(Path(__file__).parent.glob("surfaces/*.csv")))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if "replay" in given.parts:
        replayed({path.stem.removeprefix("surface-"): Surface(path) for path in given.tables}, given.seeds)
    if "live" in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            live(Path(scratch))
