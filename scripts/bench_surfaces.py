"""The search's record over tables and goals: share of the best, measurements, and what more agents bring.

python scripts/bench_surfaces.py [--seeds N] [--agents] [SURFACE.csv...]
"""

import argparse
import math
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

from replay import Surface, goal_of, replay
from tritune.common.points import Point, Proposal, Variant
from tritune.coordinator.config.options import Options
from tritune.coordinator.ranking.goal import Goal


def goals(surface: Surface) -> list[Goal]:
    """No constraint, budgets from tight to loose, floors on throughput, and a memory cap where memory was read."""
    rows = [row for row in surface.rows.values() if row.get("perf_throughput")]
    quickest, top = min(row["perf_latency_p99"] for row in rows), max(row["perf_throughput"] for row in rows)
    found = [goal_of(), *(goal_of(latency_budget=quickest * factor) for factor in (2, 3.5, 6, 10))]
    found += [goal_of(min_throughput=top * share) for share in (0.45, 0.75)]
    if "gpu_used_memory" in rows[0]:
        memory = sorted(row["gpu_used_memory"] for row in rows)
        found.append(goal_of(latency_budget=quickest * 6, max_gpu_memory=1.1 * memory[len(memory) // 3]))
    return [goal for goal in found if surface.best(goal) is not None]


def share(surface: Surface, goal: Goal, point: Point | None) -> float:
    """Of the best row that passes with 5% to spare; at most 1, and 0 for a pick that breaks a constraint."""
    if point is None or not surface.rows[point] or not goal.passes([surface.rows[point]]):
        return 0.0
    return min(1.0, math.exp(goal.score([surface.rows[point]]) - surface.best(goal)))


def trials(
    surface: Surface, noise: float, seeds: int, options: Options | None = None
) -> Iterator[tuple[float, int, bool]]:
    for goal in goals(surface):
        for seed in range(seeds):
            run = replay(
                surface.space, goal, lambda proposal, seed=seed: surface.read(proposal, noise, seed), options=options
            )
            broke = run.pick is not None and not goal.passes([surface.rows[run.pick]])
            yield share(surface, goal, run.pick), len(run.searched), broke


def quality(surfaces: dict[str, Surface], seeds: int) -> None:
    cases = {
        "no noise": (0, 1, None),
        "no curves": (0, 1, Options(concurrency_sweep_disable=True)),
        "3% noise": (0.03, seeds, None),
    }
    print(f"{'':22}" + "".join(f"{name:>28}" for name in cases))
    everything = {name: [] for name in cases}

    def cell(results: list[tuple[float, int, bool]]) -> str:
        shares, counts, broke = map(fmean, zip(*results, strict=True))
        return f"{shares:.3f} in {counts:4.1f}, {broke:.1%} broke".rjust(28)

    for name, surface in surfaces.items():
        results = {case: list(trials(surface, *settings)) for case, settings in cases.items()}
        print(f"{name:22}" + "".join(map(cell, results.values())), flush=True)
        for case in cases:
            everything[case] += results[case]
    print(f"{'all':22}" + "".join(map(cell, everything.values())))


def more_agents(surfaces: dict[str, Surface]) -> None:
    """On a simulated clock: 1 to 2 s a point, and half a second more for a load."""

    def seconds(proposal: Proposal, running: Variant | None) -> float:
        return random.Random(str(proposal)).uniform(1, 2) + 0.5 * (proposal.point.variant != running)

    for agents in (1, 4, 8):
        reached, ended, counts = [], [], []
        for surface in surfaces.values():
            for goal in goals(surface):
                run = replay(surface.space, goal, lambda proposal, s=surface: s.read(proposal, 0, 0), agents, seconds)
                reached.append(next((t for t, point in run.searched if share(surface, goal, point) >= 0.97), math.inf))
                ended.append(run.searched[-1][0])
                counts.append(len(run.searched))
        print(
            f"{agents} agents: 0.97 of the best after {median(reached):.1f} s (median; "
            f"{fmean(map(math.isfinite, reached)):.0%} "
            f"get there); the search ends after {fmean(ended):.1f} s and {fmean(counts):.1f} points"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("surfaces/*.csv")))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--agents", action="store_true", help="compare 1, 4 and 8 agents instead")
    given = parser.parse_args()
    loaded = {path.stem.removeprefix("surface-"): Surface(path) for path in given.tables}
    more_agents(loaded) if given.agents else quality(loaded, given.seeds)
