"""The search in an open loop: find the rate that one variant holds, and then a neighbour that holds a higher one.

A neighbour costs one reading, just above that rate and with the very same arrivals. The walk is replayed from its start
for each proposal, and stops at the first reading that it lacks.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tritune.common.metrics import GOODPUT, METRICS, P99, THROUGHPUT
from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.verdict import TIE
from tritune.coordinator.search import rates
from tritune.coordinator.search.neighbours import Group, Neighbours
from tritune.coordinator.search.rates import Edge
from tritune.coordinator.search.strategy import Strategy

_FIRST_UTILISATION = 0.6  # Of what one client gets through.
_LEAST_UTILISATION = 0.03  # Likewise. Below it a reading would take minutes, and the replicas would be beyond count.
_RATE_WITHOUT_A_HINT = 16.0
_HOPELESS = 1.5  # The strain of a lone request. It is above 1, as one reading may be unlucky.
_ABOVE_A_FLOOR = 1.06  # The nearest rate to this then keeps the floor with its margin.
_CLOSELY_FOR_A_BASELINE = 1.1  # The default's readings are the longest, as its rate is the lowest.
_CLEARLY_WORSE, _MUCH_HIGHER = 1.12, 1.3  # A group of such neighbours rests until the rate is that much higher.
_CLEARLY_LESS = 0.94  # Of the strain at the same rate. Less of a change may be noise.
_CLEARLY_BETTER = 0.025  # Of the score.
_VARIANTS_PER_MODEL, _VARIANTS_PER_VALUE = 16, 2
_READINGS_FOR_A_RATE = 4


class _Lacking(Exception):
    def __init__(self, points: Sequence[Point]) -> None:
        self.points = points


@dataclass
class OpenLoopSearch(Strategy):
    every_variant: bool = False

    stored_name = "OpenLoop"
    finds_rates = True

    def __post_init__(self) -> None:
        self.description = f"an open-loop search{' of every config' * self.every_variant}"

    def propose(self, history: History, loaded: Variant | None) -> list[Point]:
        walk, wanted = _Walk(self, history), list[Point]()
        searches: list[Callable[[], object]] = [walk.run, functools.partial(walk.find_edge, self.space.default)]
        searches = searches[:: -1 if loaded == self.space.default else 1]
        if self.every_variant:
            variants = sorted(self.space.variants(), key=lambda variant: variant != loaded)
            searches = [functools.partial(walk.find_edge, variant) for variant in variants]
        for search in searches:
            try:
                search()
            except _Lacking as lack:
                if wanted := [point for point in lack.points if not history.asked(point, SEARCH)]:
                    break
        return wanted[:1]

    def expected(self, history: History) -> int:
        count = self.space.count_variants()
        usual = (
            _READINGS_FOR_A_RATE * count
            if self.every_variant or count == 1
            else min(self.allowance, count) + 3 * _READINGS_FOR_A_RATE
        )
        return max(usual, sum(SEARCH in record.roles for record in history.records.values()) + 1)

    @property
    def allowance(self) -> int:
        """Returns the most variants that are tried."""
        members = self.space.members
        values = sum(len(setting.choices) for member in members for setting in member.settings)
        own = (len(one.variants) if one.written else _VARIANTS_PER_MODEL * one.is_automatic for one in members)
        return sum(own) + _VARIANTS_PER_VALUE * values + len(self.space.gpu_counts) + _VARIANTS_PER_MODEL // 4


class _Walk:
    def __init__(self, search: OpenLoopSearch, history: History) -> None:
        self._search, self._space, self._history = search, search.space, history
        self._tried: set[Point] = set()  # The line of each.
        self._lone = Reading()
        self._lone_rates: list[float] = []  # What one client gets through, for each model.
        if (control := self._space.control_point()) and (lone := history.first(control)) and not lone.failure:
            self._lone, pairs = lone, zip(lone.figures, control.demands, strict=True)
            self._lone_rates = [figures[THROUGHPUT] / demand.batch_size for figures, demand in pairs]
        # Where the goal is the least of something at a floor on throughput, no higher rate can be better.
        goal = search.goal
        floors = {i: x.bound for i, x in goal.limits() if x.tag in (THROUGHPUT, GOODPUT) and not x.is_max}
        wants_less = not any(METRICS[tag].higher_is_better and METRICS[tag].is_timing for _, tag, _ in goal.terms())
        self._floors = [floors[i] for i in sorted(floors)] * (wants_less and len(floors) == len(goal.models))

    def run(self) -> None:
        if (start := self._start(self._space.default)) is None or self._space.count_variants() == 1:
            return
        neighbours = Neighbours(self._space, self._search.goal, self._lone)
        batched = (one for one in neighbours.starts(start) if self._space.allows(one) and self._works(self._read(one)))
        # Readings at low rates take long and tell little, so other variants are tried before any is taken.
        edge = self._climb(self._edge(next(batched, start), may_descend=False), neighbours, may_descend=False)
        if edge.held is None:
            self._climb(self._edge(edge.beyond), neighbours, may_descend=True)

    def _climb(self, edge: Edge, neighbours: Neighbours, may_descend: bool) -> Edge:
        groups, quiet = deque(neighbours.groups()), 0  # It counts the groups in a row that brought nothing.
        rests_until: dict[Group, float] = {}
        while quiet < len(groups) and len(self._tried) < self._search.allowance:
            ours = self._read(edge.beyond)
            is_resting = edge.beyond.load < rests_until.get(groups[0], 0.0)
            readings = self._try([] if is_resting else groups[0](edge.beyond, ours))
            if readings and all(self._is_clearly_worse(ours, one) for one in readings.values()):
                rests_until[groups[0]] = _MUCH_HIGHER * edge.beyond.load
            if better := self._best_of(edge, readings):
                found = self._edge(better, may_descend or edge.held is not None)
                if not edge.held or (found.held and _items(found.held) >= _items(edge.held)):
                    edge, quiet = found, 0
                    continue
            groups.rotate(-1)
            quiet += 1
        return edge

    def _works(self, reading: Reading) -> bool:
        return not reading.failure and self._search.goal.admits_outputs(reading.figures)

    def find_edge(self, variant: Variant) -> None:
        if start := self._start(variant):
            is_baseline = not self._search.every_variant and self._space.count_variants() > 1
            self._edge(start, closely=_CLOSELY_FOR_A_BASELINE if is_baseline else 1.0)

    def _start(self, variant: Variant) -> Point | None:
        entries = self._space.entries
        wanted = [_FIRST_UTILISATION * rate for rate in self._lone_rates] or [_RATE_WITHOUT_A_HINT] * len(entries)
        if self._floors:
            wanted = [_ABOVE_A_FLOOR * floor / e.batch_sizes[0] for floor, e in zip(self._floors, entries, strict=True)]
        elif all(entry.share for entry in entries):
            factor = min(rate / entry.share for rate, entry in zip(wanted, entries, strict=True))
            wanted = [factor * entry.share for entry in entries]
        loads = ([entry.nearest(rate)] for entry, rate in zip(entries, wanted, strict=True))
        return next(iter(self._space.points(variant, loads)), None)

    def _edge(self, start: Point, may_descend: bool = True, closely: float = 1.0) -> Edge:
        self._tried.add(start.line)
        if self._floors:
            return Edge(start if rates.holds(self._search, self._read(start)) else None, start)
        has_log = any(entry.log_rate for entry in self._space.entries)  # Its bursts may be far above its rate.
        lowest = _LEAST_UTILISATION * sum(self._lone_rates) * (not has_log)
        if start.variant.is_default and self._lone.figures:  # If lone requests are too slow, no rate is low enough.
            may_descend &= rates.strain(self._search, self._lone) < _HOPELESS
        return rates.edge(self._search, start, self._read, lowest if may_descend else start.load, closely)

    def _read(self, point: Point, *others: Point) -> Reading:
        """`others` are read next, so idle agents can start on them."""
        reading = self._history.first(point) if self._history.asked(point, SEARCH) else None
        if reading is None:
            raise _Lacking([point, *others])
        return reading

    def _try(self, moves: Iterable[Point]) -> dict[Point, Reading]:
        fresh = [move for move in dict.fromkeys(moves) if move.line not in self._tried and self._space.allows(move)]
        readings = {move: self._read(*fresh[index:]) for index, move in enumerate(fresh)}
        self._tried.update(move.line for move in fresh)
        return readings

    def _is_clearly_worse(self, ours: Reading, theirs: Reading) -> bool:
        if ours.failure or theirs.failure or ours.overloaded or theirs.overloaded:
            return not (ours.failure or ours.overloaded)
        return rates.strain(self._search, theirs) > _CLEARLY_WORSE * rates.strain(self._search, ours)

    def _best_of(self, edge: Edge, readings: dict[Point, Reading]) -> Point | None:
        """Returns the best of the neighbours that beat the present variant, at the rate where that one fails."""
        search, ours = self._search, (edge.beyond, self._read(edge.beyond))
        better = [pair for pair in readings.items() if self._is_better(ours, pair)]

        def rank(pair: tuple[Point, Reading]) -> tuple[float, ...]:
            # With the same requests and no limit to strain, the one that answers sooner has more room.
            used = rates.strain(search, pair[1]) or pair[1].figures[0].get(P99, 0.0)
            if not rates.holds(search, ours[1]):
                return (not pair[1].overloaded, pair[1].overloaded * pair[1].throughput, -used)
            return (round(search.merit(pair[1])[1] / TIE), *(-need for need in pair[0].needs))

        return max(better, key=rank)[0] if better else None

    def _is_better(self, ours: tuple[Point, Reading], theirs: tuple[Point, Reading]) -> bool:
        search, (point, before), (move, after) = self._search, ours, theirs
        if not (self._works(before) and self._works(after)):
            return self._works(after)
        if before.overloaded or after.overloaded:
            return before.overloaded and after.throughput > before.throughput * (1 + 2 * _CLEARLY_BETTER)
        if not rates.holds(search, before):
            return rates.strain(search, after) < _CLEARLY_LESS * rates.strain(search, before)
        # Both are at the highest rate that may be measured, or the goal is not the rate.
        gain = search.merit(after)[1] - search.merit(before)[1]
        is_smaller = search.goal.wants_most_requests and gain > -TIE and move.needs < point.needs
        return rates.holds(search, after) and (gain > _CLEARLY_BETTER or is_smaller)


def _items(point: Point) -> float:
    return sum(demand.load * demand.batch_size for demand in point.demands)
