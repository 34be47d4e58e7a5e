"""How far a host's speed varied, and how much of a reading's timings that may explain."""

import itertools
from collections.abc import Iterable
from statistics import median_low

from tritune.common.outcome import LoadResult
from tritune.coordinator.ranking.history import JITTER_MS, History

_UNSTEADY = 0.3  # The variation above which a host is called unsteady.
_SLOW_STRETCH = 1.25  # Times the usual median latency.


def variation(history: History) -> float:
    """Returns by how much the slowest control exceeded the fastest, as a share."""
    controls = history.controls.values() or [1.0]
    return max(controls) / min(controls) - 1


def is_unsteady(history: History) -> bool:
    """Returns whether the controls varied enough for timings to need an allowance.

    A control that takes a millisecond varies by a large share on any host, and that needs none.
    """
    return variation(history) > _UNSTEADY and history.host_allowance > 1


def doubt(history: History, slowdowns: Iterable[float], starved: float) -> float:
    """Returns the share by which timings may be too slow through no fault of the model.

    `slowdowns` are those of the slow spells that may have touched them, and `starved` is the share of their time in
    which the server waited for a core.
    """
    slowdown = max([*slowdowns, 1 / max(0.1, 1 - starved)])
    return max(slowdown - 1, 2 * history.host_scatter)


def slow_seconds(loads: Iterable[LoadResult]) -> int:
    """Counts the seconds in which all of a model's requests were slower than usual, if any two came in a row."""
    medians = [one.median_ms for load in loads for one in load.slices]
    usual_ms = median_low(medians or [0.0])
    slow = [ms > _SLOW_STRETCH * usual_ms + JITTER_MS for ms in medians]
    return sum(slow) if any(map(all, itertools.pairwise(slow))) else 0
