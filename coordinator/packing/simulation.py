"""Simulates models that share one device, batch by batch.

Each instance takes the requests that wait, up to its batch limit. The device then serves the batches of all models in
the order in which they are ready, and never interrupts one.
"""

import bisect
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritune.common.metrics import AVERAGE_LATENCY, LATENCY, QUEUE
from tritune.coordinator.packing.groups import Config
from tritune.coordinator.packing.timings import Timings

Seconds = NDArray[np.float64]
_PERCENTILES = (50, 90, 95, 99)
_FEWEST_REQUESTS = 1000  # A model with fewer has its percentiles filled out with imagined requests.


class Tenant(NamedTuple):
    timings: Timings
    config: Config
    arrivals: Seconds  # Ascending.
    slowdown: float = 1.0  # A factor on all its batches' times.


class Served(NamedTuple):
    """What became of one model's requests."""

    figures: dict[str, float]
    device_share: float  # Of the time.
    fullness: float  # The share that it used of what its instances could have served.
    long_batch: int  # The size of its larger batches.


def simulate(tenants: Sequence[Tenant], seconds: float) -> tuple[list[Served], int]:
    """Returns what each tenant's requests met in that time, and how many batches there were."""
    model, size, begin, ready, granted, end = np.array(_batches(tenants)).reshape(-1, 6).T
    moments = (np.arange(_FEWEST_REQUESTS) + 0.5) * seconds / _FEWEST_REQUESTS
    found = []
    for index, (timings, config, arrivals, slowdown) in enumerate(tenants):
        own = np.flatnonzero(model == index)
        own = own[np.argsort(begin[own], kind="stable")]
        sizes = size[own].astype(np.intp)
        latencies = _percentiles(end[own].repeat(sizes) - arrivals)
        if len(arrivals) < _FEWEST_REQUESTS:
            # A rare model's own requests are too few to meet the longest queues of its neighbours.
            ahead = np.searchsorted(ready, moments) - 1
            waits = np.maximum(0.0, end[ahead] - moments) * (ahead >= 0)
            latencies = np.maximum(latencies, _percentiles(waits + slowdown * timings.whole_ms[1] / 1000))
        tags = (AVERAGE_LATENCY, *(f"{LATENCY}_p{percentile}" for percentile in _PERCENTILES))
        figures = dict(zip(tags, (1000 * latencies + timings.round_trip_ms).tolist(), strict=True))
        figures[QUEUE] = 1000 * float((begin[own].repeat(sizes) - arrivals).mean())
        fullness = float((end[own] - begin[own]) @ sizes) / (config.batch * config.instances * seconds)
        long_batch = int(np.sort(sizes)[int(0.98 * len(sizes))])
        found.append(Served(figures, float((end[own] - granted[own]).sum()) / seconds, fullness, long_batch))
    return found, len(model)


def _percentiles(latencies: Seconds) -> Seconds:
    """Returns the mean, and then the percentiles."""
    ranks = [len(latencies) * percentile // 100 for percentile in _PERCENTILES]
    return np.array([latencies.mean(), *np.sort(latencies)[ranks]])


def _batches(tenants: Sequence[Tenant]) -> list[float]:
    """Returns six numbers for each batch, in the device's order.

    They are its model and size, and when it began, was ready for the device, got it, and ended. Planning spends most of
    its time in this loop.
    """
    models = [
        (
            arrivals.tolist(),
            len(arrivals),
            config.batch,
            config.delay_us / 1e6,
            [slowdown * (whole - own) / 1000 for whole, own in zip(timings.whole_ms, timings.device_ms, strict=True)],
            [slowdown * own / 1000 for own in timings.device_ms],
            itertools.cycle(timings.scatter),
        )
        for timings, config, arrivals, slowdown in tenants
    ]
    served, latest = [0] * len(tenants), [0.0] * len(tenants)
    # Each instance has one entry: when its batch is ready, its model, and the batch's size, start and device time.
    instances = [(-1.0, index, 0, 0.0, 0.0) for index, one in enumerate(tenants) for _ in range(one.config.instances)]
    batches: list[float] = []
    free, count_until, replace = 0.0, bisect.bisect_right, heapq.heapreplace
    while instances:
        ready, index, size, begin, device_s = instances[0]
        granted = ready if ready > free else free
        free = granted + device_s
        if size:
            batches += (index, size, begin, ready, granted, free)
        arrivals, count, limit, delay_s, host_times, device_times, scatter = models[index]
        if (first := served[index]) == count:
            heapq.heappop(instances)
            continue
        last = first + limit if first + limit < count else count
        begin = min(arrivals[first] + delay_s, arrivals[last - 1]) if delay_s else arrivals[first]
        if begin < free:
            begin = free
        if begin <= latest[index]:  # A model's batches begin in the order of their requests.
            begin = latest[index] + 1e-9
        served[index] = last = count_until(arrivals, begin, first, last)
        latest[index], size, factor = begin, last - first, next(scatter)
        replace(instances, (begin + factor * host_times[size], index, size, begin, factor * device_times[size]))
    return batches
