"""A lighter load for a point that would win, had it kept its limits."""

from tritune.common.points import CONFIRM, Proposal
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.strategy import Strategy

# As shares of the load. The least step must move the tail by more than its noise.
_LEAST_STEP, _GREATEST_STEP = 0.93, 0.7
_MOST_STEPS = 8


def lighter_load(strategy: Strategy, history: History, row: Estimate) -> list[Proposal]:
    space, point = strategy.space, row.point
    if sum(CONFIRM in record.roles for record in history.records.values()) >= _MOST_STEPS:
        return []
    pairs = zip(row.expected, row.intervals, strict=True)
    worst = [{tag: max(value, *ends.get(tag, (0, 0))) for tag, value in figures.items()} for figures, ends in pairs]
    rooms = [
        _LEAST_STEP if entry.is_rate else strategy.goal.latency_headroom(worst, index)
        for index, entry in enumerate(space.entries)
    ]
    tightest = min((room for room in rooms if room is not None), default=None)
    for index, (entry, demand, room) in enumerate(zip(space.entries, row.point.demands, rooms, strict=True)):
        lighter = [x for x in entry.loads if x < demand.load and space.allows(point.with_demand(index, demand.at(x)))]
        if room is not None and (room < 1 or room == tightest) and lighter:
            most = demand.load * min(max(room, _GREATEST_STEP), _LEAST_STEP)
            point = point.with_demand(index, demand.at(max([x for x in lighter if x <= most], default=lighter[0])))
    return [] if history.knows(point) else [Proposal(point, CONFIRM)]
