"""The loads that a chart of one variant needs."""

import math

from tritune.common.points import Point
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.problem import Problem

# The loads of a curve, as factors of the best one, and how near to one of them a measured load makes it needless.
_OF_CLIENTS = ([0.125, 0.5, 2.0], 1.35)
_OF_RATES = ([0.5, 0.8, 1.2], 1.15)  # In an open loop, all that matters lies near the edge.


def load_curve(problem: Problem, history: History, best: Point) -> list[Point]:
    """Returns the loads that a chart around a variant's best point still lacks."""
    factors, near = _OF_RATES if problem.shape.is_open_loop else _OF_CLIENTS
    if problem.goal.wants_only_capacity and not problem.shape.is_rate:  # More clients only wait, and are slow to read.
        factors = [factor for factor in factors if factor < 1]
    have = [point.load or 1 for point in history.by_variant[best.variant] if point.line == best.line]
    wanted = filter(problem.space.allows, (problem.space.scaled(best, factor) for factor in factors))
    return [one for one in wanted if all(abs(math.log((one.load or 1) / load)) > math.log(near) for load in have)]
