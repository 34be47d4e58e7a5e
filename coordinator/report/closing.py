"""The terminal's last lines. They say what page one says."""

from collections.abc import Iterator

from tritune.common.metrics import METRICS
from tritune.coordinator import words
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.report import answer, deployment, diagnosis, economics, shapes, warnings, worth
from tritune.coordinator.report.results import Ranking, Result

_MOST_GAINS = 4


def closing_lines(result: Result, options: ReportOptions) -> Iterator[str]:
    offers = economics.offers(result, options)
    for ranking, offer in zip(result.rankings, offers, strict=True):
        yield ""
        yield f"{result.sweep.subject} on {ranking.name}: {answer.headline(result, ranking)}"
        yield from (f"  {line}" for line in _details(result, ranking))
        yield from (f"  {line}" for line in deployment.traffic_sentences(result, ranking))
        yield from (f"  {line}" for line in deployment.sentences(result, offer))
    if offers[1:] and (cheapest := deployment.cheapest_sentence(offers, options.target_rate)):
        yield f"  {cheapest}"
    yield from (f"  {words.describe_slow_host(host)}" for host in result.slow_hosts)
    yield from (f"  warning ({kind}): {text}" for kind, text in warnings.warnings(result))


def _details(result: Result, ranking: Ranking) -> Iterator[str]:
    row = ranking.featured
    yield answer.describe_config(result, ranking, row)
    for model, lines in answer.config_changes(result, ranking, row).items() if ranking.verdict.winner else ():
        yield from (f"  {f'{model}: ' if len(result.sweep.models) > 1 else ''}{line}" for line in lines)
    yield from (f"  {line}" for line in answer.other_changes(result, row) if ranking.verdict.winner)
    yield (
        f"At {words.describe_load(row.point.demands)}: "
        f"{words.describe_figures(row.figures, row.overloaded, row.intervals)}"
    )
    gains = answer.gains(result, ranking, row)
    shown = [
        gain for entry in range(len(row.figures)) for gain in [g for g in gains if g.entry == entry][: _MOST_GAINS // 2]
    ]
    if shown and ranking.verdict.default:
        parts = (f"{answer.whose(result, g.entry, g.tag)}{METRICS[g.tag].name} {g.describe()}" for g in shown)
        yield f"Against the default at {words.describe_load(ranking.verdict.default.point.demands)}: {', '.join(parts)}"
    for margin in answer.margins(result, row):
        yield f"{answer.whose(result, margin.entry, margin.limit.tag)}{margin.limit.describe()}: {margin.describe()}"
    for one in (one for one in worth.worths(result, ranking) if one.other):
        whose = f"{one.model}: " if result.sweep.models[1:] else ""
        where = "" if one.is_at_answer else " (beside other settings or another load)"
        change = "" if one.change is None else f"{METRICS[one.tag].name} {words.percent(one.change)}, "
        yield f"{whose}{one.setting.path}={one.label} against {one.other}: {change}{one.verdict}{where}"
    yield from answer.standing(result, ranking)
    yield from (f"{one.model}: {one.claim} {one.advice}" for one in shapes.findings(result, ranking))
    yield from diagnosis.edges(result, ranking, row) if ranking.verdict.winner else ()
    if failures := ranking.failures:
        yield (
            f"{words.plural(len(failures), 'measurement')} failed, such as: {failures[0][1].message} "
            "(--retry-failed tries again)"
        )
