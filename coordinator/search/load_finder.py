"""Finds one variant's best load in a few readings, whatever the shape of the load.

Each reading is either too heavy, or not. The best load lies between the lightest that is too heavy and the next below.
The finder first looks for such a pair, and then narrows the gap by interpolation. It keeps no state, so a search, the
baseline and confirmation can each call it with the readings that they trust.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tritune.common.points import Point
from tritune.coordinator.ranking import saturation
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.problem import Problem

_MOST_READINGS, _MOST_FAILURES = 12, 3
_GAIN_FOR_A_DOUBLING = 0.02  # Of the score. More clients that bring less only wait.
_BLIND_STEP, _LONGEST_STEP = 2.0, 3.0  # Factors. The first is for where no limit tells how near the edge is.
_IMPATIENCE = 1.1  # With each further reading on one side of the edge, the shortest step grows by this factor.
_INNER_SHARE = 0.15  # A reading within a gap keeps this far from its ends.
_FROM_OVERLOAD = 0.75  # Of what an overloaded server served, for the next try under a limit on latency.
_LEAST_RELIEF = 0.93  # If halving the load leaves more of the strain than this, the load is not its cause.


@dataclass(frozen=True)
class Sighting:
    """What one reading tells about its load."""

    point: Point
    holds: bool
    reading: Reading
    strain: float = 0.0
    shortfall: float = 0.0
    score: float = -math.inf

    @classmethod
    def of(cls, problem: Problem, point: Point, reading: Reading) -> "Sighting":
        if reading.failure:
            return cls(point, False, reading)
        figures = reading.figures
        facts = problem.strain(figures), problem.shortfall(figures), problem.goal.score(figures)
        return cls(point, problem.holds(reading), reading, *facts)

    @property
    def load(self) -> float:
        return self.point.load

    @property
    def is_steady(self) -> bool:
        """Returns whether its strain tells how near the edge it is."""
        return self.strain > 0 and not self.reading.overloaded


class LoadFinder:
    """Looks at some sightings of one variant, which differ only in their loads."""

    def __init__(self, problem: Problem, sightings: Iterable[Sighting], lightest: float = 0.0) -> None:
        """No load below `lightest` is proposed."""
        self._problem, self._lightest = problem, lightest
        self._seen = sorted(sightings, key=lambda one: one.load)
        self._saturated = saturation.saturation((one.point, one.reading) for one in self._seen)
        self._ceiling = math.inf
        if self._saturated:
            self._ceiling = saturation.ceiling(problem.goal, self._seen[0].point, self._saturated)
        edge = self._edge()
        self._below, self._above = self._seen[:edge], self._seen[edge:]

    @property
    def best(self) -> Sighting | None:
        """Returns the best of the sightings that hold."""
        if not self._problem.wants_load and self._above and self._above[0].holds and self._above[0].shortfall <= 1:
            return self._above[0]
        return self._below[-1] if self._below else None

    @property
    def beyond(self) -> Sighting:
        """Returns the lightest sighting that is too heavy, or else the heaviest."""
        return self._above[0] if self._above else self._below[-1]

    def next_point(self, closely: float = 0.0) -> Point | None:
        """Returns the point to read next, or None if no other load could gain more than the share `closely`."""
        failures = [one.reading.failure for one in self._seen if one.reading.failure]
        is_broken = len(failures) == len(self._seen) >= _MOST_FAILURES or any(
            failure.whole_variant for failure in failures
        )
        if is_broken or len(self._seen) >= _MOST_READINGS:
            return None
        least = self._below[-1].load if self._below else 0.0
        most = self._above[0].load if self._above else math.inf
        wanted: float | None
        if not self._above:
            wanted = self._heavier()
        elif not self._below:
            wanted = self._lighter()
        elif self._may_gain(closely):
            wanted = self._between()
        elif self._problem.wants_load and self._above[0].holds and len(self._below) == 1:
            wanted, least, most = least / _BLIND_STEP, 0.0, least  # Fewer clients may do as well, and wait less.
        else:
            return None
        return self._nearest(wanted, least, most) if wanted else None

    def _edge(self) -> int:
        """Returns the number of sightings, from the lightest on, that are not too heavy."""
        holding = list(itertools.takewhile(lambda one: one.holds and one.load <= self._ceiling, self._seen))
        enough = [one for one in holding if one.shortfall <= 1]
        if enough and not self._problem.wants_load:
            return holding.index(enough[0])
        if self._problem.shape.is_rate or not holding:
            return len(holding)

        def worth(one: Sighting) -> float:
            """Until the floors are kept, only the throughput counts."""
            return (one.score if enough else -math.log(one.shortfall)) - _GAIN_FOR_A_DOUBLING * math.log2(one.load or 1)

        return holding.index(max(enough or holding, key=worth)) + 1

    def _may_gain(self, closely: float) -> bool:
        low, high = self._below[-1], self._above[0]
        if low.shortfall > 1 >= high.shortfall:
            return high.load > (1 + closely) * low.load
        if high.holds and high.load <= self._ceiling:  # The throughput has levelled off.
            return False
        if self._problem.shape.is_rate or high.reading.failure:
            return min(high.load, self._ceiling) > (1 + closely) * low.load
        return high.reading.throughput > (1 + closely) * low.reading.throughput

    def _heavier(self) -> float:
        nearest = self._below[-1]
        if nearest.shortfall > 1 and not self._problem.wants_load:
            step = nearest.shortfall
        elif nearest.is_steady:
            step = self._to_the_edge(nearest, self._below[0]) / nearest.load
        else:
            step = _LONGEST_STEP if self._problem.shape.is_rate or nearest.load == 1 else _BLIND_STEP
        return nearest.load * min(max(step, _IMPATIENCE ** (len(self._below) - 1)), _LONGEST_STEP)

    def _lighter(self) -> float | None:
        """Returns None if no lighter load is likely to do better."""
        nearest, steady = self._above[0], [one for one in self._above if one.is_steady]
        if nearest.holds and nearest.shortfall:
            return nearest.load * nearest.shortfall if not self._reaches_the_floor(nearest) else None
        if nearest.load > self._ceiling and not nearest.is_steady:
            step = self._ceiling * (_FROM_OVERLOAD if nearest.strain else 1.0) / nearest.load
        elif (nearest.holds and nearest.load <= self._ceiling) or not nearest.is_steady:
            step = 1 / _BLIND_STEP
        elif any(one.load >= 2 * nearest.load and nearest.strain > _LEAST_RELIEF * one.strain for one in steady):
            return None
        else:
            step = max(self._to_the_edge(nearest, steady[-1]) / nearest.load, 1 / _LONGEST_STEP)
        return nearest.load * min(step, _IMPATIENCE ** (1 - len(self._above)))

    def _reaches_the_floor(self, one: Sighting) -> bool:
        """Returns whether the next lighter rate is sure to miss a floor, as a rate is its own throughput."""
        lighter = self._problem.space.at_levels(one.point, one.load * one.shortfall, one.load)
        return self._problem.shape.is_rate and not lighter

    def _between(self) -> float:
        low, high = self._below[-1], self._above[0]
        wanted = math.sqrt(low.load * high.load)
        if low.shortfall > 1 and high.holds:
            wanted = low.load * low.shortfall
        elif low.is_steady and high.is_steady and high.strain > 1:
            wanted = self._to_the_edge(low, high)
        elif low.is_steady and self._saturated:  # There the latency has no bound.
            wanted = low.load + (self._saturated - low.load) * (1 - low.strain)
        elif self._saturated:
            wanted = self._ceiling
        inset = (high.load / low.load) ** _INNER_SHARE
        return min(max(wanted, low.load * inset), high.load / inset)

    def _to_the_edge(self, nearest: Sighting, other: Sighting) -> float:
        """Returns the load at which the strain would be 1, on the straight line through two sightings.

        Without a second that slopes the right way, it takes the strain to be in proportion to the load.
        """
        straightened = self._problem.shape.straightened
        if not other.is_steady or (other.strain - nearest.strain) * (other.load - nearest.load) <= 0:
            return nearest.load / nearest.strain
        ours, theirs = straightened(nearest.strain), straightened(other.strain)
        return nearest.load + (other.load - nearest.load) * (straightened(1.0) - ours) / (theirs - ours)

    def _nearest(self, wanted: float, least: float, most: float) -> Point | None:
        """Returns the point nearest to a load, among those strictly between two others."""
        start = self._below[-1] if self._below else self._above[0]
        points = self._problem.space.at_levels(start.point, least, most)
        points = [point for point in points if self._lightest <= point.load <= self._ceiling]
        return min(points, key=lambda point: abs(math.log(point.load / wanted)), default=None)


def follow(
    problem: Problem, starts: Iterable[Point], read: Callable[[Point], Reading], closely: float, lightest: float = 0.0
) -> LoadFinder:
    """Reads the starts, and then what the finder asks for. Returns the finder once it asks for no more."""
    sightings = {point: Sighting.of(problem, point, read(point)) for point in starts}
    while True:
        finder = LoadFinder(problem, sightings.values(), lightest)
        if (point := finder.next_point(closely)) is None:
            return finder
        sightings[point] = Sighting.of(problem, point, read(point))
