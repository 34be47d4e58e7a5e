"""Which hardware: each class's best, with its energy and, given prices, its cost."""

import math
from dataclasses import dataclass

from tritune.common.metrics import PER_JOULE, THROUGHPUT
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.report.results import Ranking, Result, totals


@dataclass(frozen=True)
class Offer:
    ranking: Ranking
    throughput: float | None  # None where nothing meets the constraints.
    per_joule: float | None
    cost_per_million: float | None
    hosts: int | None
    cost_per_hour: float | None  # Of all those hosts.


def offers(result: Result, options: ReportOptions) -> list[Offer]:
    found = []
    for ranking in result.rankings:
        figures = totals(ranking.verdict.winner) if ranking.verdict.winner else {}
        rate, price = figures.get(THROUGHPUT), options.prices_per_hour.get(ranking.name)
        hosts = math.ceil(options.target_rate / rate) if rate and options.target_rate else None
        cost = price / (rate * 3600) * 1e6 if rate and price is not None else None
        found.append(
            Offer(
                ranking,
                rate,
                figures.get(PER_JOULE),
                cost,
                hosts,
                hosts * price if hosts and price is not None else None,
            )
        )
    return found


def cheapest(found: list[Offer]) -> Offer | None:
    """Returns the cheapest offer, or None without prices.

    It goes by the cost at the target rate if there is one, since hosts come whole, and otherwise by the cost of each
    inference.
    """
    priced = [offer for offer in found if offer.cost_per_million is not None]
    return min(priced, key=lambda offer: (offer.cost_per_hour or 0.0, offer.cost_per_million or 0.0), default=None)
