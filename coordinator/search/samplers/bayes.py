"""The model-guided search for one model: measure next where the expected gain is greatest."""

import functools

import numpy as np

from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.expectation import as_expected, with_repeats
from tritune.coordinator.search.samplers.sampler import Sampler, count_asked
from tritune.coordinator.search.surrogate.columns import Array
from tritune.coordinator.search.surrogate.forecast import Forecast, Results, forecast
from tritune.coordinator.search.surrogate.shortlist import Candidates, Shortlist

_STOP_GAIN = 0.001
_BAR_DOUBLES_AFTER = 3  # Points. Among thousands of candidates some doubt always remains, so the bar rises.
_USUAL_POINTS = 12  # It begins to rise after so many.
_MOST_POINTS = 48
_COST_EXPONENT = 0.4  # A point's time counts, but less than in proportion: a long one also tells more.
_MOST_FAILURES_AT_START = 8
# Where starts are slow, the search counts them and not points.
_MOST_SLOW_STARTS, _MORE_FOR_AN_AGENT = 8, 2  # The default, six variants and the winner again make eight.
_MORE_WHILE_NONE_PASSES = 5
_MOST_POINTS_ON_A_START = 7
_MOST_CRASHING = 12  # Variants. More than any boundary takes to find.
_START_INSTANCES, _START_BATCH_DOUBLINGS = (1, 4.5), (2, 6)

# Tuned settings get more points, by the number of their values beyond each one's first.
_POINTS_FOR_A_VALUE = 1.9
_MOST_TUNED_POINTS, _VALUES_WITHIN_MOST, _POINTS_FOR_A_FURTHER_VALUE = 40, 14, 2
_MOST_VALUES_TRIED = 8  # Of one setting. A longer list is a range, of which a few tell enough.
# Variants whose outputs differ cannot win, but a few more points go to them, to tell the user what they would gain.
_MOST_DIFFERING, _POINTS_FOR_DIFFERING, _WORTH_TELLING = 8, 3, 0.03


class BayesSampler(Sampler):
    """Bayesian optimisation: proposes the point with the most expected improvement for its cost."""

    stored_name = "Guided"
    description = "a model-guided search"

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        history = as_expected(history, self.goal)
        results, pending = _results(history), sorted(history.waiting(SEARCH))
        room, spent = self._room(history, results, pending)
        may_stay = history.has_slow_starts and running is not None
        if (room <= 0 and not may_stay) or len(history.crashes) >= _MOST_CRASHING:
            return []
        if all(reading.failure for _, reading in results):
            return self._scatter(history, results)
        working = sorted(
            (pair for pair in results if not pair[1].failure),
            key=lambda pair: self.problem.merit(pair[1]),
            reverse=True,
        )
        ranked = [point for point, _ in working]
        untried = self._untried_values(history, ranked[0])
        must_try = room <= (len(untried) if history.has_slow_starts else self._allowance(len(untried)))
        if must_try and not may_stay:
            return untried[:1]
        shortlist = self._candidates.shortlist(history, ranked, running, self._without_good_value(results))
        if not len(shortlist):
            return untried[:1]
        expected = forecast(self.problem, history, results, pending, shortlist.columns)
        if may_stay and running and (points := self._stay(expected, shortlist, ranked, running)):
            return points
        if must_try:
            return untried[:1] if room > 0 else []
        differing = sum(not self.goal.admits_outputs(reading.figures) for _, reading in working)
        wants_differing = (
            0 < differing < self._allowance(_MOST_DIFFERING) and expected.forgone_gain().max() > _WORTH_TELLING
        )
        gain = None if wants_differing and room <= _POINTS_FOR_DIFFERING else self._gain(expected, spent)
        if gain is None and wants_differing and not untried:
            gain = expected.forgone_gain()
        if gain is None:
            return untried[:1]
        return [self._candidates.point(shortlist, int(np.argmax(gain / self._cost(expected, shortlist, running))))]

    def expected(self, history: History) -> int:
        asked = count_asked(history)
        member = self.space.members[0]
        usual = min(self._most_points, round(_USUAL_POINTS + _POINTS_FOR_A_VALUE * self._further_values))
        written = len(member.variants) if member.written else 0
        return self._candidates.count_up_to(max(self._allowance(usual), written, asked + 2))

    @functools.cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self.space)

    @functools.cached_property
    def _further_values(self) -> int:
        return sum(min(len(setting.choices), _MOST_VALUES_TRIED) - 1 for setting in self.space.members[0].settings)

    @property
    def _most_points(self) -> int:
        if not self.space.is_tuned:
            return _MOST_POINTS
        return _MOST_TUNED_POINTS + _POINTS_FOR_A_FURTHER_VALUE * max(0, self._further_values - _VALUES_WITHIN_MOST)

    def _allowance(self, points: int) -> int:
        """Returns a number of points, scaled up for the loads and batch sizes that the user listed.

        Written lists are measured whole on each variant, which multiplies the points but not the choices.
        """
        entry = self.space.entries[0]
        loads, sizes = (
            len(entry.loads) if entry.loads_written else 1,
            len(entry.batch_sizes) if entry.batches_written else 1,
        )
        return points * max(1, (loads * sizes + 1) // 2)

    def _room(self, history: History, results: Results, pending: list[Point]) -> tuple[int, int]:
        """Returns how many more choices the search may make, and how many it has made.

        A choice is a point, or a variant where starts are slow.
        """
        if not history.has_slow_starts:
            return self._allowance(self._most_points) - len(results) - len(pending), len(results)
        variants = {point.variant for point in (*(point for point, _ in results), *pending)} - {self.space.default}
        if self.space.is_tuned:
            room = self._most_points - len(variants)
        else:
            room = self._starts_left(history, results, variants, len(pending))
        most_variants = _MOST_POINTS + self._further_values
        return min(room, most_variants - len(variants)), self._allowance(len(variants))

    def _starts_left(self, history: History, results: Results, variants: set[Variant], in_flight: int) -> int:
        """Returns the slow starts that the search may still spend. A variant that fails does not count."""
        broken = {point.variant for point, one in results if one.failure}
        most = _MOST_SLOW_STARTS - 2 + _MORE_FOR_AN_AGENT * in_flight
        if not any(self.problem.merit(one).passes for _, one in results if not one.failure):
            most += _MORE_WHILE_NONE_PASSES
        # Going back to a variant costs a start too. On a fleet, that is seldom why one is started twice.
        return most - max(len(variants - broken), 0 if in_flight else history.start_count - 1 - len(broken))

    def _stay(self, expected: Forecast, shortlist: Shortlist, ranked: list[Point], running: Variant) -> list[Point]:
        """Returns another point on the running variant, if one may gain. It costs little beside a start."""
        own = sum(point.variant == running for point in ranked)
        # The default's own best load is the baseline's to find.
        if not 0 < own < self._allowance(_MOST_POINTS_ON_A_START) or (running.is_default and len(ranked) == own > 1):
            return []
        gain = expected.gain(with_pending=True) * self._candidates.are_of(shortlist, running)
        return [self._candidates.point(shortlist, int(np.argmax(gain)))] if gain.max() > _STOP_GAIN else []

    def _gain(self, expected: Forecast, measured: int) -> Array | None:
        """Returns what each candidate is expected to gain. None means that the search should stop."""
        beyond_usual = measured / self._allowance(1) - _USUAL_POINTS - _POINTS_FOR_A_VALUE * self._further_values
        if expected.gain().max() < _STOP_GAIN * 2 ** (max(0.0, beyond_usual) / _BAR_DOUBLES_AFTER):
            return None
        # Where the points in flight leave nothing to gain, the likeliest rival is the best use of an agent.
        gain = expected.gain(with_pending=True)
        return gain if gain.any() else expected.gain()

    def _cost(self, expected: Forecast, shortlist: Shortlist, running: Variant | None) -> Array:
        """Returns the relative cost of measuring each candidate.

        A heavy load on a slow variant needs long windows, and another variant needs a start of its own.
        """
        seconds = expected.seconds[: len(shortlist)]
        is_running = self._candidates.are_of(shortlist, running) if running else np.zeros(len(shortlist), bool)
        return np.asarray((seconds + expected.start_s[: len(shortlist)] * ~is_running) ** _COST_EXPONENT)

    def _untried_values(self, history: History, best: Point) -> list[Point]:
        """Returns the best point with one setting changed, for each listed value that has not been tried.

        Every value that the user listed gets at least one point, whatever the forecast thinks of it.
        """
        member, own, points = self.space.members[0], best.variant.models[0], []
        asked = [member.labels(point.variant.models[0]) for point in history.records if history.asked(point, SEARCH)]
        listed = {one.path: one.labels[0] for one in member.settings if member.labels(own)[one.path] not in one.labels}
        for setting in (one for one in member.settings if len(one.choices) <= _MOST_VALUES_TRIED):
            for label in set(setting.labels) - {labels[setting.path] for labels in asked}:
                if model := member.with_labels(own, listed | {setting.path: label}):
                    points.append(Point(best.variant.with_model(0, model), best.demands))
        return sorted(point for point in set(points) if self.space.allows(point))

    def _without_good_value(self, results: Results) -> list[int]:
        """Returns the overlays of which every listed value has failed or differed. They may then stay as they are."""
        member = self.space.members[0]
        tried = [
            (member.labels(point.variant.models[0]), not reading.failure and self.goal.admits_outputs(reading.figures))
            for point, reading in results
        ]
        return [
            index
            for index, setting in enumerate(member.overlays)
            if setting.default.label not in setting.labels
            if {labels[setting.path] for labels, _ in tried} >= set(setting.labels[:_MOST_VALUES_TRIED])
            if not any(is_good and labels[setting.path] in setting.labels for labels, is_good in tried)
        ]

    def _scatter(self, history: History, results: Results) -> list[Point]:
        """Returns a random moderate point while there is no result, or the smallest if all so far have failed."""
        shortlist = self._candidates.at_start(history, np.random.default_rng(len(history.records)))
        if len(results) >= _MOST_FAILURES_AT_START or not len(shortlist):
            return []
        at = shortlist.columns
        if results:
            distance: Array = at.instances * at.max_batch * at.load
        else:
            chance = np.random.default_rng(len(history.pending))
            instances, batch = chance.uniform(*_START_INSTANCES), 2 ** chance.uniform(*_START_BATCH_DOUBLINGS)
            pairs = ((at.instances, instances), (at.largest_batch, batch), (at.load, at.full_load))
            distance = at.delay_ms + sum(np.abs(np.log(have / want)) for have, want in pairs)
        return [self._candidates.point(shortlist, int(np.argmin(distance)))]


def _results(history: History) -> Results:
    firsts = sorted(history.firsts(SEARCH), key=lambda pair: pair[0])
    return [(point, with_repeats(history, point, first)) for point, first in firsts]
