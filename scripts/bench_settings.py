"""The search over thousands of variants, beside Optuna's TPE and random search, and the time of a proposal.

python scripts/bench_settings.py [--held-out] [--seeds N] [--only guided] [SURFACE.csv...]
"""

import argparse
import functools
import random
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median, quantiles

from bench_surfaces import goals, share
from composed_surface import ComposedSurface
from replay import replay
from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.config.options import Options
from tritune.coordinator.plan.stages import SAMPLERS
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.samplers.bayes import BayesSampler
from tritune.coordinator.search.samplers.sampler import Sampler

NOISE = 0.03
MEASUREMENTS = 40
proposal_seconds: list[float] = []


class RandomSampler(Sampler):
    stored_name, description = "Random", "a random search"

    def expected(self, history: History) -> int:
        return MEASUREMENTS

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        asked = sum(1 for _ in history.firsts(SEARCH))
        chance, member = random.Random(f"{self.goal} {asked}"), self.space.members[0]
        while asked < MEASUREMENTS:
            model = member.overlay(
                chance.choice(member.bases), {x.path: chance.choice(x.labels) for x in member.overlays}
            )
            point = chance.choice(self.space.points(Variant((model,)), [self.space.entries[0].loads]))
            if not history.knows(point):
                return [point]
        return []


class TimedSampler(BayesSampler):
    def propose(self, history: History, running: Variant | None) -> list[Point]:
        started = time.perf_counter()
        points = super().propose(history, running)
        proposal_seconds.append(time.perf_counter() - started)
        return points


SAMPLERS["quick"] = lambda problem, _: TimedSampler(problem)
SAMPLERS["random"] = lambda problem, _: RandomSampler(problem)
_TPE = Options(
    run_config_search_mode="optuna",
    optuna_min_trials=MEASUREMENTS,
    optuna_max_trials=MEASUREMENTS,
    given={"optuna_min_trials": "", "optuna_max_trials": ""},
)
SEARCHES = {"guided": None, "TPE": _TPE, "random": Options(run_config_search_mode="random")}


def cell(results: list[tuple[float, int, int, bool]]) -> str:
    shares, searched, points, broke = zip(*results, strict=True)
    text = f"{fmean(shares):.3f} in {fmean(searched):4.1f} (at most {max(searched)}; {fmean(points):.0f} in all)"
    return f"{text}, {sum(broke)} broke".rjust(50)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("surfaces/*.csv")))
    parser.add_argument("--seeds", type=int, default=2, help="sets of settings for each table")
    parser.add_argument("--held-out", action="store_true", help="seeds and kinds of setting that tuning never saw")
    parser.add_argument("--only", choices=SEARCHES)
    given = parser.parse_args()
    names = [given.only] if given.only else list(SEARCHES)
    print(f"{'':22}" + "".join(f"{name:>50}" for name in names))
    everything, sizes = defaultdict(list), []
    for path in given.tables:
        results = defaultdict(list)
        for seed in range(1000 * given.held_out, 1000 * given.held_out + given.seeds):
            surface = ComposedSurface(path, seed, given.held_out)
            surface.best = functools.cache(surface.best)
            sizes.append(surface.space.count_variants())
            read = functools.partial(surface.read, noise=NOISE, seed=seed)
            for goal in goals(surface):
                for name in names:
                    run = replay(surface.space, goal, read, options=SEARCHES[name])
                    broke = run.pick is not None and not goal.passes([surface.rows[run.pick]])
                    results[name].append(
                        (share(surface, goal, run.pick), len(run.searched), len(run.history.records), broke)
                    )
        print(f"{path.stem.removeprefix('surface-'):22}" + "".join(cell(results[name]) for name in names), flush=True)
        for name in names:
            everything[name] += results[name]
    print(f"{'all':22}" + "".join(cell(everything[name]) for name in names))
    print(f"{len(everything[names[0]])} sweeps each, of {min(sizes):,} to {max(sizes):,} variants.")
    if proposal_seconds:
        first, *later = proposal_seconds
        usual, slow = median(later), quantiles(later, n=100)[-1]
        print(f"A guided proposal: {usual:.3f} s (median), {slow:.3f} s (p99), {max(later):.3f} s (longest).")
        print(f"The first, which loads SciPy: {first:.3f} s.")
        print(f"Sweeps that reach 0.97: {fmean(one[0] >= 0.97 for one in everything['guided']):.0%}.")


if __name__ == "__main__":
    main()
