"""The ranking: who wins, who ties, and what came nearest when nothing passes."""

import math
from dataclasses import dataclass

from tritune.coordinator.search.estimates import Estimate, estimates
from tritune.coordinator.search.goal import Goal
from tritune.coordinator.search.history import History
from tritune.coordinator.search.points import Variant

TIE = 0.01  # A gain below this is not worth anything, however sure.
_LUCK = 0.05  # What one reading must have over a confirmed figure to count as better.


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


def judge(history: History, goal: Goal, trust_repeats: bool = True) -> Verdict:
    """`trust_repeats` is for the goal that the finalists were confirmed under; under another, they are not special."""
    rows = estimates(history, goal)
    wary = trust_repeats and any(row.repeats for row in rows)

    def standing(row: Estimate) -> tuple[bool, bool, float]:
        if not row.passes or row.broke or not math.isfinite(row.score):
            unread = sum(limit.tag not in row.figures[index] for index, limit in goal.limits())
            return (False, not row.overloaded, -goal.excess(row.figures) - unread + 1e-6 * max(row.score, -1e3))
        return (True, row.holds or not wary, row.score - (_LUCK if wary and not row.repeats else 0.0))

    rows.sort(key=lambda row: row.point.needs)
    rows.sort(key=standing, reverse=True)
    leader = rows[0] if rows and standing(rows[0])[0] else None
    equals = [row for row in rows if leader and standing(row)[:2] == standing(leader)[:2] and is_tie(leader, row)]
    winner = min(equals, key=lambda row: row.point.needs, default=leader)
    if winner and not winner.point.variant.is_default:  # Only noise can make the default's twin beat it.
        peers = (row for row in rows if standing(row)[:2] == standing(winner)[:2] and row.point.variant.is_default)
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


def _is_twin(first: Estimate, second: Estimate) -> bool:
    return (first.point.variant.configs, first.point.demands) == (second.point.variant.configs, second.point.demands)


def is_tie(first: Estimate, second: Estimate) -> bool:
    """Only repeats can show that two figures cannot be told apart."""
    doubt = max(TIE, math.hypot(first.score_error, second.score_error))
    return bool(first.repeats and second.repeats) and abs(first.score - second.score) <= doubt
