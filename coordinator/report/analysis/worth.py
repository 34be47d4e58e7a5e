"""What each tuned setting was worth: pairs of points that differ in that setting alone, at the same load."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from tritune.common.metrics import P99
from tritune.common.outcome import Failure
from tritune.common.points import DEFAULT_KEY, Point
from tritune.common.settings import Role, Setting
from tritune.coordinator.engines.triton.variants import shapes_batching
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.lone_pairs import judge_change
from tritune.coordinator.ranking.totals import relative_change
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.analysis.settings import labels_of

_MOST_VALUES = 4  # Of one setting.


@dataclass(frozen=True)
class Worth:
    """What the answer's value of a setting gains over one other value."""

    model: str
    setting: Setting
    label: str
    other: str  # Empty where no two points differ in this setting alone.
    tag: str  # The goal's first objective.
    change: float | None = None  # As a share of the other value's figure.
    p99_change: float | None = None
    is_at_answer: bool = False  # Everything else was as in the answer.
    note: str = ""

    @property
    def verdict(self) -> str:
        if self.change is None:
            return self.note
        return "; ".join(filter(None, [judge_change(self.tag, self.change), self.note]))


def worths(result: Result, ranking: Ranking) -> list[Worth]:
    if result.is_one_engine:  # Its settings gain by bearing more load, which a pair at one load would hide.
        return []
    measured: dict[Point, Estimate | Failure] = dict(ranking.failures)
    measured |= {row.point: row for row in (*ranking.rows, *ranking.asides)}
    found: list[Worth] = []
    for index, model in enumerate(result.sweep.models):
        for setting in model.settings:
            found += _of_setting(result, ranking, measured, index, setting)
    return found


def _of_setting(
    result: Result, ranking: Ranking, measured: dict[Point, Estimate | Failure], index: int, setting: Setting
) -> Iterator[Worth]:
    model, answer = result.sweep.models[index], ranking.featured.point
    own, tag = labels_of(model, answer.variant.models[index])[setting.path], next(result.goal.terms())[1]
    groups: dict[Hashable, dict[str, Point]] = defaultdict(dict)
    for point in (*measured, answer):
        label = labels_of(model, point.variant.models[index])[setting.path]
        groups[_all_else(point, index, setting)][label] = point
    pairs: dict[str, tuple[Estimate, Point]] = {}
    ours = [
        (row, group) for group in groups.values() if own in group and isinstance(row := measured[group[own]], Estimate)
    ]
    # The nearer a pair is to the answer, the more it says about it.
    for row, group in sorted(
        ours, key=lambda pair: (pair[0].point == answer, pair[0].passes, pair[0].score), reverse=True
    ):
        pairs = {label: (row, point) for label, point in group.items() if label != own} | pairs
    if not pairs:
        yield Worth(model.name, setting, own, "", tag, note="not measured by itself")
    for other in sorted(pairs, key=lambda label: (label != setting.default.label, label))[:_MOST_VALUES]:
        row, point = pairs[other]
        theirs, is_at_answer = measured[point], row.point == answer
        if isinstance(theirs, Failure):
            note = f"{other} failed: {theirs.kind.replace('_', ' ')}"
            yield Worth(model.name, setting, own, other, tag, is_at_answer=is_at_answer, note=note)
            continue
        # Only where one of the two differs is this setting the cause.
        findings = {
            label: ranking.history.outputs.finding(one.variant) for label, one in ((own, row.point), (other, point))
        }
        differing = [label for label, found in findings.items() if found and any(found.differs)]
        note = f"the outputs of {differing[0]} differ" if len(differing) == 1 and all(findings.values()) else ""
        change, p99_change = relative_change(row, theirs, tag), relative_change(row, theirs, P99)
        yield Worth(model.name, setting, own, other, tag, change, p99_change, is_at_answer, note)


def _all_else(point: Point, index: int, setting: Setting) -> Hashable:
    """Returns a key that is equal for two points that differ in nothing but that setting."""
    models, own = point.variant.models, point.variant.models[index]
    base: Hashable = own.base_key.removeprefix(f"{DEFAULT_KEY}-")
    if shapes_batching(setting):  # Its base variants differ, so their numbers must tell.
        numbers = {Role.INSTANCES: own.instances, Role.BATCH: own.sizes, Role.DELAY: own.delay_us}
        base = tuple(value for role, value in numbers.items() if role != setting.role), own.batching
    others = tuple(pair for pair in own.settings if pair[0] != setting.path)
    return base, others, models[:index], models[index + 1 :], point.variant.gpu_count, point.demands
