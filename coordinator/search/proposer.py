"""Proposes what to measure next on one hardware class: search, curves, confirmation, and then side measurements."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tritune.common.points import ASIDE, CURVE, LONE, SEARCH, Point, Proposal, Variant
from tritune.coordinator.ranking.forgone import best_forgone
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import TIE, judge
from tritune.coordinator.search import curves, written
from tritune.coordinator.search.ablation import ablations
from tritune.coordinator.search.brute import GridSearch
from tritune.coordinator.search.confirm import Clock, Confirmation, leading_points
from tritune.coordinator.search.expectation import as_expected, with_outputs
from tritune.coordinator.search.strategy import Strategy

_DEFAULT_BISECTIONS = 2
_NO_HURRY = Clock()


@dataclass
class Proposer:
    strategy: Strategy
    confirmation: Confirmation | None
    top: int = 3
    with_curves: bool = True
    bisections: int = 0
    offline: bool = False
    rivals_get_curves: bool = False
    max_starts: float = math.inf  # Of an engine's server in one run, for any reason.

    def propose(self, history: History, loaded: Variant | None = None, clock: Clock = _NO_HURRY) -> list[Proposal]:
        """Returns what a free slot should measure. Nothing, with nothing in flight, is the end.

        Once the search's time is over, it and the curves are left as they are, and the rest goes to confirmation.
        """
        hurry, first = clock.is_search_over, self.strategy.space.control_point()
        role = LONE if self.strategy.finds_rates else SEARCH
        if first and not self.strategy.is_exhaustive and not history.asked(first, role):
            return [Proposal(first, role)]
        if history.waiting(LONE):
            return []
        view = self._view(history)
        proposals = [] if hurry and history.records else _new(view, self._search(view, loaded), SEARCH)
        is_leaving = loaded and not hurry and not any(one.point.variant == loaded for one in proposals)
        if loaded and is_leaving and (finishing := self._before_unloading(history, view, loaded, clock)):
            return finishing
        if proposals or history.waiting(SEARCH):
            return proposals
        if not hurry and (proposals := _new(view, _worth_a_load(history, self._curves(view, clock), loaded), CURVE)):
            return proposals
        if history.waiting(CURVE) or history.outputs.running:
            return []
        if proposals := self._early_ablation(history, clock):
            return proposals
        if self.confirmation and (proposals := self.confirmation.propose(history, clock, loaded)):
            return proposals
        if history.pending:
            return []
        afterwards = self._afterwards(history, loaded, hurry)
        at_hand = [one for one in afterwards if one.point.variant == loaded]
        return at_hand or self._explanations(history, clock) or afterwards

    def left_out(self, history: History) -> tuple[list[Point], bool]:
        """Returns the written points that a search which was cut short lacks, and whether it wanted others too."""
        view = self._view(history)
        if isinstance(self.strategy, GridSearch):
            return self.strategy.unmeasured(view), False
        return written.unmeasured(self.strategy.space, view), bool(self.strategy.propose(view, None))

    def _view(self, history: History) -> History:
        """A grid is measured as it stands, whatever its readings say."""
        return (with_outputs if self.strategy.is_exhaustive else as_expected)(history, self.strategy.goal)

    def expected(self, history: History) -> tuple[int, int]:
        """Returns the likely numbers of first readings and of repeats in the whole sweep."""
        finalists = min(self.top + 1, self.strategy.space.count_variants())
        curves = 1 if self.strategy.finds_rates else 2 if self._curves_can_wait else finalists
        extra = 3 * curves if self._draws_curves else self.bisections
        space = self.strategy.space
        settings = sum(len(member.settings) for member in space.members) * (not space.is_one_engine)
        each = math.prod(
            len(entry.loads) * len(entry.batch_sizes) * max(1, len(entry.lengths)) for entry in space.entries
        )
        counts = self.confirmation.repeats if self.confirmation else None
        repeats = (finalists - 1) * counts.rival + counts.winner if counts else 0
        return min(self.strategy.expected(history) + extra + settings, each * space.count_variants()), repeats

    @property
    def _draws_curves(self) -> bool:
        entries = self.strategy.space.entries
        open_ended = any(not entry.loads_written or not entry.batches_written for entry in entries)
        return self.with_curves and open_ended and not self.strategy.is_exhaustive

    @property
    def _curves_can_wait(self) -> bool:
        """Returns whether only the winner gets a curve, once it is known and still loaded."""
        return self.strategy.finds_loads and not (self.offline or self.rivals_get_curves)

    def _search(self, history: History, loaded: Variant | None) -> list[Point]:
        strategy, space = self.strategy, self.strategy.space
        if strategy.is_exhaustive:
            return strategy.propose(history, loaded)
        asked = {point.variant: point for point in sorted(history.records) if history.asked(point, SEARCH)}
        for variant in sorted(asked, key=lambda variant: variant != loaded) if space.is_single else ():
            if points := written.lists_at(space, history, asked[variant]):
                return points
        if points := strategy.propose(history, loaded):
            return points
        leaders = list(leading_points(strategy, history, SEARCH).values())
        best = next(iter(leaders), space.first_point())
        if best is None or (not leaders and history.pending):
            return []
        if points := written.untried_config(space, history, best):
            return points
        # A pipeline has too many variants to give each the whole lists, so its best and its default get them.
        finals = [best, *(point for point in leaders if point.variant.is_default)] if not history.pending else []
        return next(filter(None, (written.lists_at(space, history, point) for point in finals)), [])

    def _before_unloading(self, history: History, view: History, loaded: Variant, clock: Clock) -> list[Proposal]:
        """Returns what the loaded variant will need in any case, or is likely to where loads are slow."""
        is_slow = history.has_slow_loads
        is_walk = self.strategy.finds_rates and not self.strategy.spares_starts
        if is_walk or not (is_slow or (loaded.is_default and math.isinf(clock.seconds_left))):
            return []
        own = _new(view, (point for point in self._curves(view, clock) if point.variant == loaded), CURVE)
        if own or not (is_slow and self.confirmation) or history.outputs.running:
            return own
        return self.confirmation.while_loaded(history, loaded)

    def _curves(self, history: History, clock: Clock) -> list[Point]:
        strategy = self.strategy
        if not self._draws_curves and not self.bisections:
            return []
        leaders = leading_points(strategy, history, SEARCH)
        best = list(leaders.values())[: self.top]
        # Such a search has the default's best load already, and only the winner gets a curve.
        if strategy.finds_rates or strategy.spares_starts:
            return []
        if not self._draws_curves:
            safe = (one for one in best if one.variant not in history.crashes)
            return [point for one in safe for point in curves.bisect(strategy, history, one, self.bisections)]
        if self._curves_can_wait:  # A time budget may leave nothing for later.
            best = best[: not math.isinf(clock.seconds_left)]
        points = [point for one in best for point in curves.curve(strategy.space, history, one, self.offline)]
        ladder = curves.default_ladder(strategy, history)
        rungs = [(strategy.merit(reading), point) for point in ladder if (reading := history.first(point))]
        if rungs and len(rungs) == len(ladder):
            points += curves.bisect(strategy, history, max(rungs)[1], _DEFAULT_BISECTIONS)
            points += curves.curve(strategy.space, history, max(rungs)[1], True) if self.offline else []
        return [point for point in [*ladder, *points] if not history.asked(point, SEARCH)]

    def _early_ablation(self, history: History, clock: Clock) -> list[Proposal]:
        """Confirmation may use up a time budget, so the settings are weighed first, in time that it can spare."""
        is_wanted = self.strategy.space.is_tuned and not self.strategy.space.is_one_engine
        if not self.confirmation or math.isinf(clock.seconds_left) or not is_wanted:
            return []
        verdict = judge(history, self.strategy.goal)
        if not verdict.winner or clock.seconds_left <= self.confirmation.reserve_s(verdict, clock) + 2 * clock.repeat_s:
            return []
        return ablations(self.strategy, history, verdict.winner.point, most_rounds=1)[:1]

    def _explanations(self, history: History, clock: Clock) -> list[Proposal]:
        """Returns what shows the gain of a variant whose outputs differ, and the worth of each setting."""
        strategy = self.strategy
        if strategy.space.is_one_engine:  # Each would cost a start.
            return []
        if clock.seconds_left <= 2 * clock.repeat_s or not (strategy.space.is_tuned or history.outputs.any_differs):
            return []
        winner, forgone = judge(history, strategy.goal).winner, best_forgone(history, strategy.goal)
        proposals = []
        if self.confirmation and forgone and (winner is None or forgone.score > winner.score + TIE):
            proposals = self.confirmation.repeat_once_more(history, forgone.point)
        if winner and not proposals:
            proposals = ablations(strategy, history, winner.point)
        return proposals if math.isinf(clock.seconds_left) else proposals[:1]

    def _afterwards(self, history: History, loaded: Variant | None, hurry: bool) -> list[Proposal]:
        space = self.strategy.space
        verdict = judge(history, self.strategy.goal)
        tops = [rows[0].point for rows in list(verdict.by_variant.values())[: self.top]]
        if self.confirmation and (winner := self.confirmation.confirmed(history, verdict)):
            tops = [winner.point, *(point for point in tops if point.variant != winner.point.variant)][: self.top]
        tops = [point for point in tops if point.variant not in history.crashes]
        if not tops or hurry:
            return []
        shown = [*tops, *([verdict.default.point] if verdict.default else [])]
        if self.strategy.is_exhaustive:
            shown = [point for point, _ in history.firsts(SEARCH)]
        asides = [*curves.alone(tops[0]), *curves.other_lengths(space, shown)]
        # Confirmation may have raised a variant that had no curve yet.
        bare = [point for point in tops if self._draws_curves and len(history.by_variant[point.variant]) < 3]
        if self.strategy.finds_rates or self._curves_can_wait:  # The winner's curve is the chart on page one.
            bare = tops[: self._draws_curves]
        over_batches = self.offline and not self.strategy.finds_rates
        late = [point for one in bare for point in curves.curve(space, history, one, over_batches)]
        if self._curves_can_wait and self.strategy.goal.wants_only_capacity:  # The search found that more only waits.
            late = [point for point in late if point.load < tops[0].load]
        return [*_new(history, _worth_a_load(history, late, loaded), CURVE), *_new(history, asides, ASIDE)]


def _new(history: History, points: Iterable[Point], role: str) -> list[Proposal]:
    return [Proposal(point, role) for point in dict.fromkeys(points) if not history.asked(point, role)]


def _worth_a_load(history: History, points: list[Point], loaded: Variant | None) -> list[Point]:
    """A curve decides nothing, so it is not worth a slow load. The default's does, as gains are stated against it."""
    if not history.has_slow_loads:
        return points
    return [point for point in points if point.variant == loaded or point.variant.is_default]
