"""The summary of one subject. Page one answers the question; the rest is the evidence."""

from collections import defaultdict

from tritune.common.metrics import METRICS, P99, RAM, THROUGHPUT, TOKEN_THROUGHPUT
from tritune.coordinator import words
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.report import answer, blocks, deployment, economics, plots, start_command, timeline, warnings
from tritune.coordinator.report.chart import Bars
from tritune.coordinator.report.pdf import Report
from tritune.coordinator.report.results import Ranking, Result, totals

ACROSS_MODELS = "Best Configs Across All Models"
_MOST_BUDGETS = 6
_MOST_CURVES = 6
_MOST_BARS = 12
_MOST_NAMED_FAILURES = 12


def summary(result: Result, options: ReportOptions) -> Report:
    report = Report(f"tritune: {result.sweep.subject}")
    offers = economics.offers(result, options)
    for ranking, offer in zip(result.rankings, offers, strict=True):
        _answer(report, result, ranking)
        if result.sweep.command and ranking.verdict.winner:
            report.heading("The command that starts it", room=50)
            report.code(start_command.printed_lines(result, ranking.featured.point.variant))
        _plan(report, result, offer)
        if offer is offers[0] and (offers[1:] or options.prices_per_hour):
            _which_hardware(report, result, offers, options)
        # For a language model the chart is the answer, so it comes before the tables.
        for part in (_trade_off, _changes_and_gains)[:: 1 if plots.has_tokens(ranking) else -1]:
            part(report, result, ranking)
        _top_configs(report, result, ranking, options)
        blocks.members(report, result, ranking, ranking.featured)
        _sharing(report, result, ranking)
        _lengths(report, result, ranking)
        _failures(report, result, ranking)
        if ranking is not result.rankings[-1]:
            report.new_page()
    _time_spent(report, result)
    return report


def across_models(results: list[Result], options: ReportOptions) -> Report:
    """Returns the report that ranks the configs of all models together.

    It ranks by the first model's objectives, on the hardware class that suits that model best.
    """
    report, first = Report(f"tritune: {ACROSS_MODELS}"), results[0]
    rankings = [
        (result, ranking) for result in results for ranking in result.rankings if ranking.name == first.rankings[0].name
    ]
    entries = [
        (result, ranking, rows[0]) for result, ranking in rankings for rows in ranking.verdict.by_variant.values()
    ]
    entries.sort(
        key=lambda entry: (entry[2].passes, first.goal.score([totals(entry[2])] * len(first.goal.models))),
        reverse=True,
    )
    entries = entries[: options.num_top_model_configs]
    result, ranking, row = entries[0]
    report.heading(ACROSS_MODELS, "title")
    count = sum(len(ranking.measurements) for _, ranking in rankings)
    lead = "the best is" if row.passes else "nothing meets the constraints. The first is"
    report.text(
        f"In {words.plural(count, 'measurement')} of {words.plural(len(rankings), 'model')}, {lead} "
        f"{words.describe_row(result.name_of(row), row)}. It has {answer.describe_config(result, ranking, row)}."
    )
    report.text(blocks.setting(first, first.rankings[0]), "small")
    curves = [(result.name_of(row), ranking.verdict.by_variant[row.point.variant]) for result, ranking, row in entries]
    wanted = options.plots or plots.summary_plots(ranking, options.mode == "offline")
    report.plot(plots.charts(first, wanted, curves[:_MOST_CURVES], None))
    blocks.config_table(report, entries)
    return report


def _answer(report: Report, result: Result, ranking: Ranking) -> None:
    row, has_winner = ranking.featured, ranking.verdict.winner is not None
    report.text(f"{result.sweep.subject} on {ranking.name}", "small")
    report.heading(answer.headline(result, ranking), "title")
    gain = next(iter(answer.gains(result, ranking, row)), None)
    against = (
        f" {answer.whose(result, 0, gain.tag)}{METRICS[gain.tag].name} is {gain.describe()} against the default."
        if gain
        else ""
    )
    report.text(
        f"In {words.plural(len(ranking.measurements), 'measurement')} of "
        f"{words.plural(len(ranking.history.by_variant), 'config')}, "
        f"the {'best' if has_winner else 'nearest'} is {result.name_of(row)}: "
        f"{answer.describe_config(result, ranking, row)}. "
        f"At {words.describe_load(row.point.demands)} it gives "
        f"{words.describe_figures(row.figures, row.overloaded, row.intervals)}.{against}"
    )
    report.text(" ".join(answer.standing(result, ranking)))
    report.text(blocks.setting(result, ranking), "small")
    if cautions := [*warnings.ranking_warnings(result, ranking), *warnings.left_out(result)]:
        report.heading("Warnings", room=40)
        for caution in cautions:
            report.text(f"{caution.kind.replace('_', ' ').capitalize()}: {caution.text}", "warning")


def _plan(report: Report, result: Result, offer: economics.Offer) -> None:
    lines = [*deployment.sentences(result, offer), *deployment.traffic_sentences(result, offer.ranking)]
    if lines:
        topic = "The traffic" if offer.cost_per_million_tokens is None else "The cost"
        report.heading("The plan" if offer.deployment else "Capacity" if offer.capacity else topic, room=60)
        report.text(" ".join(lines))
    report.plot(plots.latency_against_rate(result, offer), height=135)


def _changes_and_gains(report: Report, result: Result, ranking: Ranking) -> None:
    row, has_winner = ranking.featured, ranking.verdict.winner is not None
    if has_winner and (changes := answer.config_changes(result, ranking, row)):
        report.heading("The lines of config.pbtxt that change")
        several = len(result.sweep.models) > 1
        report.code([line for model, lines in changes.items() for line in ([f"# {model}"] if several else []) + lines])
    if has_winner and result.is_triton and (lines := answer.other_changes(result, row)):
        report.heading("What else it needs", room=50)
        report.code(lines)
    blocks.settings(report, result, ranking)
    if answer.gains(result, ranking, row) or any(result.goal.limits()):
        report.heading("Gains and margins")
        blocks.gains(report, result, ranking, row)
        blocks.margins(report, result, row)
    blocks.why(report, result, ranking, row)


def _which_hardware(report: Report, result: Result, offers: list[economics.Offer], options: ReportOptions) -> None:
    def optional(value: float | None) -> str:
        return "" if value is None else words.number(value)

    lines = [
        [
            offer.ranking.name,
            offer.ranking.hardware.describe_gpus(),
            result.name_of(offer.ranking.featured) if offer.throughput else "nothing passes",
            *map(optional, (offer.throughput, offer.per_joule, offer.cost_per_million, offer.cost_per_million_tokens)),
            optional(offer.capacity.request_rate if offer.capacity else None)
            + "*" * bool(offer.capacity and offer.capacity.bound),
            str(offer.deployment.replicas if offer.deployment else ""),
            optional(offer.cost_per_hour),
        ]
        for offer in offers
    ]
    report.heading("Which hardware")
    header = [
        "Class",
        "GPUs",
        "Best config",
        words.heading(THROUGHPUT),
        "Inferences per joule",
        "Cost of a million",
        "Cost of a million tokens",
        "Requests/s of a replica",
        "Replicas",
        "Their cost an hour",
    ]
    cheapest = economics.cheapest(offers)
    report.table(header, lines, [offers.index(cheapest)] if cheapest else [])
    has_bounds = any(offer.capacity and offer.capacity.bound for offer in offers)
    if text := deployment.cheapest_sentence(offers, options.target_rate) + " * Only a bound." * has_bounds:
        report.text(text)


def _trade_off(report: Report, result: Result, ranking: Ranking) -> None:
    if not (chart := plots.trade_off(result, ranking)):
        return
    report.heading("The trade-off", room=235)
    report.plot(chart, height=185)
    if plots.has_tokens(ranking):
        return
    admitted = [row for row in ranking.rows if result.goal.admits_outputs(row.figures)]
    front = [row for row in plots.pareto_front(admitted) if row.point.variant not in ranking.history.crashes]
    best_within: dict[float, Estimate] = {}
    for budget in (part * 10.0**power for power in range(-2, 7) for part in (1, 2, 5)):
        within = [row for row in front if _worst_p99(row) <= budget]
        if within and within[-1] not in best_within.values():
            best_within[budget] = within[-1]
    for _, limit in ranking.goal.limits():  # The winner is the answer at the user's own budget.
        if limit.tag == P99:
            best_within.pop(limit.bound, None)
    if len(best_within) > 1:
        picks = list(best_within.items())[:_MOST_BUDGETS]
        lines = [
            [
                f"{budget:,g}",
                result.describe(row.point.variant),
                blocks.load_cell(row),
                blocks.figure(row, THROUGHPUT),
                blocks.figure(row, P99),
            ]
            for budget, row in picks
        ]
        report.heading("The most throughput at other latency budgets")
        loads = blocks.load_heading([row for _, row in picks])
        report.table(["p99 budget (ms)", "Config", loads, words.heading(THROUGHPUT), words.heading(P99)], lines)


def _worst_p99(row: Estimate) -> float:
    """Returns a point's highest p99, as a budget must hold for each model and with the whole interval."""
    pairs = zip(row.expected, row.intervals, strict=True)
    return max(max(figures.get(P99, 0.0), *ends.get(P99, (0.0, 0.0))) for figures, ends in pairs)


def _top_configs(report: Report, result: Result, ranking: Ranking, options: ReportOptions) -> None:
    groups = list(ranking.verdict.by_variant.values())
    count = options.num_configs_per_model
    shown = [*groups[:count], *(rows for rows in groups[count:] if rows[0].point.variant.is_default)]
    charted = shown if len(shown) <= _MOST_CURVES else [*shown[: _MOST_CURVES - 1], shown[-1]]
    curves = [(result.name_of(rows[0]), rows) for rows in charted]
    wanted = options.plots or plots.summary_plots(ranking, options.mode == "offline")
    report.heading("The top configs and the default", room=240)
    report.plot(plots.charts(result, wanted, curves, ranking.verdict.winner))
    blocks.config_table(report, [(result, ranking, rows[0]) for rows in shown])
    idle = f" The idle server takes {ranking.idle.host[RAM]:,.0f} MB of RAM." if RAM in ranking.idle.host else ""
    report.text(
        f"Each config is shown at its best load. A figure without an interval has too few readings for one.{idle}",
        "small",
    )


def _sharing(report: Report, result: Result, ranking: Ranking) -> None:
    if not result.is_shared:
        return
    row, lines = ranking.featured, []
    for entry, name in enumerate(result.sweep.entries):
        same = (one for one in ranking.asides if one.point.variant == row.point.variant and not all(one.figures))
        alone = next((one.figures[entry] for one in same if one.point.demands[entry] == row.point.demands[entry]), {})
        cells = [name]
        for tag in (THROUGHPUT, P99):
            shared = row.figures[entry].get(tag)
            cells += [words.number(shared) if shared else "", words.number(alone[tag]) if tag in alone else ""]
            cells.append(f"{shared / alone[tag] - 1:+.0%}" if shared and alone.get(tag) else "")
        lines.append(cells)
    lines.append(["Total", words.number(totals(row)[THROUGHPUT]), *[""] * 5])
    report.heading("What sharing costs each model" if ranking.asides else "Each model")
    report.table(
        [
            "Model",
            "Shared (infer/sec)",
            "Alone (infer/sec)",
            "Change",
            "Shared p99 (ms)",
            "Alone p99 (ms)",
            "Change",
        ],
        lines,
    )


def _lengths(report: Report, result: Result, ranking: Ranking) -> None:
    best = ranking.featured.point
    rows = [
        row
        for row in ranking.asides
        if row.point.variant == best.variant and all(row.figures) and row.point.load == best.load
    ]
    if rows:
        tags = (TOKEN_THROUGHPUT, words.FIRST_TOKEN, words.BETWEEN_TOKENS, P99)
        report.heading("At other lengths")
        lines = [
            [words.describe_load(row.point.demands), *(blocks.figure(row, tag) for tag in tags)]
            for row in (*rows, ranking.featured)
        ]
        report.table(["Load", *map(words.heading, tags)], lines, [len(rows)])


def _failures(report: Report, result: Result, ranking: Ranking) -> None:
    by_cause = defaultdict(list)
    for point, failure in ranking.failures:
        cause = "\n".join([f"{failure.kind}: {failure.message}", *failure.log[-2:], failure.hint]).strip()
        by_cause[cause].append(f"{result.describe(point.variant)} at {words.describe_load(point.demands)}")
    lines = [
        ["\n".join(points[start : start + _MOST_NAMED_FAILURES]), cause if not start else "As above."]
        for cause, points in by_cause.items()
        for start in range(0, len(points), _MOST_NAMED_FAILURES)
    ]
    lines += [[what, f"skipped: {reason}"] for what, reason in result.sweep.skipped]
    lines += [[what, f"not measured: {reason}"] for what, reason in result.not_measured]
    lines += [[host.agent, words.describe_slow_host(host)] for host in result.slow_hosts]
    if lines:
        report.heading("Failed and skipped")
        report.table(["What", "Why"], lines)


def _time_spent(report: Report, result: Result) -> None:
    if not (spent := timeline.timeline([result])):
        return
    agents = spent["agents"]
    totals = {one: sum(own[one] for own in agents.values()) for one in timeline.ACTIVITIES}
    if len(agents) > _MOST_BARS:
        agents = {f"The mean of {len(agents)} agents": {one: total / len(agents) for one, total in totals.items()}}
    parts = {one.replace("_", " ").capitalize(): [own[one] for own in agents.values()] for one in totals}
    largest = max(totals, key=totals.__getitem__)
    share = totals[largest] / (sum(totals.values()) or 1.0)
    title = f"The largest share of the time was {largest.replace('_', ' ')}: {share:.0%}"
    report.heading("Where the time went", room=220)
    runs = f" in {spent['runs']} runs" * (spent["runs"] > 1)
    others = ", with the other models of the sweep" * any(len(run.scopes) > 1 for run in result.runs)
    report.text(
        f"The sweep took {words.duration(spent['seconds'])}{runs}{others}. Repeating includes the hold of the winner. "
        "Checking is the comparison of outputs, and the watch on each host's speed.",
        "small",
    )
    notes = [words.duration(sum(own.values())) for own in agents.values()]
    report.plot({"timeline": Bars(title, "Agent", "Time (s)", list(agents), parts, notes)}, height=150)
