"""Points that the search did not need, but that the report's charts do."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from tritune.common.points import CURVE, Point, Proposal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.stages.stage import Context, Stage

# The loads of a curve, as factors of the best one, and how near to one of them a measured load makes it needless.
_OF_CLIENTS = ([0.125, 0.5, 2.0], 1.35)
_OF_RATES = ([0.5, 0.8, 1.2], 1.15)  # In an open loop, all that matters lies near the edge.


@dataclass
class Curves(Stage):
    """Measures the best variants over a range of loads, or of client batch sizes."""

    variants: int
    over_batches: bool = False

    def propose(self, context: Context) -> list[Proposal]:
        problem, history = context.problem, context.history
        if context.clock.is_search_over:
            return []
        best = [rows[0].point for rows in list(context.verdict.by_variant.values())[: self.variants]]
        # A curve decides nothing, so it is not worth a slow start.
        best = [one for one in best if one.variant == context.running or not history.has_slow_starts]
        best = [one for one in best if one.variant not in history.crashes]
        if self.over_batches:
            return context.unasked((point for one in best for point in _batch_curve(problem, history, one)), CURVE)
        return context.unasked((point for one in best for point in _load_curve(problem, history, one)), CURVE)

    def is_waiting(self, context: Context) -> bool:
        return bool(context.history.waiting(CURVE))

    def expected(self, history: History) -> int:
        return self.variants * 3


def _load_curve(problem: Problem, history: History, best: Point) -> list[Point]:
    """Returns the loads that a chart around a variant's best point still lacks."""
    factors, near = _OF_RATES if problem.shape.is_open_loop else _OF_CLIENTS
    if problem.goal.wants_only_capacity and not problem.shape.is_rate:  # More clients only wait, and are slow to read.
        factors = [factor for factor in factors if factor < 1]
    have = [point.load or 1 for point in history.by_variant[best.variant] if point.line == best.line]
    wanted = filter(problem.space.allows, (problem.space.scaled(best, factor) for factor in factors))
    return [one for one in wanted if all(abs(math.log((one.load or 1) / load)) > math.log(near) for load in have)]


def _batch_curve(problem: Problem, history: History, best: Point) -> list[Point]:
    sizes = problem.space.batch_sizes(best.variant, problem.space.entries[0])
    points = (best.with_demand(0, replace(best.demands[0], batch_size=size)) for size in sizes)
    return [point for point in points if problem.space.allows(point) and not history.knows(point)]
