"""How throughput and latency changed over a run, which tells whether it was steady. Pure arithmetic."""

import math
from dataclasses import dataclass
from statistics import fmean

from tritune.agent.load.timeline import Timeline
from tritune.common.trial import Load

THREADS_STARTING_S = 0.05


@dataclass(frozen=True)
class Part:
    """Holds the figures of one stretch of a run. Both are 0 if nothing was answered in it."""

    began: float
    ended: float
    throughput: float = 0.0
    latency_s: float = 0.0


@dataclass(frozen=True)
class Trend:
    """Holds a run's consecutive parts. The last three are compared, and any before them only led up to those."""

    parts: tuple[Part, ...]
    holds_start: bool  # The clients started within the first of those three, which therefore is not steady.
    is_mean: bool = True  # Otherwise the latencies are a percentile that the user chose.

    @staticmethod
    def of(timeline: Timeline, batch_size: int, holds_start: bool) -> "Trend":
        """Cuts a timeline into thirds."""
        return Trend(tuple(part_of(third, batch_size) for third in timeline.parts(3)), holds_start)

    @property
    def began(self) -> float:
        return self.parts[0].began

    @property
    def compared(self) -> tuple[Part, ...]:
        return self.parts[-3:]

    @property
    def steady(self) -> tuple[Part, ...]:
        return self.compared[1:] if self.holds_start else self.compared

    @property
    def seconds(self) -> float:
        """Returns the length of the steady parts. The throughput and the latency are theirs too."""
        return self.steady[-1].ended - self.steady[0].began

    @property
    def throughput(self) -> float:
        return fmean(one.throughput for one in self.steady)

    @property
    def latency_s(self) -> float:
        return fmean(one.latency_s * one.throughput for one in self.steady) / self.throughput

    @property
    def settled_latency_s(self) -> float:
        return min(one.latency_s for one in self.steady if one.throughput)

    @property
    def under_full_load(self) -> tuple[float, float]:
        """Returns the time in which all clients were at work. A GPU is as busy in their first rounds as later."""
        began = self.steady[0].began
        return min(began, self.began + THREADS_STARTING_S) if self.holds_start else began, self.parts[-1].ended

    @property
    def spread(self) -> float:
        """Returns the share by which the slowest part's latency exceeds the fastest's.

        A part that holds the start looks fast, so it matters only when it is slow.
        """
        latencies = [one.latency_s or self.seconds for one in self.steady]  # A part without an answer is a stall.
        return max(*latencies, self.compared[0].latency_s / 1.1) / max(min(latencies), 1e-9) - 1

    @property
    def is_speeding_up(self) -> bool:
        first, second, third = (one.latency_s for one in self.compared)
        return first > second > third

    def requests(self, load: Load) -> float:
        """Returns the number of requests that were answered, from the very start of the load."""
        return sum(one.throughput * (one.ended - one.began) for one in self.parts) / load.batch_size

    def is_overloaded(self, load: Load, random_arrivals: bool) -> bool:
        """Returns whether the server failed to keep up with paced clients, which then send less than their rate."""
        if not load.request_rate:
            return False
        asked, served = load.request_rate * self.seconds, self.throughput / load.batch_size * self.seconds
        chance = 2.5 * math.sqrt(asked) if random_arrivals else 0.0
        edges = max(1.0, min(0.5 * load.request_rate * self.latency_s, 0.05 * asked))
        first, second, third = (one.latency_s for one in self.compared)
        queue_grows = second > 1.25 * first and third > 1.2 * second and served < 0.99 * asked
        return served < 0.98 * asked - chance - edges or (queue_grows and not random_arrivals)


def part_of(timeline: Timeline, batch_size: int) -> Part:
    if not timeline.requests:
        return Part(timeline.began, timeline.ended)
    throughput = timeline.requests * batch_size / timeline.seconds
    return Part(timeline.began, timeline.ended, throughput, float(timeline.latencies_ms.mean()) / 1000)
