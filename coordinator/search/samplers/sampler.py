"""The base class of samplers, and helpers for writing one."""

import abc

from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.problem import Problem


class Sampler(abc.ABC):
    """Chooses the points of a search. It holds no results and does no I/O, so one history always gives one proposal."""

    stored_name: str  # It is part of a sweep's scope in the checkpoint, so it must never change.
    description: str  # For --dry-run.

    def __init__(self, problem: Problem) -> None:
        self.problem, self.space, self.goal = problem, problem.space, problem.goal

    @abc.abstractmethod
    def propose(self, history: History, running: Variant | None) -> list[Point]:
        """Returns points of one variant, for a slot on which `running` has been started.

        It is asked again after each reading, and while others are on their way. The search is over when it returns
        none and none is on its way.
        """

    @abc.abstractmethod
    def expected(self, history: History) -> int:
        """Returns the likely number of points in the whole search."""

    def owed(self, history: History) -> list[Point]:
        """Returns the points that the user asked for by name, and that are still to be measured."""
        return []


def count_asked(history: History) -> int:
    """Returns the number of points that the search has asked for."""
    return sum(SEARCH in record.roles for record in history.records.values())


class Unread(Exception):
    """Stops a sampler that retraces its steps at the first reading that it lacks.

    Such a sampler is written as if it measured each point as it went, and is run from its start for each proposal.
    """

    def __init__(self, *points: Point) -> None:
        """The first point is the one that it needs. It is likely to need the others next."""
        self.points = points

    def next_point(self, history: History) -> list[Point]:
        """Returns the first of the points that is not on its way yet, if there is one."""
        return [point for point in self.points if not history.asked(point, SEARCH)][:1]


def read(history: History, point: Point, *likely_next: Point) -> Reading:
    """Returns the search's reading of a point, or raises `Unread`."""
    reading = history.first(point) if history.asked(point, SEARCH) else None
    if reading is None:
        raise Unread(point, *likely_next)
    return reading
