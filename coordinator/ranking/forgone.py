"""The best point that fails only because its outputs differ: what the user gives up by keeping the outputs."""

import math

from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import TIE, judge


def best_forgone(history: History, goal: Goal) -> Estimate | None:
    """Returns the best point whose outputs the goal does not admit, or None if there is none."""
    if not history.outputs.any_differs and not any(goal.output_limits()):
        return None
    rows = [
        row
        for row in judge(history, goal.with_any_outputs(history.outputs.is_on)).rows
        if row.standing > Standing.CRASHES
    ]
    best_admitted = max((row.score for row in rows if goal.admits_outputs(row.figures)), default=-math.inf)

    def rank(row: Estimate) -> tuple[float, ...]:
        """Returns a key that prefers a gain which the user might accept to a larger one with NaNs."""
        finding = history.outputs.finding(row.point.variant)
        return (
            bool(finding and finding.is_plausible) and row.score > best_admitted + TIE,
            row.standing,
            row.adjusted_score,
        )

    return max((row for row in rows if not goal.admits_outputs(row.figures)), key=rank, default=None)
