"""How much of a limit a point must leave to spare, as a long run meets slower moments than a short one."""

import math
from collections.abc import Mapping

from tritune.common.load_shape import LoadShape
from tritune.common.metrics import AVERAGE_LATENCY, FIRST_TOKEN, METRICS, QUEUE
from tritune.common.points import Point
from tritune.coordinator.ranking.goal import Figures, Goal, Limit

_TIMING = 0.03
_FOR_SELECTION_BIAS = 0.02
# Under Poisson arrivals, a percentile needs more to spare the more of its tail is queueing. These make that about a
# tenth of the rate, which is how far one minute's queues differ from the next.
_PER_QUEUED_TAIL, _MOST = 0.4, 0.22


def margin(limit: Limit, shape: LoadShape, figures: Mapping[str, float]) -> float:
    """Returns the share of a limit that a model with these figures must leave to spare."""
    metric = METRICS[limit.tag]
    if not metric.is_timing:
        return 0.0
    if shape is not LoadShape.POISSON or not metric.percentile:
        return _TIMING
    timing = metric.percentile[0]
    p90, p99 = figures.get(f"{timing}_p90"), figures.get(f"{timing}_p99")
    tail = 1 - p90 / p99 if p90 and p99 else 0.0
    # The tail of the time to a first token is nearly all waiting.
    queued = 1.0 if timing == FIRST_TOKEN else figures.get(QUEUE, 0.0) / figures.get(AVERAGE_LATENCY, math.inf)
    return min(_TIMING + _PER_QUEUED_TAIL * tail * queued, _MOST)


def search_margin(limit: Limit, shape: LoadShape, figures: Mapping[str, float]) -> float:
    """Returns the margin that a search leaves. It is wider, as the best of many short readings flatters its point."""
    needed = margin(limit, shape, figures)
    return needed + _FOR_SELECTION_BIAS if needed else 0.0


def keeps_margins(goal: Goal, point: Point, figures: Figures) -> bool:
    """Returns whether a point's figures keep every limit with its margin."""
    return goal.passes(figures) and all(
        limit.spare(figures[entry][limit.tag]) >= margin(limit, point.demands[entry].shape, figures[entry])
        for entry, limit in goal.limits()
    )
