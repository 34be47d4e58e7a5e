"""The search for a language-model engine, where a start costs minutes and a reading only seconds.

Each variant that is started gets its own best load. Then the next is chosen by what those before it reached.
"""

from tritune.common.points import Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search import first_loads
from tritune.coordinator.search.engine_model import first_looks
from tritune.coordinator.search.engine_model.next_start import NextStart
from tritune.coordinator.search.engine_model.starts import Start, starts_in
from tritune.coordinator.search.expectation import as_expected
from tritune.coordinator.search.load_finder import LoadFinder, Sighting
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.samplers.sampler import Sampler, count_asked

_KEPT_STARTS = 2  # For the winner's second start, and for a rival's or a last look at the host.
_READINGS_FOR_A_START = 4
_CLOSELY = 0.03  # How near to a variant's best score its load must come.
_FIRST_RATE = 1.5  # Times what one client gets through, as an engine batches.


class EngineSampler(Sampler):
    """Finds the best load of each variant that it starts, and lets `NextStart` choose the next."""

    stored_name = "Engine"
    description = "a search that spares starts"

    def __init__(self, problem: Problem, max_starts: int) -> None:
        super().__init__(problem)
        self._entry, self._most_variants = self.space.entries[0], max_starts - _KEPT_STARTS
        # A variant's speed tells of its neighbours' also where its outputs are not allowed.
        self._timings = Problem(self.space, self.goal.with_any_outputs())
        self.next_start = NextStart(self._timings, self.goal)

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        history = as_expected(history, self.goal)
        starts = starts_in(history)
        best = self._best(starts)
        unfinished = {
            variant: point
            for variant, start in starts.items()
            if not start.is_waiting and (point := self._next_load(history, start, starts))
        }
        if running in unfinished:
            return [unfinished[running]]
        if self.space.default not in starts and (point := self._first_point(history, self.space.default, None)):
            return [point]
        busy = [variant for variant, start in starts.items() if start.is_waiting or variant in unfinished]
        is_quiet = not (history.pending or history.outputs.running)  # Or another slot may have one of them running.
        if unfinished and is_quiet:
            return [next(iter(unfinished.values()))]
        if len(starts) >= self._most_variants:
            return []
        variant = first_looks.next_one(self.problem, starts, busy) or self.next_start.choose(starts, busy)
        return [point] if variant and (point := self._first_point(history, variant, best)) else []

    def expected(self, history: History) -> int:
        each = len(self._entry.loads) if self._entry.loads_written else _READINGS_FOR_A_START
        left = min(self._most_variants, self.space.count_variants()) - len(history.by_variant)
        return count_asked(history) + each * max(0, left) + 1

    def _best(self, starts: dict[Variant, Start]) -> tuple[Point, Reading] | None:
        pairs = (pair for start in starts.values() for pair in start.working.items())
        return max(pairs, key=lambda pair: self.problem.merit(pair[1]), default=None)

    def _first_point(self, history: History, variant: Variant, best: tuple[Point, Reading] | None) -> Point | None:
        """Returns a variant at its first load: the best variant's best one, scaled by their numbers of GPUs."""
        load, lone = self._entry.loads[0], first_loads.lone_reading(self.problem, history)
        if self.space.is_open_loop:
            load = _FIRST_RATE * (lone.throughput or 1.0)
        if best:
            leader, _ = best
            ours, theirs = (self.space.gpus_to_give(one, self.space.gpus) or 1 for one in (variant, leader.variant))
            load = leader.load * ours / theirs
        return next(iter(self.space.points(variant, [[self._entry.nearest(load)]])), None)

    def _next_load(self, history: History, start: Start, starts: dict[Variant, Start]) -> Point | None:
        if self._entry.loads_written:  # Those are all measured on each variant.
            return None
        sightings = [Sighting.of(self._timings, *pair) for pair in start.readings.items()]
        lightest = first_loads.lightest(self.problem, first_loads.lone_reading(self.problem, history))
        point = LoadFinder(self._timings, sightings, lightest).next_point(_CLOSELY)
        return point or first_looks.load_to_compare_at(self.space, start, starts)
