"""Percentiles of pooled timings, and how far their samples can be trusted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tritune.common.histogram import Histogram
from tritune.common.outcome import LoadResult
from tritune.coordinator.ranking import bounds

# A deep queue gives few independent samples, and minutes would go into ruling out stalls of which there is no sign.
# Until one is seen, its batches count singly up to this rate, at which a p99 takes 46 s.
_CALM_SAMPLES_PER_S = 10.0


@dataclass(frozen=True)
class Tail:
    """The pooled timings of one kind, with the number of independent samples among them."""

    histogram: Histogram
    samples: float  # Independent ones: the requests of one batch, and those that queue behind it, are one.
    seconds: float

    def interval(self, share: float, spread: float) -> tuple[float, float] | None:
        """Returns a percentile's 95% interval, or None if the samples are too few to bound it from above.

        `spread` is how far all timings may be off together, as a logarithm: another start, another minute.
        """
        late = 1 - share
        if self.samples < bounds.fewest_samples(late, bounds.OUTSIDE):
            return None
        most_late = bounds.events_at(1 - bounds.OUTSIDE, late, self.samples) + 1
        fewest_late = bounds.events_at(bounds.OUTSIDE, late, self.samples)
        value = self.histogram.quantile(share)
        low, high = (self.histogram.quantile(1 - count / self.samples) for count in (most_late, fewest_late))
        return bounds.widened(value, (low, high), spread)

    def seconds_to_prove(self, share: float, bound_ms: float, spread: float) -> float:
        """Returns how much longer the load must run to prove that the percentile is within a bound.

        It assumes that the load goes on as it has.
        """
        value = self.histogram.quantile(share)
        if bound_ms <= value * math.exp(spread):
            return math.inf
        on_time_ms = value * math.exp(math.sqrt(math.log(bound_ms / value) ** 2 - spread**2))
        late = self.histogram.split(on_time_ms)[1].total / self.histogram.total
        return self._seconds_for(bounds.samples_to_prove(late, 1 - share, self.samples) - self.samples)

    def fewest_seconds(self, share: float) -> float:
        """Returns the whole time that a proof takes if no request is ever late."""
        return self._seconds_for(bounds.fewest_samples(1 - share))

    def _seconds_for(self, samples: float) -> float:
        return max(0.0, samples) * self.seconds / self.samples


def tail_of(loads: Iterable[LoadResult], name: str, reach: float = 1.0, stalls_are_known: bool = True) -> Tail | None:
    """Pools the timings of one kind from all the readings that kept them, or returns None if none did.

    `reach` is the number of samples that are late together.
    """
    kept = [(one, load) for load in loads for one in load.distributions if one.name == name]
    if not kept:
        return None
    histogram = Histogram.decode(one.histogram for one, _ in kept)
    samples, seconds = sum(one.independent for one, _ in kept) / reach, sum(load.seconds for _, load in kept)
    if not stalls_are_known and not any(load.stalls for _, load in kept):
        batches = histogram.total * sum(load.batches for _, load in kept) / sum(load.requests for _, load in kept)
        samples = max(samples, min(batches, seconds * _CALM_SAMPLES_PER_S))
    return Tail(histogram, samples, seconds)
