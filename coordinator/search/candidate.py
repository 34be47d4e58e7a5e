"""Which point to hold. It is the ranking's winner, unless another gets to a confirmed answer far sooner or surer."""

import math
from dataclasses import dataclass
from functools import cached_property

from tritune.common.points import Point
from tritune.coordinator.ranking import crashes
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.hold import Hold
from tritune.coordinator.ranking.stalls import find_stalls
from tritune.coordinator.ranking.verdict import CLEARLY_BETTER, Verdict
from tritune.coordinator.search.strategy import Strategy

_MOST_HELD = 5
_MOST_CRASHING = 20  # Variants. Where so many crash, the next will too.
_LAST_TRIES = 3
_HOLDS_TO_SHOP_AROUND = 2  # After that many, late requests are the model's nature, and no other point is cheaper.
_NEARLY_AS_GOOD = 0.03  # Of the score.
_FAR_BETTER = 0.2
_SAFE_MARGIN = 0.15  # What a point should have to spare when there is no chance to try another.
_PRICE_OF_SAFETY = 0.3  # Of the score.


def held_points(history: History) -> set[Point]:
    return {point for point, record in history.records.items() if record.hold_steps}


def has_given_up(history: History) -> bool:
    """Returns whether no further point will be held."""
    return len(held_points(history)) >= _MOST_HELD or len(history.crashes) > _MOST_CRASHING


@dataclass
class Candidates:
    strategy: Strategy
    hold: Hold
    history: History
    verdict: Verdict
    rivals_repeats: int

    @cached_property
    def confirmed(self) -> Estimate | None:
        rows = [row for row in self.verdict.rows if self.hold.confirms(row)]
        return (
            self.verdict.winner if self.verdict.winner in rows else max(rows, key=lambda row: row.score, default=None)
        )

    def choose(self, room: int, is_last_chance: bool) -> Estimate | None:
        """Returns the point to hold. `room` more may be repeated, and a last chance leaves time for one hold."""
        if not is_last_chance and (rival := self._unproved_gain()):
            return rival
        row = self._spared_by_stalls() or self.verdict.winner
        if row is None or row.standing == Standing.CRASHES or len(self.history.crashes) > _MOST_CRASHING:
            return None
        if not row.repeats and room <= 0:  # One after another has let us down, so take one that has not.
            repeated = [one for one in self._sound if one.repeats]
            if not repeated and room <= -_LAST_TRIES:
                return None
            row = max(repeated, key=lambda one: one.score, default=self._safer(row))
        if row.point not in self._held and not self.confirmed and (is_last_chance or len(self._held) >= _MOST_HELD - 1):
            row = self._safer(row)
        if self.wants_cheaper(row):
            row = self.cheaper(row) or row
        # A hold that has begun is seen through, unless another point is now clearly better and may still be held.
        may_begin = len(self._held) < _MOST_HELD
        bar = row.sober_score - _NEARLY_AS_GOOD if may_begin else -math.inf
        begun = [one for one in self._sound if self._has_begun(one) and one.score > bar and not self.wants_cheaper(one)]
        return max(begun, key=lambda one: one.score, default=row if may_begin or row.point in self._held else None)

    def _unproved_gain(self) -> Estimate | None:
        """Returns a point that looks clearly better than the default, yet within the noise. A hold may prove it."""
        rival, winner = self.verdict.displaced, self.verdict.winner
        if not (rival and winner) or len(self._held) >= _HOLDS_TO_SHOP_AROUND:
            return None
        is_open = rival.repeats and rival.standing == Standing.SOUND and rival.held_s < self.hold.least_s
        return rival if is_open and rival.score > winner.score + CLEARLY_BETTER else None

    def _has_begun(self, row: Estimate) -> bool:
        """Where loads are slow, the load that a point's last repeat got is the one for its hold."""
        return row.held_s > 0 or (self.history.has_slow_loads and row.repeats > self.rivals_repeats)

    def wants_cheaper(self, row: Estimate) -> bool:
        return len(self._held) < _HOLDS_TO_SHOP_AROUND + bool(self.confirmed) and self.hold.is_dear(row)

    def cheaper(self, row: Estimate) -> Estimate | None:
        """Returns a point that is nearly as good, and quicker to prove."""
        rows = [one for one in self._sound if one.score > row.score - _NEARLY_AS_GOOD and not self.hold.is_dear(one)]
        return max(rows, key=lambda one: (one.held_s > 0, one.sober_score), default=None)

    def most_promising_doubted(self) -> list[Estimate]:
        """One finalist's letdown casts doubt on all first readings. The safest of the far better ones gets a chance."""
        winner, goal, suspects = self.verdict.winner, self.strategy.goal, crashes.suspects(self.history)
        rows = [
            row
            for row in self.verdict.rows
            if winner and row.standing == Standing.DOUBTFUL and not row.repeats and row.point.variant not in suspects
            if row.score > winner.score + _FAR_BETTER and goal.keeps_margins(row.expected)
        ]
        return sorted(rows, key=self._least_spare)[-1:]

    def doubted_by_scatter(self, most_repeats: int) -> Estimate | None:
        """Returns a clearly better point that more repeats may clear. Readings that are only averages allow no hold."""
        winner, goal = self.verdict.winner, self.strategy.goal
        doubted = [
            row
            for row in self.verdict.rows
            if winner and row.standing == Standing.DOUBTFUL and row.score > winner.score + CLEARLY_BETTER
            if all(reading.is_averaged for reading in self.history.records[row.point].readings.values())
        ]
        if sum(row.repeats >= most_repeats for row in doubted) >= _LAST_TRIES:
            return None
        rows = [row for row in doubted if 0 < row.repeats < most_repeats and goal.keeps_margins(row.expected)]
        return max(rows, key=self._least_spare, default=None)

    def _least_spare(self, row: Estimate) -> float:
        limits = ((entry, limit) for entry, limit in self.strategy.goal.limits() if limit.margin)
        return min((limit.spare(row.expected[entry][limit.tag]) for entry, limit in limits), default=math.inf)

    @cached_property
    def _sound(self) -> list[Estimate]:
        """Returns the points that may be held. Where no change is worth it, those are the default's."""
        rows = (row for row in self.verdict.rows if row.point.variant.is_default or not self.verdict.displaced)
        return [row for row in rows if row.standing == Standing.SOUND]

    @cached_property
    def _held(self) -> set[Point]:
        return held_points(self.history)

    def _safer(self, row: Estimate) -> Estimate:
        safe = [
            one
            for one in self._sound
            if one.sober_score > row.sober_score - _PRICE_OF_SAFETY and self._least_spare(one) >= _SAFE_MARGIN
        ]
        return row if row in safe else max(safe, key=lambda one: one.sober_score, default=row)

    def _spared_by_stalls(self) -> Estimate | None:
        """Returns the best point that fails only by other configs' stalls, where those may be theirs alone."""
        stalls, goal, winner = find_stalls(self.history), self.strategy.goal, self.verdict.winner
        may_differ = stalls.spared or any(member.written or member.settings for member in self.strategy.space.members)
        if not may_differ or len(self._held) >= _MOST_HELD - 1:
            return None
        rows = [
            row
            for row in self.verdict.rows
            if not (row.passes or row.overloaded or row.broke or row.held_s)
            if winner is None or row.score > winner.score + CLEARLY_BETTER
            if row.point.variant not in stalls.stalled and row.point.variant not in self.history.crashes
            if goal.keeps_margins(row.figures)
        ]
        return max(rows, key=lambda row: row.score, default=None)
