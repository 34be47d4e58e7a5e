"""Judges the difference between two points of which one may have a single reading, and so no interval."""

from tritune.common.metrics import METRICS
from tritune.coordinator.ranking.gains import BETTER, NO_DIFFERENCE, WORSE

_USUAL_NOISE = 0.04  # Between a lone reading and another figure.


def judge_change(tag: str, change: float) -> str:
    """Returns whether a relative change in a metric is better, worse or no difference."""
    if abs(change) < _USUAL_NOISE:
        return NO_DIFFERENCE
    return BETTER if (change > 0) == METRICS[tag].higher_is_better else WORSE
