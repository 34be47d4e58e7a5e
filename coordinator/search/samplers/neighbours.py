"""The variants next to one, in groups that each change one kind of thing. Its reading tells which are worth a try."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tritune.common.metrics import METRICS
from tritune.common.outcome import Stage
from tritune.common.points import ModelVariant, Point, Variant
from tritune.common.settings import Setting
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.problem import Problem

Group = Callable[[Point, Reading], Iterable[Point]]


class _Change(NamedTuple):
    """Says how a member's instances, batch and queue delay change. What is left out stays."""

    instances: Callable[[int], int] = lambda count: count
    batch: Callable[[ModelVariant, Stage], float] = lambda model, _: model.batch_limit
    delay_factor: float = 1.0
    delay_share: float = 0.0  # Of the time that a batch takes. It applies where there is no delay yet.


_START_BATCH = 32
_HELD_UP = 0.25  # A member with this share of the longest queue holds requests up too.
_SATURATED = 0.85  # The share of its time for which an instance is busy.
_OFTEN_FULL = 0.02  # The share of requests in full batches from which a larger batch may shorten the tail.
# Queue delays, as shares of the time that a batch takes. The first is the one that goes with more instances.
_DELAY_SHARES = (0.4, 0.1)
_LONGEST_DELAY_SHARE = 0.35  # Of a latency limit.
_MOST_VALUES_TRIED = 8  # Of one setting. A longer list is a range, of which a few tell enough.


class Neighbours:
    """Makes the points next to a given one, for the local search to try."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._space, goal = problem, problem.space, problem.goal
        bounds = (limit.bound for _, limit in goal.limits() if limit.is_max and METRICS[limit.tag].unit == "ms")
        self._longest_delay_us = 1000 * _LONGEST_DELAY_SHARE * min(bounds, default=math.inf)

    def groups(self) -> list[Group]:
        """Returns the groups in the order of their usual gains."""
        groups: list[Group] = [self._listed, self._more_instances, self._larger_batches]
        if self._problem.shape.is_rate:  # Clients that wait fill batches without a delay.
            groups += [self._delays, self._in_pairs]
        elif self._problem.goal.wants_only_capacity:  # Its loads are heavy and slow to read, so no long shots.
            return [*groups, self._other_shares]
        return [*groups, self._other_shares, self._less]

    def starts(self, default: Point) -> Iterator[Point]:
        """Yields the points at which the local search may begin: the default, with every model batching.

        A batcher takes what is waiting, so it seldom hurts. Some models have no room for a larger size than their own,
        so that is the second try.
        """
        everyone = range(len(self._space.members))
        yield self._moved(
            default, Reading(), everyone, _Change(batch=lambda one, _: max(_START_BATCH, one.max_batch_size))
        )
        yield self._moved(default, Reading(), everyone, _Change(batch=lambda one, _: one.max_batch_size))

    def _listed(self, point: Point, reading: Reading) -> Iterator[Point]:
        """Yields what the user listed: configs, values of settings, numbers of GPUs and client batch sizes."""
        space, variant = self._space, point.variant
        if variant.is_default:  # Only the default itself may have a value that is not listed.
            variant = self._moved(point, reading, range(len(space.members)), _Change()).variant
        variants = [Variant(variant.models, count) for count in space.gpu_counts]
        for index, (member, own) in enumerate(zip(space.members, variant.models, strict=True)):
            written = member.variants if member.written else ()
            models: list[ModelVariant | None] = [member.overlay(base, member.labels(own)) for base in written]
            for setting in member.settings:
                models += [member.with_labels(own, {setting.path: label}) for label in values_to_try(setting)]
            variants += [variant.with_model(index, model) for model in models if model]
        yield from (Point(space.with_fitting_members(one), point.demands) for one in variants)
        for index, (entry, demand) in enumerate(zip(space.entries, point.demands, strict=True)):
            for size in entry.batch_sizes:
                load = demand.load if entry.loads_written else entry.nearest(demand.load * demand.batch_size / size)
                yield point.with_demand(index, replace(demand.at(load), batch_size=size))

    def _more_instances(self, point: Point, reading: Reading) -> Iterator[Point]:
        for members in self._held_up(point, reading):
            yield self._moved(point, reading, members, _Change(lambda count: 2 * count + 1))
            yield self._moved(point, reading, members, _Change(lambda count: count + 1))

    def _other_shares(self, point: Point, reading: Reading) -> Iterator[Point]:
        """Yields the same variant with one model's load moved, where several models' loads are free."""
        entries = self._space.entries
        for index, (entry, demand) in enumerate(zip(entries, point.demands, strict=True)):
            for factor in (0.5, 2) if len(entries) > 1 and not entry.arrivals else ():
                yield point.with_demand(index, demand.at(entry.nearest(demand.load * factor)))

    def _delays(self, point: Point, reading: Reading) -> Iterator[Point]:
        for members in self._held_up(point, reading)[:2]:
            changes = [_Change(delay_share=share) for share in _DELAY_SHARES]
            changes += [_Change(delay_factor=factor) for factor in (2, 0.5, 0)]
            yield from (self._moved(point, reading, members, change) for change in changes)

    def _larger_batches(self, point: Point, reading: Reading) -> Iterator[Point]:
        for members in self._held_up(point, reading):
            if full := [i for i in members if _is_often_full(point.variant.models[i], self._stage(reading, i))]:
                yield self._moved(point, reading, full, _Change(batch=lambda one, _: 4 * one.batch_limit))

    def _less(self, point: Point, reading: Reading) -> Iterator[Point]:
        """Yields smaller batches and fewer instances. A model may pad its batches, or slow down when it is crowded."""
        for index in self._tuned(reading):
            yield self._moved(point, reading, [index], _Change(batch=_smaller_batch))
            yield self._moved(point, reading, [index], _Change(lambda count: count - 1))
            yield self._moved(point, reading, [index], _Change(lambda count: count // 2))
            yield self._moved(point, reading, [index], _Change(batch=lambda one, _: one.batch_limit / 4))

    def _in_pairs(self, point: Point, reading: Reading) -> Iterator[Point]:
        """Yields changes that may gain together, though each loses alone."""
        members = self._held_up(point, reading)[0]
        # Idle instances each take a tiny batch and crowd the device, unless a delay holds them back.
        yield self._moved(point, reading, members, _Change(lambda count: count + 1, delay_share=_DELAY_SHARES[0]))
        # A full batch leaves before its delay is over, so a larger one waits longer.
        if any(
            point.variant.models[i].delay_us and _is_often_full(point.variant.models[i], self._stage(reading, i))
            for i in members
        ):
            yield self._moved(
                point, reading, members, _Change(batch=lambda one, _: 4 * one.batch_limit, delay_factor=0.5)
            )

    def _tuned(self, reading: Reading) -> list[int]:
        """Returns the members whose instances and batching are searched, those with the longest queues first."""
        indices = (index for index, member in enumerate(self._space.members) if member.is_automatic)
        return sorted(indices, key=lambda index: -self._stage(reading, index).queue_ms)

    def _held_up(self, point: Point, reading: Reading) -> list[list[int]]:
        """Returns the sets of members to relieve: the one with the longest queue, all that are pressed, and each other.

        Requests pile up at the first narrow member, so a later one shows only by being busy all the time.
        """
        stages = {index: self._stage(reading, index) for index in self._tuned(reading)}
        longest_ms = max((stage.queue_ms for stage in stages.values()), default=0.0)
        pressed = [
            index
            for index, stage in stages.items()
            if stage.queue_ms >= _HELD_UP * longest_ms
            or stage.busy_instances >= _SATURATED * self._space.instances(point.variant, index)
        ]
        return [pressed[:1], pressed, *([index] for index in pressed[1:])]

    def _stage(self, reading: Reading, index: int) -> Stage:
        name = self._space.members[index].name
        return next((stage for stage in reading.stages if stage.model == name), Stage(name))

    def _moved(self, point: Point, reading: Reading, indices: Iterable[int], change: _Change) -> Point:
        space, variant = self._space, point.variant
        for index in indices:
            member, model = space.members[index], variant.models[index]
            stage = self._stage(reading, index)
            instances, batch = change.instances(model.instances), change.batch(model, stage)
            delay_us = model.delay_us * change.delay_factor or 1000 * change.delay_share * stage.compute_ms
            if change.delay_share and model.preferred_size:  # With a delay, batches grow past that size.
                batch = model.max_batch_size
            own = member.labels(model)
            # Settings that are instances or batching follow the change. The others stay.
            staying = (one for one in member.settings if one.role is None or one in member.overlays)
            labels = {one.path: own[one.path] if own[one.path] in one.labels else one.labels[0] for one in staying}
            if member.written:
                moved: ModelVariant | None = member.overlay(member.base_of(model), labels)
            else:
                moved = member.nearest(instances, batch, labels, round(min(delay_us, self._longest_delay_us)))
            variant = variant.with_model(index, moved or model)
        count = variant.gpu_count or space.gpu_counts[-1]
        return Point(space.with_fitting_members(Variant(variant.models, count)), point.demands)


def values_to_try(setting: Setting) -> list[str]:
    """Returns a setting's labels, or an even spread of them for a long list of numbers."""
    step = math.ceil(len(setting.choices) / _MOST_VALUES_TRIED) if setting.is_ordered else 1
    return list(dict.fromkeys([*setting.labels[::step], setting.labels[-1]]))


def _smaller_batch(model: ModelVariant, stage: Stage) -> float:
    """Returns half the maximum, or less where no batch came near it."""
    return min(model.batch_limit / 2, max(stage.batch_sizes, default=model.batch_limit))


def _is_often_full(model: ModelVariant, stage: Stage) -> bool:
    items = {size: size * count for size, count in stage.batch_sizes.items()}
    full = sum(count for size, count in items.items() if 2 * size > model.batch_limit)
    return full >= _OFTEN_FULL * sum(items.values())
