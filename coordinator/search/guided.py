"""The model-guided search for one model: measure next where the expected gain is greatest."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking import crashes
from tritune.coordinator.ranking.goal import SMALLEST_VALUE
from tritune.coordinator.ranking.history import History, Reading
from tritune.coordinator.search.queueing import Array, Columns
from tritune.coordinator.search.strategy import Strategy
from tritune.coordinator.search.surrogate import Surrogate, chance_of_working

_STOP_GAIN = 0.001
_BAR_DOUBLES_AFTER = 4
_DELAY_COST = 0.005  # A queue delay hurts at lighter loads than the one measured, so it must earn its place.
_USUAL_POINTS = 15
_FEWEST_POINTS = 12
_EARLY_SLACK = 0.15
_MOST_POINTS = 48
_MOST_CANDIDATES = 1800
_MOST_READINGS = 100
_NEARLY_AS_USEFUL = 0.8
_MOST_FAILURES_AT_START = 8
_MOST_CRASHING = 12  # Variants. More than any boundary takes to find.


@dataclass
class _Outlook:
    """Columns run over the candidates, then the measured points, then those in flight."""

    candidates: NDArray[np.intp]
    measured: list[Point]
    utility: Array
    works: Array
    seconds: Array

    def gain(self, slack: float = 0.0, with_pending: bool = False) -> Array:
        count = len(self.candidates)
        best = (
            self.utility[:, count : None if with_pending else count + len(self.measured)].max(1, keepdims=True) - slack
        )
        return np.asarray(np.maximum(self.utility[:, :count] - best, 0).mean(0) * self.works[:count])


class GuidedSearch(Strategy):
    stored_name = "Guided"
    description = "a model-guided search"

    def propose(self, history: History, loaded: Variant | None) -> list[Point]:
        results, pending = (
            sorted(history.firsts(SEARCH), key=lambda pair: pair[0]),
            sorted(history.waiting(SEARCH)),
        )
        if len(results) + len(pending) >= self._allowance(_MOST_POINTS) or len(history.crashes) >= _MOST_CRASHING:
            return []
        if all(reading.failure for _, reading in results):
            return self._scatter(history, results)
        outlook = self._outlook(history, results, pending)
        if not len(outlook.candidates):
            return []
        # Among thousands of candidates some doubt always remains, so the bar rises as the search goes on.
        choices = len(results) / self._allowance(1)
        bar = _STOP_GAIN * 2 ** (max(0.0, choices - _FEWEST_POINTS) / _BAR_DOUBLES_AFTER)
        # A few readings can make a wrong theory look sure, so near rivals of the best are tried before stopping.
        slack = _EARLY_SLACK if choices < _FEWEST_POINTS and outlook.gain().max() < bar else 0.0
        if outlook.gain(slack).max() < bar:
            return []
        # Where the points in flight leave nothing to gain, the likeliest rival is the best use of an agent.
        gain = outlook.gain(slack, with_pending=True) + 1e-3 * outlook.gain(_EARLY_SLACK, with_pending=True)
        # A heavy load on a slow variant needs long windows.
        worth = gain / outlook.seconds[: len(gain)] ** 0.4
        points, _, variants = self._candidates
        if loaded in variants:
            on_loaded = self._variant_numbers[outlook.candidates] == variants[loaded]
            worth = np.where(on_loaded, worth / _NEARLY_AS_USEFUL, worth)
        return [points[outlook.candidates[np.argmax(worth)]]]

    def expected(self, history: History) -> int:
        asked = sum(SEARCH in record.roles for record in history.records.values())
        member = self.space.members[0]
        usual = max(self._allowance(_USUAL_POINTS), member.written * len(member.variants))
        return min(len(self._candidates[0]), max(usual, asked + 2))

    def favourites(self, history: History) -> list[Point]:
        results = sorted(history.firsts(SEARCH), key=lambda pair: pair[0])
        if all(reading.failure for _, reading in results):
            return []
        outlook = self._outlook(history, results, [], with_candidates=False)
        # How often each is the best of them: a doubtful point just below a budget often is.
        wins = np.bincount(outlook.utility.argmax(1), minlength=len(outlook.measured)) / len(outlook.utility)
        return [outlook.measured[index] for index in np.argsort(-wins, kind="stable") if wins[index] >= 0.1]

    def _allowance(self, points: int) -> int:
        """Written lists are measured whole on each variant, which multiplies the points but not the choices."""
        entry = self.space.entries[0]
        whole = (len(entry.loads) if entry.loads_written else 1) * (
            len(entry.batch_sizes) if entry.batches_written else 1
        )
        return points * max(1, (whole + 1) // 2)

    @functools.cached_property
    def _candidates(self) -> tuple[list[Point], Columns, dict[Variant, int]]:
        entry = self.space.entries[0]
        variants = {variant: number for number, variant in enumerate(self.space.variants())}
        crowded = len(variants) * len(entry.loads) * len(entry.batch_sizes) > 20 * _MOST_CANDIDATES
        loads = entry.ladder if crowded else entry.loads
        points = [point for variant in variants for point in self.space.points(variant, [loads])]
        return points, Columns.of(self.space, points), variants

    @functools.cached_property
    def _variant_numbers(self) -> NDArray[np.intp]:
        points, _, variants = self._candidates
        return np.array([variants[point.variant] for point in points], np.intp)

    @functools.cached_property
    def _positions(self) -> dict[Point, int]:
        return {point: index for index, point in enumerate(self._candidates[0])}

    def _scatter(self, history: History, results: list[tuple[Point, Reading]]) -> list[Point]:
        """With nothing to learn from yet: moderate points, spread out; after failures, the smallest."""
        points, columns, _ = self._candidates
        open_points = self._open(history)
        if len(results) >= _MOST_FAILURES_AT_START or not len(open_points):
            return []
        at = columns.take(open_points)
        if results:
            distance: Array = at.instances * at.max_batch * at.load
        else:
            chance = np.random.default_rng(len(history.pending))
            instances, batch = chance.uniform(1, 4.5), 2 ** chance.uniform(2, 6)
            load = at.load.min() if self.space.entries[0].is_rate else instances * batch
            pairs = ((at.instances, instances), (at.max_batch, batch), (at.load, load))
            distance = at.delay_ms + sum(np.abs(np.log(have / want)) for have, want in pairs)
        return [points[open_points[np.argmin(distance)]]]

    def _open(self, history: History) -> NDArray[np.intp]:
        _, _, variants = self._candidates
        is_open = np.ones(len(self._positions), bool)
        for point, record in history.records.items():
            if SEARCH in record.roles and point in self._positions:
                is_open[self._positions[point]] = False
                if record.first and record.first.failure and record.first.failure.whole_variant:
                    is_open[self._variant_numbers == variants[point.variant]] = False
        return np.flatnonzero(is_open)

    def _shortlist(self, history: History, seen: list[tuple[Point, Reading]]) -> NDArray[np.intp]:
        """All open points, or else those of the best variants and a share of the rest that changes each time."""
        open_points = self._open(history)
        if len(open_points) <= _MOST_CANDIDATES:
            return open_points
        _, columns, variants = self._candidates
        at = columns.take(open_points)
        ranked = sorted(seen, key=lambda pair: self.merit(pair[1]), reverse=True)
        leaders = list(dict.fromkeys(variants.get(point.variant, -1) for point, _ in ranked))[:6]
        order = np.random.default_rng(len(seen)).random(len(open_points))
        order -= np.isin(self._variant_numbers[open_points], leaders) * 0.9
        if not self.space.entries[0].is_rate:  # A maximum that the load cannot reach changes nothing.
            order += (at.gather >= 2 * at.load) * 0.5 + (at.load > 8 * at.instances * at.gather) * 0.3
        return np.sort(open_points[np.argsort(order)[:_MOST_CANDIDATES]])

    def _outlook(
        self,
        history: History,
        results: list[tuple[Point, Reading]],
        pending: list[Point],
        with_candidates: bool = True,
    ) -> _Outlook:
        seen = [(point, reading) for point, reading in results if not reading.failure]
        if len(seen) > _MOST_READINGS:
            seen = sorted(seen, key=lambda pair: self.merit(pair[1]))[-_MOST_READINGS:]
        measured = [point for point, _ in seen]
        candidates = self._shortlist(history, seen) if with_candidates else np.zeros(0, np.intp)
        at = self._candidates[1].take(candidates).join(Columns.of(self.space, [*measured, *pending]))
        surrogate = Surrogate(self.space, seen, pending, at)
        overloaded = surrogate.overloaded
        overloaded[:, len(candidates) : len(candidates) + len(seen)] = [reading.overloaded for _, reading in seen]

        score, excess = np.zeros(overloaded.shape, np.float32), overloaded.astype(np.float32)
        score -= np.float32(_DELAY_COST) * (at.delay_ms > 0)
        for _, tag, share in self.goal.terms():
            if (draws := surrogate.draws(tag)) is not None:
                score += np.float32(share) * draws
        for _, limit in self.goal.limits():
            if (draws := surrogate.draws(limit.tag)) is not None:
                margin = self.careful * limit.search_margin
                bound = np.log(max(limit.bound * (1 - margin if limit.is_max else 1 + margin), SMALLEST_VALUE))
                excess += np.maximum((draws - np.float32(bound)) * (1 if limit.is_max else -1), 0)
        # Utility is 1 at the best reading that passes. A point that does not pass is below zero.
        reference = max(self.merit(reading) for _, reading in seen)[1]
        reference = reference if np.isfinite(reference) else 0.0
        utility = np.where(excess > 0, -0.3 * excess, np.exp(np.clip(score - np.float32(reference), -3, 1.5)))

        failed = [point for point, reading in results if reading.failure and not reading.failure.worth_retrying]
        works = chance_of_working(Columns.of(self.space, measured), Columns.of(self.space, failed), at)
        if history.crashes:
            # A config must bear the fullest batch that it allows, whatever the load at which it is measured.
            proven = crashes.proven(history)
            safe, crashed = [p for p in measured if p.variant in proven], [p[0] for p in history.crashes.values()]
            good, bad = (Columns.of(self.space, points).saturated() for points in (safe, crashed))
            bears = chance_of_working(good, bad, at.saturated())
            works = works * bears
            for column, point in enumerate(measured, len(candidates)):
                if point.variant not in proven and bears[column] < 0.5:
                    utility[:, column] = 0.0
        seconds = np.maximum(1.0, 3 * np.exp(surrogate.log_latency.mean(0)) / 1000)
        return _Outlook(candidates, measured, utility, works, seconds)
