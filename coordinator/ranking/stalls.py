"""Rare stalls, learnt from all the readings of a model together.

A short reading holds a stall or misses it by chance, so it cannot tell its own p99. All readings together tell how
often a batch stalls and for how long, and from that follows what each point would show in a long run.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tritune.common.histogram import Histogram
from tritune.common.metrics import AVERAGE_LATENCY, LATENCY, METRICS, THROUGHPUT
from tritune.common.outcome import LoadResult
from tritune.common.points import Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading

MEDIAN = f"{LATENCY}_p50"
PERCENTILES = {tag: one.percentile[1] for tag, one in METRICS.items() if tag.startswith(LATENCY) and one.percentile}
_FEWEST_STALLS = 3  # Fewer may be the host's hiccups, and tell no rate.
_TELLING = 4.0  # Evidence in which this many stalls are expected speaks for itself.
_FAR_FEWER = 0.2
_EXPECTED_TO_SPARE = 1.5 * _TELLING  # A variant counts as spared only if it should have met this many stalls.
_EXPECTED_TO_TRUST = 2 * _TELLING  # Runs that should have met this many stalls keep their own percentiles.
_SHORT_STALL = 0.9  # Of the mean stall. Stalls vary, so a reading must be able to show a somewhat shorter one too.
_CACHED_SPLITS = 4096  # Each ranking splits the same histograms again.


@dataclass(frozen=True)
class _Seen:
    """Holds one reading, split into its usual requests and its stalled ones."""

    variant: Variant
    load: LoadResult
    usual: Histogram
    median_ms: float
    stalled: int
    extra_ms: float  # How much longer the stalled ones took.
    lanes: float


@dataclass(frozen=True)
class Stalls:
    """How often a model's batches stall, for how long, and in which variants."""

    count: int = 0
    per_batch: float = 0.0  # 0 where too few were seen to tell.
    extra_ms: float = 0.0
    blocking: float = 0.0  # The share of the other instances that a stall holds up too, as one on their GPU does.
    spared: frozenset[Variant] = frozenset()  # Those that have run long enough to show that they stall far less.
    stalled: frozenset[Variant] = frozenset()
    pauses_ms: dict[int, float] = field(default_factory=dict)  # The longest under a request rate, by instance count.

    def pause_ms(self, point: Point) -> float:
        """Returns the longest pause that a point under a request rate must expect.

        With more instances, others may take over from the one that pauses.
        """
        if not any(demand.request_rate for demand in point.demands):
            return 0.0
        return max((ms for count, ms in self.pauses_ms.items() if count >= _instances(point.variant)), default=0.0)

    def reach(self, point: Point, loads: Sequence[LoadResult]) -> float:
        """Returns the number of samples that one stall makes late together, which are then not independent."""
        timed = _timed(point, loads)
        return 1 + self.blocking * (_lanes(point, timed) - 1) if timed else 1.0

    def late_share(self, point: Point, loads: Sequence[LoadResult]) -> float:
        """Returns the share of requests that stalls make late in a long run.

        A stall holds up its own batch, and those that queue behind it.
        """
        if not (timed := _timed(point, loads)) or point.variant in self.spared:
            return 0.0
        in_line = sum(load.batches for load in timed) / sum(load.distributions[0].independent for load in timed)
        return min(1.0, self.per_batch * in_line * self.reach(point, loads))

    def at_least(
        self, point: Point, figures: dict[str, float], loads: Sequence[LoadResult], wary: bool
    ) -> dict[str, float]:
        """Returns the figures, with percentiles raised to what stalls must make them in a long run.

        These runs may have missed the stalls by chance.
        """
        if not self.per_batch or self.per_batch * sum(load.batches for load in loads) >= _EXPECTED_TO_TRUST:
            return figures
        # This overrules what was measured, so the rate is taken to be one deviation lower than it seems; unless
        # many points have passed at first and failed when repeated, which turns the burden of proof.
        late = self.late_share(point, loads) * (1 + (1 if wary else -1) / math.sqrt(self.count))
        reached = (tag for tag, share in PERCENTILES.items() if tag in figures and late > 1 - share)
        return figures | {tag: max(figures[tag], figures.get(MEDIAN, 0.0) + self.extra_ms) for tag in reached}

    def expected(self, point: Point, reading: Reading) -> dict[str, float]:
        """Returns a reading's figures for the search, with its own stalls taken out and its fair share put in."""
        figures, load = reading.figures[0], reading.loads[0]
        late = self.late_share(point, [load])
        if not (late or load.stalls) or self.per_batch * load.batches >= _TELLING or not _timed(point, [load]):
            return figures
        seen = _seen_in(point, load)
        # Stalls too short to stand out here are still among its usual requests.
        mean_ms = seen.usual.mean + (late * self.extra_ms if _would_show(seen, self.extra_ms) else 0.0)
        expected = {THROUGHPUT: figures[THROUGHPUT] * figures[AVERAGE_LATENCY] / mean_ms, AVERAGE_LATENCY: mean_ms}
        for tag, share in PERCENTILES.items():
            stalled_ms = seen.median_ms + self.extra_ms if late > 1 - share else 0.0
            expected[tag] = max(seen.usual.quantile(share), stalled_ms)
        return figures | expected


def find_stalls(history: History) -> Stalls:
    """Returns what all the readings together show of stalls and pauses."""
    pauses_ms: dict[int, float] = {}
    for point, record in history.records.items():
        for load in (load for reading in record.readings.values() for load in reading.loads if load.pause_ms):
            count = _instances(point.variant)
            pauses_ms[count] = max(load.pause_ms, pauses_ms.get(count, 0.0))
    return replace(_of_closed_loops(history), pauses_ms=pauses_ms)


def _instances(variant: Variant) -> int:
    return min(model_variant.instances for model_variant in variant.models)


def _batch_limit(variant: Variant) -> int:
    return max(model_variant.batch_limit for model_variant in variant.models)


def _of_closed_loops(history: History) -> Stalls:
    timed = [
        (point, load)
        for point, record in history.records.items()
        for reading in record.readings.values()
        for load in _timed(point, reading.loads)
    ]
    total = sum(load.stalls for _, load in timed)
    if total < _FEWEST_STALLS:
        return Stalls(total)
    readings = [_seen_in(*pair) for pair in timed]
    extra_ms = sum(seen.load.stalls * seen.extra_ms for seen in readings) / total
    stalls: Counter[Variant] = Counter()
    batches: Counter[Variant] = Counter()
    for seen in (seen for seen in readings if _would_show(seen, extra_ms)):
        stalls[seen.variant] += seen.load.stalls
        batches[seen.variant] += max(1, round(seen.load.batches))

    def have_far_fewer(group: Sequence[Variant]) -> bool:
        own_batches, own_stalls = (sum(counts[one] for one in group) for counts in (batches, stalls))
        others = batches.total() - own_batches
        expected = own_batches * (stalls.total() - own_stalls) / others if others else 0.0
        return expected >= _EXPECTED_TO_SPARE and own_stalls < _FAR_FEWER * expected

    # Only large batches may stall, or look as if they did. Variants with smaller ones are then judged together.
    stalled = frozenset(seen.variant for seen in readings if seen.load.stalls)
    smallest_stalling = min(map(_batch_limit, stalled))
    smaller = [one for one in batches if _batch_limit(one) < smallest_stalling]
    groups = [smaller, *([one] for one in batches)]
    spared = frozenset(one for group in groups if have_far_fewer(group) for one in group)
    count, chances = (sum(counts[one] for one in batches if one not in spared) for counts in (stalls, batches))
    if count < _FEWEST_STALLS:
        return Stalls(total)
    return Stalls(count, count / chances, extra_ms, _blocking(readings), spared, stalled)


def _blocking(readings: Sequence[_Seen]) -> float:
    """Returns the share of the other instances that a stall holds up too.

    It follows from how many more requests were late than the stalled instance's own.
    """
    beyond = sum(
        seen.stalled * seen.load.distributions[0].independent / (seen.usual.total + seen.stalled) - seen.load.stalls
        for seen in readings
        if seen.lanes > 1
    )
    room = sum(seen.load.stalls * (seen.lanes - 1) for seen in readings)
    return min(1.0, max(0.0, beyond / room)) if room else 0.0


def _timed(point: Point, loads: Sequence[LoadResult]) -> list[LoadResult]:
    """Returns the loads that kept their timings, if the point is one model at a fixed concurrency.

    At a request rate, queues come and go by themselves, and make a tail without any stall.
    """
    is_closed_loop = len(point.demands) == 1 and point.demands[0].concurrency > 0
    return [load for load in loads if load.distributions and is_closed_loop]


def _lanes(point: Point, loads: Sequence[LoadResult]) -> float:
    """Returns the number of samples that are in flight at once."""
    each = sum(load.requests for load in loads) / sum(load.distributions[0].independent for load in loads)
    return max(1.0, point.demands[0].concurrency / each)


def _would_show(seen: _Seen, extra_ms: float) -> bool:
    """Returns whether a stall of `extra_ms` would stand out in a reading.

    Only such readings tell a rate of stalls. Counting others for the stalls that they happen to show would overstate
    it.
    """
    return seen.median_ms + _SHORT_STALL * extra_ms > seen.load.stalled_above_ms


def _seen_in(point: Point, load: LoadResult) -> _Seen:
    parts = _split(load.distributions[0].histogram, load.stalled_above_ms)
    return _Seen(point.variant, load, *parts, _lanes(point, [load]))


@functools.lru_cache(maxsize=_CACHED_SPLITS)
def _split(encoded: bytes, bound_ms: float) -> tuple[Histogram, float, int, float]:
    histogram = Histogram.decode([encoded])
    median_ms, (usual, stalled) = histogram.quantile(0.5), histogram.split(bound_ms)
    return usual, median_ms, stalled.total, stalled.mean - median_ms if stalled.total else 0.0
