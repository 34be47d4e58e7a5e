"""The ranking: who wins, who ties, and what came nearest when nothing passes. Sweeps and reports both use it."""

import math
from dataclasses import dataclass

from tritune.common.metrics import THROUGHPUT
from tritune.common.points import Variant
from tritune.coordinator.ranking.estimates import Estimate, Standing, estimates
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History

TIE = 0.01  # A gain below this is not worth anything, however sure.
CLEARLY_BETTER = 0.05  # A gain above this is worth more measuring, and a warning if it did not get it.
_STANDARD_ERRORS = 2.0
_TIE_BREAK_WEIGHT = 1e-6  # Among points that fail, the score only orders those that miss their limits equally.
_LOWEST_SCORE = -1e3  # An objective that was not read scores minus infinity, which would outweigh the limits.


@dataclass(frozen=True)
class Verdict:
    by_variant: dict[Variant, list[Estimate]]  # Best first, and within each the passing rows first.
    winner: Estimate | None
    leader: Estimate | None  # The best score, where a tie gave the win to one that needs less.
    tied: tuple[Estimate, ...]
    nearest: Estimate | None  # When nothing passes.

    @property
    def default(self) -> Estimate | None:
        return next((rows[0] for variant, rows in self.by_variant.items() if variant.is_default), None)

    @property
    def rows(self) -> list[Estimate]:
        return [row for rows in self.by_variant.values() for row in rows]


def judge(history: History, goal: Goal) -> Verdict:
    def rank(row: Estimate) -> tuple[float, ...]:
        if row.standing != Standing.FAILS:
            return (row.standing, row.sober_score)
        unread = sum(limit.tag not in row.figures[index] for index, limit in goal.limits())
        # A reading that fails only by the stalls that it missed would look as if it passed.
        shows_it = not goal.passes(row.figures) or row.broke
        return (
            row.standing,
            not row.overloaded,
            shows_it,
            -goal.excess(row.expected) - unread + _TIE_BREAK_WEIGHT * max(row.score, _LOWEST_SCORE),
        )

    rows = sorted(estimates(history, goal), key=lambda row: row.point.needs)
    rows.sort(key=rank, reverse=True)
    leader = rows[0] if rows and rows[0].standing != Standing.FAILS else None
    equals = [row for row in rows if leader and row.standing == leader.standing and is_tie(leader, row, goal)]
    winner = min(equals, key=_preference, default=leader)
    if winner and not winner.point.variant.is_default:  # Only noise can make the default's twin beat it.
        peers = (row for row in rows if row.standing == winner.standing and row.point.variant.is_default)
        winner = next((row for row in peers if _is_twin(row, winner)), winner)
    by_variant: dict[Variant, list[Estimate]] = {}
    for row in sorted(rows, key=lambda row: row is not winner):
        by_variant.setdefault(row.point.variant, []).append(row)
    for group in by_variant.values():
        group[1:] = sorted(group[1:], key=lambda row: (row.passes, row.score), reverse=True)
    others = {
        row.point.variant: row for row in reversed(equals) if winner and row.point.variant != winner.point.variant
    }
    return Verdict(
        by_variant, winner, leader, tuple(reversed(others.values())), rows[0] if rows and not leader else None
    )


def is_tie(first: Estimate, second: Estimate, goal: Goal) -> bool:
    same_rates = first.point.demands == second.point.demands and all(d.request_rate for d in first.point.demands)
    if same_rates and all(tag == THROUGHPUT for _, tag, _ in goal.terms()):
        return True  # Both keep up, so their throughput is the rate that was sent.
    doubt = max(TIE, _STANDARD_ERRORS * math.hypot(first.score_error, second.score_error))
    return abs(first.sober_score - second.sober_score) <= doubt


def _preference(row: Estimate) -> tuple[float, ...]:
    """Returns a key that orders tied points: first what is proved, and then what needs the least.

    One reading is no reason to change a config.
    """
    is_proved = row.is_settled and row.held_s > 0
    return (not is_proved, not row.repeats, not row.repeats and not row.point.variant.is_default, *row.point.needs)


def _is_twin(first: Estimate, second: Estimate) -> bool:
    return (first.point.variant.configs, first.point.demands) == (second.point.variant.configs, second.point.demands)
