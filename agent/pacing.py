"""How long to measure, and what the windows say. Pure arithmetic.

perf_analyzer runs three windows. The first holds the ramp from an empty queue, so figures come from the other two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from tritune.agent.perf_analyzer import Pass
from tritune.agent.telemetry import UTILIZATION_PERIOD_S
from tritune.common.metrics import AVERAGE_LATENCY, QUEUE, THROUGHPUT
from tritune.common.trial import Load

SHORTEST_WINDOW_S = 0.3
_LATENCIES_PER_WINDOW = 1.5
_BATCHES_PER_WINDOW = 6
_REPEAT_REQUESTS = 240  # For a p99 that is more than the largest value.
_REPEAT_WINDOW_S = (0.8, 4.0)
_BATCH_GROWTH = 0.1  # A first guess at the cost of one more item in a batch, as a share of a lone request's.


@dataclass(frozen=True)
class Capacity:
    instances: int
    batch_limit: int

    def in_flight(self, load: Load) -> int:
        """Under a request rate, perf_analyzer's threads bound the queue. Its own 4 could not fill a batch."""
        return load.concurrency or min(512, max(16, 4 * self.instances * self.requests_per_batch(load)))

    def requests_per_batch(self, load: Load) -> int:
        return max(1, self.batch_limit // load.batch_size)

    def guess_latency(self, load: Load, lone_s: float) -> float:
        clients = load.concurrency or min(self.in_flight(load), max(1.0, load.request_rate * lone_s))
        batch = max(1.0, min(self.requests_per_batch(load), clients / self.instances))
        batch_s = lone_s * (1 + _BATCH_GROWTH * (batch * load.batch_size - 1))
        return batch_s * max(1.0, clients / (self.instances * batch))


def window_for(latency_s: float, load: Load, capacity: Capacity, repeat: bool, gpus_count: bool) -> float:
    clients = load.concurrency or min(capacity.in_flight(load), load.request_rate * latency_s) or 1
    batch_period = latency_s * min(1.0, capacity.requests_per_batch(load) / clients)
    if load.request_rate:  # Throughput is counted here, so one request more or less must matter little.
        batch_period = max(batch_period, 3 / load.request_rate)
    # A very slow model gets fewer batches, as its timings vary less.
    batches = min(_BATCHES_PER_WINDOW * batch_period, max(3 * batch_period, 2.0))
    window = max(SHORTEST_WINDOW_S, _LATENCIES_PER_WINDOW * latency_s, batches)
    if repeat:
        for_percentiles = _REPEAT_REQUESTS / 3 * latency_s / clients
        window = max(1.5 * window, _REPEAT_WINDOW_S[0], min(for_percentiles, _REPEAT_WINDOW_S[1]))
    return max(window, 1.2 * UTILIZATION_PERIOD_S) if gpus_count else window


def latency(passes: Sequence[Pass]) -> float:
    return fmean(one.latency_s for one in passes[-2:])


def spread(passes: Sequence[Pass]) -> float:
    """The first window's ramp makes it look fast, so it counts only when it is slow."""
    first, *steady = (one.latency_s for one in passes[-3:])
    return max(*steady, first / 1.1) / max(min(steady), 1e-9) - 1


def steady_metrics(
    metrics: dict[str, float], passes: Sequence[Pass], load: Load, closed_loop: bool
) -> dict[str, float]:
    """perf_analyzer's means without the ramp, and its throughput without the steps of whole batches."""
    steady = passes[-2:]
    counted = fmean(one.throughput for one in steady)
    refined = {**metrics, THROUGHPUT: counted}
    if not all(one.is_mean and one.latency_s for one in steady) or AVERAGE_LATENCY not in metrics:
        return refined
    mean_s = sum(one.latency_s * one.throughput for one in steady) / (2 * counted)
    for tag in (AVERAGE_LATENCY, QUEUE, "perf_client_response_wait"):
        if metrics.get(tag):  # The ramp shortens only the wait in the queue.
            refined[tag] = max(0.0, metrics[tag] + mean_s * 1000 - metrics[AVERAGE_LATENCY])
    if closed_loop:
        # Little's law has no such steps. The count is off by what was in flight at most, and so bounds it.
        in_flight = load.concurrency * load.batch_size
        doubt = in_flight / (passes[-1].ended - passes[-3].ended)
        refined[THROUGHPUT] = min(max(in_flight / mean_s, counted - doubt), counted + doubt)
    return refined


def is_overloaded(passes: Sequence[Pass], load: Load, random_arrivals: bool) -> bool:
    """perf_analyzer exits 0 above capacity, and shows a throughput below the rate."""
    if not load.request_rate:
        return False
    seconds = passes[-1].ended - passes[-3].ended
    asked = load.request_rate * seconds
    served = fmean(one.throughput for one in passes[-2:]) / load.batch_size * seconds
    chance = 2.5 * math.sqrt(asked) if random_arrivals else 0.0
    edges = max(1.0, min(0.5 * load.request_rate * latency(passes), 0.05 * asked))
    first, second, third = (one.latency_s for one in passes[-3:])
    queue_grows = second > 1.25 * first and third > 1.2 * second and served < 0.99 * asked
    return served < 0.98 * asked - chance - edges or (queue_grows and not random_arrivals)
