"""How a time budget is shared: among the subjects, and between the search and confirmation."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from tritune.common.points import HOLD, Proposal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import judge
from tritune.coordinator.search.proposer import Proposer
from tritune.coordinator.search.stages.stage import Clock
from tritune.coordinator.sweep.study import Study

_CAPACITY_SHARE = 0.4  # Of a subject's part of a time budget.
# Confirmation gets what it is likely to need, within these shares of a subject's time.
_LEAST_RESERVE, _MOST_RESERVE = 0.4, 0.7
_NEVER_WAITED = 0.15  # The last share, in which a hold on a slow host is better than none.
_USUAL_REPEATS = 6
REPEAT_COST = 2.0  # In ordinary points: a fresh start, and longer windows.
_ESTIMATE_EVERY_S = 2.0
_RECENT_POINTS, _RECENT_REPEATS = 12, 6  # Costs change as the search moves on, so only the latest tell the next.


class Budget:
    """Tracks one campaign's part of the time budget. It ends at `deadline`, and has `share_s` seconds."""

    def __init__(self, deadline: float = math.inf, share_s: float = math.inf) -> None:
        self._deadline, self.share_s = deadline, share_s
        self._points: deque[float] = deque(maxlen=_RECENT_POINTS)
        self._repeats: deque[float] = deque(maxlen=_RECENT_REPEATS)
        self._reserve_s = 0.0
        self._estimated_at = -math.inf
        self.is_search_over = False

    def note(self, proposal: Proposal, seconds: float) -> None:
        """Records how long a first reading or a repeat took, to estimate the next."""
        if seconds and proposal.role != HOLD:
            (self._repeats if proposal.repeat else self._points).append(seconds)

    def spare_s(self, now: float) -> float:
        """Returns the seconds that may go into measuring things again."""
        left_s = self._deadline - now
        return left_s / 2 if self.is_search_over else left_s - self._reserve_s

    def may_wait(self, now: float) -> bool:
        """Returns whether enough time is left to wait for a slow host to recover."""
        return math.isinf(self._deadline) or self._deadline - now > _NEVER_WAITED * self.share_s

    def clock(self, proposer: Proposer, history: History, now: float) -> Clock:
        """Returns the clock that tells the proposer how much time is left.

        Time never runs out before the first result, so a budget too small for anything still gives that.
        """
        if math.isinf(self._deadline) or not history.has_result:
            return Clock()
        repeat_s = median(self._repeats) if self._repeats else REPEAT_COST * median(self._points or [0.0])
        clock = Clock(self.is_search_over, self._deadline - now, repeat_s)
        if proposer.confirmation and not self.is_search_over and now - self._estimated_at > _ESTIMATE_EVERY_S:
            verdict = judge(history, proposer.problem.goal)
            needed_s = proposer.confirmation.reserve_s(verdict, clock) + _USUAL_REPEATS * repeat_s
            self._reserve_s = min(max(needed_s, _LEAST_RESERVE * self.share_s), _MOST_RESERVE * self.share_s)
            self._estimated_at = now
        self.is_search_over |= clock.seconds_left <= self._reserve_s
        return Clock(self.is_search_over, clock.seconds_left, repeat_s)


@dataclass(frozen=True)
class Shares:
    """Gives each subject an equal share of a time budget, one after the other.

    The last part of a share is for measuring capacity, where that is wanted.
    """

    studies: Sequence[Study]
    total_s: float | None  # None without a time budget.
    started: float

    def for_search(self, study: Study) -> Budget:
        """Returns the budget of a subject's main campaign."""
        if self.total_s is None:
            return Budget()
        deadline, share_s = self._share_of(study, self.total_s)
        kept_s = _CAPACITY_SHARE * share_s if study.wants_capacity else 0.0
        return Budget(deadline - kept_s, share_s - kept_s)

    def for_capacity(self, study: Study, now: float) -> Budget:
        """Returns the budget of a capacity campaign that begins now, with any time that the search left over."""
        if self.total_s is None:
            return Budget()
        deadline, share_s = self._share_of(study, self.total_s)
        return Budget(deadline, max(_CAPACITY_SHARE * share_s, deadline - now))

    def _share_of(self, study: Study, total_s: float) -> tuple[float, float]:
        """Returns the time at which a subject's share ends, and its length."""
        share_s = total_s / len(self.studies)
        return self.started + share_s * (self.studies.index(study) + 1), share_s
