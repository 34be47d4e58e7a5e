"""The capacity plan in words and in JSON. The terminal and page one have the same sentences."""

import math
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from tritune.common.metrics import P99
from tritune.common.points import LOG
from tritune.common.traffic import Stretch, Traffic
from tritune.coordinator import words
from tritune.coordinator.report import autoscaling, economics, evidence
from tritune.coordinator.report.capacity import LOWER, UPPER, Capacity, capacity_of
from tritune.coordinator.report.economics import Offer
from tritune.coordinator.report.results import Ranking, Result, totals

_OF_A_RATE = {"": "", LOWER: "at least ", UPPER: "at most about "}
_OF_A_COUNT = {"": "{}", LOWER: "{} (fewer may do)", UPPER: "at least {}"}


def sentences(result: Result, offer: Offer) -> Iterator[str]:
    if cost := _unit_cost(offer):
        yield f"{cost} in the currency of the given prices, on a server that is kept this busy."
    if (capacity := offer.capacity) is None:
        return
    yield _what_one_holds(result, capacity)
    if capacity.bound:
        yield why_a_bound(capacity)
    if (plan := offer.deployment) is None:
        return
    rate, count = target(offer) + "," * plan.is_peak_of_log, replicas(offer)
    cost = "" if offer.cost_per_hour is None else f", which cost {words.number(offer.cost_per_hour)} an hour"
    if capacity.bound == UPPER:
        yield f"For {rate} with {plan.headroom:g}% headroom, it would take {count}{cost}."
        return
    loss = (
        "They still hold that rate"
        if plan.surviving == plan.replicas
        else f"It takes {plan.surviving:,} to hold that rate"
    )
    yield f"For {rate} with {plan.headroom:g}% headroom, deploy {count}{cost}. {loss} when one is lost."
    rates = " or ".join(
        f"{autoscaling.threshold(rate):g} a second" + f" of {name}" * result.is_shared
        for name, rate in zip(result.sweep.entries, offer.thresholds, strict=True)
    )
    counter = f"Triton's {autoscaling.METRIC}" if result.is_triton else "the count of requests"
    yield f"Add replicas when {counter} rises by more than {rates} for each replica."
    if plan.is_too_sudden:
        mend = "the autoscaling manifest keeps" if result.is_triton else "keep"
        yield f"The log's peak is over before an autoscaler would see it, so {mend} those replicas running."


def target(offer: Offer) -> str:
    plan = offer.deployment
    assert plan is not None
    rate = f"{_rate(plan.target)} requests/s"
    rate += f" ({_rate(plan.inferences)} inferences/s)" * (not math.isclose(plan.inferences, plan.target))
    return f"the peak of the log, {rate}" if plan.is_peak_of_log else rate


def replicas(offer: Offer) -> str:
    assert offer.capacity is not None and offer.deployment is not None
    return _OF_A_COUNT[offer.capacity.bound].format(words.plural(offer.deployment.replicas, "replica"))


def capacity_cell(offer: Offer) -> str:
    return _OF_A_RATE[offer.capacity.bound] + words.number(offer.capacity.request_rate) if offer.capacity else ""


def short_cost(offer: Offer) -> str:
    """Returns the cost for a headline, or nothing where no price was given."""
    if offer.cost_per_hour is None:
        return _unit_cost(offer)
    return f"That costs {words.number(offer.cost_per_hour)} an hour"


def _unit_cost(offer: Offer) -> str:
    if offer.cost_per_million_tokens is not None:
        return f"A million output tokens cost {offer.cost_per_million_tokens:,.3g}"
    return "" if offer.cost_per_million is None else f"A million inferences cost {words.number(offer.cost_per_million)}"


def cheapest_sentence(offers: list[Offer], target_rate: float | None) -> str:
    cheapest, rate = economics.cheapest(offers), f" for {target_rate:,g} inferences/s" if target_rate else ""
    return f"The cheapest hardware{rate} is {cheapest.ranking.name}." if cheapest else ""


def why_a_bound(capacity: Capacity) -> str:
    mend = "To measure it, run `tritune profile` with this goal and --target-rate"
    if capacity.is_open_loop:
        return f"That is only a bound: no rate a little above it was seen to fail. {mend}."
    if capacity.fails_at is not None:
        lowest = words.rate(capacity.curve[0].as_sent.load)
        return (
            f"That is only a bound: with real arrivals, not even {lowest} requests/s "
            "kept the limits. Let --arrivals poisson choose the config, or loosen the limits."
        )
    if capacity.bound == LOWER:
        return f"That is only a bound: it is the rate that was sent, and a replica may hold far more. {mend}."
    return (
        f"That is only a bound: clients that wait hide the queues of real arrivals, which need more replicas. {mend}."
    )


def closed_loop_sentence(ranking: Ranking) -> str:
    if not any(demand.concurrency for demand in ranking.featured.point.demands):
        return ""
    return (
        "This is a closed-loop test: a fixed number of clients (the concurrency) each wait for one answer before they "
        "ask again. Real users do not wait for each other, so they build longer queues. To find the request rate that "
        "it holds, measure with --arrivals poisson or --traffic FILE."
    )


def replayed(result: Result, ranking: Ranking) -> list[tuple[str, Traffic, tuple[Stretch, ...]]]:
    """Returns each model that has a request log, with what was replayed of it for the answer."""
    capacity = None if ranking.featured.point.is_open_loop else capacity_of(ranking)
    source, row = (capacity.source, capacity.row) if capacity else (ranking, ranking.featured)
    stretches = source.behind(row.point)[-1].stretches or ((),) * len(result.sweep.entries)
    triples = zip(result.sweep.entries, result.sweep.traffic, stretches, strict=False)
    return [(name, traffic, own) for name, traffic, own in triples if traffic]


def traffic_sentences(result: Result, ranking: Ranking) -> Iterator[str]:
    for _, traffic, stretches in replayed(result, ranking):
        parts = [
            f"{words.plural(one.requests, 'request')} in {one.seconds:.3g} s from {_moment(traffic, one)}"
            for one in stretches
        ]
        text = f"Its hardest {'stretches were' if parts[1:] else 'stretch was'} replayed: {'; '.join(parts)}."
        text = "It was replayed whole." if stretches and stretches[0].requests == traffic.requests else text
        yield f"{words.describe_traffic(traffic)} {text * bool(stretches)}".strip()


def traffic_json(result: Result) -> dict[str, Any] | None:
    logs = {
        name: {"file": one.file, "requests": one.requests, "seconds": one.seconds, "peak_rate": one.peak_rate}
        | {"has_inputs": one.has_inputs}
        | {
            "stretches": [
                {"start": _date(one, part), "offset": part.offset_s, "seconds": part.seconds, "requests": part.requests}
                for part in stretches
            ]
        }
        for name, one, stretches in replayed(result, result.rankings[0])
    }
    return (logs if result.is_shared else logs[result.sweep.subject]) if logs else None


def capacity_json(result: Result, offer: Offer) -> dict[str, Any] | None:
    if (capacity := offer.capacity) is None:
        return None
    demand, plan = capacity.row.point.demands[0], offer.deployment
    found: dict[str, Any] = {
        "request_rate": capacity.request_rate,
        "arrivals": demand.arrivals or None,
        "traffic_scale": demand.traffic_scale or None,
        "is_bound": bool(capacity.bound),
        "bound": capacity.bound or None,
        "confirmed": capacity.is_open_loop and result.is_confirmed(capacity.row),
        "fails_at": capacity.fails_at,
        "scale_out": [
            {"model": name, "metric": autoscaling.METRIC, "query": autoscaling.query(name)}
            | ({} if result.is_triton else {"metric": None, "query": None})
            | {"threshold": autoscaling.threshold(rate)}
            for name, rate in zip(result.sweep.entries, offer.thresholds, strict=True)
        ],
        "curve": [
            {"request_rate": row.as_sent.load, "overloaded": row.overloaded, "metrics": totals(row)}
            for row in capacity.curve
        ],
        "text": " ".join(sentences(result, offer)),
    }
    if plan:
        found |= {"target_rate": plan.target, "headroom": plan.headroom, "replicas": plan.replicas}
        found |= {"replicas_to_survive_a_loss": plan.surviving, "cost_per_hour": offer.cost_per_hour}
    return found


def cautions(result: Result, ranking: Ranking) -> Iterator[str]:
    """Yields what is unsure about a capacity that was measured after the sweep. The winner has warnings of its own."""
    capacity = capacity_of(ranking)
    if capacity is None or ranking.capacity is None:
        return
    if not capacity.is_open_loop:
        yield f"What one replica holds is not known. {why_a_bound(capacity)}"
    elif capacity.source is ranking.capacity and ranking.has_repeats and not result.is_confirmed(capacity.row):
        why = evidence.why_unconfirmed(result, capacity.source, capacity.row)
        yield f"What one replica holds is not confirmed. {why}"


def _what_one_holds(result: Result, capacity: Capacity) -> str:
    row, demand = capacity.row, capacity.row.point.demands[0]
    rate = f"{_OF_A_RATE[capacity.bound]}{_rate(capacity.request_rate)} requests/s"
    if result.is_shared:
        each = (f"{words.rate(own)} of {name}" for name, own in zip(result.sweep.entries, capacity.rates, strict=True))
        rate += f" ({' and '.join(each)})"
    if not capacity.is_open_loop:
        return f"One replica, which is one such server, holds {rate}."
    how = (
        f" at the peak, or {demand.traffic_scale:g} times the recorded traffic"
        if demand.arrivals == LOG
        else f" of {words.ARRIVALS[demand.arrivals]}"
    )
    p99 = " and ".join(
        words.amount(P99, own[P99], ends.get(P99)) for own, ends in zip(row.figures, row.intervals, strict=True)
    )
    trust = "" if result.is_confirmed(row) else " It is not confirmed."
    return f"One replica, which is one such server, holds {rate}{how}, with a p99 latency of {p99}.{trust}"


def _rate(value: float) -> str:
    return f"{float(f'{value:.4g}') if value < 1000 else round(value):,.10g}"


def _date(traffic: Traffic, stretch: Stretch) -> str | None:
    if traffic.began is None:
        return None
    return datetime.fromtimestamp(traffic.began + stretch.offset_s, timezone.utc).isoformat(timespec="milliseconds")


def _moment(traffic: Traffic, stretch: Stretch) -> str:
    date, offset = _date(traffic, stretch), f"{stretch.offset_s:,.1f} s into the log"
    return f"{date[:-6].replace('T', ' ')} UTC, {offset}" if date else offset
