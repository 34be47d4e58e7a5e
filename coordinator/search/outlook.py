"""The history as a search should see it: what each first reading says about a long run."""

from msgspec.structs import replace

from tritune.common import outcome
from tritune.coordinator.search.history import History, Reading
from tritune.coordinator.search.points import SEARCH, Ask
from tritune.coordinator.search.stalls import find_stalls

_CRASH = Reading(
    failure=outcome.Failure(outcome.CRASHED, "This config has crashed.", whole_variant=True, server_died=True)
)


def as_expected(history: History) -> History:
    """Each reading gets its fair share of the stalls, and every point of a config that crashed is a failure."""
    stalls = find_stalls(history)
    if not stalls.count and not history.crashes:
        return history
    view = History()
    view.crashes = history.crashes
    for point, record in history.records.items():
        for repeat, reading in record.readings.items():
            if point.variant in history.crashes:
                reading = _CRASH
            elif reading.loads and len(point.demands) == 1:
                reading = replace(reading, figures=(stalls.expected(point, reading),))
            for role in record.roles or (SEARCH,):
                view.add(Ask(point, role, repeat), reading)
    for point in (point for points in history.crashes.values() for point in points if not history.knows(point)):
        view.add(Ask(point, SEARCH), _CRASH)
    for ask in history.pending.values():
        for role in (ask.role, *history.records[ask.point].roles):
            view.begin(replace(ask, role=role))
    return view
