"""What a search strategy is, and what all of them share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tritune.common.points import POISSON, Point, Variant
from tritune.coordinator.ranking.goal import WIDE_MARGIN, Goal, Limit
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.space import Space


@dataclass
class Strategy:
    """Chooses the next points. It holds no results and does no I/O, so one history always gives one proposal."""

    space: Space
    goal: Goal
    careful: bool  # Whether limits must hold with their margin, as confirmation will demand.

    stored_name = ""  # It is part of a sweep's scope in the checkpoint, so it must never change.
    description = ""  # For --dry-run.
    is_exhaustive = False
    finds_loads = False  # It finds its best variant's best load by itself, so no curve can change the answer.
    finds_rates = False  # It looks for each variant's highest rate by itself, the default's too.
    spares_starts = False  # It finishes each variant while it is loaded, and nothing else is worth a start.

    @property
    def is_fixed(self) -> bool:
        """Returns whether its points are the same whatever is read."""
        return False

    @property
    def most_slow_loads(self) -> float:
        """Returns the loads that it plans for where they are slow, the winner's second one included."""
        return math.inf

    def propose(self, history: History, loaded: Variant | None) -> list[Point]:
        """Returns points of one variant for a slot that has `loaded`. With none in flight, none ends the search."""
        raise NotImplementedError

    def expected(self, history: History) -> int:
        """Returns the likely number of points in the whole search."""
        raise NotImplementedError

    def favourites(self, history: History) -> list[Point]:
        """Returns measured points that the strategy believes in, whatever their one reading said."""
        return []

    def margin(self, limit: Limit, figures: Mapping[str, float] | None = None) -> float:
        """Returns the share of a limit that the search leaves to spare."""
        if figures and self.space.entries[0].arrivals == POISSON:
            return limit.random_margin(figures)
        # Tuned settings give many points that are nearly alike, and one of them is always lucky at a limit's edge.
        is_crowded = self.space.is_tuned and limit.margin > 0
        return self.careful * (WIDE_MARGIN if is_crowded else limit.search_margin)

    def merit(self, reading: Reading) -> tuple[float, float]:
        """Returns a key by which better readings are greater: first by how nearly the limits hold, then by score."""
        if reading.failure:
            return (-1e9, 0.0)
        excess = self.goal.excess(reading.figures, self.margin) + reading.overloaded
        return (-excess, self.goal.score(reading.figures))
