"""How long a run must be, and how much of it is the start of the load. Pure arithmetic."""

import math
from dataclasses import dataclass

from tritune.agent.load.trend import THREADS_STARTING_S
from tritune.common.trial import Load, flag_values

SHORTEST_SPAN_S = 0.5
_CONNECTING_S = 0.1
_ROUNDS_TO_SETTLE = 2  # After the first.
LATENCIES_PER_SPAN = 3
_BATCHES_PER_SPAN = 12
_REPEAT_REQUESTS = 160  # For a p99 that is more than the largest value.
_REPEAT_SPAN_S = (1.2, 8.0)
LATENCIES_PER_RUN, LONGEST_RUN_S = 20, 30.0
_STARTS_IN_A_HOLD, _SHORTEST_HOLD_RUN_S, _LATENCIES_FOR_A_PATTERN = 6, 1.6, 12
_BATCH_GROWTH = 0.1  # A first guess at the cost of one more item in a batch, as a share of a lone request's.
# An open loop's span: the requests that it should hold, and its least and most seconds for that.
_OPEN_READING, _OPEN_REPEAT = (120, 1.4, 3.4), (250, 2.4, 6.4)
_LONES_PER_OPEN_SPAN, _FEWEST_ARRIVALS, _LONGEST_OPEN_SPAN_S = 30, 20, 30.0
_SHORTEST_LEAD_IN_S, _LONES_PER_LEAD_IN = 0.25, 8
_DRAIN_S = 0.25


@dataclass(frozen=True)
class Capacity:
    instances: int  # Over all GPUs. In a pipeline, of the member that has the most.
    batch_limit: int
    in_sequence: bool
    lanes: int = 1  # The instances of the member that has the fewest.
    sequence_slots: int = 0  # The sequences that may be open at once. Any more would wait for one of them to end.
    members: int = 1  # The models that do the work, which is 1 unless it is a pipeline.
    has_delay: bool = False  # A batcher waits for further requests.

    def in_flight(self, load: Load) -> int:
        """Returns the most requests that can be in flight at once.

        Under a request rate, perf_analyzer's threads bound the queue, and its default of 4 could not fill a batch.
        """
        return load.concurrency or min(512, max(16, 4 * self.instances * self.requests_per_batch(load)))

    def requests_per_batch(self, load: Load) -> int:
        return max(1, self.batch_limit // load.batch_size)

    def guess_latency(self, load: Load, lone_s: float) -> float:
        clients = load.concurrency or min(self.in_flight(load), max(1.0, load.request_rate * lone_s))
        batch = max(1.0, min(self.requests_per_batch(load), clients / self.instances))
        batch_s = lone_s * (1 + _BATCH_GROWTH * (batch * load.batch_size - 1))
        return batch_s * max(1.0, clients / (self.instances * batch))

    def rounds_s(self, load: Load, latency_s: float) -> float:
        """Returns the time for every client's first answer, and for two more rounds of the instances.

        That is three latencies where nothing waits, and little more than one behind a deep queue.
        """
        at_work = self.instances * self.requests_per_batch(load) / load.concurrency if load.concurrency else 1.0
        return latency_s * (1 + _ROUNDS_TO_SETTLE * min(1.0, at_work))

    def start_s(self, load: Load, latency_s: float) -> float:
        """Returns the seconds that clients which start at once need to connect, and to fall out of step."""
        is_one_queue = load.concurrency and self.instances == self.requests_per_batch(load) == 1 and not load.prompts
        return _CONNECTING_S + (latency_s if is_one_queue else self.rounds_s(load, latency_s))

    def starts_collide(self, load: Load) -> bool:
        """Returns whether the first requests of the clients are slower than later ones.

        All clients start at once, and batches or instances then collide: that first round inflates a short run's p99 by
        a fifth. One plain queue has no such round, and sequences start afresh with each step.
        """
        collides = self.instances > 1 or self.requests_per_batch(load) > 1
        has_own = bool(flag_values(load.flags, "warmup-request-count"))  # perf_analyzer refuses both together.
        return load.concurrency > 1 and collides and not (self.in_sequence or load.prompts or has_own)

    def may_lock_step(self, load: Load) -> bool:
        """Returns whether clients that start together could stay together, in batches that never wait for each other.

        A queue delay keeps them so, and the server then seems up to a quarter faster. That ends as soon as
        a few clients are late, as real ones are. So such clients must start one by one.
        """
        return self.has_delay and self.requests_per_batch(load) > 1 and self.starts_collide(load)


def span_for(latency_s: float, load: Load, capacity: Capacity, repeat: bool) -> float:
    """Returns the seconds that must count."""
    clients = load.concurrency or min(capacity.in_flight(load), load.request_rate * latency_s) or 1
    batch_period = latency_s * min(1.0, capacity.requests_per_batch(load) / clients)
    if load.request_rate:  # Throughput is counted here, so one request more or less must matter little.
        batch_period = max(batch_period, 3 / load.request_rate)
    # A very slow model gets fewer batches, as its timings vary less.
    batches = min(_BATCHES_PER_SPAN * batch_period, max(_BATCHES_PER_SPAN / 2 * batch_period, 4.0))
    span = max(SHORTEST_SPAN_S, capacity.rounds_s(load, latency_s), batches)
    if repeat:
        for_percentiles = max(_REPEAT_SPAN_S[0], _REPEAT_REQUESTS * latency_s / clients)
        span = max(span, min(max(1.5 * span, for_percentiles), _REPEAT_SPAN_S[1]))
    return span


def hold_run_s(hold_s: float, latency_s: float, load: Load, capacity: Capacity) -> float:
    """Returns the longest that one run of a hold should be.

    A long one piles up requests in the load generator's memory. And where several instances form batches,
    clients fall into one of several patterns and keep it. Each start draws anew.
    """
    has_patterns = load.concurrency > 1 and capacity.instances > 1 and capacity.requests_per_batch(load) > 1
    starts = min(_STARTS_IN_A_HOLD, int(hold_s / (_LATENCIES_FOR_A_PATTERN * latency_s))) if has_patterns else 1
    longest_s = max(LONGEST_RUN_S, LATENCIES_PER_RUN * latency_s)
    return min(max(hold_s / max(1, starts), _SHORTEST_HOLD_RUN_S), longest_s)


def open_loop_span(rate: float, lone_s: float, repeat: bool, gpu_lag_s: float = 0.0) -> tuple[float, float]:
    """Returns the seconds of an open loop's lead-in, and those that must count."""
    requests, shortest_s, longest_s = _OPEN_REPEAT if repeat else _OPEN_READING
    for_slow_models = min(max(_LONES_PER_OPEN_SPAN * lone_s, _FEWEST_ARRIVALS / rate), _LONGEST_OPEN_SPAN_S)
    span = max(min(max(requests / rate, shortest_s), longest_s), for_slow_models, LATENCIES_PER_SPAN * lone_s)
    span = max(span, gpu_lag_s)
    lead_in_s = min(lead_in_for(lone_s), span / 3)
    # perf_analyzer looks once a second whether all are answered, so the rest of that second comes free.
    return lead_in_s, math.ceil(lead_in_s + span + _DRAIN_S) - lead_in_s - _DRAIN_S


def lead_in_for(lone_s: float) -> float:
    """Returns the seconds of an open loop in which batches grow to their usual size."""
    return max(_SHORTEST_LEAD_IN_S, _LONES_PER_LEAD_IN * lone_s)


def seconds_under_full_load(seconds: float) -> float:
    """Returns the length of a run in which all clients are at work for that long."""
    return seconds + THREADS_STARTING_S if seconds else 0.0


def ramp_up_s(latency_s: float) -> float:
    """Returns the time after which clients in the background are all at work."""
    return max(SHORTEST_SPAN_S / 2, 1.5 * latency_s)
