"""Page one of a summary. It must stand alone, for a reader who has never used tritune."""

import re
from collections.abc import Iterator

from tritune.common.metrics import METRICS, P99, THROUGHPUT, TOKENS_PER_USER
from tritune.coordinator import words
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.report import (
    answer,
    blocks,
    certainty,
    decision,
    deployment,
    economics,
    evidence,
    provenance,
    start_command,
    warnings,
    worth,
)
from tritune.coordinator.report.economics import Offer
from tritune.coordinator.report.pdf import Report
from tritune.coordinator.report.results import Ranking, Result, totals

# Anything longer follows on page two, so that page one need not shrink.
_MOST_CHANGED_LINES, _MOST_WORTHS = 12, 5
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")  # With its quotes.


def write(report: Report, result: Result, offer: Offer, offers: list[Offer], options: ReportOptions) -> None:
    ranking, decided = offer.ranking, decision.decide(result, offer, offers)
    is_deployed = decided.kind == decision.DEPLOY
    changes = _changed_lines(result, ranking) if is_deployed else []
    has_few_changes = len(changes) <= _MOST_CHANGED_LINES
    has_few_settings = len(worth.worths(result, ranking)) <= _MOST_WORTHS
    with report.one_page():
        report.text(f"How to serve {result.title_on(ranking)}", "small")
        report.heading(decided.headline, "title")
        if command := evidence.confirming_command(result, ranking):
            report.text("To confirm it before you rely on it, run:", "lead-in")
            report.code(start_command.in_lines(re.findall(_SHELL_WORD, command)))
        report.heading("What comes nearest" if decided.kind == decision.NOTHING_PASSES else "What to deploy")
        report.text(" ".join(_what_it_is(result, ranking, decided)))
        if has_few_changes:
            _changes(report, changes)
        else:
            report.text("The changes to config.pbtxt follow after this page.")
        if decided.kind != decision.NOTHING_PASSES:
            _command(report, result, ranking, decided)
        if plan := list(deployment.sentences(result, offer)):
            report.text(" ".join(plan))
        if offer is offers[0] and offers[1:]:
            _which_hardware(report, result, offers, options)
        _gains(report, result, ranking, decided)
        if has_few_settings:
            blocks.settings(report, result, ranking)
        report.heading("How sure this is")
        report.facts(certainty.facts(result, ranking))
        for caution in (*warnings.ranking_warnings(result, ranking), *warnings.left_out(result)):
            report.text(f"Warning: {caution.text}", "warning")
        report.heading("What was measured")
        facts = provenance.facts(result, ranking)
        facts["Goal"] += f" The replicas must serve {deployment.target(offer)}." if offer.deployment else ""
        facts["Goal"] += " Of the kinds of hardware, the cheapest comes first." * _is_priced(offers)
        report.facts(facts)
        report.text(" ".join(_terms(result, ranking)), "small")
    if not has_few_changes:
        report.heading("The changes to config.pbtxt", room=300)
        _changes(report, changes)
    if not has_few_settings:
        blocks.settings(report, result, ranking)


def _is_priced(offers: list[Offer]) -> bool:
    return sum(offer.price is not None for offer in offers) > 1


def _what_it_is(result: Result, ranking: Ranking, decided: decision.Decision) -> Iterator[str]:
    row, default = ranking.featured, ranking.verdict.default
    if result.is_running_server:
        yield f"The server at {result.sweep.url} was measured as it was running, so only its load was searched."
        return
    is_default = ranking.is_like_default(row.point.variant)
    usual = "The default config, which is how the model was set up before tuning,"
    theirs = f"{usual} has {answer.describe_config(result, ranking, default or row)}." * bool(default or is_default)
    ours = f"{result.name_of(row)} has {answer.describe_config(result, ranking, row)}." * (not is_default)
    if decided.kind == decision.KEEP_DEFAULT and (result.is_confirmed(row) or not ranking.has_repeats):
        yield "Nothing needs to change."
    yield from filter(None, [ours, theirs])
    yield from answer.smaller_batches(result, row) if decided.kind == decision.DEPLOY else ()
    if note := decision.about_the_files(result, ranking):
        yield note


def _changed_lines(result: Result, ranking: Ranking) -> list[str]:
    changes, several = answer.config_changes(result, ranking, ranking.featured), len(result.sweep.models) > 1
    return [line for model, lines in changes.items() for line in [f"# {model}"] * several + lines]


def _changes(report: Report, lines: list[str]) -> None:
    if lines:
        file = "each model's config.pbtxt" if lines[0].startswith("#") else "config.pbtxt"
        removal = 'remove the lines with "-", and ' * any(line.startswith("-") for line in lines)
        report.text(f'In {file}, {removal}add the lines with "+":', "lead-in")
        report.code(lines)


def _command(report: Report, result: Result, ranking: Ranking, decided: decision.Decision) -> None:
    row, is_deployed = ranking.featured, decided.kind == decision.DEPLOY
    if result.sweep.command:
        report.text(f"This command starts {'it' if is_deployed else 'the default'}:", "lead-in")
        report.code(start_command.printed_lines(result, ranking.variant_of(row)))
    elif is_deployed and (lines := answer.other_changes(result, row)):
        report.text("It also needs this:", "lead-in")
        report.code(lines)


def _gains(report: Report, result: Result, ranking: Ranking, decided: decision.Decision) -> None:
    row = ranking.featured
    report.heading("What it gains" if decided.kind == decision.DEPLOY else "What it gives")
    lines = [_gives(result, ranking, row), *answer.margin_sentences(result, row)]
    report.text(" ".join([*lines, *answer.gain_sentences(result, ranking)]))
    blocks.gains(report, result, ranking, row)


def _gives(result: Result, ranking: Ranking, row: Estimate) -> str:
    name = "the server" if result.is_running_server else result.in_prose(ranking, row)
    return f"With {words.load_in_words(row.point.demands)}, {name} {_serves(result, row)}."


def _serves(result: Result, row: Estimate) -> str:
    if result.is_shared:
        return f"serves {words.amount(THROUGHPUT, totals(row)[THROUGHPUT])} in all"
    tag = words.rate_of(row.figures[0])
    text = f"serves {words.amount(tag, row.figures[0][tag], row.intervals[0].get(tag))}"
    if TOKENS_PER_USER in row.figures[0]:
        text += f", and each user reads {words.amount(TOKENS_PER_USER, row.figures[0][TOKENS_PER_USER])}"
    elif P99 in row.figures[0] and all(limit.tag != P99 for _, limit in result.goal.limits()):
        text += f" at a p99 latency of {words.amount(P99, row.figures[0][P99], row.intervals[0].get(P99))}"
    return text


def _which_hardware(report: Report, result: Result, offers: list[Offer], options: ReportOptions) -> None:
    def optional(value: float | None) -> str:
        return "" if value is None else words.number(value)

    lines = [
        [
            offer.ranking.name,
            offer.ranking.hardware.describe_gpus(),
            result.variants[offer.ranking.to_serve].name if offer.ranking.to_serve else "nothing passes",
            *map(optional, (offer.throughput, offer.per_joule, offer.price)),
            *map(optional, (offer.cost_per_million, offer.cost_per_million_tokens)),
            deployment.capacity_cell(offer),
            str(offer.deployment.replicas if offer.deployment else ""),
            optional(offer.cost_per_hour),
        ]
        for offer in offers
    ]
    header = [
        "Hardware",
        "GPUs",
        "Best config",
        words.heading(THROUGHPUT),
        "Inferences per joule",
        "Price an hour",
        "Cost of a million inferences",
        "Cost of a million tokens",
        "One replica holds (requests/s)",
        "Replicas",
        "Their cost an hour",
    ]
    report.heading("Which hardware")
    report.table(header, lines, [0])
    unpriced = [one.ranking.name for one in offers if one.throughput and one.price is None]
    texts = [deployment.cheapest_sentence(offers, options.target_rate)]
    texts += [f"No price was given for {words.listing(unpriced)}."] * bool(unpriced and economics.cheapest(offers))
    report.text(" ".join(filter(None, [*texts, "Each kind of hardware has pages of its own further on."])), "small")


def _terms(result: Result, ranking: Ranking) -> Iterator[str]:
    yield "A config is one set of serving settings."
    if result.is_triton and not result.is_one_engine:
        yield (
            "An instance is one loaded copy of the model. Dynamic batching lets the server join requests into batches."
        )
    if any(METRICS[tag].percentile for tag in totals(ranking.featured) if tag in METRICS):
        yield "A p99 is the time that 99 of 100 requests stay within."
