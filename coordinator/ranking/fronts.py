"""The best trade-offs between two figures: the points that no other beats in both."""

from collections.abc import Iterable, Sequence

from tritune.common.metrics import P99, THROUGHPUT, TOKENS_PER_GPU, TOKENS_PER_USER
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.totals import totals


def pareto_front(rows: Iterable[Estimate]) -> list[Estimate]:
    """Returns the rows that no other beats in both latency and throughput, by rising latency."""
    front: list[Estimate] = []
    usable = [row for row in rows if P99 in totals(row) and not row.overloaded and not row.broke]
    for row in sorted(usable, key=lambda row: (totals(row)[P99], -totals(row)[THROUGHPUT])):
        if not front or totals(row)[THROUGHPUT] > totals(front[-1])[THROUGHPUT]:
            front.append(row)
    return front


def token_front(rows: Iterable[Estimate]) -> list[Estimate]:
    """Returns the rows that no other beats both for each GPU and for each user."""
    front: list[Estimate] = []
    usable = [row for row in rows if TOKENS_PER_USER in totals(row) and not row.overloaded and not row.broke]
    for row in sorted(usable, key=lambda row: (-totals(row)[TOKENS_PER_USER], -totals(row)[TOKENS_PER_GPU])):
        if not front or totals(row)[TOKENS_PER_GPU] > totals(front[-1])[TOKENS_PER_GPU]:
            front.append(row)
    return front


def best_by_budget(front: Sequence[Estimate]) -> dict[float, Estimate]:
    """Returns the point with the most throughput within each round p99 budget, in ms, at which that point changes."""
    best: dict[float, Estimate] = {}
    for budget in (part * 10.0**power for power in range(-2, 7) for part in (1, 2, 5)):
        within = [row for row in front if _worst_p99(row) <= budget]
        if within and within[-1] not in best.values():
            best[budget] = within[-1]
    return best


def _worst_p99(row: Estimate) -> float:
    """Returns a point's highest p99, as a budget must hold for each model and with the whole interval."""
    pairs = zip(row.expected, row.intervals, strict=True)
    return max(max(figures.get(P99, 0.0), *ends.get(P99, (0.0, 0.0))) for figures, ends in pairs)
