"""What a stage is, and what it is told."""

import abc
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from tritune.common.points import Point, Proposal, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import Verdict, judge
from tritune.coordinator.search.expectation import as_expected, leading_points
from tritune.coordinator.search.problem import Problem


@dataclass(frozen=True)
class Clock:
    """Says what is left of a time budget."""

    is_search_over: bool = False  # The rest of the time is for confirmation.
    seconds_left: float = math.inf
    repeat_s: float = 0.0  # What a repeat has cost so far, with its start.

    @property
    def has_budget(self) -> bool:
        return math.isfinite(self.seconds_left)


@dataclass(frozen=True)
class Context:
    """All that is known when a slot asks for work."""

    problem: Problem
    history: History
    running: Variant | None = None  # On that slot.
    clock: Clock = Clock()

    @functools.cached_property
    def expected(self) -> History:
        """Returns the history as a long run would have it."""
        return as_expected(self.history, self.problem.goal)

    @functools.cached_property
    def verdict(self) -> Verdict:
        return judge(self.history, self.problem.goal)

    @functools.cached_property
    def leaders(self) -> dict[Variant, Point]:
        """Returns each variant's best point by its first reading, best first."""
        return leading_points(self.problem, self.expected)

    def unasked(self, points: Iterable[Point], role: str) -> list[Proposal]:
        """Returns proposals for those of the points that have not been asked for in that role."""
        return [Proposal(point, role) for point in dict.fromkeys(points) if not self.history.asked(point, role)]


class Stage(abc.ABC):
    """Asks for one kind of measurement. Like a sampler, it holds no results."""

    @abc.abstractmethod
    def propose(self, context: Context) -> list[Proposal]:
        """Returns what to measure next. Later stages get their turn only while it returns nothing."""

    def is_waiting(self, context: Context) -> bool:
        """Returns whether later stages must wait for readings that are on their way."""
        return False

    def before_stop(self, context: Context, running: Variant) -> list[Proposal]:
        """Returns what it will want of the running variant, when an earlier stage is about to stop that."""
        return []

    def expected(self, history: History) -> int:
        """Returns the likely number of first readings that it asks for in the whole sweep."""
        return 0
