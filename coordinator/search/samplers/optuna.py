"""Optuna's sampler, for those who know it from Model Analyzer. The study is rebuilt from the history each time."""

import math
from collections.abc import Sequence
from typing import Any

import optuna

from tritune.common.points import SEARCH, ModelVariant, Point, Variant
from tritune.common.settings import Setting
from tritune.coordinator.engines.member import Member
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.expectation import as_expected
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.samplers.sampler import Sampler

_TRIES = 200
_SAMPLER_TRIES = 3
_FAILED = -100.0
_PENALTY = 5  # A score is a logarithm, so no gain makes up for this, and a point that breaks a limit ranks last.


class OptunaSampler(Sampler):
    """Proposes points by Optuna's TPE sampler, until `patience` of them in a row bring no gain."""

    stored_name = "OptunaSearch"
    description = "Optuna's search"

    def __init__(
        self,
        problem: Problem,
        trials: tuple[int | None, int | None],
        percentages: tuple[float | None, float | None],
        patience: int,
        concurrency_formula: bool,
    ) -> None:
        """`trials` and `percentages` each give the fewest and the most points, where they apply."""
        super().__init__(problem)
        self.trials, self.percentages = trials, percentages
        self.patience, self.concurrency_formula = patience, concurrency_formula

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        history = as_expected(history, self.goal)
        results = [(point, self.problem.merit(reading)) for point, reading in history.firsts(SEARCH)]
        asked = len(results) + len(history.waiting(SEARCH))
        fewest, most = self._bounds()
        since_best = len(results) - 1 - max(range(len(results)), key=lambda index: results[index][1], default=-1)
        if asked >= most or (len(results) >= fewest and since_best >= self.patience):
            return []
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        axes = self._axes()
        ranges: dict[str, Any] = {name: self._distribution(name, len(values)) for name, values in axes.items()}
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=asked))
        for point, (slack, score) in results:
            if (coordinates := self._coordinates(point, axes)) is not None:
                penalty = _PENALTY * (1 - math.tanh(slack)) if slack else 0.0
                value = _FAILED if slack < _FAILED or math.isinf(score) else score - penalty
                study.add_trial(optuna.trial.create_trial(params=coordinates, distributions=ranges, value=value))
        for attempt in range(_TRIES):
            if attempt == _SAMPLER_TRIES:  # The sampler keeps naming what is known.
                study.sampler = optuna.samplers.RandomSampler(seed=asked)
            numbers = study.ask(ranges).params
            point = self._point({name: values[numbers[name]] for name, values in axes.items()})
            if self.space.allows(point) and not history.asked(point, SEARCH):
                return [point]
        return []

    def expected(self, history: History) -> int:
        fewest, most = self._bounds()
        return min(most, max(fewest + self.patience // 2, sum(1 for _ in history.firsts(SEARCH)) + 2))

    def _bounds(self) -> tuple[int, int]:
        size = math.prod(map(len, self._axes().values()))
        lows, highs = (
            [value for value in (count, share and round(size * share / 100)) if value is not None]
            for count, share in zip(self.trials, self.percentages, strict=True)
        )
        return int(max(lows)), int(max(2, min(highs)))

    def _axes(self) -> dict[str, Sequence[Any]]:
        axes: dict[str, Sequence[Any]] = {"gpus": self.space.gpu_counts}
        for index, member in enumerate(self.space.members):
            parts = [_parts(member, model_variant) for model_variant in member.variants]
            for axis, values in enumerate(zip(*parts, strict=True)):
                axes[f"base {index} {axis}"] = sorted(set(values))
            axes |= {f"setting {index} {setting.path}": _in_order(setting) for setting in member.overlays}
        for index, entry in enumerate(self.space.entries):
            axes[f"batch {index}"] = entry.batch_sizes
            if not self.concurrency_formula or entry.is_rate or entry.loads_written:
                axes[f"load {index}"] = entry.ladder
        return axes

    def _distribution(self, name: str, count: int) -> Any:
        members = enumerate(self.space.members)
        unordered = {
            f"setting {i} {one.path}" for i, member in members for one in member.overlays if not one.is_ordered
        }
        if name in unordered:
            return optuna.distributions.CategoricalDistribution(range(count))
        return optuna.distributions.IntDistribution(0, count - 1)

    def _coordinates(self, point: Point, axes: dict[str, Sequence[Any]]) -> dict[str, int] | None:
        values: dict[str, Any] = {"gpus": point.variant.gpu_count}
        for index, (member, model_variant) in enumerate(zip(self.space.members, point.variant.models, strict=True)):
            parts = _parts(member, member.base_of(model_variant))
            values |= {f"base {index} {axis}": part for axis, part in enumerate(parts)}
            values |= {f"setting {index} {path}": label for path, label in member.labels(model_variant).items()}
        for index, demand in enumerate(point.demands):
            values |= {f"batch {index}": demand.batch_size, f"load {index}": demand.load}
        if point.variant.is_default or any(values[name] not in axis for name, axis in axes.items()):
            return None
        return {name: axis.index(values[name]) for name, axis in axes.items()}

    def _point(self, values: dict[str, Any]) -> Point:
        model_variants = []
        for index, member in enumerate(self.space.members):
            wanted = tuple(value for name, value in values.items() if name.startswith(f"base {index} "))
            by_parts = {_parts(member, one): one for one in member.variants}
            # A variant that limits its batches has no queue delay.
            base = by_parts.get(wanted) or by_parts.get((*wanted[:2], 0, *wanted[3:]), member.default)
            labels = {setting.path: values[f"setting {index} {setting.path}"] for setting in member.overlays}
            model_variants.append(member.overlay(base, labels))
        variant, demands = Variant(tuple(model_variants), values["gpus"]), []
        for index, entry in enumerate(self.space.entries):
            sizes = (one.preferred_size or max(1, one.max_batch_size) for one in model_variants)
            by_formula = 2 * max(self.space.instances(variant, i) * size for i, size in enumerate(sizes))
            demands.append(
                entry.demand(values.get(f"load {index}", entry.nearest(by_formula)), values[f"batch {index}"])
            )
        return Point(variant, tuple(demands))


def _parts(member: Member, base: ModelVariant) -> tuple[Any, ...]:
    """Returns a base variant's place on each of its axes."""
    if not member.is_automatic:
        return (base,)
    labels = member.labels(base)
    others = (labels[setting.path] for setting in member.in_bases if setting.role is None)
    return (base.instances, base.sizes, base.delay_us, *others)


def _in_order(setting: Setting) -> list[str]:
    choices = sorted(setting.choices, key=lambda choice: choice.value) if setting.is_ordered else setting.choices
    return [choice.label for choice in choices]
