"""The history as a search should see it: what each first reading says about a long run."""

import math
from statistics import fmean

from msgspec.structs import replace

from tritune.common import outcome
from tritune.common.metrics import METRICS, OUTPUT_TAGS
from tritune.common.points import CURVE, SEARCH, Point, Proposal, Variant
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.stalls import MEDIAN, PERCENTILES, find_stalls
from tritune.coordinator.ranking.verdict import TIE
from tritune.coordinator.search.problem import Merit, Problem

_CRASH = Reading(
    failure=outcome.Failure(outcome.CRASHED, "It has crashed.", whole_variant=True, cause=outcome.Cause.DIED)
)


def as_expected(history: History, goal: Goal) -> History:
    """Returns the history with each reading corrected to what a long run would show.

    A reading gets the tail that it is likely to have missed, and every point of a config that crashed fails.
    """
    stalls = find_stalls(history)
    if not (stalls.count or history.crashes or history.host_allowance > 1 or _outputs_matter(history, goal)):
        return history
    limited = {limit.tag for _, limit in goal.limits() if limit.tag in PERCENTILES}
    view = History(history.outputs)
    view.crashes = history.crashes
    for point, record in history.records.items():
        for repeat, reading in record.readings.items():
            if point.variant in history.crashes:
                reading = _CRASH
            elif _is_adjusted(goal, point, reading):
                figures = stalls.expected(point, reading)
                allowed = {tag: figures[tag] * history.host_allowance for tag in limited if tag in figures}
                reading = replace(reading, figures=(figures | allowed,))
            reading = _with_outputs(history, point, reading)
            for role in record.roles or (SEARCH,):
                view.add(Proposal(point, role, repeat), reading)
    for point in (point for points in history.crashes.values() for point in points if not history.knows(point)):
        view.add(Proposal(point, SEARCH), _CRASH)
    for proposal in history.pending.values():
        for role in (proposal.role, *history.records[proposal.point].roles):
            view.begin(replace(proposal, role=role))
    view.start_times_s, view.is_of_engine = history.start_times_s, history.is_of_engine
    return view


def with_repeats(history: History, point: Point, first: Reading) -> Reading:
    """Returns a first reading, with the mean timings of its repeats if it has any.

    A reading that was good by chance would hide better points.
    """
    repeats = [one for repeat, one in history.records[point].readings.items() if repeat and not one.failure]
    if first.failure or not repeats:
        return first
    figures = dict(first.figures[0])
    for tag in (tag for tag in figures if tag in METRICS and METRICS[tag].is_timing):
        figures[tag] = fmean(one.figures[0].get(tag, figures[tag]) for one in repeats)
    return replace(first, figures=(figures,))


def _is_adjusted(goal: Goal, point: Point, reading: Reading) -> bool:
    """Returns whether a reading's figures are corrected for stalls and an unsteady host.

    The local search starts over with each change of the figures, so they stay where they can. An open loop's finalists
    step back instead. And a pipeline's long tail is its nature, and does not cost throughput.
    """
    is_kept = point.is_open_loop or (len(point.variant.models) > 1 and goal.wants_only_capacity)
    return len(reading.loads) == 1 and MEDIAN in reading.figures[0] and not is_kept


def _outputs_matter(history: History, goal: Goal) -> bool:
    is_objective = any(tag in OUTPUT_TAGS for _, tag, _ in goal.terms())
    return history.outputs.any_differs or is_objective or any(goal.output_limits())


def _with_outputs(history: History, point: Point, reading: Reading) -> Reading:
    if reading.failure or not history.outputs.has_metrics:
        return reading
    return replace(reading, figures=history.outputs.annotate(point.variant, reading.figures))


def leading_points(problem: Problem, history: History) -> dict[Variant, Point]:
    """Returns each variant's best point by its first reading, best first. On a plateau that is the lightest load."""
    readings = ((point, reading) for point, reading in history.firsts(SEARCH, CURVE) if not reading.failure)
    ranked = sorted(((problem.merit(reading), point) for point, reading in readings), reverse=True)
    best: dict[Variant, tuple[Merit, Point]] = {}
    for merit, point in ranked:
        top, chosen = best.setdefault(point.variant, (merit, point))
        # The further the load falls, the more of a gain may be given up for the shorter wait.
        doublings = math.log2(chosen.load / point.load) if 0 < point.load < chosen.load else 0.0
        if doublings and merit >= (top.slack, top.score - max(1.0, doublings) * TIE / 2):
            best[point.variant] = (top, point)
    return {variant: point for variant, (_, point) in best.items()}
