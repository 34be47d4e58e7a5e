"""The highest request rate that one variant holds in an open loop, found in a few readings.

Where a queue is what makes requests late, the inverse of their latency falls nearly in a straight line with the rate,
and reaches zero where the server is saturated. Each next rate is read off that line.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from tritune.common.metrics import METRICS, OUTPUT_TAGS, TOKENS_PER_USER
from tritune.common.points import Point
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.saturation import ceiling, saturation
from tritune.coordinator.search.curves import scaled
from tritune.coordinator.search.strategy import Strategy

Read = Callable[[Point], Reading]
Readings = list[tuple[Point, Reading]]

_CREEPING = 2  # Readings in a row on one side of the edge.
_MOST_READINGS, _MOST_FAILURES = 12, 3
_LONGEST_STEP, _BLIND_STEP = 3.0, 2.5  # Factors. The second is for where no limit tells how near the edge is.
_LONE_STEP = 0.8  # The exponent by which a single reading's room is turned into a step.
_FROM_OVERLOAD = 0.75  # Of what an overloaded server served, for the next try under a limit.
_BEYOND_SATURATION = 1.07  # Of the same. A variant that keeps up with that is clearly faster.
_LEAST_RELIEF = 0.93  # If halving the rate leaves more of the strain than this, the queue is not its cause.
_IMPATIENCE = 1.2  # Where rate after rate holds or fails, each further step is at least this much longer.


def strain(strategy: Strategy, reading: Reading) -> float:
    """Returns the share that a reading uses of its tightest limit, margin included. Above 1 it does not hold.

    A limit that is no latency says nothing of how much more load would fit, so it counts only when it is broken.
    """
    shares = [0.0]
    for entry, limit in strategy.goal.limits():
        if limit.is_max and limit.tag not in OUTPUT_TAGS and (value := reading.figures[entry].get(limit.tag)):
            share = value / max(limit.bound * (1 - strategy.margin(limit, reading.figures[entry])), 1e-12)
            shares.append(share if METRICS[limit.tag].unit == "ms" or share > 1 else 0.0)
        elif limit.tag == TOKENS_PER_USER and (value := reading.figures[entry].get(limit.tag)):
            shares.append(limit.bound * (1 + strategy.margin(limit)) / value)
    return max(shares)


def holds(strategy: Strategy, reading: Reading) -> bool:
    return not reading.failure and not reading.overloaded and strain(strategy, reading) <= 1


def next_up(strategy: Strategy, point: Point) -> Point:
    """Returns the point at the next higher rates, or the point itself where there are none."""
    pairs = zip(strategy.space.entries, point.demands, strict=True)
    return Point(point.variant, tuple(d.at(next((x for x in e.loads if x > d.load), d.load)) for e, d in pairs))


class Edge(NamedTuple):
    held: Point | None  # The variant at the highest rate that holds.
    beyond: Point  # The lowest rate that it clearly fails at, or else the highest that there is.


def edge(strategy: Strategy, start: Point, read: Read, lowest_load: float, closely: float = 1.0) -> Edge:
    """Finds a variant's highest rate, beginning at `start`. It is enough that one fails at `closely` times that."""
    space, point, seen = strategy.space, start, dict[Point, Reading]()
    if all(entry.loads_written for entry in space.entries):
        held = _highest_written(strategy, start, read)
        return Edge(held, next_up(strategy, held) if held else start)
    while True:
        seen[point] = reading = read(point)
        saturated = saturation(seen.items())
        most = ceiling(strategy.goal, start, saturated) if saturated else math.inf
        ordered = sorted(seen.items(), key=lambda pair: pair[0].load)
        holding = list(itertools.takewhile(lambda pair: holds(strategy, pair[1]), ordered))
        failing = [pair for pair in ordered if not holds(strategy, pair[1])]
        holding = [pair for pair in holding if pair[0].load <= most]
        low, high = holding[-1][0] if holding else None, failing[0][0] if failing else None
        rate = _next_rate(strategy, holding, failing, saturated)
        if rate and high and not low:  # Where rate after rate fails, each further step down is longer.
            rate = min(rate, high.load / _IMPATIENCE ** (len(failing) - 1))
        # A line that is not straight makes the guesses creep from one side. Halving the gap is then quicker.
        sides = {holds(strategy, one) for one in list(seen.values())[-_CREEPING:]}
        if low and high and len(seen) > _CREEPING and len(sides) == 1:
            rate = math.sqrt(low.load * high.load)
        point = scaled(space, start, max(rate or 0.0, 0.0 if low else lowest_load) / start.load)
        while point.load > most or (high and point.load >= high.load):
            point, above = _next_down(strategy, point), point
            if point == above:
                break
        point = next_up(strategy, low) if low and point.load <= low.load else point
        is_open = rate and point not in seen and point.load <= most and not (high and point.load >= high.load)
        is_hopeless = (reading.failure and reading.failure.whole_variant) or (high and high.load <= lowest_load)
        is_close = low and high and high.load <= closely * low.load
        if not is_open or is_close or is_hopeless or len(seen) == _MOST_READINGS:
            if low and saturated and next_up(strategy, low) != high:
                return Edge(low, scaled(space, start, _BEYOND_SATURATION * saturated / start.load))
            return Edge(low, next_up(strategy, low) if low else start)


def _highest_written(strategy: Strategy, start: Point, read: Read) -> Point | None:
    low, point = None, start
    if not holds(strategy, read(start)):
        while (lighter := _next_down(strategy, point)) != point:
            if holds(strategy, read(point := lighter)):
                return point
        return None
    while point != low and holds(strategy, read(point)):
        low, point = point, next_up(strategy, point)
    return low


def _next_down(strategy: Strategy, point: Point) -> Point:
    pairs = zip(strategy.space.entries, point.demands, strict=True)
    return Point(point.variant, tuple(d.at(max((x for x in e.loads if x < d.load), default=d.load)) for e, d in pairs))


def _next_rate(strategy: Strategy, holding: Readings, failing: Readings, saturated: float | None) -> float | None:
    """Returns the rate to try next, or None if no other is worth a reading. Both lists ascend by rate."""
    below, above = _rooms(strategy, holding), _rooms(strategy, failing)
    if saturated and not (below or above):
        has_limit = any(limit.is_max and METRICS[limit.tag].unit == "ms" for _, limit in strategy.goal.limits())
        return saturated * (_FROM_OVERLOAD if has_limit else 1.0)
    if below and failing and not failing[0][1].failure:
        is_overloaded, high = failing[0][1].overloaded, failing[0][0].load
        return _crossing(
            below[-1], (max(min(saturated or high, high), below[-1][0]), 0.0) if is_overloaded else above[0]
        )
    if holding and failing:
        return math.sqrt(holding[-1][0].load * failing[0][0].load)
    if below:
        return max(_extrapolated(below[-1], below[0]), below[-1][0] * _IMPATIENCE ** (len(below) - 2))
    if holding:
        return _BLIND_STEP * holding[-1][0].load
    if not above:  # It failed outright.
        return failing[0][0].load / _BLIND_STEP if len(failing) < _MOST_FAILURES else None
    if any(rate >= 2 * above[0][0] and room > _LEAST_RELIEF * above[0][1] for rate, room in above):
        return None
    return _extrapolated(above[0], above[-1])


def _rooms(strategy: Strategy, readings: Readings) -> list[tuple[float, float]]:
    """Returns the rate and the inverse of the strain, for each reading that has one."""
    steady = ((point, one) for point, one in readings if not (one.failure or one.overloaded))
    return [(point.load, 1 / own) for point, one in steady if (own := strain(strategy, one))]


def _crossing(one: tuple[float, float], other: tuple[float, float]) -> float:
    return one[0] + (other[0] - one[0]) * (one[1] - 1) / (one[1] - other[1])


def _extrapolated(nearest: tuple[float, float], further: tuple[float, float]) -> float:
    """Returns the rate beyond two readings that lie on the same side of the limit."""
    rate, room = nearest
    is_sloping = (further[0] - rate) * (room - further[1]) > 0
    guess = _crossing(nearest, further) if is_sloping else rate * room**_LONE_STEP
    return min(max(guess, rate / _LONGEST_STEP), rate * _LONGEST_STEP)
