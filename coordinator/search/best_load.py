"""The best number of clients for one variant of an engine, found in a few readings while it is loaded.

More clients bring more tokens until a limit breaks or the engine is full. So the answer lies between the most that
still helped and the fewest that were too many, and each reading narrows that gap.
"""

import math
from collections.abc import Sequence

from tritune.common.metrics import BETWEEN_TOKENS, METRICS, TOKEN_THROUGHPUT
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search import rates
from tritune.coordinator.search.strategy import Strategy

Seen = Sequence[tuple[float, Reading]]  # By rising load.

_MOST_READINGS = 9
_GAIN_FOR_A_DOUBLING = 0.02  # Of the score. More clients that bring less only wait.
_NEARLY_IN_PROPORTION = 0.7
_SHORTEST_STEP, _USUAL_STEP, _LONGEST_STEP = 1.15, 2.0, 4.0
_QUEUEING = 0.8  # Where fewer of the clients than this share are getting tokens, the others wait for a slot.
_INNER_SHARE = 0.25  # A reading within a gap keeps this far from its ends.


def next_load(strategy: Strategy, seen: Seen, closely: float) -> float | None:
    """Returns the load to read next, or None if no other would change the score by more than `closely`."""
    loads, taken = strategy.space.entries[0].loads, {load for load, _ in seen}
    if len(seen) >= _MOST_READINGS or any(one.failure and one.failure.whole_variant for _, one in seen):
        return None
    edge = next((place for place in range(len(seen)) if _is_too_many(strategy, seen, place)), len(seen))
    below, above = seen[:edge], seen[edge:]
    if not above:
        wanted, least, most = _above(strategy, below), below[-1][0], math.inf
    elif not below:
        wanted, least, most = _below(strategy, *above[0]), 0.0, above[0][0]
    elif _may_gain(strategy, below[-1][1], above[0][1], closely):
        wanted, least, most = _between(strategy, below[-1], above[0]), below[-1][0], above[0][0]
    elif len(below) == 1 and rates.holds(strategy, above[0][1]) and closely < 2 * _GAIN_FOR_A_DOUBLING:
        wanted, least, most = below[0][0] / _USUAL_STEP, 0.0, below[0][0]  # Fewer may do as well, and wait less.
    else:
        return None
    open_loads = (load for load in loads if least < load < most and load not in taken)
    return min(open_loads, key=lambda load: abs(math.log(load / wanted)), default=None)


def _is_too_many(strategy: Strategy, seen: Seen, place: int) -> bool:
    load, reading = seen[place]
    if not rates.holds(strategy, reading):
        return True
    if not _wants_load(strategy):  # The fewest that keep the floors are the best.
        return _keeps_floors(strategy, reading)
    lighter = ((other, one) for other, one in seen[:place] if _keeps_floors(strategy, one))
    score = strategy.merit(reading)[1]
    return any(
        score < strategy.merit(one)[1] + _GAIN_FOR_A_DOUBLING * math.log2(load / other) for other, one in lighter
    )


def _wants_load(strategy: Strategy) -> bool:
    return any(METRICS[tag].adds and METRICS[tag].is_timing for _, tag, _ in strategy.goal.terms())


def _keeps_floors(strategy: Strategy, reading: Reading) -> bool:
    floors = (limit for _, limit in strategy.goal.limits() if limit.is_floor_on_load)
    return all(limit.spare(reading.figures[0].get(limit.tag, 0.0)) >= strategy.margin(limit) for limit in floors)


def _may_gain(strategy: Strategy, low: Reading, high: Reading, closely: float) -> bool:
    if high.failure or not _wants_load(strategy):
        return True
    return math.log(high.throughput / low.throughput) > closely and not (
        rates.holds(strategy, high) and closely > _GAIN_FOR_A_DOUBLING
    )


def _above(strategy: Strategy, below: Seen) -> float:
    (load, reading), step = below[-1], _USUAL_STEP
    before, earlier = below[-2] if below[1:] else (0.0, reading)
    if load == 1 or (before and reading.throughput / earlier.throughput > (load / before) ** _NEARLY_IN_PROPORTION):
        step = _LONGEST_STEP
    strain = rates.strain(strategy, reading)
    return load * max(_SHORTEST_STEP, min(step, strain**-2 if strain else step))


def _below(strategy: Strategy, load: float, reading: Reading) -> float:
    if reading.failure or rates.holds(strategy, reading):
        return load / _USUAL_STEP
    if (running := _running(reading)) < _QUEUEING * load:
        return running
    return load / min(_USUAL_STEP, max(_SHORTEST_STEP, rates.strain(strategy, reading) ** 1.5))


def _between(strategy: Strategy, low: tuple[float, Reading], high: tuple[float, Reading]) -> float:
    share, gap = 0.5, math.log(high[0] / low[0])
    if not high[1].failure:
        if low[0] < (running := _running(high[1])) < _QUEUEING * high[0]:
            return running
        lower, higher = (rates.strain(strategy, reading) for _, reading in (low, high))
        share = math.log(lower) / math.log(lower / higher) if 0 < lower < 1 < higher else share
    return float(low[0] * math.exp(gap * min(max(share, _INNER_SHARE), 1 - _INNER_SHARE)))


def _running(reading: Reading) -> float:
    """Returns about how many requests the engine runs at once. By Little's law, that many are getting tokens."""
    figures = reading.figures[0]
    getting_tokens = figures.get(TOKEN_THROUGHPUT, 0.0) * figures.get(f"{BETWEEN_TOKENS}_avg", 0.0) / 1000
    return _SHORTEST_STEP * getting_tokens or math.inf  # A few more are reading their prompts.
