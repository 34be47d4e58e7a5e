"""From an agent's outcome to the figures that are ranked."""

from tritune.common.metrics import GPU_POWER, PER_GPU, PER_JOULE, THROUGHPUT, combine
from tritune.common.outcome import GpuReading, Outcome, uses_gpu
from tritune.coordinator.search.history import Reading
from tritune.coordinator.search.points import Point


def shown_gpus(outcome: Outcome, always: bool) -> tuple[GpuReading, ...]:
    """A CPU model's GPU readings say nothing about it."""
    return outcome.gpus if always or uses_gpu(outcome.placement) else ()


def reading_of(outcome: Outcome, point: Point, always_gpus: bool) -> Reading:
    if outcome.failure:
        return Reading(failure=outcome.failure)
    gpus = shown_gpus(outcome, always_gpus)
    shared = outcome.host | combine(gpu.metrics for gpu in gpus)
    results = iter(outcome.loads)
    figures = []
    for demand in point.demands:
        own = next(results).metrics | shared if demand.batch_size else {}
        if THROUGHPUT in own and (count := point.variant.gpu_count or len(gpus)):
            own[PER_GPU] = own[THROUGHPUT] / count
        if THROUGHPUT in own and shared.get(GPU_POWER):
            own[PER_JOULE] = own[THROUGHPUT] / (shared[GPU_POWER] * len(gpus))
        figures.append(own)
    return Reading(tuple(figures), any(result.overloaded for result in outcome.loads), None, outcome.stages)
