"""Which points are worth repeating: the best so far, and each that may still beat the best that has held."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from tritune.common.points import CONFIRM, Point, Variant
from tritune.coordinator.ranking import crashes
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.verdict import CLEARLY_BETTER, TIE
from tritune.coordinator.search import first_loads
from tritune.coordinator.search.load_finder import LoadFinder, Sighting
from tritune.coordinator.search.stages.stage import Context

WITHIN_REACH = 0.1  # Of the score. A first reading that is further behind the best is no finalist.
_FAR_BETTER = 0.2


@dataclass(frozen=True)
class Newcomer:
    """A point that has not been repeated, with the score that it is likely to have."""

    point: Point
    score: float
    is_step: bool = False  # It is another load for a variant that has been repeated.

    def may_beat(self, best: Estimate | None, luck: float, lead: float) -> bool:
        """Returns whether it would gain `lead` on the best, if its reading was unlucky by `luck`."""
        if best is None:
            return True
        if self.is_step:  # Its score is no reading's. A variant that holds is moved only for a clear gain.
            return self.score > best.adjusted_score + (
                CLEARLY_BETTER if self.point.variant == best.point.variant else lead
            )
        has_only_to_tie = lead <= TIE and self.point.needs < best.point.needs
        return self.score + luck > best.adjusted_score + (-TIE if has_only_to_tie else lead)


def by_first_readings(context: Context, count: int) -> list[Newcomer]:
    """Returns the best points of the leading variants, best first. A tie goes to the one that needs less."""
    merits = {
        point: context.problem.merit(context.expected.records[point].readings[0]) for point in context.leaders.values()
    }
    if not merits:
        return []
    best = max(merits.values())
    near = [point for point, merit in merits.items() if merit >= (best.slack, best.score - WITHIN_REACH)][:count]
    near.sort(key=lambda point: (0, point.needs) if merits[point].score > best.score - TIE else (1, ()))
    return [Newcomer(point, merits[point].score) for point in near]


def other_loads(context: Context) -> list[Newcomer]:
    """Returns another load for each variant whose finalist fell short, and a higher rate for one that has room."""
    suspects, goal = crashes.suspects(context.history), context.problem.goal
    steps = []
    for variant, rows in context.verdict.by_variant.items():
        tested = [row for row in rows if is_tested(context.history, row.point) and goal.admits_outputs(row.figures)]
        if tested and variant not in suspects and variant not in context.history.crashes:
            steps += _other_load(context, variant, max(tested, key=lambda row: row.score), tested)
    return steps


def safest_of_the_doubted(context: Context, best: Estimate | None) -> list[Newcomer]:
    """Returns the point with most to spare, among the untested that look far better than the best that has held.

    One finalist that falls short casts doubt on all first readings, which must not hand the win to a much slower point.
    """
    suspects, bar = crashes.suspects(context.history), best.score + _FAR_BETTER if best else -math.inf
    rows = [
        row
        for row in context.verdict.rows
        if row.standing >= Standing.DOUBTFUL and row.score > bar and row.point.variant not in suspects
        if not is_tested(context.history, row.point) and is_holding(context, row)
    ]
    rows.sort(key=lambda row: context.problem.strain(row.expected))
    return [Newcomer(row.point, row.score) for row in rows[:1]]


def is_holding(context: Context, row: Estimate) -> bool:
    """Returns whether a point may yet be confirmed at its load."""
    problem = context.problem
    if not row.repeats:  # Other points' repeats may have put it in doubt, but only its own readings can refute it.
        return row.passes and not row.broke and problem.strain(row.expected) <= 1
    is_cautious_enough = bool(row.held_s) or not problem.caution or problem.strain(row.expected) <= 1
    return row.standing == Standing.SOUND and is_cautious_enough


def is_tested(history: History, point: Point) -> bool:
    """Returns whether confirmation has asked for a point."""
    return history.knows(point, 1) or history.asked(point, CONFIRM)


def _other_load(context: Context, variant: Variant, top: Estimate, tested: list[Estimate]) -> list[Newcomer]:
    problem, history = context.problem, context.history
    line = [point for point in history.by_variant[variant] if point.line == top.point.line]
    tested = [row for row in tested if row.point in line]
    sound = [row for row in tested if is_holding(context, row)]
    if waiting := [row for row in sound if not history.knows(row.point, 1)]:
        return [Newcomer(row.point, row.score, is_step=True) for row in waiting]
    if variant.is_default and not any(_passed_at_first(context, row.point) for row in tested):
        return []  # It was repeated only for comparison.
    if any(point in line for point, _ in history.pending):
        return []
    if not problem.shape.is_rate and any(row.broke for row in tested):  # Fewer clients would only break it later.
        return []
    if len(sound) == len(tested) and not (problem.shape.is_rate and problem.goal.wants_most_requests):
        return []
    # One short reading may have been unlucky, so the search's count only where they show an overload or a failure.
    firsts = ((point, history.first(point)) for point in line if not any(row.point == point for row in tested))
    sightings = [Sighting.of(problem, point, one) for point, one in firsts if one and (one.overloaded or one.failure)]
    heaviest_sound = max(sound, key=lambda row: row.point.load, default=None)
    for row in (row for row in tested if row not in sound or row is heaviest_sound):
        kept_up = fmean(one.kept_up for one in history.records[row.point].counted.values())
        pooled = Sighting.of(problem, row.point, Reading(row.expected, row.overloaded, kept_up=kept_up))
        if row is heaviest_sound:
            pooled = replace(pooled, holds=True, shortfall=min(pooled.shortfall, 1.0))
        elif pooled.shortfall > pooled.strain and not row.overloaded:  # It is nearer to a floor than to a ceiling.
            pooled = replace(pooled, holds=True, shortfall=max(pooled.shortfall, 1 + TIE))
        else:
            pooled = replace(pooled, holds=False)
        sightings.append(pooled)
    lightest = first_loads.lightest(problem, first_loads.lone_reading(problem, history))
    point = LoadFinder(problem, sightings, lightest).next_point(CLEARLY_BETTER)
    if point is None or is_tested(history, point):
        return []
    # Fewer clients may serve as much. A rate is its own throughput.
    change = math.log(point.load / top.point.load) if problem.shape.is_rate and problem.goal.wants_most_requests else 0
    return [Newcomer(point, top.score + change, is_step=True)]


def _passed_at_first(context: Context, point: Point) -> bool:
    first = context.history.first(point)
    return bool(first and not first.failure and context.problem.goal.passes(first.figures))


def scatter(goal: Goal, history: History) -> float:
    """Returns the deviation of one reading's score, from the points that have several."""
    squares, degrees = 0.0, 0
    for record in (record for record in history.records.values() if any(record.readings)):
        scores = [goal.score(one.figures) for one in record.readings.values() if not one.failure]
        if len(scores := list(filter(math.isfinite, scores))) > 1:
            squares, degrees = squares + sum((one - fmean(scores)) ** 2 for one in scores), degrees + len(scores) - 1
    return max(history.host_scatter, math.sqrt(squares / max(1, degrees)))
