"""What one point gains over another, and whether that is more than noise."""

import math
from dataclasses import dataclass

from tritune.common.metrics import METRICS
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.pooling import Interval

_USUAL_NOISE = 0.03  # Between two lone readings.
_NO_CHANGE = 0.005
BETTER, WORSE, NO_DIFFERENCE = "better", "worse", "no difference"


@dataclass(frozen=True)
class Gain:
    """The relative change in one metric of one model, from one point to another."""

    entry: int
    tag: str
    change: float  # As a share of the default's figure.
    interval: Interval | None
    noise: Interval  # The interval, or else how far the change may be off by what is known of either figure.

    @property
    def error(self) -> float | None:
        """Returns the distance from the change to the further end of its interval, or None without an interval."""
        return None if self.interval is None else max(self.change - self.interval[0], self.interval[1] - self.change)

    @property
    def verdict(self) -> str:
        """Returns whether the change is better, worse or no difference, given its noise."""
        if self.noise[0] <= 0 <= self.noise[1] or abs(self.change) <= _NO_CHANGE:
            return NO_DIFFERENCE
        return BETTER if (self.change > 0) == METRICS[self.tag].higher_is_better else WORSE


def gain_of(row: Estimate, base: Estimate, entry: int, tag: str) -> Gain:
    """Returns a change in one figure. Its interval comes from logarithms, so it never reaches a loss of over 100%."""

    def reach(one: Estimate) -> tuple[float, float] | None:
        value, ends = one.figures[entry][tag], one.intervals[entry].get(tag)
        return (math.log(value / ends[0]), math.log(ends[1] / value)) if ends and ends[0] > 0 else None

    ratio, ours, theirs = row.figures[entry][tag] / base.figures[entry][tag], reach(row), reach(base)
    # A figure that was measured too little for an interval is no surer than the other one.
    first, second = (one or ours or theirs or (0.0, 0.0) for one in (ours, theirs))
    least = 0.0 if ours and theirs else _USUAL_NOISE
    down, up = max(least, math.hypot(first[0], second[1])), max(least, math.hypot(first[1], second[0]))
    noise = (ratio * math.exp(-down) - 1, ratio * math.exp(up) - 1)
    return Gain(entry, tag, ratio - 1, noise if ours and theirs else None, noise)


def is_better(row: Estimate, base: Estimate, goal: Goal) -> bool:
    """Returns whether a point beats another beyond the noise, in any objective."""
    for entry, tag, _ in goal.terms():
        ours, theirs = row.figures[entry][tag], base.figures[entry][tag]
        if ours and theirs:
            is_ahead = gain_of(row, base, entry, tag).verdict == BETTER
        else:  # A zero has no ratio, and no interval.
            is_ahead = ours > theirs if METRICS[tag].higher_is_better else ours < theirs
        if is_ahead:
            return True
    return False
