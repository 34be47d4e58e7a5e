"""The best point that fails only because its outputs differ: what the user gives up by keeping the outputs."""

from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import judge


def best_forgone(history: History, goal: Goal) -> Estimate | None:
    if not history.outputs.any_differs and not any(goal.output_limits()):
        return None
    rows = judge(history, goal.with_any_outputs()).rows
    forgone = (row for row in rows if row.standing > Standing.CRASHES and not goal.admits_outputs(row.figures))
    return max(forgone, key=lambda row: (row.standing, row.sober_score), default=None)
