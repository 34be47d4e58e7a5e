"""The loads at which a search for a variant's best load begins, and below which it gives up."""

import math

from tritune.common.metrics import AVERAGE_LATENCY, GOODPUT, THROUGHPUT
from tritune.common.points import Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.problem import Problem

_FIRST_CLIENTS = 32
_FIRST_RATE = 16.0  # Where nothing is known of the model's speed.
# As shares of what one client gets through. Below the second, a reading would take minutes.
_FIRST_UTILISATION, _LEAST_UTILISATION = 0.6, 0.03
_ABOVE_A_FLOOR = 1.07  # The nearest rate to this keeps a floor with its margin.


def lone_reading(problem: Problem, history: History) -> Reading:
    """Returns the default's reading at the control point, or an empty one if there is none."""
    control = problem.space.control_point()
    reading = history.first(control) if control else None
    return reading if reading and not reading.failure else Reading()


def first_point(problem: Problem, variant: Variant, lone: Reading) -> Point | None:
    """Returns a variant at the load to try first."""
    entries = problem.space.entries
    floors = {index: one.bound for index, one in problem.goal.limits() if one.tag in (THROUGHPUT, GOODPUT)}
    rates = [_FIRST_UTILISATION * rate for rate in _lone_rates(problem, lone)] or [_FIRST_RATE] * len(entries)
    if not problem.wants_load and len(floors) == len(entries):
        rates = [_ABOVE_A_FLOOR * floors[index] / entry.batch_sizes[0] for index, entry in enumerate(entries)]
    elif all(entry.share for entry in entries):
        factor = min(rate / entry.share for rate, entry in zip(rates, entries, strict=True))
        rates = [factor * entry.share for entry in entries]
    loads = ([one.nearest(rate if one.is_rate else _FIRST_CLIENTS)] for one, rate in zip(entries, rates, strict=True))
    return next(iter(problem.space.points(variant, loads)), None)


def lightest(problem: Problem, lone: Reading) -> float:
    """Returns the lightest load that is worth a reading."""
    # A log's bursts may be far above its rate, and a rate that the user listed is wanted in any case.
    if not problem.shape.is_open_loop or any(one.log_rate or one.loads_written for one in problem.space.entries):
        return 0.0
    return _LEAST_UTILISATION * sum(_lone_rates(problem, lone))


def _lone_rates(problem: Problem, lone: Reading) -> list[float]:
    """Returns the requests a second that each model would get through for one client that never pauses."""
    control = problem.space.control_point()
    if not (control and lone.figures):
        return []
    return [
        max(own[THROUGHPUT] / demand.batch_size, 1000 / (own.get(AVERAGE_LATENCY) or math.inf))
        for own, demand in zip(lone.figures, control.demands, strict=True)
    ]
