"""Turns an agent's outcome into the figures that are ranked."""

from msgspec.structs import replace

from tritune.common.metrics import (
    BETWEEN_TOKENS,
    ERROR_RATE,
    GOODPUT,
    GPU_POWER,
    INPUT_THROUGHPUT,
    INPUT_TOKENS,
    PER_GPU,
    PER_JOULE,
    TEXT_THROUGHPUT,
    TEXTS,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
    TOKENS_PER_GPU,
    TOKENS_PER_USER,
    combine,
)
from tritune.common.outcome import GpuReading, LoadResult, Outcome, uses_gpu
from tritune.common.points import Point
from tritune.coordinator.ranking import audit
from tritune.coordinator.ranking.goal import Goal, ModelGoal
from tritune.coordinator.ranking.goodput import share_on_time
from tritune.coordinator.ranking.reading import RARE_ERRORS, Reading

_IDLE = LoadResult("", {})


def shown_gpus(outcome: Outcome, always: bool) -> tuple[GpuReading, ...]:
    """Returns the GPU readings to show. A CPU model's say nothing about it, so it gets none unless `always` is set."""
    return outcome.gpus if always or uses_gpu(outcome.placement) else ()


def reading_of(outcome: Outcome, point: Point, always_gpus: bool, goal: Goal) -> Reading:
    """Returns the audited figures of an outcome."""
    claimed, outcome = outcome, audit.checked(outcome, point)
    if outcome.failure:
        return Reading(failure=outcome.failure, failed_after_s=outcome.seconds, start_s=outcome.load_s)
    gpus = shown_gpus(outcome, always_gpus)
    shared = outcome.host | combine(gpu.metrics for gpu in gpus)
    results = iter(outcome.loads)
    loads = tuple(next(results) if demand.batch_size else _IDLE for demand in point.demands)
    figures = []
    for load, demand, model_goal in zip(loads, point.demands, goal.models, strict=True):
        own = load.metrics | shared if load is not _IDLE else {}
        if THROUGHPUT in own and (on_time := share_on_time(load, model_goal.limits)) is not None:
            own[GOODPUT] = own[THROUGHPUT] / demand.batch_size * on_time
        if THROUGHPUT in own and (count := point.variant.gpu_count or len(gpus)):
            own[PER_GPU] = own[THROUGHPUT] / count
        if THROUGHPUT in own and shared.get(GPU_POWER):
            own[PER_JOULE] = own[THROUGHPUT] / (shared[GPU_POWER] * len(gpus))
        if TOKEN_THROUGHPUT in own:  # A server without a GPU counts as one, so that classes can be compared.
            own[TOKENS_PER_GPU] = own[TOKEN_THROUGHPUT] / (point.variant.gpu_count or len(gpus) or 1)
        if TEXTS in own:
            own[TEXT_THROUGHPUT] = own[THROUGHPUT] * own[TEXTS]
            own |= {INPUT_THROUGHPUT: own[THROUGHPUT] * own[INPUT_TOKENS]} if INPUT_TOKENS in own else {}
        if between_ms := own.get(f"{BETWEEN_TOKENS}_avg"):
            own[TOKENS_PER_USER] = 1000 / between_ms
        if load.attempts:
            own[ERROR_RATE] = load.errors / load.attempts
        figures.append(own)
    overloaded = any(result.overloaded for result in outcome.loads)
    reading = Reading(
        tuple(figures), overloaded, None, outcome.stages, loads, outcome.conditions, outcome.took_full_batch
    )
    return replace(
        reading,
        start_s=outcome.load_s,
        measuring_s=outcome.seconds - outcome.load_s,
        kept_up=_kept_up(claimed, point),
        sustained=_sustained(claimed, outcome, point),
        tolerated_errors=tuple(map(_tolerated_errors, goal.models)),
    )


def _kept_up(outcome: Outcome, point: Point) -> float:
    """Returns the share of the rate that was kept up with, by the model that is furthest behind."""
    pairs = zip(outcome.loads, (demand for demand in point.demands if demand.batch_size), strict=True)
    shares = (load.metrics[THROUGHPUT] / (one.request_rate * one.batch_size) for load, one in pairs if one.request_rate)
    return min(shares, default=1.0)


def _sustained(claimed: Outcome, audited: Outcome, point: Point) -> tuple[float, ...]:
    pairs = zip(claimed.loads, audited.loads, strict=True)
    shares = (1.0 if now is before else now.metrics[THROUGHPUT] / before.metrics[THROUGHPUT] for before, now in pairs)
    return tuple(next(shares) if demand.batch_size else 1.0 for demand in point.demands)


def _tolerated_errors(goal: ModelGoal) -> float:
    return next((limit.bound for limit in goal.limits if limit.tag == ERROR_RATE and limit.is_max), RARE_ERRORS)
