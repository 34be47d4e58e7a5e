"""Confirmation: the finalists and the default are measured again, in turns, until the answer holds."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tritune.coordinator.search.estimates import Estimate
from tritune.coordinator.search.history import History
from tritune.coordinator.search.points import CONFIRM, CURVE, SEARCH, Ask, Point, Variant
from tritune.coordinator.search.strategy import Strategy
from tritune.coordinator.search.verdict import TIE, Verdict, judge

USUAL_REPEATS = 3
MOST_REPEATS = 7
_WITHIN_REACH = 0.1  # A reading further behind the best than this is no finalist.
_MOST_CHALLENGERS = 6


def leading_points(strategy: Strategy, history: History, *roles: str) -> dict[Variant, Point]:
    """Each variant's best point by its first reading, best first. On a plateau that is the lightest load."""
    readings = ((point, reading) for point, reading in history.firsts(*roles) if not reading.failure)
    ranked = sorted(((strategy.merit(reading), point) for point, reading in readings), reverse=True)
    best: dict[Variant, tuple[tuple[float, float], Point]] = {}
    for merit, point in ranked:
        top, chosen = best.setdefault(point.variant, (merit, point))
        if merit >= (top[0], top[1] - TIE / 2) and point.load < chosen.load:
            best[point.variant] = (top, point)
    return {variant: point for variant, (_, point) in best.items()}


@dataclass
class Confirmation:
    strategy: Strategy
    repeats: int
    most_repeats: int
    top: int

    def propose(self, history: History) -> list[Ask]:
        finalists = self._finalists(history)
        begun = [point for point, record in history.records.items() if any(record.readings) and point not in finalists]
        if self.most_repeats > self.repeats:  # The number is ours to choose, so the beaten stop after one repeat.
            if (asks := self._repeats(history, finalists, 1)) or any(repeat == 1 for _, repeat in history.pending):
                return asks
            finalists = self._unbeaten(history, finalists)
        if asks := self._repeats(history, [*finalists, *begun], self.repeats):
            return asks
        if history.pending:
            return []
        verdict = judge(history, self.strategy.goal)
        named = (verdict.winner, verdict.leader, *verdict.tied)
        if asks := self._repeats(
            history, dict.fromkeys(row.point for row in named if row and row.repeats), self.repeats
        ):
            return asks
        if len(begun) < _MOST_CHALLENGERS:
            challenge = self._repeats(history, self._challengers(verdict)[:2], self.repeats)
            if asks := challenge or self._step_back(history, verdict):
                return asks
        doubtful = [row.point for row in self._doubtful(verdict)]
        done = {point: max(history.records[point].readings) for point in doubtful}
        return [Ask(point, CONFIRM, done[point] + 1) for point in doubtful if done[point] < self.most_repeats]

    def _finalists(self, history: History) -> list[Point]:
        leaders = leading_points(self.strategy, history, SEARCH, CURVE)
        merits = {point: self.strategy.merit(history.records[point].readings[0]) for point in leaders.values()}
        if not merits:
            return []
        best = max(merits.values())
        by_reading = [p for p, merit in merits.items() if merit >= (best[0], best[1] - _WITHIN_REACH)][: self.top]
        chosen = [*by_reading, *self.strategy.favourites(history)[:2]]
        return list(dict.fromkeys([*chosen, *(point for variant, point in leaders.items() if variant.is_default)]))

    def _unbeaten(self, history: History, finalists: list[Point]) -> list[Point]:
        """Without those whose first reading and first repeat both lose to one that held in both of its own."""
        merits = {
            point: [self.strategy.merit(history.records[point].readings[repeat]) for repeat in (0, 1)]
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
    def _repeats(history: History, points: Iterable[Point], count: int) -> list[Ask]:
        """Round by round, so that a slow spell falls on all alike, and in turning order, so that hosts take turns."""
        turn, asks = deque(points), []
        for repeat in range(1, count + 1):
            asks += [Ask(point, CONFIRM, repeat) for point in turn if not history.knows(point, repeat)]
            turn.rotate(-1)
        return asks

    @staticmethod
    def _bar(verdict: Verdict) -> float:
        confirmed = [row.score for row in verdict.rows if row.repeats and row.holds]
        return max(confirmed, default=float("-inf"))

    def _challengers(self, verdict: Verdict) -> list[Point]:
        """Unconfirmed points that now look better than anything that has held."""
        bar = self._bar(verdict) + TIE
        rows = [row for row in verdict.rows if not row.repeats and row.holds and row.score > bar]
        if not rows and verdict.winner and not verdict.winner.repeats:
            rows = [verdict.winner]
        return [row.point for row in sorted(rows, key=lambda row: -row.score)]

    def _step_back(self, history: History, verdict: Verdict) -> list[Ask]:
        """A lighter load for a finalist that would win, had it held its latency."""
        space, goal = self.strategy.space, self.strategy.goal
        bar = self._bar(verdict) + 2 * TIE
        for row in sorted(verdict.rows, key=lambda row: -row.score):
            if not row.repeats or row.holds or row.broke or row.score <= bar:
                continue
            pairs = zip(row.figures, row.errors, strict=True)
            worst = [{tag: value + errors.get(tag, 0.0) for tag, value in figures.items()} for figures, errors in pairs]
            point = row.point
            for index, (entry, demand) in enumerate(zip(space.entries, point.demands, strict=True)):
                room = 0.93 if entry.is_rate else goal.latency_headroom(worst, index)
                lighter = [
                    x for x in entry.loads if x < demand.load and space.allows(point.with_demand(index, demand.at(x)))
                ]
                if room is not None and room < 1 and lighter:
                    load = max([x for x in lighter if x <= demand.load * max(room, 0.7)], default=lighter[0])
                    point = point.with_demand(index, demand.at(load))
            if not history.knows(point):
                return [Ask(point, CONFIRM)]
        return []

    def _doubtful(self, verdict: Verdict) -> list[Estimate]:
        """Those for which more repeats could change the answer."""
        winner, leader, goal = verdict.winner, verdict.leader, self.strategy.goal
        bar = self._bar(verdict) + TIE
        # The figures keep the margin, but the interval is still too wide.
        rows = [
            row
            for row in verdict.rows
            if row.repeats and row.passes and not row.holds and not row.broke and row.score > bar
            if goal.excess(row.figures, careful=True) == 0
        ]
        if winner and leader and leader.score - winner.score > TIE:
            rows += [winner, leader]
        return rows
