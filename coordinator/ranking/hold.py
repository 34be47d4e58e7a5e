"""The hold: the winner stays under load until its limits are proved, and for at least the time that the user wants."""

import math
from dataclasses import dataclass

from tritune.common.outcome import FELL_BEHIND
from tritune.common.points import FIRST_HOLD, HOLD, Proposal
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.proof import LONGEST_HOLD_S

USUAL_HOLD_S = 10.0
_STEP_S = (2.0, 30.0)  # Each step is saved and judged, so a hold that is going wrong ends early.
_SPARE = 1.05  # A step that falls just short would need another.
_TIMES_AS_LONG = 3  # For a hold in which something rose, to see whether it levels off.
_MOST_STEPS_WITHOUT_GAIN = 12  # A recorded table gives an ordinary reading for each step.
_MOST_HELD = 5  # Points.
_MOST_CRASHING = 20  # Variants. Where so many crash, the next will too.


def has_given_up(history: History) -> bool:
    """Returns whether no further point will be held."""
    held = sum(bool(record.hold_steps) for record in history.records.values())
    return held >= _MOST_HELD or len(history.crashes) > _MOST_CRASHING


@dataclass(frozen=True)
class Hold:
    """Plans the steps of a hold that lasts at least `least_s` seconds."""

    least_s: float = USUAL_HOLD_S

    def confirms(self, row: Estimate) -> bool:
        """Returns whether a point is settled, and has been held for long enough."""
        return row.is_settled and row.held_s > 0 and row.held_s >= self.least_s

    def seconds_left(self, row: Estimate) -> float:
        """Returns the seconds of hold that it still takes to reach a verdict on a point."""
        if row.held_s and row.standing != Standing.SOUND:
            return 0.0
        least_s = max(self.least_s, _STEP_S[0])
        if any(rise.goes_on for _, rise in row.rises):
            least_s = max(least_s, _TIMES_AS_LONG * min(least_s, USUAL_HOLD_S))
        is_provable = row.standing == Standing.SOUND and row.held_s + row.needs_s <= max(LONGEST_HOLD_S, least_s)
        return max(0.0, least_s - row.held_s, _SPARE * row.needs_s if is_provable else 0.0)

    def next_step(self, history: History, row: Estimate, time_left_s: float = math.inf) -> list[Proposal]:
        """Returns the next step of a point's hold, or nothing if the hold is over or cannot go on."""
        steps = history.records[row.point].hold_steps
        failures = [one.failure.kind for one in steps.values() if one.failure]
        is_stuck = failures not in ([], [FELL_BEHIND]) or (
            sum(one.is_averaged for one in steps.values()) >= _MOST_STEPS_WITHOUT_GAIN + self.least_s
        )
        if is_stuck or not (seconds := self.seconds_left(row)):
            return []
        # Late requests may be a passing thing, so a hold that they lengthen looks again soon.
        seconds = min(seconds, max(_SPARE * row.fewest_s, self.least_s - row.held_s, USUAL_HOLD_S), _STEP_S[1])
        return [
            Proposal(
                row.point, HOLD, max(steps, default=FIRST_HOLD - 1) + 1, max(min(seconds, time_left_s), _STEP_S[0])
            )
        ]
