"""What a search has to solve: the points that it may measure, and what makes one reading better than another."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tritune.common.load_shape import LoadShape
from tritune.common.metrics import METRICS, OUTPUT_TAGS, TOKENS_PER_USER
from tritune.coordinator.ranking.goal import Figures, Goal, Limit
from tritune.coordinator.ranking.margin import search_margin
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.space import Space

_OF_A_FAILURE = -1e9


class Merit(NamedTuple):
    """Orders readings, the better ones last: first by how nearly they keep the limits, and then by their score."""

    slack: float  # 0 if all limits are kept with their margins, and below 0 by as much as they are broken.
    score: float

    @property
    def passes(self) -> bool:
        return self.slack == 0


@dataclass(frozen=True)
class Problem:
    """A space of points to search, and the goal by which their readings are judged."""

    space: Space
    goal: Goal
    caution: float = 0.0  # A further share of each limit to leave to spare, once holds have failed.

    @functools.cached_property
    def shape(self) -> LoadShape:
        return self.space.entries[0].shape

    def margin(self, limit: Limit, figures: Mapping[str, float]) -> float:
        """Returns the share of a limit that the search leaves to spare."""
        needed = search_margin(limit, self.shape, figures)
        return needed + self.caution if needed else 0.0

    def merit(self, reading: Reading) -> Merit:
        """Returns the key by which a search orders readings."""
        if reading.failure:
            return Merit(_OF_A_FAILURE, 0.0)
        excess = self.goal.excess(reading.figures, self.margin)
        if reading.overloaded:
            excess += 1
        return Merit(-excess, self.goal.score(reading.figures))

    def strain(self, figures: Figures) -> float:
        """Returns the share that is used of the tightest limit which more load would break, with its margin.

        Above 1 that limit is broken. A limit that is no timing says nothing of how much more load would fit, so it
        counts only then. Without any limit the strain is 0.
        """
        shares = [0.0]
        for entry, limit in self.goal.limits():
            if limit.tag in OUTPUT_TAGS or not (value := figures[entry].get(limit.tag)):
                continue
            spare = self.margin(limit, figures[entry])
            if limit.is_max:
                share = value / max(limit.bound * (1 - spare), 1e-12)
                shares.append(share if METRICS[limit.tag].unit == "ms" or share > 1 else 0.0)
            elif limit.tag == TOKENS_PER_USER:
                shares.append(limit.bound * (1 + spare) / value)
        return max(shares)

    def shortfall(self, figures: Figures) -> float:
        """Returns the factor by which the throughput must grow to keep every floor on it. It is 0 without floors."""
        factors = (
            limit.bound * (1 + self.margin(limit, figures[entry])) / figures[entry][limit.tag]
            for entry, limit in self.goal.limits()
            if limit.is_floor_on_load and figures[entry].get(limit.tag)
        )
        return max(factors, default=0.0)

    def holds(self, reading: Reading) -> bool:
        """Returns whether the server sustained a reading's load: it kept up, and its strain is at most 1."""
        return not reading.failure and not reading.overloaded and self.strain(reading.figures) <= 1

    @functools.cached_property
    def wants_load(self) -> bool:
        """Returns whether a variant's best load is the heaviest that it holds, and not the lightest that will do."""
        if any(METRICS[tag].adds and METRICS[tag].is_timing for _, tag, _ in self.goal.terms()):
            return True
        # Without a floor the lightest rate is no traffic at all.
        return self.shape.is_rate and not any(limit.is_floor_on_load for _, limit in self.goal.limits())
