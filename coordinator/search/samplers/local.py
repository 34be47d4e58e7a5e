"""The local search: find one variant's best load, then a neighbour that does better there, and so on.

It serves pipelines, models that share a GPU, and request rates. A neighbour costs one reading, with the very same load.
"""

import functools
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from tritune.common.points import Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.verdict import TIE
from tritune.coordinator.search import first_loads, load_finder
from tritune.coordinator.search.expectation import as_expected
from tritune.coordinator.search.load_finder import LoadFinder
from tritune.coordinator.search.problem import Merit, Problem
from tritune.coordinator.search.samplers.neighbours import Neighbours, values_to_try
from tritune.coordinator.search.samplers.sampler import Sampler, Unread, count_asked, read

_ROUGHLY, _CLOSELY = 0.1, 0.02  # How near to a variant's best load to come: on the way, and at the end.
_CLEAR_GAIN = 0.025  # Of the score. Less may be noise.
_CLEARLY_LESS = 0.95  # As a factor.
_VARIANTS_PER_MODEL, _VARIANTS_PER_VALUE = 14, 2
_LOOK_AHEAD = 6  # Idle agents try the next neighbours, in case the first brings nothing.


class LocalSampler(Sampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.shape.is_open_loop:
            self.stored_name, self.description = "OpenLoop", "an open-loop search"
        elif problem.space.is_single:
            self.stored_name, self.description = "Guided", "a search over request rates"
        else:
            self.stored_name, self.description = "Climb", "a search that relieves the limiting model"

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        try:
            _Walk(self.problem, as_expected(history, self.goal), self._most_variants).run()
        except Unread as unread:
            return unread.next_point(history)
        return []

    def expected(self, history: History) -> int:
        return max(min(self._most_variants, self.space.count_variants()) + 5, count_asked(history) + 1)

    @functools.cached_property
    def _most_variants(self) -> int:
        members = self.space.members
        values = sum(len(values_to_try(setting)) for member in members for setting in member.settings)
        written = sum(len(one.variants) for one in members if one.written)
        automatic = sum(_VARIANTS_PER_MODEL for one in members if one.is_automatic)
        return (
            max(written + automatic, 1)
            + _VARIANTS_PER_VALUE * values
            + len(self.space.gpu_counts)
            + len(self.space.entries)
        )


class _Place(NamedTuple):
    """Where the walk stands."""

    best: Point | None  # A variant at its best load, if it holds any.
    probe: Point  # The same variant at the load at which its neighbours are compared with it.
    merit: Merit


class _Walk:
    def __init__(self, problem: Problem, history: History, most_variants: int) -> None:
        self._problem, self._history, self._most_variants = problem, history, most_variants
        self._lone = first_loads.lone_reading(problem, history)
        self._neighbours = Neighbours(problem)
        self._tried: set[tuple[Point, tuple[float, ...]]] = set()

    def run(self) -> None:
        space = self._problem.space
        if (default := first_loads.first_point(self._problem, space.default, self._lone)) is None:
            return
        batched = (one for one in self._neighbours.starts(default) if space.allows(one) and self._works(one))
        start = next(batched, default)
        lightest = first_loads.lightest(self._problem, self._lone)
        # Readings at low rates take long and tell little, so other variants are tried before any is taken.
        at_first = start.load if self._problem.shape.is_rate and self._problem.wants_load else lightest
        place = self._climb(self._place([start], at_first), at_first)
        if place.best is None and at_first > lightest:
            place = self._climb(self._place([place.probe], lightest), lightest)
        if place.best:
            self._find_load(dict.fromkeys([place.best, place.probe]), _CLOSELY, lightest)

    def _climb(self, place: _Place, lightest: float) -> _Place:
        """Goes round the groups of neighbours, until a whole round has brought nothing."""
        groups, fruitless = deque(self._neighbours.groups()), 0
        while fruitless < len(groups):
            better = self._first_better(place, groups[0](place.probe, self._read(place.probe)), lightest)
            if better:
                place, fruitless = better, 0
            else:
                groups.rotate(-1)
                fruitless += 1
        return place

    def _first_better(self, place: _Place, neighbours: Iterable[Point], lightest: float) -> _Place | None:
        allowed = (one for one in dict.fromkeys(neighbours) if self._problem.space.allows(one))
        untried = [one for one in allowed if _identity(one) not in self._tried]
        for index, neighbour in enumerate(untried):
            if len(self._tried) >= self._most_variants:
                break
            self._read(*untried[index : index + _LOOK_AHEAD])
            self._tried.add(_identity(neighbour))
            if self._is_better(neighbour, place.probe):
                found = self._place(self._starts_of(neighbour, place), lightest)
                # Loads are found only roughly here, so an equal one does not speak against a neighbour.
                if found.merit >= (place.merit.slack, place.merit.score - TIE):
                    return found
        return None

    def _starts_of(self, neighbour: Point, place: _Place) -> list[Point]:
        """Where no limit stops the load, a neighbour may need no more than before, and heavy loads are slow to read."""
        if place.best and neighbour.demands == place.probe.demands and self._problem.holds(self._read(place.probe)):
            return list(dict.fromkeys([neighbour, Point(neighbour.variant, place.best.demands)]))
        return [neighbour]

    def _place(self, starts: list[Point], lightest: float) -> _Place:
        self._tried.add(_identity(starts[0]))
        finder = self._find_load(starts, _ROUGHLY, lightest)
        best, probe = finder.best, finder.beyond
        if best and probe.reading.failure:
            probe = best
        return _Place(best.point if best else None, probe.point, self._problem.merit((best or probe).reading))

    def _find_load(self, starts: Iterable[Point], closely: float, lightest: float) -> LoadFinder:
        return load_finder.follow(self._problem, starts, self._read, closely, lightest)

    def _is_better(self, neighbour: Point, own: Point) -> bool:
        problem, before, after = self._problem, self._read(own), self._read(neighbour)
        if not (self._works(own) and self._works(neighbour)):
            return self._works(neighbour)
        was_behind, is_behind = _falls_behind(own, before), _falls_behind(neighbour, after)
        if was_behind or is_behind:
            serves_more = after.throughput > before.throughput * (1 + 2 * _CLEAR_GAIN)
            return was_behind and (serves_more or (problem.holds(after) and not is_behind))
        if not problem.holds(before):
            return problem.strain(after.figures) < _CLEARLY_LESS * problem.strain(before.figures)
        old, new = problem.merit(before), problem.merit(after)
        if not (old.passes and new.passes):
            return new.passes or new.slack > old.slack + _CLEAR_GAIN
        # At the highest rate that may be measured, all that is left to gain is to need less.
        needs_less = problem.shape.is_rate and problem.goal.wants_most_requests and neighbour.needs < own.needs
        # Where two members limit a pipeline alike, a setting that speeds up one shows only in its busy time.
        works_less = _settings(neighbour) != _settings(own) and _work(after) < _CLEARLY_LESS**2 * _work(before)
        return new.score > old.score + (-TIE if needs_less or works_less else _CLEAR_GAIN)

    def _works(self, point: Point) -> bool:
        reading = self._read(point)
        return not reading.failure and self._problem.goal.admits_outputs(reading.figures)

    def _read(self, point: Point, *likely_next: Point) -> Reading:
        return read(self._history, point, *likely_next)


def _falls_behind(point: Point, reading: Reading) -> bool:
    """Returns whether a rate was not served. Where requests take long, a short reading may not prove an overload."""
    offered = sum(demand.request_rate * demand.batch_size for demand in point.demands)
    return reading.overloaded or reading.throughput < _CLEARLY_LESS * offered


def _settings(point: Point) -> list[object]:
    return [model.settings for model in point.variant.models]


def _work(reading: Reading) -> float:
    """Returns the seconds for which the models are busy with each request."""
    return sum(stage.busy_instances for stage in reading.stages) / reading.throughput


def _identity(point: Point) -> tuple[Point, tuple[float, ...]]:
    """Returns a key that is equal for points which differ only by the level of all their loads."""
    return point.line, tuple(round(demand.load / (point.load or 1), 1) for demand in point.demands)
