"""The search for engines, replayed on tables. The target is 0.97 of the best in at most 15 starts.

python scripts/bench_engine_search.py [--first-seed N] [--seeds N] [--agents N] [--baseline NAME] [--kinds NAME...]
"""

import argparse
import functools
from statistics import fmean

from engine_baselines import BASELINES
from recorded_engine import LlamaCpp

from engine_surface import EngineSurface, Padded, Paged, Slotted
from replay import Run, replay
from tritune.coordinator.plan.stages import SAMPLERS
from tritune.coordinator.ranking.goal import Goal

NOISE, START_S, READING_S = 0.02, 120, 10
KINDS = {kind.__name__: kind for kind in (Paged, Slotted, Padded, LlamaCpp)}


def replayed(surface: EngineSurface, goal: Goal, agents: int = 1) -> Run:
    read = functools.partial(surface.read, noise=NOISE)
    options = surface.options.profile_models["m"]
    return replay(surface.space, goal, read, agents, lambda *_: READING_S, options, surface.hardware, load_s=START_S)


def sweep(surface: EngineSurface, goal: Goal, agents: int = 1) -> tuple[float, int, int]:
    """Returns the share of the best, and the numbers of starts and of readings."""
    run = replayed(surface, goal, agents)
    return surface.share(goal, run.pick), run.loads, sum(len(one.readings) for one in run.history.records.values())


def describe(results: list[tuple[float, int, int]]) -> str:
    shares, starts, readings = zip(*results, strict=True)
    return (
        f"{fmean(shares):.3f} of the best in {fmean(starts):.1f} starts and {fmean(readings):.0f} readings; "
        f"{fmean(one >= 0.97 for one in shares):.0%} reach 0.97, the worst {min(shares):.2f}; "
        f"over 15 starts in {sum(one > 15 for one in starts)} of {len(starts)}, at most {max(starts)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=1000, help="the search was tuned on those below 100")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--agents", type=int, default=1)
    parser.add_argument("--baseline", choices=BASELINES, help="another way to choose the configs")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    given = parser.parse_args()
    if given.baseline:
        SAMPLERS["quick"] = BASELINES[given.baseline]
    everything = []
    for kind in map(KINDS.get, given.kinds):
        surfaces = [kind(seed) for seed in range(given.first_seed, given.first_seed + given.seeds)]
        results = [sweep(surface, goal, given.agents) for surface in surfaces for goal in surface.goals()]
        size, failing = len(surfaces[0].variants), fmean(one.failing for one in surfaces)
        print(f"{kind.__name__}, {size:,} combinations of which {failing:.0%} fail: {describe(results)}", flush=True)
        everything += results
    print(f"All: {describe(everything)}")


if __name__ == "__main__":
    main()
