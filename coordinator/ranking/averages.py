"""Judges limits on repeats that hold only averages, as those of 0.1.0 do. They prove none, but can put one in doubt."""

import math
from statistics import fmean, variance

from tritune.common.points import FIRST_HOLD, Point
from tritune.coordinator.ranking import bounds
from tritune.coordinator.ranking.goal import Limit
from tritune.coordinator.ranking.history import History, Record

_BORROWED_DEGREES = 6  # Other points' scatter weighs as much as this many more repeats would.


def may_break(history: History, point: Point, entry: int, limit: Limit) -> bool:
    """Returns whether the 95% interval of a point's repeats reaches beyond a limit.

    Two or three repeats tell little of their own scatter, and would put any point in doubt, so other points' scatter
    counts too.
    """
    logs = {one: _logarithms(record, entry, limit.tag) for one, record in history.records.items()}
    own = logs.pop(point)
    if len(own) < 2:
        return False
    others = [values for values in logs.values() if len(values) > 1]
    borrowed = min(_BORROWED_DEGREES, sum(len(values) - 1 for values in others))
    degrees = len(own) - 1 + borrowed
    scatter = (variance(own) * (len(own) - 1) + fmean([*map(variance, others)] or [0.0]) * borrowed) / degrees
    half_width = min(bounds.student(degrees) * math.sqrt(scatter / len(own)), bounds.WIDEST_HALF_WIDTH)
    return limit.spare(math.exp(fmean(own) + (half_width if limit.is_max else -half_width))) < 0


def _logarithms(record: Record, entry: int, tag: str) -> list[float]:
    repeats = (one for repeat, one in record.readings.items() if 0 < repeat < FIRST_HOLD and not one.failure)
    return [math.log(value) for one in repeats if (value := one.figures[entry].get(tag, 0.0)) > 0]
