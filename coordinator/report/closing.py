"""The terminal's last lines. They say what page one says."""

from collections.abc import Iterator

from tritune.coordinator import words
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.report import (
    answer,
    certainty,
    decision,
    deployment,
    diagnosis,
    economics,
    evidence,
    provenance,
    shapes,
    warnings,
    worth,
)
from tritune.coordinator.report.results import Ranking, Result


def closing_lines(result: Result, options: ReportOptions) -> Iterator[str]:
    offers = economics.offers(result, options)
    for offer in offers:
        ranking, decided = offer.ranking, decision.decide(result, offer, offers)
        yield ""
        yield f"{result.title_on(ranking)}: {decided.headline}"
        if command := evidence.confirming_command(result, ranking):
            yield from ("  To confirm it, run:", f"    {command}")
        yield from (f"  {line}" for line in _config(result, ranking, decided))
        yield from (f"  {line}" for line in _details(result, ranking) if line)
        yield from (f"  {line}" for line in deployment.traffic_sentences(result, ranking))
        yield from (f"  {line}" for line in deployment.sentences(result, offer))
    if offers[1:] and (cheapest := deployment.cheapest_sentence(offers, options.target_rate)):
        yield f"  {cheapest}"
    yield from (f"  {words.describe_slow_host(host)}" for host in result.slow_hosts)
    yield from (f"  warning ({kind}): {text}" for kind, text in warnings.warnings(result))


def _config(result: Result, ranking: Ranking, decided: decision.Decision) -> Iterator[str]:
    row, is_deployed = ranking.featured, decided.kind == decision.DEPLOY
    if not result.is_running_server:
        yield f"{result.variants[ranking.variant_of(row)].name} has {answer.describe_config(result, ranking, row)}."
    for model, lines in answer.config_changes(result, ranking, row).items() if is_deployed else ():
        yield from (f"  {f'{model}: ' if len(result.sweep.models) > 1 else ''}{line}" for line in lines)
    yield from (f"  {line}" for line in answer.other_changes(result, row) if ranking.verdict.winner)
    yield from answer.smaller_batches(result, row) if is_deployed else ()
    if note := decision.about_the_files(result, ranking):
        yield note


def _details(result: Result, ranking: Ranking) -> Iterator[str]:
    row = ranking.featured
    figures = words.describe_figures(row.figures, row.overloaded, row.intervals)
    yield f"{result.name_of(row)} at {words.describe_load(row.point.demands)}: {figures}"
    yield from answer.gain_sentences(result, ranking)
    yield from answer.margin_sentences(result, row)
    for one in (one for one in worth.worths(result, ranking) if one.other):
        whose = f"{one.model}: " if result.sweep.models[1:] else ""
        where = "" if one.is_at_answer else " (beside other settings or another load)"
        change = "" if one.change is None else f"{words.metric_name(one.tag)} {words.percent(one.change)}, "
        yield f"{whose}{one.setting.path}={one.label} against {one.other}: {change}{one.verdict}{where}"
    yield from certainty.facts(result, ranking).values()
    yield provenance.evidence_sentences(ranking)
    yield f"Inputs: {provenance.inputs(result, ranking)}"
    yield deployment.closed_loop_sentence(ranking)
    yield from (f"{one.model}: {one.claim} {one.advice}" for one in shapes.findings(result, ranking))
    yield from diagnosis.edges(result, ranking, row) if ranking.verdict.winner else ()
    if failures := ranking.failures:
        yield (
            f"{words.plural(len(failures), 'measurement')} failed, such as: {failures[0][1].message} "
            "(--retry-failed tries again)"
        )
