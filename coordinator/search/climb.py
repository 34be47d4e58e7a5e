"""The search for pipelines and for models that share a GPU: relieve whichever model holds the others up.

The walk is replayed from its start for each proposal, and stops at the first reading that it lacks.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from tritune.common.metrics import METRICS
from tritune.common.points import SEARCH, ModelVariant, Point, Variant
from tritune.coordinator.ranking.history import History, Reading
from tritune.coordinator.search.space import Member
from tritune.coordinator.search.strategy import Strategy

_GAIN = 0.025  # Less may be noise.
_SATURATED = 0.85  # The share of its time for which an instance is busy.
_BACKLOG = 1.5  # A wait of this many batch times.
_START_BATCH = 16
_START_LOAD = 32
_LOOK_AHEAD = 6  # Idle agents try the next moves, in case the first brings nothing.
_POINTS_PER_MODEL = 11


class _Lacking(Exception):
    def __init__(self, points: Sequence[Point]) -> None:
        self.points = points


class HillClimb(Strategy):
    stored_name = "Climb"
    description = "a search that relieves the limiting model"

    def propose(self, history: History, loaded: Variant | None) -> list[Point]:
        try:
            _Walk(self, history).run()
        except _Lacking as lack:
            return [point for point in lack.points[:_LOOK_AHEAD] if not history.asked(point, SEARCH)][:1]
        return []

    def expected(self, history: History) -> int:
        return max(self.allowance * 2 // 3, sum(SEARCH in record.roles for record in history.records.values()) + 2)

    @property
    def allowance(self) -> int:
        return _POINTS_PER_MODEL * max(4, sum(bool(member.variants) for member in self.space.members))


class _Walk:
    def __init__(self, climb: HillClimb, history: History) -> None:
        self._climb, self._space, self._goal, self._history = climb, climb.space, climb.goal, history
        self._used: dict[Point, Reading] = {}
        self._only_rates = all(METRICS[tag].higher_is_better for _, tag, _ in self._goal.terms())

    def run(self) -> None:
        first = self._space.first_point()
        if first is None:
            return
        loaded = Point(first.variant, tuple(
            demand if entry.is_rate else demand.at(entry.nearest(_START_LOAD))
            for entry, demand in zip(self._space.entries, first.demands, strict=True)
        ))  # fmt: skip
        # A batcher takes what is waiting, so it seldom hurts: start with one everywhere.
        batched = tuple(_nearest(member, 1, _START_BATCH) for member in self._space.members)
        starts = [first, loaded, Point(Variant(batched, self._space.gpu_counts[-1]), loaded.demands)]
        starts = [point for point in starts if self._space.allows(point)]
        merits = [self._climb.merit(self._read(starts[index:])) for index in range(len(starts))]
        current = starts[-1] if merits[-1] >= (merits[-2:][0][0], merits[-2:][0][1] - _GAIN) else starts[-2:][0]
        if self._used[current].failure:
            current = first
        while not self._used[current].failure:
            better = self._first_better(current, self._load_moves(current))
            better = better or self._first_better(current, self._config_moves(current))
            if better is None:
                return
            current = better

    def _read(self, points: Sequence[Point]) -> Reading:
        reading = self._history.first(points[0]) if self._history.asked(points[0], SEARCH) else None
        if reading is None:
            raise _Lacking(points)
        self._used[points[0]] = reading
        return reading

    def _first_better(self, current: Point, moves: Iterable[Point]) -> Point | None:
        allowed = [move for move in dict.fromkeys(moves) if move != current and self._space.allows(move)]
        excess, score = self._climb.merit(self._used[current])
        for index, move in enumerate(allowed):
            if len(self._used) >= self._climb.allowance:
                break
            new_excess, new_score = self._climb.merit(self._read(allowed[index:]))
            if new_excess > min(-1e-9, excess + _GAIN) > excess or (new_excess >= excess and new_score > score + _GAIN):
                return move
        return None

    def _scaled(self, point: Point, factors: dict[int, float]) -> Point:
        for index, factor in factors.items():
            entry, demand = self._space.entries[index], point.demands[index]
            further = [load for load in entry.loads if (load - demand.load) * (factor - 1) > 0]
            if further:
                point = point.with_demand(index, demand.at(min(further, key=lambda x: abs(x - demand.load * factor))))
        return point

    def _wants_only_capacity(self, point: Point) -> bool:
        """Nothing is lost by a longer wait, so all that matters is the member that cannot do more."""
        reading, entries = self._used[point], self._space.entries
        is_free = len(entries) == 1 and not entries[0].is_rate and not self._climb.merit(reading)[0]
        return is_free and self._only_rates and self._goal.latency_headroom(reading.figures, 0) is None

    def _has_backlog(self, point: Point) -> bool:
        """A member has more waiting than its next batches can take, so more load would only wait too."""
        return any(
            stage.queue_ms > _BACKLOG * stage.compute_ms > 0
            for stage in self._used[point].stages
            if stage.busy_instances
        )

    def _load_moves(self, point: Point) -> Iterator[Point]:
        reading, entries = self._used[point], range(len(point.demands))
        headroom = {index: self._goal.latency_headroom(reading.figures, index) for index in entries}
        # In a closed loop latency grows at most as the load does, so the headroom is a safe step.
        factors = {index: 2.0 if room is None else min(room, 3.0) for index, room in headroom.items()}
        if reading.overloaded:
            factors = dict.fromkeys(entries, 0.6)
        if self._wants_only_capacity(point) and self._has_backlog(point):
            factors = {0: 1.0}
        yield self._scaled(point, factors)
        for index in entries:
            yield self._scaled(point, {index: factors[index]})
            if self._space.entries[index].is_rate or headroom[index] is not None:
                yield self._scaled(point, {index: 1.25 if factors[index] > 1 else 0.8})
            if factors[index] < 1:  # Over a limit, noise must not hide that a lighter load is the way back.
                yield from (self._scaled(point, {index: factors[index] / cut}) for cut in (2, 4))
            if len(entries) > 1 or not self._only_rates:
                yield self._scaled(point, {index: 0.5})
            sizes, demand = self._space.entries[index].batch_sizes, point.demands[index]
            for size in [size for size in sizes if size > demand.batch_size][:2][-1:]:
                yield point.with_demand(index, self._space.entries[index].demand(demand.load, size))

    def _config_moves(self, point: Point) -> Iterator[Point]:
        stages = {stage.model: stage for stage in self._used[point].stages}
        members, model_variants = self._space.members, point.variant.models
        tunable = [index for index, member in enumerate(members) if member.variants]
        waits = {i: stages[members[i].name].queue_ms if members[i].name in stages else 1.0 for i in tunable}
        # Requests pile up in front of the model that limits the rest.
        order = sorted(tunable, key=lambda index: -waits[index])
        shared = len(point.demands) > 1
        held_up = [index for index in order if shared or waits[index] >= 0.08 * waits[order[0]]]

        def is_saturated(index: int) -> bool:
            stage = stages.get(members[index].name)
            return not stage or stage.busy_instances >= _SATURATED * self._space.instances(point.variant, index)

        load_is_open = self._has_backlog(point) or point.demands[0].load < self._space.entries[0].loads[-1]
        for_capacity = self._wants_only_capacity(point) and load_is_open
        if for_capacity:
            held_up = list(filter(is_saturated, held_up)) or held_up

        def is_full(index: int) -> bool:
            stage = stages.get(members[index].name)
            return (
                not model_variants[index].batching
                or not stage
                or stage.mean_batch >= 0.6 * model_variants[index].max_batch_size
            )

        def moved(indices: Iterable[int], instances: float, batch: float) -> Point:
            variant = point.variant
            for index in indices:
                model_variant = model_variants[index]
                count = (
                    math.ceil(model_variant.instances * instances)
                    if instances > 1
                    else int(model_variant.instances * instances)
                )
                size = (model_variant.max_batch_size if model_variant.batching else 1) * (
                    batch if batch < 1 or is_full(index) else 1
                )
                if (count, size) != (
                    model_variant.instances,
                    model_variant.max_batch_size if model_variant.batching else 1,
                ):
                    variant = variant.with_model(index, _nearest(members[index], count, size))
            return Point(variant, point.demands)

        def with_room(move: Point) -> Point:
            """A gain in capacity shows only under a load that can use it."""
            figures = self._used[point].figures
            factors = {
                index: 1.25 if entry.is_rate else 2.0
                for index, entry in enumerate(self._space.entries)
                if entry.is_rate or (self._goal.latency_headroom(figures, index) is None and not shared)
            }
            return self._scaled(move, factors) if move != point and self._only_rates else move

        by_rate = any(entry.is_rate for entry in self._space.entries)
        # Loads are heavy and slow to measure when only capacity counts, so the long shots are left out.
        for indices in [held_up[:1], held_up, *([index] for index in held_up[1:] if not for_capacity)]:
            yield with_room(moved(indices, 2.5, 1)) if by_rate else moved(indices, 2.5, 1)
            yield with_room(moved(indices, 1, 4))
        yield with_room(moved(held_up, 2.5, 4))
        if for_capacity:
            yield moved(held_up[:1], 1.01, 1)
            return
        for index in order if not self._only_rates or self._climb.merit(self._used[point])[0] else held_up[:2]:
            yield moved([index], 1.01, 1)
            yield moved([index], 1, 0.5)
            yield moved([index], 0.7, 1)


def _nearest(member: Member, instances: float, batch: float) -> ModelVariant:
    def distance(model_variant: ModelVariant) -> float:
        size = model_variant.max_batch_size if model_variant.batching else 1
        return abs(math.log(max(model_variant.instances, 1) / max(instances, 1))) + abs(
            math.log(max(size, 1) / max(batch, 1))
        )

    return min(
        member.variants or (member.default,),
        key=lambda model_variant: (round(distance(model_variant), 6), model_variant.delay_us),
    )
