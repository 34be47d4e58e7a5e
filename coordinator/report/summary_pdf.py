"""The summary of one subject. Page one answers the question; the rest is the evidence."""

from collections import defaultdict

from tritune.common.metrics import P99, RAM, THROUGHPUT, TOKEN_THROUGHPUT
from tritune.coordinator import words
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.report import answer, blocks, chart_titles, economics, page_one, plots, timeline
from tritune.coordinator.report.chart import Bars
from tritune.coordinator.report.pdf import Report
from tritune.coordinator.report.results import Ranking, Result, totals

ACROSS_MODELS = "Best Configs Across All Models"
_MOST_BUDGETS = 6
_MOST_CURVES = 6
_MOST_BARS = 12
_MOST_NAMED_FAILURES = 12
_ACTIVITIES = {one: one.replace("_", " ").capitalize() for one in timeline.ACTIVITIES} | {
    "repeating": "Confirming",
    "idle": "Waiting",
}


def summary(result: Result, options: ReportOptions) -> Report:
    report = Report(f"tritune: {result.sweep.subject}")
    offers = economics.offers(result, options)
    for offer in offers:
        ranking = offer.ranking
        page_one.write(report, result, offer, offers, options)
        report.plot(plots.latency_against_rate(result, offer), height=170, may_shrink=True)
        _trade_off(report, result, ranking)
        blocks.why(report, result, ranking, ranking.featured)
        _top_configs(report, result, ranking, options)
        blocks.members(report, result, ranking, ranking.featured)
        _sharing(report, result, ranking)
        _lengths(report, result, ranking)
        _failures(report, result, ranking)
        if offer is not offers[-1]:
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
    entries = [(result, ranking, rows[0]) for result, ranking in rankings for rows in ranking.rivals]

    def merit(entry: tuple[Result, Ranking, Estimate]) -> tuple[bool, bool, float]:
        """No config of a model gets ahead of that model's winner."""
        _, ranking, row = entry
        scores = (first.goal.score([totals(one)] * len(first.goal.models)) for one in (row, ranking.featured))
        return row.standing > Standing.CRASHES, row.passes, min(scores)

    entries.sort(key=merit, reverse=True)
    entries = entries[: options.num_top_model_configs]
    result, ranking, row = entries[0]
    report.heading(ACROSS_MODELS, "title")
    count = sum(len(ranking.measurements) for _, ranking in rankings)
    lead = "the best is" if row is ranking.verdict.winner else "nothing meets the goal. The first is"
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


def _trade_off(report: Report, result: Result, ranking: Ranking) -> None:
    if not (chart := plots.trade_off(result, ranking)):
        return
    report.plot(chart, height=200, may_shrink=True)
    if plots.has_tokens(ranking):
        return
    admitted = [row for rows in ranking.rivals for row in rows if result.goal.admits_outputs(row.figures)]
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
        report.text("These are leads, not confirmed answers. To confirm one, tune again with that budget.", "small")


def _worst_p99(row: Estimate) -> float:
    """Returns a point's highest p99, as a budget must hold for each model and with the whole interval."""
    pairs = zip(row.expected, row.intervals, strict=True)
    return max(max(figures.get(P99, 0.0), *ends.get(P99, (0.0, 0.0))) for figures, ends in pairs)


def _top_configs(report: Report, result: Result, ranking: Ranking, options: ReportOptions) -> None:
    groups = ranking.rivals
    count = options.num_configs_per_model
    shown = [*groups[:count], *(rows for rows in groups[count:] if rows[0].point.variant.is_default)]
    charted = shown if len(shown) <= _MOST_CURVES else [*shown[: _MOST_CURVES - 1], shown[-1]]
    curves = [(result.name_of(rows[0]), rows) for rows in charted]
    wanted = options.plots or plots.summary_plots(ranking, options.mode == "offline")
    report.heading("The top configs and the default", room=240)
    report.plot(plots.charts(result, wanted, curves, ranking))
    blocks.config_table(report, [(result, ranking, rows[0]) for rows in shown])
    idle = f" The idle server takes {ranking.idle.host[RAM]:,.0f} MB of RAM." if RAM in ranking.idle.host else ""
    report.text(
        f"Each config is shown at its best load. A figure without an interval was measured too little for one.{idle}",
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
            "Shared (inferences/s)",
            "Alone (inferences/s)",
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
        cause = "\n".join(
            [f"{failure.kind.replace('_', ' ').capitalize()}: {failure.message}", *failure.log[-2:], failure.hint]
        ).strip()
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
    parts = {_ACTIVITIES[one]: [own[one] for own in agents.values()] for one in timeline.ACTIVITIES}
    means = {activity: sum(seconds) / len(agents) for activity, seconds in parts.items()}
    title = chart_titles.of_largest_part(means, "the time")
    if 1 < len(agents) <= _MOST_BARS:
        notes = [words.duration(sum(own.values())) for own in agents.values()]
        bars = Bars(title, "Host", "Time (s)", list(agents), parts, notes)
    else:
        axis = "Time (s)" if len(agents) == 1 else f"Mean of {len(agents)} hosts (s)"
        bars = Bars(title, "", axis, list(means), {"": list(means.values())}, list(map(words.duration, means.values())))
    runs = f" in {spent['runs']} runs" * (spent["runs"] > 1)
    others = ", with the other models that were measured" * any(len(run.scopes) > 1 for run in result.runs)
    report.heading("Where the time went", room=220)
    report.text(
        f"Tuning took {words.duration(spent['seconds'])}{runs}{others}. Confirming is measuring the best configs "
        "again, and holding the winner under load. Checking is comparing outputs, and testing each host's speed.",
        "small",
    )
    report.plot({"timeline": bars}, height=150)
