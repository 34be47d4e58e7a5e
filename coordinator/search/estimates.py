"""A point's figures from its repeats, with 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct

from tritune.coordinator.search.goal import Goal
from tritune.coordinator.search.history import History, Reading
from tritune.coordinator.search.points import Point

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
# A variance from three readings is a poor one, so it leans on the other finalists', for this many degrees at most.
_BORROWED_DEGREES = 6
_SCORE = (-1, "score")
Key = tuple[int, str]


def t_95(degrees: int) -> float:
    return _T_95[degrees - 1] if degrees <= len(_T_95) else 1.96 + 2.6 / degrees


class Estimate(Struct, frozen=True, gc=False):
    point: Point
    figures: tuple[dict[str, float], ...]
    errors: tuple[dict[str, float], ...]  # Half the width of each interval. Empty without two repeats.
    score: float
    score_error: float
    repeats: int
    overloaded: bool
    passes: bool  # The figures keep the limits.
    holds: bool  # They do so with the margin, and with the whole interval.
    broke: bool  # A repeat failed.


def estimates(history: History, goal: Goal) -> list[Estimate]:
    """For each ranked point with a reading. Repeats replace the first reading, which chose the point by its luck."""
    samples = {}
    for point, record in history.records.items():
        repeats = [reading for repeat, reading in record.readings.items() if repeat and not reading.failure]
        if record.is_ranked and (repeats or (record.first and not record.first.failure)):
            samples[point] = repeats
    variances = {point: _variances(repeats, goal) for point, repeats in samples.items() if len(repeats) > 1}
    pooled: dict[Key, list[float]] = defaultdict(lambda: [0.0, 0])
    for point, by_key in variances.items():
        for key, variance in by_key.items():
            pooled[key][0] += variance * (len(samples[point]) - 1)
            pooled[key][1] += len(samples[point]) - 1
    results = []
    for point, repeats in samples.items():
        record = history.records[point]
        readings = repeats or [record.readings[0]]
        figures = mean_figures(readings)
        shares = {key: _error(own, len(repeats), *pooled[key]) for key, own in variances.get(point, {}).items()}
        errors = tuple(
            {tag: shares[index, tag] * value for tag, value in one.items() if (index, tag) in shares}
            for index, one in enumerate(figures)
        )
        overloaded = 2 * sum(reading.overloaded for reading in readings) >= len(readings)
        broke = any(one.failure and not one.failure.worth_retrying for one in record.readings.values())
        passes = goal.passes(figures) and not overloaded
        worst = (
            (limit, figures[i][limit.tag], errors[i].get(limit.tag, 0.0) * (1 if limit.is_max else -1))
            for i, limit in goal.limits()
        )
        holds = passes and not broke and not any(reading.overloaded for reading in readings)
        holds = holds and all(
            limit.spare(x) >= limit.margin and limit.spare(x + error) >= 0 for limit, x, error in worst
        )
        score = goal.score(figures)
        results.append(
            Estimate(
                point,
                figures,
                errors,
                score,
                shares.get(_SCORE, 0.0),
                len(repeats),
                overloaded,
                passes,
                holds,
                broke,
            )
        )
    return results


def mean_figures(readings: list[Reading]) -> tuple[dict[str, float], ...]:
    if len(readings) == 1:
        return readings[0].figures
    return tuple(
        {tag: fmean(one[tag] for one in same_model if tag in one) for tag in same_model[0]}
        for same_model in zip(*(reading.figures for reading in readings), strict=True)
    )


def _variances(repeats: list[Reading], goal: Goal) -> dict[Key, float]:
    """Relative to the mean, so that points can be pooled."""
    variances = {}
    for index, means in enumerate(mean_figures(repeats)):
        for tag, mean in means.items():
            if mean > 0 and all(tag in reading.figures[index] for reading in repeats):
                variances[index, tag] = _variance(reading.figures[index][tag] / mean for reading in repeats)
    scores = [goal.score(reading.figures) for reading in repeats]
    if all(map(math.isfinite, scores)):
        variances[_SCORE] = _variance(scores)
    return variances


def _variance(values: Iterable[float]) -> float:
    values = list(values)
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)


def _error(own: float, count: int, pooled_sum: float, pooled_degrees: float) -> float:
    others = int(pooled_degrees) - (count - 1)
    borrowed = min(others, _BORROWED_DEGREES)
    theirs = max(0.0, pooled_sum - own * (count - 1)) / others if others else 0.0
    variance = (own * (count - 1) + theirs * borrowed) / (count - 1 + borrowed)
    return t_95(count - 1 + borrowed) * math.sqrt(variance / count)
