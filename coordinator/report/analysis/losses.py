"""What worked in an older checkpoint and does not in a newer one: models, configs and points."""

from collections.abc import Callable, Hashable, Iterator

from tritune.common.metrics import ERROR_RATE
from tritune.common.outcome import FELL_BEHIND
from tritune.common.points import Point
from tritune.coordinator import words
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.checkpoint.records import IMPORTED
from tritune.coordinator.ranking.regressions import risen_error_rate
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result

Key = Callable[[Point], Hashable]  # Equal for a point and its counterpart.


def lost_model(name: str, new: Contents, result: Result | None) -> str:
    """Says why a model of the old checkpoint has no result in the new one.

    The text is empty if the model was plainly not asked for.
    """
    ending = new.endings.get(name)
    if failure := (ending and ending.failure) or (result and result.first_failure):
        return f"{name} could not be measured: {failure.message}"
    if ending or result:
        return f"{name} has no results: its sweep ended before the first."
    if any(sweep.hold_s is None and sweep.launch_mode != IMPORTED for sweep in new.latest_sweeps().values()):
        return f"{name} has no results, and a checkpoint of 0.1.0 does not say whether it failed to load."
    return ""


def lost_points(
    before: Result, theirs: Ranking, old_key: Key, after: Result, ours: Ranking, new_key: Key
) -> Iterator[tuple[Hashable, str]]:
    """Yields a key and a sentence for each point that worked in the old results and does not in the new."""

    def label(result: Result, point: Point) -> str:
        on = f" on {ours.name}" if after.rankings[1:] else ""
        return f"{result.describe(point.variant)} at {words.describe_load(point.demands)}{on}"

    old_rows = {old_key(row.point): row for row in theirs.rows}
    new_rows = {new_key(row.point): row for row in ours.rows}
    crashed_before = {old_key(point) for points in theirs.history.crashes.values() for point in points}
    for point in (point for points in ours.history.crashes.values() for point in points):
        key = new_key(point)
        if key not in crashed_before and (key in old_rows or not crashed_before):
            yield key, f"{label(after, point)} now crashes. {ours.first_crash}"
    for point, failure in ours.failures:
        key = new_key(point)
        if failure.kind == FELL_BEHIND:  # That says nothing about the model.
            continue
        if key in old_rows and (key not in new_rows or new_rows[key].broke) and not old_rows[key].broke:
            yield key, f"{label(after, point)} now fails: {failure.message}"
    for key, row in old_rows.items():
        if key in new_rows and new_rows[key].overloaded and not row.overloaded:
            yield key, f"{label(after, new_rows[key].point)} is now overloaded."
    is_unfinished = after.ending.lacks_points if after.ending else after.sweep.hold_s is not None
    reason = "the new sweep ended before it" if is_unfinished else ""
    if newly_skipped := [why for what, why in after.sweep.skipped if (what, why) not in before.sweep.skipped]:
        reason = reason or f"it was skipped, as {newly_skipped[0]}"
    for key, row in old_rows.items() if reason and not any(after.sweep.top_loads) else ():
        if key not in new_rows:
            yield key, f"{label(before, row.point)} has no new result: {reason}."
    if text := _more_errors(theirs, ours):
        yield ERROR_RATE, f"{after.sweep.subject} {text}"


def _more_errors(theirs: Ranking, ours: Ranking) -> str:
    old, new = (
        [load for one in ranking.measurements.values() for load in one.outcome.loads] for ranking in (theirs, ours)
    )
    if not (rates := risen_error_rate(old, new)):
        return ""
    message = next(load.error_message for load in new if load.errors)
    before, now = map(words.share, rates)
    return f"now fails {now} of its requests, where it failed {before}: {message}"
