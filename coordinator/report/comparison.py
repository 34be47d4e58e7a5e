"""Pairs the points of two checkpoints, and tells a regression from noise."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from statistics import NormalDist, median

from tritune.common.hardware import Hardware
from tritune.common.metrics import METRICS, P99, THROUGHPUT
from tritune.coordinator.plan.variants import swept_fields
from tritune.coordinator.report import words
from tritune.coordinator.report.results import Board, Result
from tritune.coordinator.report.tables import other_swept_paths
from tritune.coordinator.search.estimates import Estimate
from tritune.coordinator.search.points import Point

_P90 = "perf_latency_p90"
_FALSE_ALARMS = 0.01  # For all pairs together.
_FEWEST_FOR_CONSENSUS = 3


@dataclass
class Change:
    """One metric of one model at one point."""

    label: str
    variant: Hashable
    tag: str
    old: float
    new: float
    worse: float  # As a share of the old figure. Negative where it is better.
    noise: float
    is_repeated: bool
    body_worse: float  # For a p99: how much worse the p90 is.
    regressed: bool = False


@dataclass
class Comparison:
    changes: list[Change] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # Points that worked, and now fail or are overloaded.
    unpaired: int = 0


def compare(old: list[Result], new: list[Result], threshold: float) -> Comparison:
    comparison = Comparison()
    earlier = {result.sweep.subject: result for result in old}
    for name in sorted(earlier.keys() ^ {result.sweep.subject for result in new}):
        comparison.differences.append(f"{name} is only in the {'old' if name in earlier else 'new'} checkpoint.")
    for after in new:
        if (before := earlier.get(after.sweep.subject)) is None:
            continue
        comparison.differences += _model_differences(before, after)
        for theirs in before.boards:
            alike = [board for board in after.boards if _is_alike(theirs.hardware, board.hardware)]
            # Of several Triton versions in one checkpoint, the latest is the one in question.
            rivals = [board for board in before.boards if _is_alike(theirs.hardware, board.hardware)]
            if not alike:
                comparison.differences.append(
                    f"{after.sweep.subject} has no new results on hardware like {theirs.name}."
                )
            elif theirs is max(rivals, key=_latest):
                _pair(comparison, before, theirs, after, max(alike, key=_latest), threshold)
    return comparison


def _latest(board: Board) -> float:
    return max(measurement.time for measurement in board.measurements.values())


def _is_alike(first: Hardware, second: Hardware) -> bool:
    """An imported checkpoint does not say how many cores its host had."""
    same_cores = first.cores == second.cores or not (first.cores and second.cores)
    return same_cores and sorted(gpu.name for gpu in first.gpus) == sorted(gpu.name for gpu in second.gpus)


def _model_differences(before: Result, after: Result) -> Iterator[str]:
    old_models = {model.name: index for index, model in enumerate(before.sweep.models)}
    for index, model in enumerate(after.sweep.models):
        if model.name not in old_models:
            yield f"{model.name} is a new member."
            continue
        if model.tree != before.sweep.models[old_models[model.name]].tree:
            yield f"{model.name}: the model files differ."
        if before.default and after.default:
            was, now = (
                before.configs(before.default.variant)[old_models[model.name]],
                after.configs(after.default.variant)[index],
            )
            old_values = swept_fields(now, was)
            for path, value in swept_fields(was, now).items():
                yield (
                    f"{model.name}: config.pbtxt {path} was {old_values.get(path) or 'unset'}, and is "
                    f"{value or 'unset'}."
                )
    for what in ("launch_mode", "server", "client"):
        if (a := getattr(before.sweep, what)) != (b := getattr(after.sweep, what)):
            yield f"{after.sweep.subject}: the {what.replace('_', ' ')} settings were '{a}', and are '{b}'."


def _pair(comparison: Comparison, before: Result, theirs: Board, after: Result, ours: Board, threshold: float) -> None:
    for what, name in (
        ("triton", "Triton"),
        ("perf_analyzer", "perf_analyzer"),
        ("driver", "The driver"),
        ("cpu", "The CPU"),
    ):
        if (a := getattr(theirs.hardware, what)) != (b := getattr(ours.hardware, what)):
            comparison.differences.append(f"{name} was {a or 'unknown'}, and is {b or 'unknown'}.")
    paths = sorted({*other_swept_paths(before), *other_swept_paths(after)})

    def key(result: Result, point: Point) -> Hashable:
        variant = point.variant
        swept = [
            None
            if shape.is_default
            else (shape.instances, shape.max_batch_size, shape.batching, *(flat.get(p) for p in paths))
            for shape, flat in zip(variant.shapes, result.flat_configs(variant), strict=True)
        ]
        return (
            frozenset((m.name, one) for m, one in zip(result.sweep.models, swept, strict=True) if one),
            variant.gpu_count,
            point.demands,
        )

    def label(point: Point) -> str:
        on = f" on {ours.name}" if len(after.boards) > 1 else ""
        return f"{after.variants[point.variant].name} at {words.describe_load(point.demands)}{on}"

    old_rows = {key(before, row.point): row for row in theirs.rows}
    pairs = [(old_rows[k], row) for row in ours.rows if (k := key(after, row.point)) in old_rows]
    measured = {row.point for row in ours.rows}
    for point, failure in ours.failures:
        if point not in measured and key(after, point) in old_rows and not failure.worth_retrying:
            comparison.broken.append(f"{label(point)} now fails: {failure.message}")
    comparison.unpaired += len(theirs.rows) + len(ours.rows) - 2 * len(pairs)
    for tag in (THROUGHPUT, P99):
        changes = [
            change
            for was, now in pairs
            for entry, name in enumerate(after.sweep.entries)
            if (
                change := _change(
                    label(now.point) + (f", {name}" if after.is_shared else ""),
                    tag,
                    entry,
                    (theirs, was),
                    (ours, now),
                )
            )
        ]
        _judge(changes, threshold)
        comparison.changes += changes


def _change(label: str, tag: str, entry: int, *sides: tuple[Board, Estimate]) -> Change | None:
    old, new = (row.figures[entry] for _, row in sides)
    if not (old.get(tag) and new.get(tag)):
        return None
    is_repeated = all(tag in row.errors[entry] for _, row in sides)
    # A lone reading's doubt is how far its own windows differed.
    doubts = [
        row.errors[entry][tag] / row.figures[entry][tag]
        if tag in row.errors[entry]
        else board.behind(row.point)[-1].outcome.loads[entry].spread
        for board, row in sides
    ]
    worse = (new[tag] / old[tag] - 1) * (-1 if METRICS[tag].higher_is_better else 1)
    body = new[_P90] / old[_P90] - 1 if tag == P99 and old.get(_P90) and new.get(_P90) else worse
    return Change(
        label, sides[1][1].point.variant, tag, old[tag], new[tag], worse, math.hypot(*doubts), is_repeated, body
    )


def _judge(changes: list[Change], threshold: float) -> None:
    if not changes:
        return
    usual = median(change.worse for change in changes)
    if len(changes) >= 2 * _FEWEST_FOR_CONSENSUS:
        # How pairs scatter tells the noise of lone readings. A real change to some points widens one side only.
        scatter = 1.4826 * median(usual - change.worse for change in changes if change.worse <= usual)
        across = min(scatter, threshold / 2) * NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(changes))
        for change in changes:
            change.noise = change.noise if change.is_repeated else max(change.noise, across)
    beyond = [change for change in changes if change.worse > max(threshold, change.noise)]
    is_general = len(beyond) >= max(_FEWEST_FOR_CONSENSUS, 0.7 * len(changes))
    for change in beyond:
        # One pause of the host moves a short run's p99, or one point's figures. It does not move the bulk of
        # the requests at several points.
        neighbours = [other for other in changes if other.variant == change.variant and other is not change]
        is_seconded = (
            not neighbours or change.body_worse > 3 * threshold or any(x.body_worse > threshold / 2 for x in neighbours)
        )
        change.regressed = change.is_repeated or is_general or (change.body_worse > threshold and is_seconded)
