"""The variants of an engine that the search has started, each with its readings."""

from dataclasses import dataclass, field

from tritune.common.outcome import Failure
from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.expectation import with_repeats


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


def starts_in(history: History) -> dict[Variant, Start]:
    """Returns the search's points and readings, grouped by variant."""
    starts: dict[Variant, Start] = {}
    for point, record in history.records.items():
        if history.asked(point, SEARCH):
            start = starts.setdefault(point.variant, Start(point.variant))
            start.points.append(point)
            start.readings |= {point: with_repeats(history, point, record.first)} if record.first else {}
    return starts
