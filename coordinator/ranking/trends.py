"""Whether latency or memory rose while a point was held."""

from collections.abc import Sequence
from statistics import median

import numpy as np
from msgspec import Struct

from tritune.common.metrics import GPU_MEMORY, RAM
from tritune.common.outcome import Slice

MEDIAN_LATENCY = "perf_latency_p50"
_FIRST_SLICES = 3
# A smaller rise counts too, if it goes from slice to slice and is at least this fast. It doubles in eight minutes.
_STEADY_SHARE_PER_S = 0.002
_STEADY_CORRELATION = 0.9
_LATE_RISE_DIVISOR = 5  # A rise has not levelled off if over a fifth of it came after the middle of the hold.
# The field of a slice, and the least rise that counts: as a share, and in its own unit.
_WATCHED = {
    MEDIAN_LATENCY: ("median_ms", 0.1, 0.5),
    RAM: ("ram_mb", 0.03, 15.0),
    GPU_MEMORY: ("gpu_memory_mb", 0.01, 30.0),
}


class Rise(Struct, frozen=True):
    """A metric's growth during a hold."""

    tag: str
    before: float
    after: float
    seconds: float
    goes_on: bool  # It had not levelled off by the end.


def rises(slices: Sequence[Slice]) -> list[Rise]:
    """Returns the watched metrics that rose during a hold.

    Slices are ordered by the age of the server, since a leak begins anew with each start.
    """
    ordered = sorted(slices, key=lambda one: one.age_s)
    third = len(ordered) // 3
    found = []
    for tag, (name, least_share, least) in _WATCHED.items() if third >= 2 else ():
        values = [getattr(one, name) for one in ordered]
        first, middle, last = values[: min(third, _FIRST_SLICES)], values[third:-third], values[-third:]
        before, after = median(first), median(last)
        seconds = ordered[-1].age_s - ordered[0].age_s
        share = min(least_share, _STEADY_SHARE_PER_S * seconds) if _climbs_steadily(values) else least_share
        # Every late slice must be above every early one, which scatter alone seldom does.
        if before and min(last) > max(first) and after - before > max(share * before, least):
            goes_on = after - median(middle) > (after - before) / _LATE_RISE_DIVISOR
            found.append(Rise(tag, before, after, seconds, goes_on))
    return found


def _climbs_steadily(values: Sequence[float]) -> bool:
    ranks = np.argsort(np.argsort(values))
    return bool(np.corrcoef(ranks, range(len(values)))[0, 1] >= _STEADY_CORRELATION)
