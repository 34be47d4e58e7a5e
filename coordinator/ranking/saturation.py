"""How near to a server's saturation Poisson arrivals may come.

Near saturation a queue takes minutes to reach its usual length, so any reading looks better than a long run would. But
there the wait follows from the spare rate alone: it exceeds t with a chance of about exp(-2 * spare * t) (Kingman).
"""

import math
from collections.abc import Iterable

from tritune.common.metrics import FIRST_TOKEN, LATENCY, METRICS
from tritune.common.points import POISSON, Point
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.reading import Reading

_NEAREST = 0.96  # Of the saturation, for any arrivals: a queue that grows more slowly is not seen to grow.
_FURTHEST = 0.15  # The spare share up to which this applies.
_SHARE_FOR_WAITING = 0.8  # Of a limit. The rest is the work itself, and a margin.


def saturation(readings: Iterable[tuple[Point, Reading]]) -> float | None:
    """Returns the most that one variant serves, if any of its readings was overloaded."""
    rates = [(served(point, one), one.overloaded) for point, one in readings if not one.failure]
    return max(rate for rate, _ in rates) if any(overloaded for _, overloaded in rates) else None


def ceiling(goal: Goal, point: Point, saturated: float) -> float:
    """Returns the highest rate of a point's kind that can keep the limits in a long run."""
    spare = [(1 - _NEAREST) * saturated]
    for entry, limit in goal.limits():
        percentile = METRICS[limit.tag].percentile
        if (
            percentile
            and percentile[0] in (LATENCY, FIRST_TOKEN)
            and limit.is_max
            and point.demands[entry].arrivals == POISSON
        ):
            # Further from saturation the formula overstates the wait, and readings are long enough to tell it.
            wait_s = _SHARE_FOR_WAITING * limit.bound / 1000
            spare.append(min(-math.log(1 - percentile[1]) / (2 * wait_s), _FURTHEST * saturated) if wait_s else 0.0)
    return saturated - max(spare)


def served(point: Point, reading: Reading) -> float:
    """Returns the load that was kept up with, in the units of the point's own."""
    return point.load * reading.kept_up
