"""Rare stalls, learnt from all the readings of a model together.

A short reading holds a stall or misses it by chance, so it cannot tell its own p99. All readings together tell how
often a batch stalls and for how long, and from that follows what each point would show in a long run.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass

from tritune.common.histogram import Histogram
from tritune.common.metrics import AVERAGE_LATENCY, LATENCY, METRICS, THROUGHPUT
from tritune.common.outcome import LoadResult
from tritune.coordinator.search.history import History, Reading
from tritune.coordinator.search.points import Point, Variant

# A request that just misses a batch takes twice the usual time, so a stall is what takes clearly more.
STALLED = 2.5
_SHORTEST_STALL_MS = 5.0
_FEWEST_STALLS = 3  # Fewer may be the host's hiccups, and tell no rate.
_TELLING = 4.0  # Evidence in which this many stalls are expected speaks for itself.
_FAR_FEWER = 0.25
_PERCENTILES = {
    tag: one.percentile[1] for tag, one in METRICS.items() if one.percentile and one.percentile[0] == LATENCY
}


@dataclass(frozen=True)
class _Seen:
    """One reading, split into its usual requests and its stalled ones."""

    usual: Histogram
    median_ms: float
    stalled_share: float
    extra_ms: float  # How much longer the stalled ones took.


@dataclass(frozen=True)
class Stalls:
    count: float = 0.0
    per_batch: float = 0.0  # 0 where too few were seen to tell.
    extra_ms: float = 0.0
    spared: frozenset[Variant] = frozenset()  # Those that have run long enough to show that they stall far less.
    stalled: frozenset[Variant] = frozenset()

    def late_share(self, point: Point, loads: list[LoadResult]) -> float:
        """Of the requests in a long run. A stall holds up its own batch, and those that queue behind it."""
        timed = [(load, one) for load in loads for one in load.distributions if one.name == LATENCY]
        if not timed or point.variant in self.spared or not _is_closed_loop(point):
            return 0.0
        in_line = sum(load.batches for load, _ in timed) / sum(one.independent for _, one in timed)
        return min(1.0, self.per_batch * in_line)

    def at_least(self, point: Point, figures: dict[str, float], loads: list[LoadResult]) -> dict[str, float]:
        """The figures, with the percentiles that stalls must reach in a long run, though these runs missed them."""
        late = self.late_share(point, loads)
        if not late or self.per_batch * sum(load.batches for load in loads) >= 2 * _TELLING:
            return figures
        stalled_ms = figures.get(f"{LATENCY}_p50", 0.0) + self.extra_ms
        reached = (tag for tag, share in _PERCENTILES.items() if tag in figures and late > 1 - share)
        return figures | {tag: max(figures[tag], stalled_ms) for tag in reached}

    def expected(self, point: Point, reading: Reading) -> dict[str, float]:
        """For the search: the reading with its own stalls taken out, and its fair share of them put in."""
        figures, load = reading.figures[0], reading.loads[0]
        seen, late = _seen_in(point, load), self.late_share(point, [load])
        is_telling = self.per_batch * load.batches >= _TELLING
        if seen is None or is_telling or not (late or seen.stalled_share) or AVERAGE_LATENCY not in figures:
            return figures
        mean_ms = seen.usual.mean + late * self.extra_ms
        expected = {THROUGHPUT: figures[THROUGHPUT] * figures[AVERAGE_LATENCY] / mean_ms, AVERAGE_LATENCY: mean_ms}
        for tag, share in _PERCENTILES.items():
            stalled_ms = seen.median_ms + self.extra_ms if late > 1 - share else 0.0
            expected[tag] = max(seen.usual.quantile(share), stalled_ms)
        return figures | expected


def find_stalls(history: History) -> Stalls:
    readings = [
        (point.variant, load, seen)
        for point, record in history.records.items()
        for reading in record.readings.values()
        for load in reading.loads[:1]
        if (seen := _seen_in(point, load))
    ]
    counts = [seen.stalled_share * load.distributions[0].independent for _, load, seen in readings]
    total = sum(counts)
    if total < _FEWEST_STALLS:
        return Stalls(total)
    extra_ms = sum(count * seen.extra_ms for count, (_, _, seen) in zip(counts, readings, strict=True)) / total
    stalls: dict[Variant, float] = defaultdict(float)
    batches: dict[Variant, float] = defaultdict(float)
    for count, (variant, load, seen) in zip(counts, readings, strict=True):
        if count or seen.median_ms + extra_ms > STALLED * seen.median_ms:  # In a long queue a stall does not stand out.
            stalls[variant] += count
            batches[variant] += load.batches

    def has_far_fewer(variant: Variant) -> bool:
        others = sum(batches.values()) - batches[variant]
        expected = batches[variant] * (total - stalls[variant]) / others if others > 0 else 0.0
        return expected >= _TELLING and stalls[variant] < _FAR_FEWER * expected

    spared = frozenset(filter(has_far_fewer, list(batches)))
    per_batch = sum(stalls[one] for one in batches if one not in spared) / sum(
        batches[one] for one in batches if one not in spared
    )
    return Stalls(total, per_batch, extra_ms, spared, frozenset(variant for variant in stalls if stalls[variant]))


def _is_closed_loop(point: Point) -> bool:
    """At a request rate, queues come and go by themselves, and make a tail without any stall."""
    return len(point.demands) == 1 and point.demands[0].concurrency > 0


def _seen_in(point: Point, load: LoadResult) -> _Seen | None:
    return _split(load.distributions[0].histogram) if load.distributions and _is_closed_loop(point) else None


@functools.lru_cache(maxsize=4096)
def _split(encoded: bytes) -> _Seen:
    histogram = Histogram.decode([encoded])
    median_ms = histogram.quantile(0.5)
    usual, stalled = histogram.split(max(STALLED * median_ms, median_ms + _SHORTEST_STALL_MS))
    return _Seen(usual, median_ms, stalled.total / histogram.total, stalled.mean - median_ms if stalled.total else 0.0)
