"""Which finalists are worth a repeat: the best, and then each that may still beat the best that has held."""

import math
from statistics import fmean

from tritune.common.points import Point
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import TIE, judge

_DEVIATIONS = 2.0  # How unlucky a first reading may have been.


def open_finalists(goal: Goal, history: History, finalists: list[Point]) -> list[Point]:
    """Returns those whose repeats go on, one more that may win, and the default."""
    rows = {row.point: row for row in judge(history, goal).rows}
    holding = [row for row in rows.values() if row.repeats and row.standing == Standing.SOUND]
    best, reach = max(holding, key=lambda row: row.score, default=None), _DEVIATIONS * scatter(goal, history)
    rivals = [rows[point] for point in finalists if point in rows and not point.variant.is_default]
    waiting = [row for row in rivals if not row.repeats and _may_win(row, best, reach)]
    # A tie goes to the one that needs less, so that one is repeated first.
    tied = (row for row in waiting if row.standing == waiting[0].standing and abs(row.score - waiting[0].score) <= TIE)
    first = sorted(tied, key=lambda row: row.point.needs)[:1] or waiting[:1]
    chosen = {row.point for row in (*first, *(row for row in holding if _may_win(row, best, reach)))}
    return [point for point in finalists if point in chosen or point.variant.is_default]


def repeats_would_tell(goal: Goal, history: History, gap: float, done: int, most: int) -> bool:
    """Returns whether a gap between two scores is lost in the scatter of `done` repeats each, but not of `most`."""
    doubt = _DEVIATIONS * scatter(goal, history) * math.sqrt(2)
    return gap * math.sqrt(done) <= doubt < gap * math.sqrt(most)


def scatter(goal: Goal, history: History) -> float:
    """Returns the deviation of one reading's score, from the points that have several."""
    squares, degrees = 0.0, 0
    for record in (record for record in history.records.values() if any(record.readings)):
        scores = [goal.score(one.figures) for one in record.readings.values() if not one.failure]
        if len(scores := list(filter(math.isfinite, scores))) > 1:
            squares, degrees = squares + sum((one - fmean(scores)) ** 2 for one in scores), degrees + len(scores) - 1
    return max(history.host_scatter, math.sqrt(squares / max(1, degrees)))


def _may_win(row: Estimate, best: Estimate | None, reach: float) -> bool:
    """One that needs less has only to tie."""
    return (
        best is None
        or row is best
        or row.score + reach > best.score + (-TIE if row.point.needs < best.point.needs else TIE)
    )
