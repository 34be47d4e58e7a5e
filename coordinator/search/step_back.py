"""Another load for a finalist: lighter if it broke its limits, and in an open loop heavier if it had room to spare."""

import math

from tritune.common.points import CONFIRM, Point, Proposal
from tritune.coordinator.ranking.estimates import Estimate, steady_ceiling
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search import rates
from tritune.coordinator.search.curves import scaled
from tritune.coordinator.search.strategy import Strategy

# As shares of the load. The least step must move the tail by more than its noise.
_LEAST_STEP, _GREATEST_STEP = 0.93, 0.7
_MOST_STEPS = 8
# In an open loop: the latency moves at least twice as fast as the rate near the edge, and rates are 4% apart.
_RATE_PER_STRAIN, _LEAST_OPEN_STEP, _GREATEST_STEP_UP = 0.5, 0.98, 1.4
_WORTH_A_STEP_UP = 1.08


def lighter_load(strategy: Strategy, history: History, row: Estimate, rows: list[Estimate]) -> list[Proposal]:
    space, point = strategy.space, row.point
    if _has_stepped_enough(history):
        return []
    pairs = zip(row.expected, row.own_intervals, strict=True)
    worst = [{tag: max(value, *ends.get(tag, (0, 0))) for tag, value in figures.items()} for figures, ends in pairs]
    rooms = [
        _LEAST_STEP if entry.is_rate else strategy.goal.latency_headroom(worst, index)
        for index, entry in enumerate(space.entries)
    ]
    least_step = _LEAST_STEP
    if point.is_open_loop and not row.overloaded:
        rooms, least_step = [_room_for_rate(strategy, row)] * len(rooms), _LEAST_OPEN_STEP
    tightest = min((room for room in rooms if room is not None), default=None)
    for index, (entry, demand, room) in enumerate(zip(space.entries, row.point.demands, rooms, strict=True)):
        lighter = [x for x in entry.loads if x < demand.load and space.allows(point.with_demand(index, demand.at(x)))]
        if room is not None and (room < 1 or room == tightest) and lighter:
            if point.is_open_loop:  # Its rates are close together, so several in a row may have failed.
                lighter = [
                    x
                    for x in lighter
                    if not _has_fallen_short(strategy, history, point.with_demand(index, demand.at(x)))
                ] or lighter
            most = demand.load * min(max(room, _GREATEST_STEP), least_step)
            if point.is_open_loop:
                most = min(most, demand.load * steady_ceiling(history, rows, row.point) / row.point.load)
            point = point.with_demand(index, demand.at(max([x for x in lighter if x <= most], default=lighter[0])))
    return [] if history.knows(point) else [Proposal(point, CONFIRM)]


def heavier_load(strategy: Strategy, history: History, row: Estimate) -> list[Proposal]:
    """One unlucky reading can end the search for a rate too low. The winner's repeats then show room to spare."""
    factor = _room_for_rate(strategy, row) if strategy.finds_rates and strategy.goal.wants_most_requests else 1.0
    above = [
        one for one in history.by_variant[row.point.variant] if one.line == row.point.line and one.load > row.point.load
    ]
    # A rate that failed by more than one reading's luck ends the climb.
    tested = (one for one in above if any(history.records[one].readings) or history.asked(one, CONFIRM))
    # Two first readings that failed are no luck either.
    short = sorted((one for one in above if _has_fallen_short(strategy, history, one)), key=lambda one: one.load)[1:]
    overloaded = (one for one in above if (first := history.first(one)) and (first.overloaded or first.failure))
    ceiling = min((one.load for one in (*tested, *short, *overloaded)), default=math.inf) / _WORTH_A_STEP_UP
    factor = min(factor, _GREATEST_STEP_UP, ceiling / row.point.load)
    if factor < _WORTH_A_STEP_UP or _has_stepped_enough(history):
        return []
    points = (scaled(strategy.space, row.point, factor * near) for near in (0.98, 0.94, 1.02))
    return [Proposal(one, CONFIRM) for one in points if one.load > row.point.load and not history.knows(one)][:1]


def _room_for_rate(strategy: Strategy, row: Estimate) -> float:
    """Returns the factor by which an open loop's rate should change to just keep its limits."""
    return float((rates.strain(strategy, Reading(row.expected)) or 1.0) ** -_RATE_PER_STRAIN)


def _has_fallen_short(strategy: Strategy, history: History, point: Point) -> bool:
    readings = history.records[point].readings.values() if point in history.records else ()
    return not all(rates.holds(strategy, reading) for reading in readings)


def _has_stepped_enough(history: History) -> bool:
    return sum(CONFIRM in record.roles for record in history.records.values()) >= _MOST_STEPS
