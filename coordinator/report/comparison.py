"""Pairs the points of two checkpoints, and tells a regression from noise."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist, median

from tritune.common.hardware import Hardware
from tritune.common.metrics import METRICS, P99, THROUGHPUT
from tritune.common.points import Point
from tritune.coordinator import words
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.engines.triton.configs import swept_fields
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.report import losses, steadiness
from tritune.coordinator.report.results import Ranking, Result, gather
from tritune.coordinator.report.tables import other_swept_paths

_P90 = "perf_latency_p90"
_FALSE_ALARMS = 0.01  # For all pairs together.
_FEWEST_FOR_CONSENSUS = 3
_REACH_OF_STOLEN_TIME = 4  # It comes in bursts, so it can move a tail by several times its share.
_MOST_STEADILY_STOLEN = 0.1  # Beyond this share, two runs that lost as much were not slowed alike.


@dataclass
class Change:
    """Holds the old and new values of one metric of one model at one point."""

    label: str
    variant: Hashable
    tag: str
    old: float
    new: float
    worse: float  # As a share of the old figure. Negative where it is better.
    noise: float
    is_repeated: bool
    body_worse: float  # For a p99: how much worse the p90 is.
    old_host_doubt: float  # The share by which an unsteady host may have slowed each side.
    new_host_doubt: float
    regressed: bool = False
    is_unclear: bool = False  # The hosts were too unsteady to tell.


@dataclass
class Comparison:
    changes: list[Change] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)  # Models and points that worked, and now do not.
    unsteady: list[str] = field(default_factory=list)  # How the hosts were, where that leaves a doubt.
    unpaired: int = 0


def compare(old: Contents, new: Contents, threshold: float) -> Comparison:
    comparison = Comparison()
    earlier, later = (
        {name: gather(contents, sweep, ReportOptions()) for name, sweep in contents.latest_sweeps().items()}
        for contents in (old, new)
    )
    comparison.differences += [f"{name} is only in the new checkpoint." for name in sorted(later.keys() - earlier)]
    has_overlap = bool(earlier.keys() & {*later, *new.endings})
    for name, before in earlier.items():
        after, ending = later.get(name), new.endings.get(name)
        # Results of an earlier run in the same folder must not hide that the last one could not load the model.
        if after and after.rankings and not (ending and ending.failure and not ending.scope):
            _compare_subject(comparison, before, after, threshold)
        elif before.rankings and has_overlap and (loss := losses.lost_model(name, new, after)):
            comparison.broken.append(loss)
        else:
            comparison.differences.append(f"{name} is only in the old checkpoint.")
    return comparison


def _compare_subject(comparison: Comparison, before: Result, after: Result, threshold: float) -> None:
    comparison.differences += _model_differences(before, after)
    for theirs in before.rankings:
        alike = [ranking for ranking in after.rankings if _is_alike(theirs.hardware, ranking.hardware)]
        # Of several Triton versions in one checkpoint, the latest is the one in question.
        rivals = [ranking for ranking in before.rankings if _is_alike(theirs.hardware, ranking.hardware)]
        if not alike:
            comparison.differences.append(f"{after.sweep.subject} has no new results on hardware like {theirs.name}.")
        elif theirs is max(rivals, key=_latest):
            _pair(comparison, before, theirs, after, max(alike, key=_latest), threshold)


def _latest(ranking: Ranking) -> float:
    return max(measurement.time for measurement in ranking.measurements.values())


def _is_alike(first: Hardware, second: Hardware) -> bool:
    """Returns whether two hardware classes have the same GPUs and cores.

    An imported checkpoint does not say how many cores its host had, so it matches any number.
    """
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


def _pair(
    comparison: Comparison, before: Result, theirs: Ranking, after: Result, ours: Ranking, threshold: float
) -> None:
    for what, name in (
        ("triton", "Triton"),
        ("perf_analyzer", "perf_analyzer"),
        ("engine", "Engine"),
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
            if model_variant.is_default
            else (
                model_variant.instances,
                model_variant.max_batch_size,
                model_variant.batching,
                *(flat.get(p) for p in paths),
            )
            for model_variant, flat in zip(variant.models, result.flat_configs(variant), strict=True)
        ]
        return (
            frozenset((m.name, one) for m, one in zip(result.sweep.models, swept, strict=True) if one),
            variant.gpu_count,
            point.demands,
        )

    def label(point: Point) -> str:
        on = f" on {ours.name}" if len(after.rankings) > 1 else ""
        return f"{after.describe(point.variant)} at {words.describe_load(point.demands)}{on}"

    old_rows = {key(before, row.point): row for row in theirs.rows}
    pairs = [(old_rows[k], row) for row in ours.rows if (k := key(after, row.point)) in old_rows]
    lost: dict[Hashable, str] = {}
    for same, text in losses.lost_points(before, theirs, partial(key, before), after, ours, partial(key, after)):
        lost.setdefault(same, text)
    comparison.broken += lost.values()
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
        if any(change.is_unclear for change in changes):
            comparison.unsteady += [
                f"{after.sweep.subject}, {side} run: {steadiness.sentence(ranking)}"
                + (f" {words.capitalised(steadiness.describe_spells(ranking.spells))}." if ranking.spells else "")
                for side, ranking in (("old", theirs), ("new", ours))
                if steadiness.sentence(ranking)
            ]


def _change(label: str, tag: str, entry: int, *sides: tuple[Ranking, Estimate]) -> Change | None:
    old, new = (row.figures[entry] for _, row in sides)
    if not (old.get(tag) and new.get(tag)):
        return None
    is_repeated = all(tag in row.intervals[entry] for _, row in sides)
    # The end of each interval that faces the other. A lone reading's doubt is how far its own windows differed.
    ends = (1, 0) if new[tag] > old[tag] else (0, 1)
    doubts = [
        abs(row.own_intervals[entry][tag][end] / row.figures[entry][tag] - 1)
        if is_repeated
        else min(one.outcome.loads[entry].spread for one in ranking.behind(row.point))
        for (ranking, row), end in zip(sides, ends, strict=True)
    ]
    worse = (new[tag] / old[tag] - 1) * (-1 if METRICS[tag].higher_is_better else 1)
    body = new[_P90] / old[_P90] - 1 if tag == P99 and old.get(_P90) and new.get(_P90) else worse
    old_host, new_host = (steadiness.doubt(ranking, row.point) for ranking, row in sides)
    # Some virtual machines always lose time, so a little that both runs lost does not count.
    old_stolen, new_stolen = (steadiness.stolen(ranking, row.point) for ranking, row in sides)
    usual = min(old_stolen, new_stolen, _MOST_STEADILY_STOLEN)
    old_host = max(old_host, old_stolen - usual)
    new_host = max(new_host, _REACH_OF_STOLEN_TIME * (new_stolen - usual))
    variant = sides[1][1].point.variant
    return Change(
        label, variant, tag, old[tag], new[tag], worse, math.hypot(*doubts), is_repeated, body, old_host, new_host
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
    for change in changes:
        _allow_for_hosts(change, threshold)


def _allow_for_hosts(change: Change, threshold: float) -> None:
    """Marks a change as unclear if a slow host could have decided it.

    A slow new host can fake a regression, and a slow old one can hide one.
    """
    sign = -1 if METRICS[change.tag].higher_is_better else 1

    def worse_if_slowed_by(factor: float) -> float:
        return float(sign * (change.new / change.old * factor**sign - 1))

    if change.regressed and change.new_host_doubt > threshold:
        change.is_unclear = worse_if_slowed_by(1 / (1 + change.new_host_doubt)) <= max(threshold, change.noise)
        change.regressed &= not change.is_unclear
    if not change.regressed and change.old_host_doubt > threshold:
        change.is_unclear |= worse_if_slowed_by(1 + change.old_host_doubt) > threshold
