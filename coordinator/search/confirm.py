"""Confirmation: the finalists and the default are measured again, in turns, and then the winner is held."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tritune.common.points import CONFIRM, CURVE, SEARCH, Point, Proposal, Variant
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.hold import Hold
from tritune.coordinator.ranking.verdict import CLEARLY_BETTER, TIE, Verdict, judge
from tritune.coordinator.search import step_back
from tritune.coordinator.search.candidate import Candidates
from tritune.coordinator.search.expectation import as_expected
from tritune.coordinator.search.race import open_finalists, repeats_would_tell, scatter
from tritune.coordinator.search.strategy import Strategy

_WITHIN_REACH = 0.1  # A reading further behind the best than this is no finalist.
_ONE_RATE_STEP = 0.06  # Of the score.
_CALM = 0.01  # Where readings scatter less, a third repeat tells nothing that the hold will not.
_MOST_CHALLENGERS = 8
_MOST_QUOTED = 2  # Points whose outputs differ, and that are repeated even so.


@dataclass(frozen=True)
class Repeats:
    rival: int = 2  # With the first reading, enough for an interval.
    winner: int = 3
    most: int = 7


@dataclass(frozen=True)
class Clock:
    """Says what is left of a time budget."""

    is_search_over: bool = False
    seconds_left: float = math.inf
    repeat_s: float = 0.0  # What a repeat has cost so far, with its load.


def leading_points(strategy: Strategy, history: History, *roles: str) -> dict[Variant, Point]:
    """Returns each variant's best point by its first reading, best first. On a plateau that is the lightest load."""
    readings = ((point, reading) for point, reading in history.firsts(*roles) if not reading.failure)
    ranked = sorted(((strategy.merit(reading), point) for point, reading in readings), reverse=True)
    best: dict[Variant, tuple[tuple[float, float], Point]] = {}
    for merit, point in ranked:
        top, chosen = best.setdefault(point.variant, (merit, point))
        # The further the load falls, the more of a gain may be given up for the shorter wait.
        doublings = math.log2(chosen.load / point.load) if 0 < point.load < chosen.load else 0.0
        if doublings and merit >= (top[0], top[1] - max(1.0, doublings) * TIE / 2):
            best[point.variant] = (top, point)
    return {variant: point for variant, (_, point) in best.items()}


@dataclass
class Confirmation:
    strategy: Strategy
    repeats: Repeats
    hold: Hold
    top: int

    def propose(self, history: History, clock: Clock, loaded: Variant | None) -> list[Proposal]:
        if math.isinf(clock.seconds_left):
            has_spent_loads = history.has_slow_loads and history.loads >= self.strategy.most_slow_loads
            if loaded and has_spent_loads and not history.pending:
                return self._without_a_load(history, clock, loaded)
            return self._in_full(history, clock)
        verdict = judge(history, self.strategy.goal)
        is_open = verdict.winner and not self.confirmed(history, verdict)
        if is_open and clock.seconds_left < self.reserve_s(verdict, clock):
            # Time is short, and one confirmed answer is worth more than a closer comparison.
            proposals = [] if history.pending else self._settle(history, verdict, clock, repeats=1)
            if proposals or history.pending:
                return proposals
        # One at a time, so that the clock is looked at again before each.
        return self._in_full(history, clock)[:1] if clock.seconds_left > clock.repeat_s else []

    def reserve_s(self, verdict: Verdict, clock: Clock) -> float:
        """Returns the time to hold the winner, and another if that one fails."""
        return 2 * self._cost_s(verdict.winner, clock) + 2 * clock.repeat_s

    def confirmed(self, history: History, verdict: Verdict) -> Estimate | None:
        return self._candidates(history, verdict).confirmed

    def passed_over(self, history: History) -> list[Estimate]:
        """Returns points that would take the win from a confirmed one, but that the sweep ended without confirming."""
        verdict = judge(history, self.strategy.goal)
        best = self.confirmed(history, verdict)
        if best is None or best is verdict.winner:
            return []
        rows = (row for row in verdict.rows if row.standing == Standing.SOUND and not self.hold.confirms(row))
        return [row for row in rows if row.sober_score > best.score - TIE or row is verdict.winner]

    def while_loaded(self, history: History, loaded: Variant) -> list[Proposal]:
        """Returns the repeats of a variant that would be a finalist if the search ended now."""
        has_begun = any(any(history.records[point].readings) for point in history.by_variant.get(loaded, ()))
        own = [point for point in self._finalists(as_expected(history, self.strategy.goal)) if point.variant == loaded]
        return [] if has_begun else self._repeats(history, own[:1], self.repeats.rival)

    def repeat_once_more(self, history: History, point: Point) -> list[Proposal]:
        """Returns a repeat of a point that cannot win, but whose figures the report quotes."""
        goal = self.strategy.goal
        begun = (one for one, record in history.records.items() if any(record.readings) and one != point)
        quoted = sum(
            not goal.admits_outputs(history.outputs.annotate(one.variant, [{}] * len(goal.models))) for one in begun
        )
        return self._repeats(history, [point], self.repeats.rival)[:1] if quoted < _MOST_QUOTED else []

    def _without_a_load(self, history: History, clock: Clock, loaded: Variant) -> list[Proposal]:
        """Sees the loaded finalist through, at a lighter load if need be. Only a clearly better one gets a load."""
        verdict, own = judge(history, self.strategy.goal), history.of_variant(loaded)
        rows = verdict.by_variant.get(loaded, [])
        bar = verdict.winner.score - CLEARLY_BETTER if verdict.winner else -math.inf
        if any(row.repeats and row.score > bar for row in rows):
            is_near = any(row.standing == Standing.SOUND and row.score > bar for row in rows)
            if proposals := [one for one in self._in_full(own, clock) if is_near or one.role == CONFIRM]:
                return proposals
        confirmed = self.confirmed(history, verdict)
        return [] if confirmed and confirmed.score > bar else self._in_full(history, clock)

    def _in_full(self, history: History, clock: Clock) -> list[Proposal]:
        begun = [point for point, record in history.records.items() if any(record.readings)]
        has_room = self._room(history) > 0
        view = as_expected(history, self.strategy.goal)
        finalists = [point for point in self._finalists(view) if has_room or point in begun or point.variant.is_default]
        if self._is_thrifty() and not history.pending:  # With any in flight, this is an agent to spare.
            finalists = open_finalists(self.strategy.goal, history, finalists)
        if self._first_repeats(history) < self.repeats.rival:
            if (proposals := self._repeats(history, finalists, 1)) or any(repeat == 1 for _, repeat in history.pending):
                return proposals
            finalists = self._unbeaten(view, finalists)
        if (proposals := self._repeats(history, finalists, self.repeats.rival)) or history.pending:
            return proposals
        verdict = judge(history, self.strategy.goal)
        named = dict.fromkeys(
            row.point for row in (verdict.winner, verdict.leader, *verdict.tied) if row and row.repeats
        )
        if proposals := self._repeats(history, named, self.repeats.rival):
            return proposals
        if has_room and self._has_time_for(verdict.winner, clock) and (proposals := self._challenge(history, verdict)):
            return proposals
        return self._break_tie(history, verdict) or self._settle(
            history, verdict, clock, self._winners_repeats(history)
        )

    def _winners_repeats(self, history: History) -> int:
        if history.has_slow_loads:  # A rival's repeats share one load, and the winner must be seen on a second.
            return self.repeats.rival + 1
        is_calm = self._is_thrifty() and scatter(self.strategy.goal, history) < _CALM
        return self.repeats.rival if is_calm else self.repeats.winner

    def _is_thrifty(self) -> bool:
        """Returns whether repeats go only where they may change the answer. --confirm N gives each finalist N."""
        return self.repeats.most > self.repeats.rival and not self.strategy.finds_rates

    def _first_repeats(self, history: History) -> int:
        """Where the number is ours to choose, the beaten stop after one repeat, unless a second costs another load."""
        return 1 if self.repeats.most > self.repeats.rival and not history.has_slow_loads else self.repeats.rival

    def _finalists(self, view: History) -> list[Point]:
        leaders = leading_points(self.strategy, view, SEARCH, CURVE)
        merits = {point: self.strategy.merit(view.records[point].readings[0]) for point in leaders.values()}
        if not merits:
            return []
        best = max(merits.values())
        by_reading = [p for p, merit in merits.items() if merit >= (best[0], best[1] - _WITHIN_REACH)][: self.top]
        chosen = [*by_reading, *([] if view.has_slow_loads else self.strategy.favourites(view)[:2])]
        return list(dict.fromkeys([*chosen, *(point for variant, point in leaders.items() if variant.is_default)]))

    def _unbeaten(self, view: History, finalists: list[Point]) -> list[Point]:
        """Leaves out those whose first reading and first repeat both lose to one that held in both of its own."""
        merits = {
            point: [self.strategy.merit(view.records[point].readings[repeat]) for repeat in (0, 1)]
            for point in finalists
        }
        best = max(finalists, key=lambda point: (min(merits[point]), -point.load), default=None)
        if best is None or min(merits[best])[0] < 0:
            return finalists

        def loses(point: Point) -> bool:
            # More load on the same variant must gain something. Another variant need only keep up.
            lead = -TIE / 2 if point.variant == best.variant and point.load > best.load else TIE
            return all(own < (0, theirs[1] - lead) for own, theirs in zip(merits[point], merits[best], strict=True))

        return [point for point in finalists if point.variant.is_default or not loses(point)]

    @staticmethod
    def _repeats(history: History, points: Iterable[Point], count: int) -> list[Proposal]:
        """Orders repeats round by round, so that a slow spell falls on all alike and hosts take turns."""
        turn, proposals = deque(point for point in points if point.variant not in history.crashes), []
        for repeat in range(1, count + 1):
            proposals += [Proposal(point, CONFIRM, repeat) for point in turn if not history.knows(point, repeat)]
            turn.rotate(-1)
        return proposals

    def _challenge(self, history: History, verdict: Verdict) -> list[Proposal]:
        """Proposes points that were never repeated but now look best, or a lighter load for one that did not hold."""
        sound = [row for row in verdict.rows if row.standing == Standing.SOUND]
        bar = max((row.score for row in sound if row.repeats), default=-math.inf) + TIE
        lighter = (row for row in sound if not row.repeats and history.asked(row.point, CONFIRM) and row.score > bar)
        rows = sorted(
            (row for row in sound if not row.repeats and row.score > bar + row.luck / 2), key=lambda row: -row.score
        )
        first = self._first_repeats(history)
        chosen = [row.point for row in [*lighter, *rows][:1]]
        # In an open loop, a step back from the edge is far nearer to the answer than the other rates that were read.
        steps_first = self.strategy.finds_rates and not any(history.asked(point, CONFIRM) for point in chosen)
        nearest = max([bar, *(row.score + _ONE_RATE_STEP for row in rows)])
        if steps_first and (proposals := self._step_back(history, verdict, nearest)):
            return proposals
        if proposals := self._repeats(history, chosen, first):
            return proposals
        winner = verdict.winner
        if winner and winner.repeats and (proposals := step_back.heavier_load(self.strategy, history, winner)):
            return proposals
        candidates = self._candidates(history, verdict)
        unsure = candidates.doubted_by_scatter(self.repeats.most)
        if unsure and (proposals := self._repeats(history, [unsure.point], unsure.repeats + 1)):
            return proposals
        doubted = [row.point for row in candidates.most_promising_doubted()]
        return self._step_back(history, verdict, bar) or self._repeats(history, doubted, first)

    def _step_back(self, history: History, verdict: Verdict, bar: float) -> list[Proposal]:
        """Proposes a lighter load for a point that would score above `bar`, had it held."""
        candidates = self._candidates(history, verdict)
        for row in sorted(verdict.rows, key=lambda row: -row.score):
            if not self.strategy.goal.admits_outputs(row.figures):  # No lighter load mends that.
                continue
            # A step back that fails by stalls alone shows that a lighter load is no cure.
            was_tried = row.repeats or (history.asked(row.point, CONFIRM) and row.expected == row.figures)
            was_tried = was_tried or (row.passes and row.point.is_open_loop and row is verdict.winner)
            fell_short = row.standing in (Standing.FAILS, Standing.DOUBTFUL) and not row.broke and row.score > bar + TIE
            is_dear = row is verdict.winner and candidates.wants_cheaper(row) and not candidates.cheaper(row)
            if (
                was_tried
                and (fell_short or is_dear)
                and (proposals := step_back.lighter_load(self.strategy, history, row, verdict.rows))
            ):
                return proposals
        return []

    def _break_tie(self, history: History, verdict: Verdict) -> list[Proposal]:
        """Returns more repeats, while only their scatter gives the win to the slower of two."""
        winner, leader = verdict.winner, verdict.leader
        if history.has_slow_loads:  # Each turn would cost two loads.
            return []
        if not (winner and leader and leader.repeats) or leader.score - winner.score <= 2 * TIE or winner.held_s:
            return []
        count = min(winner.repeats + 1, leader.repeats + 1, self.repeats.most)
        is_open = repeats_would_tell(
            self.strategy.goal, history, leader.score - winner.score, count - 1, self.repeats.most
        )
        # A clear gain is not given up for the default while more repeats may prove it.
        is_open |= verdict.displaced is not None and leader.score > winner.score + CLEARLY_BETTER
        return self._repeats(history, [winner.point, leader.point], count) if is_open else []

    def _settle(self, history: History, verdict: Verdict, clock: Clock, repeats: int) -> list[Proposal]:
        """Returns the last repeats and the hold of the point that is to win."""
        candidates = self._candidates(history, verdict)
        row = candidates.choose(self._room(history), clock.seconds_left < 2 * self._cost_s(verdict.winner, clock))
        if row is None or (candidates.confirmed and not self._has_time_for(row, clock)):
            return []
        proposals = self._repeats(history, [row.point], repeats)[:1] if not row.held_s else []
        return proposals or self.hold.next_step(history, row, clock.seconds_left - clock.repeat_s / 2)

    def _candidates(self, history: History, verdict: Verdict) -> Candidates:
        return Candidates(self.strategy, self.hold, history, verdict, self.repeats.rival)

    def _room(self, history: History) -> int:
        """Returns how many more points may begin their repeats."""
        return self.top + _MOST_CHALLENGERS - sum(any(record.readings) for record in history.records.values())

    def _cost_s(self, row: Estimate | None, clock: Clock) -> float:
        return (self.hold.seconds_left(row) if row else self.hold.least_s) + clock.repeat_s

    def _has_time_for(self, row: Estimate | None, clock: Clock) -> bool:
        return clock.seconds_left > max(self._cost_s(row, clock), self._cost_s(None, clock)) + clock.repeat_s
