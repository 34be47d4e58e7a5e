"""The history as a search should see it: what each first reading says about a long run."""

import copy
from statistics import fmean, median

from msgspec.structs import replace

from tritune.common import outcome
from tritune.common.metrics import LATENCY, METRICS, OUTPUT_TAGS, P99
from tritune.common.points import SEARCH, Point, Proposal
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.stalls import MEDIAN, PERCENTILES, find_stalls
from tritune.coordinator.ranking.tails import tail_of

_CRASH = Reading(
    failure=outcome.Failure(outcome.CRASHED, "It has crashed.", whole_variant=True, cause=outcome.Cause.DIED)
)
_FEWEST_LETDOWNS = 3
_FALLS_SHORT = 0.92  # Of the throughput that the first reading had.
_LETDOWN = 1.15  # Times the percentile that the first reading had.


def as_expected(history: History, goal: Goal) -> History:
    """Each reading gets the tail that it is likely to have missed, and every point of a config that crashed fails."""
    stalls, gaps = find_stalls(history), _missed_tails(history, goal)
    if not (stalls.count or gaps or history.crashes or history.host_allowance > 1 or _outputs_matter(history, goal)):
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
                usual_ms = figures[MEDIAN]
                tails = {
                    tag: max(figures[tag], min(usual_ms + gap, usual_ms * ratio)) for tag, (gap, ratio) in gaps.items()
                }
                figures = figures | tails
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
    view.load_times_s, view.is_of_engine = history.load_times_s, history.is_of_engine
    return view


def with_repeats(history: History, point: Point, first: Reading) -> Reading:
    """Returns a first reading, with the mean timings of its repeats if it has any."""
    repeats = [one for repeat, one in history.records[point].readings.items() if repeat and not one.failure]
    if first.failure or not repeats:
        return first
    figures = dict(first.figures[0])
    for tag in (tag for tag in figures if tag in METRICS and METRICS[tag].is_timing):
        figures[tag] = fmean(one.figures[0].get(tag, figures[tag]) for one in repeats)
    return replace(first, figures=(figures,))


def without_luck(history: History, point: Point, first: Reading) -> Reading:
    """Returns a first reading, or its repeats' figures if they fell far short. A lucky one would hide better points."""
    if (repeated := with_repeats(history, point, first)) is first:
        return first
    has_longer_tail = repeated.figures[0].get(P99, 0.0) > _LETDOWN * first.figures[0].get(P99, 0.0)
    return repeated if has_longer_tail or repeated.throughput < _FALLS_SHORT * first.throughput else first


def with_outputs(history: History, goal: Goal) -> History:
    """Returns the readings as they are, but with what the output checks found."""
    if not _outputs_matter(history, goal):
        return history
    view = copy.copy(history)
    view.records = {point: copy.copy(record) for point, record in history.records.items()}
    for point, record in view.records.items():
        record.readings = {repeat: _with_outputs(history, point, one) for repeat, one in record.readings.items()}
    return view


def _is_adjusted(goal: Goal, point: Point, reading: Reading) -> bool:
    """A walk starts over with each change of the view, so it keeps its readings where it can.

    An open loop's finalists step back instead. And a pipeline's long tail is its nature, and does not cost throughput.
    """
    is_kept = point.is_open_loop or (len(point.variant.models) > 1 and goal.wants_only_capacity)
    return len(reading.loads) == 1 and MEDIAN in reading.figures[0] and not is_kept


def _outputs_matter(history: History, goal: Goal) -> bool:
    is_objective = any(tag in OUTPUT_TAGS for _, tag, _ in goal.terms())
    return history.outputs.any_differs or is_objective or any(goal.output_limits())


def _with_outputs(history: History, point: Point, reading: Reading) -> Reading:
    if reading.failure or not history.outputs.is_on:
        return reading
    return replace(reading, figures=history.outputs.annotate(point.variant, reading.figures))


def _missed_tails(history: History, goal: Goal) -> dict[str, tuple[float, float]]:
    """Returns how far tails lay above their medians, as a gap and a ratio, where several finalists broke a limit."""
    repeated = [record for record in history.records.values() if any(record.readings) and record.first]
    gaps = {}
    for limit in (
        limit for _, limit in goal.limits() if limit.tag in PERCENTILES and limit.is_max and not goal.models[1:]
    ):
        found = []
        for record in repeated:
            tail = tail_of((one.loads[0] for one in record.counted.values() if one.loads), LATENCY)
            first_ms = record.first.figures[0].get(limit.tag) if record.first and record.first.figures else None
            if tail and first_ms:
                pooled_ms = tail.histogram.quantile(PERCENTILES[limit.tag])
                if pooled_ms > _LETDOWN * first_ms and limit.spare(pooled_ms) < limit.margin:
                    found.append((pooled_ms, tail.histogram.quantile(0.5)))
        if len(found) >= _FEWEST_LETDOWNS:
            gaps[limit.tag] = (
                median(tail - usual for tail, usual in found),
                median(tail / usual for tail, usual in found),
            )
    return gaps
