"""The most requests a second that one replica of the winner holds, and how far the readings tell that."""

import math
from dataclasses import dataclass

from tritune.common.metrics import THROUGHPUT
from tritune.common.outcome import LESS_WORK
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.report.analysis.ranking import Ranking

LOWER, UPPER = "lower", "upper"
_NEAR_ENOUGH = 1.3  # A rate that holds is the most only if one fails within this factor of it.


@dataclass(frozen=True)
class Capacity:
    rates: tuple[float, ...]  # For each model that takes requests.
    bound: str  # Empty if it was measured. Otherwise a replica holds at least this much, or at most.
    row: Estimate  # What it rests on.
    source: Ranking  # That row's.
    curve: list[Estimate]  # The winner's open-loop readings, by rising rate.
    fails_at: float | None = None

    @property
    def request_rate(self) -> float:
        return sum(self.rates)

    @property
    def is_open_loop(self) -> bool:
        return self.row.point.is_open_loop


def capacity_of(ranking: Ranking) -> Capacity | None:
    if (winner := ranking.verdict.winner) is None:
        return None
    sources = [one for one in (ranking.capacity, ranking) if one]
    if ranking.capacity and winner.point.is_open_loop and _has_failed_below(ranking.capacity, winner):
        sources = [ranking.capacity]
    alike = [row for one in sources for row in one.rows if _is_on_curve(row, winner)]
    curve = sorted({row.point.load: row for row in reversed(alike) if row.point.is_open_loop}.values(), key=_load)
    held = [
        (one.verdict.winner, one) for one in sources if one.verdict.winner and one.verdict.winner.point.is_open_loop
    ]
    if held:
        row, source = max(held, key=lambda pair: (pair[0].standing, pair[0].point.load))
        rates, fails_at = _held(row), _lowest_failing(curve, above=row)
        is_near = fails_at is not None and fails_at <= _NEAR_ENOUGH * sum(rates)
        return Capacity(rates, "" if is_near else LOWER, row, source, curve, fails_at)
    rates = _served(winner)
    if (fails_at := _lowest_failing(curve)) is not None:
        rates = tuple(rate * min(1.0, fails_at / sum(rates)) for rate in rates)
    # A rate that someone chose may be far below the edge. Clients that wait press up against it.
    is_chosen = not any(demand.concurrency for demand in winner.point.demands) and fails_at is None
    paced = [row for row in alike if not row.point.is_open_loop]
    edge = _lowest_failing(paced, above=winner)
    is_far = is_chosen and (edge is None or edge > _NEAR_ENOUGH * sum(rates))
    return Capacity(rates, LOWER if is_far else UPPER, winner, ranking, curve, fails_at)


def _has_failed_below(capacity: Ranking, winner: Estimate) -> bool:
    """Returns whether the search for the capacity saw the server do less work at a lighter load than the winner's.

    The winner's own reading may have had no lighter one to be audited against.
    """
    return any(point.load <= winner.point.load and one.kind == LESS_WORK for point, one in capacity.failures)


def _is_on_curve(row: Estimate, winner: Estimate) -> bool:
    return row.point.is_served_like(winner.point, tuple(demand.arrivals for demand in row.point.demands))


def _load(row: Estimate) -> float:
    return row.point.load


def _served(row: Estimate) -> tuple[float, ...]:
    pairs = zip(row.figures, row.point.demands, strict=True)
    return tuple(figures[THROUGHPUT] / demand.batch_size for figures, demand in pairs)


def _held(row: Estimate) -> tuple[float, ...]:
    """Returns the rates that were asked for, or those that were served where they are less."""
    pairs = zip(_served(row), (demand.request_rate for demand in row.point.demands), strict=True)
    return tuple(asked if served >= asked or math.isclose(served, asked) else served for served, asked in pairs)


def _lowest_failing(rows: list[Estimate], above: Estimate | None = None) -> float | None:
    """Returns the lowest higher rate that is known not to hold. An overloaded server tells that by what it served."""
    load, rate = (above.point.load, sum(_held(above))) if above else (0.0, 0.0)
    failing = (row for row in rows if row.point.load > load and row.standing != Standing.SOUND and not row.broke)
    return min((max(sum(_held(row)), rate) for row in failing), default=None)
