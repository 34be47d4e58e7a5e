"""results/summary.json. Keys may be added; none is ever removed or changes its meaning."""

import dataclasses
import json
from typing import Any

import msgspec

from tritune.common.points import Demand
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.goal import unmarked
from tritune.coordinator.report import (
    answer,
    decision,
    deployment,
    diagnosis,
    economics,
    evidence,
    outputs,
    start_command,
    steadiness,
    warnings,
    worth,
)
from tritune.coordinator.report.results import Ranking, Result, settings_of, totals
from tritune.coordinator.report.timeline import timeline

FORMAT = 1
Json = dict[str, Any]


class Tally(msgspec.Struct):
    """Counts the distinct points that the search asked for in one run."""

    measured: int = 0
    reused: int = 0
    failed: int = 0
    by_agent: dict[str, int] = msgspec.field(default_factory=dict)


def document(results: list[Result], options: ReportOptions, tally: Tally) -> Json:
    """Returns what a program gets that reads the file, with lists in place of tuples."""
    found: Json = json.loads(summary(results, options, tally))
    return found


def summary(results: list[Result], options: ReportOptions, tally: Tally) -> bytes:
    models = {result.sweep.subject: _subject(result, options) for result in results}
    whole = {"format": FORMAT, "run": msgspec.to_builtins(tally), "models": models, "timeline": timeline(results)}
    return json.dumps(whole, indent=2, allow_nan=False).encode() + b"\n"


def _subject(result: Result, options: ReportOptions) -> Json:
    first = result.rankings[0]
    offers = economics.offers(result, options)
    winners = {one.ranking.name: _winner(result, one) if one.ranking.verdict.winner else None for one in offers}
    cheapest = economics.cheapest(offers)
    decided = decision.decide(result, offers[0], offers)
    return {
        "engine": result.sweep.engine,
        "decision": decided.kind,
        "headline": decided.headline,
        "best": winners[first.name],
        "confirm_command": evidence.confirming_command(result, first) or None,
        "best_by_class": winners,
        "nearest": None if first.verdict.winner else point(result, first, first.featured),
        "default": point(result, first, first.verdict.default) if first.verdict.default else None,
        "hardware": {
            offer.ranking.name: msgspec.to_builtins(offer.ranking.hardware)
            | {
                "idle_server": offer.ranking.idle.host,
                "inferences_per_joule": offer.per_joule,
                "cost_per_million": offer.cost_per_million,
                "cost_per_million_tokens": offer.cost_per_million_tokens,
                "hosts_needed": offer.deployment.fewest if offer.deployment else None,
                "replicas": offer.deployment.replicas if offer.deployment else None,
                "cost_per_hour": offer.cost_per_hour,
                "steadiness": steadiness.sentence(offer.ranking) or None,
            }
            for offer in offers
        },
        "cheapest_class": cheapest.ranking.name if cheapest else None,
        "traffic": deployment.traffic_json(result),
        "failed": [
            {"variant": result.variants[failed.variant].name, "hardware": ranking.name, "load": _load(failed.demands)}
            | {"kind": failure.kind, "message": failure.message, "log": failure.log, "hint": failure.hint}
            for ranking in result.rankings
            for failed, failure in ranking.failures
        ],
        "skipped": [{"what": what, "reason": reason} for what, reason in result.sweep.skipped],
        "slow_hosts": slow_hosts(result),
        "not_measured": [{"what": what, "reason": reason} for what, reason in result.not_measured],
        "output_check": outputs.summary(result, first),
        "warnings": [caution._asdict() for caution in warnings.warnings(result)],
    }


def slow_hosts(result: Result) -> list[Json]:
    return [{"agent": host.agent, "slowdown": host.slowdown} for host in result.slow_hosts]


def _winner(result: Result, offer: economics.Offer) -> Json:
    ranking, entries = offer.ranking, result.sweep.entries
    row = ranking.featured
    return point(result, ranking, row) | {
        "capacity": deployment.capacity_json(result, offer),
        "tied_with": list(map(result.name_of, ranking.tied)),
        "gains": [
            {"model": entries[gain.entry], "metric": gain.tag, "change": gain.change, "error": gain.error}
            | {"verdict": gain.verdict}
            | ({"interval": gain.interval} if gain.interval else {})
            for gain in answer.gains(result, ranking, row)
        ],
        "limited_by": [
            {"kind": one.kind, "model": one.model, "evidence": one.claim, "next": one.advice}
            for one in diagnosis.findings(result, ranking, row)
        ],
        "setting_worth": [
            {"model": one.model, "path": one.setting.path, "value": one.setting.choice(one.label).value}
            | {"against": one.setting.choice(one.other).value, "metric": one.tag, "change": one.change}
            | {"p99_change": one.p99_change, "verdict": one.verdict}
            for one in worth.worths(result, ranking)
            if one.other
        ],
        "command": start_command.one_line(result, ranking.variant_of(row)) or None,
        "at_edge": bool(diagnosis.edges(result, ranking, row)),
    }


def point(result: Result, ranking: Ranking, row: Estimate) -> Json:
    variant, sweep = ranking.variant_of(row), result.sweep
    named = result.variants[variant]
    members: dict[str, Json] = {
        model.name: {
            "variant": label,
            "instances": model_variant.instances,
            "max_batch_size": model_variant.max_batch_size,
            "batch_limit": model_variant.batch_limit,
            "dynamic_batching": model_variant.batching,
            "queue_delay_microseconds": model_variant.delay_us,
            "settings": settings_of(model, model_variant),
        }
        for model, label, model_variant in zip(sweep.models, named.labels, variant.models, strict=True)
    }
    paths = [path for member in members.values() for path in member["settings"]]
    by_model = {
        name: {"load": _load((demand,)), "metrics": figures, "intervals": intervals}
        for name, demand, figures, intervals in zip(
            sweep.entries, row.as_sent.demands, unmarked(row.figures), row.intervals, strict=True
        )
    }
    return {
        **members[sweep.entries[0]],
        "variant": named.name,
        "settings": {
            path if paths.count(path) == 1 else f"{name}/{path}": value
            for name, member in members.items()
            for path, value in member["settings"].items()
        },
        "instances": sum(model_variant.instances for model_variant in variant.models),
        "gpu_count": (variant.gpu_count if result.is_triton else ranking.gpus_taken(row.point)) or None,
        "hardware": ranking.name,
        "load": _load(row.as_sent.demands),
        "arrivals": row.point.demands[0].arrivals or None,
        "batch_size": row.point.demands[0].batch_size,
        "metrics": totals(row),
        "intervals": {} if result.is_shared else by_model[sweep.entries[0]]["intervals"],
        "confirmed": result.is_confirmed(row),
        "evidence": dataclasses.asdict(evidence.evidence_of(ranking, row)),
        "repeats": row.repeats,
        "overloaded": row.overloaded,
        "margins": [
            {
                "model": sweep.entries[one.entry],
                "metric": one.limit.tag,
                "max" if one.limit.is_max else "min": one.limit.bound,
                "spare": one.spare,
            }
            for one in answer.margins(result, row)
        ],
        "members": members,
        "by_model": by_model,
    }


def _load(demands: tuple[Demand, ...]) -> dict[str, float]:
    load = {name: sum(getattr(demand, name) for demand in demands) for name in ("concurrency", "request_rate")}
    if len(demands) == 1:
        one = demands[0]
        load |= {
            "batch_size": one.batch_size * (one.batch_size > 1),
            "traffic_scale": one.traffic_scale,
            "input_length": one.input_length,
            "output_length": one.output_length,
        }
    return {name: value for name, value in load.items() if value}
