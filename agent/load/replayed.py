"""What came of an open loop's schedule, and whether the server kept up. Pure arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tritune.agent.load.schedule import Schedule
from tritune.agent.load.timeline import Timeline, Values
from tritune.common.outcome import Stage
from tritune.common.traffic import PEAK_WINDOW_S

# The queue grew if the wait rose by more than this, more than this share of the time, and more than its usual length:
# a request that just misses a batch waits twice as long as one that just makes it.
_LEAST_GROWTH_S, _LEAST_GROWTH_SHARE = 0.01, 0.005
_LAST_PART = 0.2  # Of the cycle. The growth must show all through it, or one stall at the end would pass for it.
_STRETCHES = 4  # Of that part.
_SHOWN_GROWTH = 0.3
_EDGE_S = 1e-6  # A request that is due at the very start of a stretch belongs to it, whatever the rounding.


@dataclass(frozen=True)
class Replayed:
    """Holds what came of a schedule. In the timeline, a request counts as sent when it was due."""

    schedule: Schedule
    timeline: Timeline  # It begins where the schedule does.
    lag_ms: float = 0.0  # The p99 of how late requests left.
    served_rate: float | None = None  # Set where the run was given up, as its queue would have taken too long.

    @staticmethod
    def from_due(schedule: Schedule, timeline: Timeline, due: Values) -> "Replayed":
        """Returns what came of requests that were due at those moments, and left when the timeline says."""
        return Replayed(schedule, timeline.from_due(due), 1000 * float(np.quantile(timeline.sent - due, 0.99)))

    @cached_property
    def counted(self) -> Timeline:
        timeline, schedule = self.timeline, self.schedule
        kept = (self._due_s >= schedule.begins_s) | (self.served_rate is not None)
        return timeline.only(kept, timeline.began + schedule.begins_s, timeline.began + schedule.ends_s)

    @cached_property
    def served_share(self) -> float:
        """Returns the share of the rate that the server kept up with. Below 1, it is overloaded."""
        schedule, latencies_s = self.schedule, self.timeline.latencies_ms / 1000
        if self.served_rate is not None:
            return min(self.served_rate * schedule.cycle_s / schedule.cycle_requests, 0.99)
        usual_s = max(self._overhang_s(schedule.begins_s), float(latencies_s.min()))
        growth_s = self._overhang_s(schedule.cycle_ends_s) - usual_s
        has_grown = growth_s > max(_LEAST_GROWTH_S, _LEAST_GROWTH_SHARE * schedule.cycle_s, usual_s)
        if has_grown and self._ends_slower_than(usual_s + _SHOWN_GROWTH * growth_s):
            return schedule.cycle_s / (schedule.cycle_s + growth_s)
        # A language model's answers are so long that a growing queue shows far sooner in their first tokens.
        return Replayed(schedule, self.timeline.until_first_tokens()).served_share if self.timeline.tokens else 1.0

    @property
    def completed_rate(self) -> float:
        """Returns the most requests a second that were answered over a peak's window, or over the cycle if shorter."""
        if self.served_rate is not None:
            return self.served_rate
        window_s, answered = min(PEAK_WINDOW_S, self.schedule.cycle_s), np.sort(self.timeline.answered)
        counts = np.searchsorted(answered, answered + window_s - _EDGE_S) - np.arange(len(answered))
        return float(counts.max()) / window_s

    def pause_ms(self, parts: Sequence[Stage]) -> float:
        """Returns the longest time without an answer while a request waited, less what the work itself explains."""
        timeline = self.counted
        order = np.argsort(timeline.answered)
        answered, waiting_since = timeline.answered[order], np.minimum.accumulate(timeline.sent[order][::-1])[::-1]
        silences = answered[1:] - np.maximum(answered[:-1], waiting_since[1:])
        largest_ms = sum(
            one.compute_ms * max(one.batch_sizes) / one.batch_of_a_request for one in parts if one.mean_batch
        )
        explained_ms = max(float(np.median(timeline.latencies_ms)), largest_ms)
        return max(0.0, 1000 * float(silences.max(initial=0.0)) - explained_ms) if self.served_rate is None else 0.0

    @cached_property
    def _due_s(self) -> Values:
        return self.timeline.sent - self.timeline.began + _EDGE_S

    def _ends_slower_than(self, bound_s: float) -> bool:
        """Returns whether requests took longer than that all through the last part of the cycle.

        Some may skip the queue, as cached or urgent ones do. Then the slowest of each stretch must take that long, and
        longer than any at the start of the cycle, which tells a growing queue from a long tail.
        """
        schedule, latencies_s = self.schedule, self.timeline.latencies_ms / 1000
        shares = (self._due_s - schedule.begins_s) / schedule.cycle_s
        is_last = (shares > 1 - _LAST_PART) & (shares < 1)
        if (latencies_s[is_last] > bound_s).all():
            return True
        bound_s = latencies_s[(shares >= 0) & (shares < _LAST_PART)].max(initial=bound_s)
        in_order = latencies_s[is_last][np.argsort(shares[is_last])]
        return all(part.max(initial=0.0) > bound_s for part in np.array_split(in_order, _STRETCHES))

    def _overhang_s(self, moment_s: float) -> float:
        """Returns how long after a moment the last of the requests that were due before it was answered."""
        earlier = self.timeline.answered[self._due_s < moment_s] - self.timeline.began
        return float(earlier.max(initial=0.0)) - moment_s
