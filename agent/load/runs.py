"""A run: what one start of a load generator measured, whichever generator and loop it was. Pure arithmetic."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from tritune.agent.load.replayed import Replayed
from tritune.agent.load.timeline import Timeline
from tritune.agent.load.trend import Trend
from tritune.agent.servers import stages
from tritune.agent.servers.stages import Counters
from tritune.common.metrics import AVERAGE_LATENCY, LATENCY, QUEUE, RESPONSE_WAIT, THROUGHPUT
from tritune.common.outcome import GpuReading, RowsSent
from tritune.common.trial import Load

MEDIAN = f"{LATENCY}_p50"


@dataclass(frozen=True)
class Streams:
    """Holds what else is known of the requests to an engine. Single numbers are means, but `client_s`."""

    asked_tokens: float
    prompt_words: float
    is_guessed: bool
    client_s: float  # The time of all requests that count, the failed ones too.
    delay_ms: float  # The time that a request spent waiting for its worker.
    first_token_delay_ms: float
    counts: dict[str, tuple[float, float]] = field(default_factory=dict)  # By metric: its numerator and denominator.


@dataclass(frozen=True)
class Run:
    trend: Trend
    reported: dict[str, float]  # The generator's own figures, which may include the start of the load.
    timeline: Timeline | None = None  # Of the requests that count, where the generator can tell each one's times.
    served: Counters = field(default_factory=dict)  # What the server counted over the trend's steady parts.
    met_new_batch_size: bool = False  # A GPU backend compiles and tunes on the first batch of each size.
    replayed: Replayed | None = None  # Set in an open loop.
    left_a_queue: bool = False  # It was given up, and the server still has its requests.
    streams: Streams | None = None
    rows: RowsSent | None = None
    gpus: tuple[GpuReading, ...] = ()  # From the server's metrics endpoint.
    command: str = ""  # With which a user can repeat it.
    client_busy: float = 0.0  # This and the next are as in LoadResult.
    worker_busy: float = 0.0

    def without_start(self, start_s: float, cycle_s: float = 0.0) -> "Run":
        """Returns the run without its first rounds of requests.

        All clients start at once, which no real traffic does. Those rounds are chosen by their position in the run, not
        by their figures. A load that repeats after `cycle_s` keeps only whole cycles.
        """
        timeline = self.timeline
        if timeline is None or not self.trend.holds_start or not timeline.requests:
            return self
        if 0 < cycle_s <= timeline.seconds - start_s:
            start_s += (timeline.seconds - start_s) % cycle_s
        return replace(self, timeline=timeline.between(timeline.began + start_s, timeline.ended))

    @property
    def seconds(self) -> float:
        return self.timeline.seconds if self.timeline else self.trend.seconds

    @property
    def lag_ms(self) -> float:
        return self.replayed.lag_ms if self.replayed else 0.0

    @property
    def usual_latency_s(self) -> float:
        """Returns the mean, kept between the median and the upper quartile so that a stall does not move it.

        It is that of the later half, as latency climbs until every client has had its first answer.
        """
        if self.timeline and self.timeline.requests:
            in_order = self.timeline.latencies_ms[np.argsort(self.timeline.answered)]
            later = in_order[len(in_order) // 2 :]
            return float(np.clip(later.mean(), *np.quantile(later, (0.5, 0.75)))) / 1000
        return self.reported.get(MEDIAN, 1000 * self.trend.latency_s) / 1000

    def requests(self, load: Load) -> float:
        return self.timeline.requests if self.timeline else self.trend.throughput / load.batch_size * self.seconds

    def means(self, load: Load) -> dict[str, float]:
        """Returns the reported figures without the start of the load, and with a smoothed throughput."""
        trend = self.trend
        if self.streams and load.concurrency:
            # Requests end in waves, so their count would depend on where the span ends. Little's law does not.
            return {**self.reported, THROUGHPUT: load.concurrency * self.requests(load) / self.streams.client_s}
        if self.timeline:
            counted = self.requests(load) * load.batch_size / self.seconds
            return self._refined(load, counted, float(self.timeline.latencies_ms.mean()) / 1000)
        if trend.is_mean and all(one.latency_s for one in trend.steady) and AVERAGE_LATENCY in self.reported:
            return self._refined(load, trend.throughput, trend.latency_s)
        return {**self.reported, THROUGHPUT: trend.throughput}

    def _refined(self, load: Load, counted: float, latency_s: float) -> dict[str, float]:
        reported, refined = self.reported, {**self.reported, THROUGHPUT: counted}
        for tag in (AVERAGE_LATENCY, QUEUE, RESPONSE_WAIT):
            if reported.get(tag) and AVERAGE_LATENCY in reported:  # The start shortens only the wait in the queue.
                refined[tag] = max(0.0, reported[tag] + latency_s * 1000 - reported[AVERAGE_LATENCY])
        if in_flight := load.concurrency * load.batch_size:
            # A count moves in steps of whole batches, and Little's law does not. The count is off by what was in
            # flight at most, and so bounds it.
            doubt = in_flight / self.seconds
            refined[THROUGHPUT] = min(max(in_flight / latency_s, counted - doubt), counted + doubt)
        return refined


def of_replay(
    replayed: Replayed, load: Load, before: Counters, after: Counters, timed_models: Collection[str] = ()
) -> Run:
    """Returns the run of an open loop. The server's counters are from before and after the whole of it."""
    trend, served = Trend.of(replayed.counted, load.batch_size, holds_start=False), stages.changes(before, after)
    reported = server_times(served, trend.seconds, timed_models)
    return Run(trend, reported, replayed.counted, served, has_new_batch_size(before, after), replayed)


def has_new_batch_size(before: Counters, after: Counters) -> bool:
    return bool(stages.batch_sizes(after) - stages.batch_sizes(before))


def server_times(served: Counters, seconds: float, timed_models: Collection[str]) -> dict[str, float]:
    """Returns a request's mean times on the server. An ensemble's are the sums of its members'."""
    figures: dict[str, float] = defaultdict(float)
    for stage in (one for one in stages.stages_of(served, seconds) if one.model in timed_models):
        figures[QUEUE] += stage.queue_ms
        for part in ("input", "infer", "output"):
            figures[f"perf_server_compute_{part}"] += getattr(stage, f"{part}_ms")
    return dict(figures)
