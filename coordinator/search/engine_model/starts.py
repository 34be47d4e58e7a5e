"""The variants of an engine that the search has started, each with its readings."""

from collections.abc import Collection
from dataclasses import dataclass, field

from tritune.common.metrics import CACHE_HITS
from tritune.common.outcome import Failure
from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.engines.member import Member
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search import start_failures
from tritune.coordinator.search.expectation import with_repeats

_USEFUL_HITS = 0.2  # Of the input tokens.


@dataclass
class Start:
    """Holds what is known of one variant."""

    variant: Variant
    points: list[Point] = field(default_factory=list)  # In the order in which they were asked for.
    readings: dict[Point, Reading] = field(default_factory=dict)

    @property
    def is_waiting(self) -> bool:
        return len(self.readings) < len(self.points)

    @property
    def working(self) -> dict[Point, Reading]:
        """Returns the readings that succeeded, or none if the variant failed as a whole."""
        failures = (one.failure for one in self.readings.values() if one.failure)
        is_broken = any(failure.whole_variant for failure in failures)
        return {} if is_broken else {point: one for point, one in self.readings.items() if not one.failure}

    @property
    def failure(self) -> Failure | None:
        return None if self.working else next((one.failure for one in self.readings.values() if one.failure), None)


def not_worth_a_start(member: Member, goal: Goal, starts: Collection[Start]) -> set[tuple[str, str]]:
    """Returns the path and the label of each value that the server has refused, or that gives up a cache which works.

    A prefix cache costs so little that only one which hardly ever hits can be better off.
    """
    ruled_out = start_failures.refused(member, ((start.variant, start.failure) for start in starts))
    for start in starts:
        sound = (one.figures for one in start.working.values() if goal.admits_outputs(one.figures))
        if any(figures[0].get(CACHE_HITS, 0.0) > _USEFUL_HITS for figures in sound):
            labels = member.labels(start.variant.models[0])
            switches = (one for one in member.overlays if one.is_automatic and one.is_prefix_cache)
            own = (one for one in switches if one.is_for(member.build_of(labels)))
            ruled_out |= {(one.path, label) for one in own for label in one.labels if label != labels[one.path]}
    return ruled_out


def starts_in(history: History) -> dict[Variant, Start]:
    """Returns the search's points and readings, grouped by variant."""
    starts: dict[Variant, Start] = {}
    for point, record in history.records.items():
        if history.asked(point, SEARCH):
            start = starts.setdefault(point.variant, Start(point.variant))
            start.points.append(point)
            start.readings |= {point: with_repeats(history, point, record.first)} if record.first else {}
    return starts
