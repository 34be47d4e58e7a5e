"""The search for a language-model engine, where a start costs minutes and a reading only seconds.

Each variant that is started gets its own best load. Then the next is chosen by what those before it reached.
"""

from dataclasses import dataclass

from tritune.common.metrics import GOODPUT, THROUGHPUT
from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search import (
    best_load,
    rates,
)
from tritune.coordinator.search.next_start import NextStart
from tritune.coordinator.search.starts import Start, starts_in
from tritune.coordinator.search.strategy import Strategy

_KEPT_STARTS = 2  # For the winner's second start, and for a rival's or a last look at the host.
_READINGS_FOR_A_START = 4
_CLOSELY, _ROUGHLY = 0.015, 0.08  # Of the score: for a variant that may win, and for any other.
_MAY_WIN, _FAR_BEHIND = 0.05, 0.35
_FIRST_RATE, _LOWEST_RATE = 1.5, 0.05  # Times what one client gets through.


class _LacksReading(Exception):
    def __init__(self, point: Point) -> None:
        self.point = point


@dataclass
class EngineSearch(Strategy):
    max_starts: int = 15
    is_hurried: bool = False  # It has a time budget.

    stored_name = "Engine"
    description = "a search that spares starts"
    finds_loads = spares_starts = True

    def __post_init__(self) -> None:
        self.finds_rates = self.space.is_open_loop
        self._entry = self.space.entries[0]
        # A variant's speed tells of its neighbours' also where its outputs are not allowed.
        self._timings = Strategy(self.space, self.goal.with_any_outputs(), self.careful)
        self._next_start = NextStart(self._timings, self.goal)

    def propose(self, history: History, loaded: Variant | None) -> list[Point]:
        starts = starts_in(history)
        best = self._best(starts)
        unfinished = {
            variant: point
            for variant, start in starts.items()
            if not start.is_waiting and (point := self._next_load(history, start, best))
        }
        if loaded in unfinished:
            return [unfinished[loaded]]
        if self.space.default not in starts and (point := self._first_point(history, self.space.default, None)):
            return [point]
        busy = [variant for variant, start in starts.items() if start.is_waiting or variant in unfinished]
        is_quiet = not (history.pending or history.outputs.running)  # Or another slot may have one of them loaded.
        if unfinished and is_quiet:
            return [next(iter(unfinished.values()))]
        variant = self._next_start.choose(starts, busy) if len(starts) < self._most_variants else None
        return [point] if variant and (point := self._first_point(history, variant, best)) else []

    def expected(self, history: History) -> int:
        each = len(self._entry.loads) if self._entry.loads_written else _READINGS_FOR_A_START
        left = min(self._most_variants, self.space.count_variants()) - len(history.by_variant)
        return sum(SEARCH in record.roles for record in history.records.values()) + each * max(0, left) + 1

    @property
    def most_slow_loads(self) -> float:
        return self.max_starts

    @property
    def _most_variants(self) -> int:
        return self.max_starts - _KEPT_STARTS

    def _best(self, starts: dict[Variant, Start]) -> tuple[Point, Reading] | None:
        pairs = (pair for start in starts.values() for pair in start.working.items())
        return max(pairs, key=lambda pair: self.merit(pair[1]), default=None)

    def _first_point(self, history: History, variant: Variant, best: tuple[Point, Reading] | None) -> Point | None:
        """A variant begins where the best one is at its best, with as much more load as it has more GPUs."""
        load = _FIRST_RATE * self._lone_rate(history) if self.finds_rates else self._entry.loads[0]
        if best:
            ours, theirs = (self.space.gpus_to_give(one, self.space.gpus) or 1 for one in (variant, best[0].variant))
            load = best[0].load * ours / theirs
        return next(iter(self.space.points(variant, [[self._entry.nearest(load)]])), None)

    def _lone_rate(self, history: History) -> float:
        control = self.space.control_point()
        lone = history.first(control) if control else None
        return lone.figures[0][THROUGHPUT] if lone and lone.figures else 1.0

    def _next_load(self, history: History, start: Start, best: tuple[Point, Reading] | None) -> Point | None:
        if self._entry.loads_written:  # Those are all measured on each variant.
            return None
        behind = self._behind(start, best)
        if behind > _FAR_BEHIND:
            return None
        closely, first = _CLOSELY if behind < _MAY_WIN else _ROUGHLY, start.points[0]
        if not self.finds_rates:
            seen = sorted(((point.load, one) for point, one in start.readings.items()), key=lambda pair: pair[0])
            load = best_load.next_load(self._timings, seen, closely)
            return None if load is None else first.with_demand(0, first.demands[0].at(load))

        # Low rates take long to read. So in a hurry, the variants that may need none of them come first.
        can_wait = self.is_hurried and len(history.by_variant) < min(self._most_variants, self.space.count_variants())
        has_held = any(rates.holds(self._timings, one) for one in start.working.values())
        if can_wait and len(start.readings) > 1 and not has_held:
            return None

        def read(point: Point) -> Reading:
            if point not in start.readings:
                raise _LacksReading(point)
            return start.readings[point]

        try:
            rates.edge(self._timings, first, read, _LOWEST_RATE * self._lone_rate(history), 1 + 2 * closely)
        except _LacksReading as lack:
            return lack.point
        return None

    def _behind(self, start: Start, best: tuple[Point, Reading] | None) -> float:
        """Returns how far a variant's score must at least stay behind. A load that was too much bounds it."""
        if not best or self.merit(best[1])[0] < 0 or start.variant == self.space.default:
            return 0.0
        too_much = [point for point, one in start.working.items() if not rates.holds(self._timings, one)]
        if not (too_much and self.goal.wants_most_requests):
            return 0.0
        edge = min(point.load for point in too_much)
        # Goodput falls beyond a limit, so the bound is what the variant would score if no request were late.
        bounds = (
            {**one.figures[0], GOODPUT: one.throughput} for point, one in start.working.items() if point.load <= edge
        )
        return self.merit(best[1])[1] - max(self.goal.score([figures]) for figures in bounds)
