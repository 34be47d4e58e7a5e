"""Every variant at every load, but for loads past the point where throughput has stopped growing."""

import functools
import itertools
from collections.abc import Sequence

from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search import first_loads, load_finder
from tritune.coordinator.search.expectation import as_expected
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.samplers.sampler import Sampler, Unread, count_asked, read

_PLATEAU_GAIN, _PLATEAU_LOADS = 0.05, 4  # As in Model Analyzer: less than that gain across so many loads.
_USUAL_LOADS = 7


class GridSampler(Sampler):
    """Proposes every point of the grid. Unless it is fixed, a sweep over loads stops at a plateau."""

    stored_name = "Brute"
    description = "every point"

    def __init__(self, problem: Problem, early_exit: bool) -> None:
        super().__init__(problem)
        self.early_exit = early_exit

    @property
    def is_fixed(self) -> bool:
        """Returns whether its points are the same whatever is read."""
        return not (self.early_exit or self.space.searches_loads)

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        untouched = (variant for variant in self._variants if variant not in history.by_variant)
        # The untouched come before the rest only because they are far cheaper to find.
        for variant in itertools.chain([running] if running in self._variants else [], untouched, self._variants):
            if variant and not self._is_pointless(variant, history) and (points := self._next(variant, history)):
                return points
        return []

    def owed(self, history: History) -> list[Point]:
        wanted = (variant for variant in self._variants if not self._is_pointless(variant, history))
        return [point for variant in wanted for point in self._next(variant, history)]

    def expected(self, history: History) -> int:
        if self.is_fixed:
            return self._grid_size
        each = len(self._lines(self.space.default)) * min(_USUAL_LOADS, len(self.space.entries[0].ladder))
        return count_asked(history) + each * sum(variant not in history.by_variant for variant in self._variants)

    @functools.cached_property
    def _variants(self) -> dict[Variant, None]:
        return dict.fromkeys(self.space.variants())

    @functools.cached_property
    def _grid_size(self) -> int:
        return sum(len(line) for variant in self._variants for line in self._lines(variant))

    def _lines(self, variant: Variant) -> list[list[Point]]:
        """Returns a variant's points in lines. Each is a sweep over one model's load, with all else fixed."""
        entries = self.space.entries
        swept = max(range(len(entries)), key=lambda index: (not entries[index].loads_written, index))
        lines: dict[Point, list[Point]] = {}
        for point in self.space.points(variant, (entry.ladder for entry in entries)):
            lines.setdefault(point.with_demand(swept, point.demands[swept].at(1)), []).append(point)
        return list(lines.values())

    def _next(self, variant: Variant, history: History) -> list[Point]:
        points = (point for line in self._lines(variant) for point in self._reach(line, history))
        return [point for point in points if not history.asked(point, SEARCH)]

    def _reach(self, line: list[Point], history: History) -> list[Point]:
        if self.is_fixed:
            return line
        readings: list[Reading] = []
        for point in line:
            reading = history.first(point) if history.asked(point, SEARCH) else None
            if reading is None:
                break
            readings.append(reading)
            if _has_plateau(readings):
                return line[: len(readings)]
        # No plateau can show before the fourth load, so those may run side by side. An overload can.
        at_once = 1 if line[0].demands[0].request_rate else _PLATEAU_LOADS
        return line[: max(at_once, len(readings) + 1)]

    def _is_pointless(self, variant: Variant, history: History) -> bool:
        """Returns whether early exit skips a variant, as the last rise in max batch size brought nothing."""
        if not self.early_exit or not self.space.is_single or variant.is_default or variant in history.by_variant:
            return False
        model_variant = variant.models[0]
        peaks = {}
        for other, points in history.by_variant.items():
            theirs = other.models[0]
            alike = (theirs.settings, theirs.instances, theirs.delay_us, other.gpu_count) == (
                model_variant.settings,
                model_variant.instances,
                model_variant.delay_us,
                variant.gpu_count,
            )
            readings = [history.first(point) for point in points]
            if alike and not other.is_default and theirs.sizes < model_variant.sizes and all(readings):
                peaks[theirs.sizes] = max(reading.throughput for reading in readings if reading)
        ordered = [peaks[size] for size in sorted(peaks)]
        return len(ordered) > 1 and ordered[-1] <= max(ordered[:-1])


class EveryVariantSampler(Sampler):
    """Finds the highest rate of every variant in an open loop, where a grid of rates would be far too fine."""

    stored_name = "OpenLoop"
    description = "an open-loop search of every config"

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        lone, expected = first_loads.lone_reading(self.problem, history), as_expected(history, self.goal)
        lightest = first_loads.lightest(self.problem, lone)
        for variant in sorted(self.space.variants(), key=lambda variant: variant != running):
            try:
                if first := first_loads.first_point(self.problem, variant, lone):
                    load_finder.follow(self.problem, [first], functools.partial(read, expected), 0.0, lightest)
            except Unread as unread:
                if points := unread.next_point(history):
                    return points
        return []

    def expected(self, history: History) -> int:
        return max(_USUAL_LOADS * self.space.count_variants(), count_asked(history) + 1)


def _has_plateau(readings: Sequence[Reading]) -> bool:
    """Returns whether more load is pointless after these readings, which are in the order of their loads."""
    if readings[-1].failure or readings[-1].overloaded:
        return True
    recent = [reading.throughput for reading in readings[-_PLATEAU_LOADS:]]
    return len(recent) == _PLATEAU_LOADS and max(recent) < recent[0] * (1 + _PLATEAU_GAIN)
