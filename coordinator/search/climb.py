"""The search for pipelines and for models that share a GPU: relieve whichever model holds the others up.

The walk is replayed from its start for each proposal, and stops at the first reading that it lacks.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tritune.common.metrics import METRICS
from tritune.common.points import SEARCH, ModelVariant, Point, Variant
from tritune.common.settings import Setting
from tritune.coordinator.engines.member import Member
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.strategy import Strategy

_GAIN = 0.025  # Less may be noise.
_SATURATED = 0.85  # The share of its time for which an instance is busy.
_BACKLOG = 1.5  # A wait of this many batch times.
_START_BATCH = 16
_START_LOAD = 32
_LOOK_AHEAD = 6  # Idle agents try the next moves, in case the first brings nothing.
_POINTS_PER_MODEL, _FEWEST_MODELS = 11, 4
_POINTS_PER_VALUE = 3  # Of a tuned setting, which may be tried again once another member limits the rest.
_MOST_VALUES_TRIED = 6
_LIGHTER_WORK = 0.9  # A setting that cuts a member's busy time to this share is kept, though others limit the rest.
_WORK_WEIGHT = 0.1  # Among such values, half the busy time is worth as much as 7% of the score.

# The steps of a move, as factors.
_MANY_MORE_INSTANCES, _FEWER_INSTANCES = 2.5, 0.7
_FAR_LARGER_BATCH, _SMALLER_BATCH = 4, 0.5
_MORE_LOAD, _MOST_MORE_LOAD, _A_LITTLE_MORE_LOAD = 2.0, 3.0, 1.25
_LOAD_AFTER_OVERLOAD, _LESS_LOAD = 0.6, 0.5
_HELD_UP = 0.08  # A member with this share of the longest queue holds requests up too.
_FULL = 0.6  # Batches that average this share of their maximum would grow if they could.


class _Lacking(Exception):
    def __init__(self, points: Sequence[Point]) -> None:
        self.points = points


class HillClimb(Strategy):
    stored_name = "Climb"
    description = "a search that relieves the limiting model"
    finds_loads = True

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
        members = self.space.members
        values = sum(len(_values_to_try(setting)) for member in members for setting in member.settings)
        return (
            _POINTS_PER_MODEL * max(_FEWEST_MODELS, sum(bool(one.variants) for one in members))
            + _POINTS_PER_VALUE * values
        )


class _Walk:
    def __init__(self, climb: HillClimb, history: History) -> None:
        self._climb, self._space, self._goal, self._history = climb, climb.space, climb.goal, history
        self._used: dict[Point, Reading] = {}
        self._tried_values: Counter[tuple[int, str, str]] = Counter()  # By member, path and label.
        self._kept: set[Variant] = set()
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
        batched = tuple(_resized(member, member.default, 1, _START_BATCH) for member in self._space.members)
        variant = self._space.with_fitting_members(Variant(batched, self._space.gpu_counts[-1]))
        starts = [first, loaded, Point(variant, loaded.demands)]
        starts = [point for point in starts if self._space.allows(point)]
        merits = [self._climb.merit(self._read(starts[index:])) for index in range(len(starts))]
        current = starts[-1] if merits[-1] >= (merits[-2:][0][0], merits[-2:][0][1] - _GAIN) else starts[-2:][0]
        if self._used[current].failure:
            current = first
        is_spent = False
        while not self._used[current].failure:
            better = None if is_spent else self._first_better(current, self._load_moves(current))
            better = better or self._better_setting(current, again=False)
            if not (better or is_spent):
                better = self._first_better(current, self._config_moves(current))
                is_spent = bool(better and self._has_levelled_off(current, better))
            better = better or self._better_setting(current, again=True)
            if better is None:
                return
            is_spent = is_spent and not better.variant.is_tuned
            current = better

    def _has_levelled_off(self, before: Point, after: Point) -> bool:
        """Returns whether relieving a member gained little, though it still limits the rest.

        Further moves would then gain less still, and each needs a load at which requests wait for seconds.
        """
        readings = self._used[before], self._used[after]
        gain = self._climb.merit(readings[1])[1] - self._climb.merit(readings[0])[1]
        slowest = {
            max(one.stages, key=lambda stage: stage.queue_ms + stage.compute_ms).model for one in readings if one.stages
        }
        return self._wants_only_capacity(after) and gain < 2 * _GAIN and len(slowest) == 1

    def _read(self, points: Sequence[Point]) -> Reading:
        reading = self._history.first(points[0]) if self._history.asked(points[0], SEARCH) else None
        if reading is None:
            raise _Lacking(points)
        self._used[points[0]] = reading
        return reading

    def _first_better(self, current: Point, moves: Iterable[Point]) -> Point | None:
        allowed = [move for move in dict.fromkeys(moves) if move != current and self._space.allows(move)]
        merit = self._climb.merit(self._used[current])
        for index, move in enumerate(allowed):
            if len(self._used) >= self._climb.allowance:
                break
            if _is_better(merit, self._climb.merit(self._read(allowed[index:]))):
                return move
        return None

    def _better_setting(self, current: Point, again: bool) -> Point | None:
        """Tries the other values of one setting after another, the busiest member's first, and keeps the best."""
        members, before = self._space.members, self._used[current]
        self._kept.add(current.variant)
        for index in sorted(range(len(members)), key=lambda index: -self._work(before, index)):
            for setting in members[index].settings:
                moves = dict(self._value_moves(current, index, setting, again))
                points, readings = list(moves.values()), {}
                for number, (label, move) in enumerate(moves.items()):
                    if len(self._used) >= self._climb.allowance:
                        break
                    readings[move] = self._read(points[number:])
                    self._tried_values[index, setting.path, label] += 1
                better = [move for move, after in readings.items() if self._is_worth_keeping(before, after, index)]
                if better:
                    return max(better, key=lambda move: self._rank(self._used[move], index))
        return None

    def _value_moves(self, point: Point, index: int, setting: Setting, again: bool) -> Iterator[tuple[str, Point]]:
        member = self._space.members[index]
        for label in _values_to_try(setting):
            model = member.with_labels(point.variant.models[index], {setting.path: label})
            if model and self._tried_values[index, setting.path, label] < (_POINTS_PER_VALUE if again else 1):
                move = Point(self._space.with_fitting_members(point.variant.with_model(index, model)), point.demands)
                if move.variant not in self._kept and move not in self._used and self._space.allows(move):
                    yield label, move

    def _is_worth_keeping(self, before: Reading, after: Reading, index: int) -> bool:
        (excess, score), (new_excess, new_score) = self._climb.merit(before), self._climb.merit(after)
        is_lighter = self._work(after, index) < _LIGHTER_WORK * self._work(before, index)
        return _is_better((excess, score), (new_excess, new_score)) or (
            is_lighter and new_excess >= excess and new_score > score - _GAIN
        )

    def _rank(self, reading: Reading, index: int) -> tuple[float, float]:
        """Where scores are within their noise, the member's own busy time decides."""
        excess, score = self._climb.merit(reading)
        return excess, score - _WORK_WEIGHT * math.log(self._work(reading, index) or 1.0)

    def _work(self, reading: Reading, index: int) -> float:
        """Returns the seconds for which a member is busy with each request. 0 where that is not known."""
        busy = sum(stage.busy_instances for stage in reading.stages if stage.model == self._space.members[index].name)
        return busy / reading.throughput if reading.throughput else 0.0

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
        factors = {
            index: _MORE_LOAD if room is None else min(room, _MOST_MORE_LOAD) for index, room in headroom.items()
        }
        if reading.overloaded:
            factors = dict.fromkeys(entries, _LOAD_AFTER_OVERLOAD)
        if self._wants_only_capacity(point) and self._has_backlog(point):
            factors = {0: 1.0}
        yield self._scaled(point, factors)
        for index in entries:
            yield self._scaled(point, {index: factors[index]})
            if self._space.entries[index].is_rate or headroom[index] is not None:
                yield self._scaled(point, {index: _A_LITTLE_MORE_LOAD ** (1 if factors[index] > 1 else -1)})
            if factors[index] < 1:  # Over a limit, noise must not hide that a lighter load is the way back.
                yield from (self._scaled(point, {index: factors[index] / cut}) for cut in (2, 4))
            if len(entries) > 1 or not self._only_rates:
                yield self._scaled(point, {index: _LESS_LOAD})
            sizes, demand = self._space.entries[index].batch_sizes, point.demands[index]
            for size in [size for size in sizes if size > demand.batch_size][:2][-1:]:
                yield point.with_demand(index, self._space.entries[index].demand(demand.load, size))

    def _config_moves(self, point: Point) -> Iterator[Point]:
        stages = {stage.model: stage for stage in self._used[point].stages}
        members, model_variants = self._space.members, point.variant.models
        tunable = [
            index
            for index, member in enumerate(members)
            if len(member.bases) > 1 or member.is_automatic or member.written
        ]
        waits = {i: stages[members[i].name].queue_ms if members[i].name in stages else 1.0 for i in tunable}
        # Requests pile up in front of the model that limits the rest.
        order = sorted(tunable, key=lambda index: -waits[index])
        shared = len(point.demands) > 1
        held_up = [index for index in order if shared or waits[index] >= _HELD_UP * waits[order[0]]]

        def is_saturated(index: int) -> bool:
            stage = stages.get(members[index].name)
            return not stage or stage.busy_instances >= _SATURATED * self._space.instances(point.variant, index)

        load_is_open = self._has_backlog(point) or point.demands[0].load < self._space.entries[0].loads[-1]
        for_capacity = self._wants_only_capacity(point) and load_is_open
        if for_capacity:
            held_up = list(filter(is_saturated, held_up)) or held_up

        def is_full(index: int) -> bool:
            stage, model = stages.get(members[index].name), model_variants[index]
            return not model.batching or not stage or stage.mean_batch >= _FULL * model.batch_limit

        def moved(indices: Iterable[int], instances: float, batch: float, more: int = 0) -> Point:
            """Scales those members' instances and batches by the given factors, and adds `more` instances."""
            variant = point.variant
            for index in indices:
                model = model_variants[index]
                count = (math.ceil if instances > 1 else math.floor)(model.instances * instances) + more
                size = model.batch_limit * (batch if batch < 1 or is_full(index) else 1)
                if (count, size) != (model.instances, model.batch_limit):
                    variant = variant.with_model(index, _resized(members[index], model, count, size))
            return Point(self._space.with_fitting_members(variant), point.demands)

        def with_room(move: Point) -> Point:
            """A gain in capacity shows only under a load that can use it."""
            figures = self._used[point].figures
            factors = {
                index: _A_LITTLE_MORE_LOAD if entry.is_rate else _MORE_LOAD
                for index, entry in enumerate(self._space.entries)
                if entry.is_rate or (self._goal.latency_headroom(figures, index) is None and not shared)
            }
            return self._scaled(move, factors) if move != point and self._only_rates else move

        by_rate = any(entry.is_rate for entry in self._space.entries)
        # Loads are heavy and slow to measure when only capacity counts, so the long shots are left out.
        for indices in [held_up[:1], held_up, *([index] for index in held_up[1:] if not for_capacity)]:
            yield (
                with_room(moved(indices, _MANY_MORE_INSTANCES, 1))
                if by_rate
                else moved(indices, _MANY_MORE_INSTANCES, 1)
            )
            yield with_room(moved(indices, 1, _FAR_LARGER_BATCH))
        yield with_room(moved(held_up, _MANY_MORE_INSTANCES, _FAR_LARGER_BATCH))
        if for_capacity:
            yield moved(held_up[:1], 1, 1, more=1)
            return
        for index in order if not self._only_rates or self._climb.merit(self._used[point])[0] else held_up[:2]:
            yield moved([index], 1, 1, more=1)
            yield moved([index], 1, _SMALLER_BATCH)
            yield moved([index], _FEWER_INSTANCES, 1)


def _is_better(before: tuple[float, float], after: tuple[float, float]) -> bool:
    """Either the limits are clearly nearer to being kept, or they are kept as well and the score is clearly higher."""
    (excess, score), (new_excess, new_score) = before, after
    is_nearer = excess < 0 and (new_excess == 0 or new_excess > excess + _GAIN)
    return is_nearer or (new_excess >= excess and new_score > score + _GAIN)


def _resized(member: Member, model: ModelVariant, instances: float, batch: float) -> ModelVariant:
    """Keeps its tuned settings, but for those that are its instances and batching."""
    labels = member.labels(model)
    kept = [one.path for one in member.in_bases if one.role is None and labels[one.path] in one.labels]
    paths = [*kept, *(setting.path for setting in member.overlays)]
    return member.nearest(instances, batch, {path: labels[path] for path in paths}) or model


def _values_to_try(setting: Setting) -> list[str]:
    """Returns the setting's labels, or an even spread of them for a long list of numbers."""
    step = math.ceil(len(setting.choices) / _MOST_VALUES_TRIED) if setting.is_ordered else 1
    return list(dict.fromkeys([*setting.labels[::step], setting.labels[-1]]))
