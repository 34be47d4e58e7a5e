"""The local search: python scripts/bench_pipeline.py [replay|live]...

replay  Simulated ensembles, and pairs of models that share a device, under each kind of load. The share is of the most
        that the slowest model can serve, so under a latency budget it is well below 1 for any config.
live    Nested ensembles of five sleeping members on a real Triton, whose best throughput follows from their timings.
"""

import argparse
import math
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

from simulated_pipeline import Pipeline

import harness

MOST_INSTANCES, LARGEST_BATCH = 5, 128  # The default ranges.
# Each member's own_ms, own_ms_per_item, device_ms and device_ms_per_item. Every member has a device of its own.
PIPELINES = {
    "one slow device": [(2, 3, 0, 0), (1, 0.2, 12, 3.5), (8, 1, 0, 0), (3, 9, 0, 0), (2, 0.1, 4, 0.5)],
    "instances decide": [(1, 18, 0, 0), (20, 0.5, 0, 0), (2, 0.2, 6, 1), (1, 12, 0, 0), (3, 0.5, 0, 0)],
}


def capacity(own: float, own_each: float, device: float, device_each: float) -> float:
    def at(batch: int) -> float:
        on_device = device + batch * device_each
        overlapped = MOST_INSTANCES * batch / (own + batch * own_each + on_device)
        return 1000 * min(overlapped, batch / on_device if on_device else overlapped)

    return max(at(batch) for batch in range(1, LARGEST_BATCH + 1))


# The number of models, whether they share a device, the latency budget in lone requests, and the arrivals.
KINDS = {
    "ensemble": (4, False, 0, None),
    "ensemble, budget": (3, False, 3, None),
    "ensemble, Poisson": (3, False, 3, "poisson"),
    "one model, Poisson": (1, False, 5, "poisson"),
    "two models, budget": (2, True, 6, None),
    "two models, Poisson": (2, True, 8, "poisson"),
}


def replayed(kind: str, seed: int) -> tuple[float, int, float, bool]:
    """Returns the winner's share in a long run, the search's points, the sweep's seconds, and whether a limit broke."""
    (count, shared, lones, arrivals), chance = KINDS[kind], random.Random(f"{kind} {seed}")
    timings = []
    for _ in range(count):
        has_device = shared or chance.random() < 0.6
        on_device = (has_device * chance.uniform(2, 12), has_device * chance.uniform(0.5, 3))
        timings.append((chance.uniform(1, 15), math.exp(chance.uniform(-1, 2.3)), *on_device))
    lone_ms = (max if shared else sum)(map(sum, timings))
    given = {"latency_budget": round(lones * lone_ms), "arrivals": arrivals}
    pipeline = Pipeline(timings, shared, seed, **{name: value for name, value in given.items() if value})
    run = pipeline.sweep()
    if run.pick is None:
        return 0.0, len(run.searched), pipeline.seconds, False
    truth, goal, ceilings = pipeline.serve(run.pick, 40), pipeline.plan.goal, [capacity(*one) for one in timings]
    most = [one / count for one in ceilings] if shared else [min(ceilings)]
    share = math.exp(goal.score(truth.figures) - goal.score([{"perf_throughput": one} for one in most]))
    return share, len(run.searched), pipeline.seconds, truth.overloaded or not goal.passes(truth.figures)


def replay_all(seeds: range) -> None:
    with ProcessPoolExecutor() as pool:
        for kind in KINDS:
            shares, points, seconds, broke = zip(*pool.map(replayed, [kind] * len(seeds), seeds), strict=True)
            print(
                f"{kind:20} {fmean(shares):.3f} (the worst {min(shares):.2f}) in {fmean(points):4.1f} points and "
                f"{fmean(seconds):3.0f} s; {sum(broke)} of {len(seeds)} break the budget",
                flush=True,
            )


def live() -> None:
    for title, members in PIPELINES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for name, timings in zip("abcde", members, strict=True):
                harness.models.sleeper(
                    folder / "models", name, **dict(zip(harness.models.STAGED, timings, strict=True))
                )
            harness.models.ensemble(folder / "models", "inner", ["b", "c", "d"])
            harness.models.ensemble(folder / "models", "outer", ["a", "inner", "e"])
            seconds = harness.profile(
                folder / "out", {"model_repository": folder / "models", "profile_models": "outer"}
            )
            result = harness.summary(folder / "out")
            reached, best = (
                result["models"]["outer"]["best"]["metrics"]["perf_throughput"],
                min(capacity(*m) for m in members),
            )
            print(
                f"{title}: {reached:.0f} of {best:.0f} inferences/s, a share of {reached / best:.2f} (target 0.9), "
                f"in {result['run']['measured']} measurements (at most 60) and {seconds:.0f} s; "
                + harness.time_spent(folder / "out"),
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["replay", "live"])
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--first-seed", type=int, default=1000, help="the search was developed on those below 100")
    given = parser.parse_args()
    if "replay" in given.parts:
        replay_all(range(given.first_seed, given.first_seed + given.seeds))
    if "live" in given.parts:
        live()
