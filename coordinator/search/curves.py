"""Points that the search did not need but the reports do: curves, a fair default, and side measurements."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from tritune.common.points import CONFIRM, CURVE, IDLE, SEARCH, Point
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.brute import PLATEAU_GAIN, has_plateau
from tritune.coordinator.search.space import Space
from tritune.coordinator.search.strategy import Strategy

_CURVE_FACTORS = (1 / 8, 1 / 2, 2)
_NEAR = math.log(1.35)
_RATE_FACTORS, _NEAR_RATE = (0.5, 0.8, 1.2), math.log(1.15)  # In an open loop, all that matters lies near the edge.


def scaled(space: Space, point: Point, factor: float) -> Point:
    """Multiplies all automatic loads by a factor. A list that the user wrote gets no others."""
    pairs = zip(space.entries, point.demands, strict=True)
    return Point(point.variant, tuple(d if e.loads_written else d.at(e.nearest(d.load * factor)) for e, d in pairs))


def curve(space: Space, history: History, best: Point, over_batches: bool) -> list[Point]:
    if over_batches:
        entry, demand = space.entries[0], best.demands[0]
        sizes = space.batch_sizes(best.variant, entry)
        return [p for size in sizes if space.allows(p := best.with_demand(0, replace(demand, batch_size=size)))]
    have = [
        point.load
        for point in history.by_variant[best.variant]
        if point.line == best.line and (history.asked(point, SEARCH) or history.asked(point, CONFIRM))
    ]
    factors, near = (_RATE_FACTORS, _NEAR_RATE) if space.is_open_loop else (_CURVE_FACTORS, _NEAR)
    wanted = (scaled(space, best, factor) for factor in factors)
    return [p for p in wanted if space.allows(p) and all(abs(math.log((p.load or 1) / (x or 1))) > near for x in have)]


def default_ladder(strategy: Strategy, history: History) -> list[Point]:
    """Doubles the default's load until that brings nothing, so that gains are stated against its best."""
    space, point = strategy.space, strategy.space.first_point()
    rungs = []
    while point is not None and point not in rungs and space.allows(point):
        rungs.append(point)
        readings = [reading for rung in rungs if (reading := history.first(rung))]
        if len(readings) < len(rungs) or has_plateau(readings, span=3):
            break
        headroom = (strategy.goal.latency_headroom(readings[-1].figures, i) for i in range(len(point.demands)))
        if any(room is not None and room < 1 for room in headroom):
            break
        point = scaled(space, point, 2)
    return rungs


def bisect(strategy: Strategy, history: History, best: Point, steps: int) -> list[Point]:
    """Halves the gap between the heaviest load that passes and the next, which does not."""
    space = strategy.space
    coarse = [
        point
        for point in history.by_variant[best.variant]
        if point.line == best.line
        and (history.asked(point, SEARCH) or point.demands[0].load in space.entries[0].ladder)
    ]
    low, high = (
        best,
        min((point for point in coarse if point.load > best.load), key=lambda p: p.load, default=None),
    )
    points = []
    for _ in range(steps):
        below, above = history.first(low), high and history.first(high)
        if not (high and below and above) or strategy.merit(below)[0] < 0 or strategy.merit(above)[0] == 0:
            break
        middle = scaled(space, low, (low.load + high.load) / 2 / low.load)
        if (
            middle in (low, high)
            or not space.allows(middle)
            or above.throughput < below.throughput * (1 + PLATEAU_GAIN)
        ):
            break
        points.append(middle)
        if not history.asked(middle, CURVE) or (reading := history.first(middle)) is None:
            break
        low, high = (middle, high) if strategy.merit(reading)[0] == 0 else (low, middle)
    return points


def alone(point: Point) -> list[Point]:
    """Returns each model at its load while the others are idle, which shows what sharing costs it."""
    entries = range(len(point.demands))
    singles = [tuple(point.demands[i] if i == index else IDLE for i in entries) for index in entries]
    return [Point(point.variant, demands) for demands in singles] if len(entries) > 1 else []


def other_lengths(space: Space, points: Iterable[Point]) -> list[Point]:
    return [
        point.with_demand(index, replace(point.demands[index], input_length=lengths[0], output_length=lengths[1]))
        for point in points
        for index, entry in enumerate(space.entries)
        for lengths in entry.lengths[:-1]
    ]
