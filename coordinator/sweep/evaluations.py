"""Which variants get the user's own evaluation. It is slow, so only those that may win do, while they run. Pure."""

import math
from collections.abc import Iterator

from tritune.common.metrics import QUALITY
from tritune.common.points import Point, Proposal
from tritune.coordinator.ranking.estimates import Standing
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import TIE, judge


class Evaluations:
    def __init__(self, history: History, goal: Goal) -> None:
        self._history, self._goal, self._findings = history, goal, history.outputs
        self._is_objective = any(tag == QUALITY for _, tag, _ in goal.terms())
        self._is_limited = any(limit.tag == QUALITY for _, limit in goal.limits())

    def is_due_after(self, proposal: Proposal) -> bool:
        """Returns whether to evaluate the variant on which a point has just been measured."""
        variant = proposal.point.variant
        if not self._lacks(proposal.point):
            return False
        if proposal.repeat or variant == self._findings.reference or variant.is_default or self._is_objective:
            return True
        # Without its quality, a variant that differs could not be told from one that has broken the limit.
        finding = self._findings.finding(variant)
        differs = finding is not None and any(finding.differs)
        return self._is_limited and (differs or any(one.variant == variant for one in self._contenders()))

    def overdue(self) -> Iterator[Point]:
        """Yields what must be evaluated before the sweep ends, even if that takes a start."""
        if not self._findings.evaluation:
            return
        winner = judge(self._history, self._goal).winner
        points = [*self._contenders()] if self._is_limited else []
        points += self._history.records if self._is_objective else []
        yield from filter(self._lacks, [*([winner.point] if winner else []), *points])

    def _lacks(self, point: Point) -> bool:
        record = self._history.records.get(point)
        has_worked = bool(record and record.counted) and point.variant not in self._history.crashes
        return bool(self._findings.evaluation) and has_worked and self._findings.quality_of(point.variant) is None

    def _contenders(self) -> Iterator[Point]:
        """Yields the points that would win or tie if their quality were enough, the best first."""
        winner = judge(self._history, self._goal).winner
        best = winner.score if winner else -math.inf
        timings = self._goal.with_any_outputs(self._findings.is_on)
        rows = sorted(judge(self._history, timings).rows, key=lambda row: -row.score)
        return (row.point for row in rows if row.standing > Standing.FAILS and row.score > best - TIE)
