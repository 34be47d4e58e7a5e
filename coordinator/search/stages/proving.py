"""Confirms a point that was chosen beforehand, and so has no rival to give way to."""

from dataclasses import dataclass

from tritune.common.metrics import METRICS
from tritune.common.points import CONFIRM, FIRST_HOLD, HOLD, Proposal
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.margin import keeps_margins
from tritune.coordinator.ranking.proof import LONGEST_HOLD_S
from tritune.coordinator.search.stages.confirmation import Confirmation
from tritune.coordinator.search.stages.stage import Context

_SHORTEST_STEP_S, _FIRST_STEP_S, _LONGEST_STEP_S = 5.0, 30.0, 90.0  # Each is saved and judged.
_LONGEST_NEAR_MISS_S = 90.0
# Shares of a limit. A point that is further over it than this is given up, before its hold and during it.
_HOPELESS_AT_FIRST, _HOPELESS = 1.0, 0.05


@dataclass
class Proving(Confirmation):
    """Repeats one point on a new server, and holds it.

    Among several models' percentiles, a few seconds nearly always show one over its limit. A search would move on to a
    lighter load. Here that costs a GPU, so the hold goes on until the readings can tell.
    """

    @property
    def repeats(self) -> int:
        return self.given_repeats or 1

    def propose(self, context: Context) -> list[Proposal]:
        history = context.history
        if history.pending or history.outputs.running or not context.verdict.rows:
            return []
        row, record = context.verdict.rows[0], history.records[context.verdict.rows[0].point]
        if any(one.failure for one in record.readings.values()) or not _may_hold(row, context.problem.goal):
            return []
        if repeat := next((one for one in range(1, self.repeats + 1) if not history.knows(row.point, one)), 0):
            return [Proposal(row.point, CONFIRM, repeat)]
        seconds = self.hold.seconds_left(row) if row.standing == Standing.SOUND else _LONGEST_STEP_S
        seconds = min(seconds, max(_FIRST_STEP_S, 2 * row.held_s), _LONGEST_STEP_S)
        step = max(record.hold_steps, default=FIRST_HOLD - 1) + 1
        return [Proposal(row.point, HOLD, step, max(seconds, _SHORTEST_STEP_S))] if seconds else []

    def go_on_holding(self, context: Context) -> list[Proposal]:
        return []


def _may_hold(row: Estimate, goal: Goal) -> bool:
    """Returns whether a point keeps its limits, or only chance may have kept it from that so far."""
    if row.standing == Standing.SOUND:
        return True
    # With its margins kept, it only lacks the samples to prove that.
    longest_s = (
        LONGEST_HOLD_S - _LONGEST_STEP_S if keeps_margins(goal, row.point, row.expected) else _LONGEST_NEAR_MISS_S
    )
    if row.standing == Standing.CRASHES or row.held_s >= longest_s or (row.overloaded and row.repeats):
        return False
    allowed = _HOPELESS if row.held_s else _HOPELESS_AT_FIRST
    read = ((limit, row.figures[entry][limit.tag]) for entry, limit in goal.limits() if limit.tag in row.figures[entry])
    is_near = all(limit.spare(value) >= (-allowed if METRICS[limit.tag].is_timing else 0) for limit, value in read)
    return is_near and goal.admits_outputs(row.figures)
