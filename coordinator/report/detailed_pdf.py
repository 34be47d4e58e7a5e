"""Everything about one variant, down to the command that reproduces it."""

import re
from collections.abc import Sequence

from tritune.common.metrics import (
    AVERAGE_LATENCY,
    GPU_MEMORY,
    GPU_POWER,
    GPU_UTILIZATION,
    P99,
    QUEUE,
    RAM,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
)
from tritune.common.points import FIRST_HOLD, Variant
from tritune.coordinator import words
from tritune.coordinator.checkpoint.readings import reading_of
from tritune.coordinator.config.goals import Plot
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.report import answer, blocks, plots, start_command
from tritune.coordinator.report.pdf import Report
from tritune.coordinator.report.results import Ranking, Result, totals


def detailed(result: Result, variant: Variant, options: ReportOptions, own_plots: Sequence[Plot] = ()) -> Report:
    name = result.variants[variant].name
    report = Report(f"tritune: {name}")
    rankings = [ranking for ranking in result.rankings if variant in ranking.verdict.by_variant]
    for ranking in rankings:
        rows = ranking.verdict.by_variant[variant]
        _facts(report, result, ranking, rows)
        report.heading("Latency and resources", room=220)
        report.plot({} if result.is_one_engine else plots.latency_breakdown(rows), height=175)
        wanted = own_plots or options.plots or plots.detailed_plots(options.mode == "offline")
        report.plot(plots.charts(result, wanted, [(name, rows)], ranking), height=145)
        evidence = result.evidence(ranking.behind(rows[0].point)[-1])
        if charts := plots.over_time(evidence, with_gpus=bool(ranking.gpus(rows[0].point))):
            report.heading(f"Samples at {words.describe_load(rows[0].point.demands)}", room=180)
            report.plot(charts, height=125)
        blocks.members(report, result, ranking, rows[0])
        _measurements(report, result, ranking, rows)
        _repeats(report, ranking, rows)
        # Our own client has no command to give, and a hold's is for a part of it.
        readings = (one for one in reversed(ranking.behind(rows[0].point)) if one.repeat < FIRST_HOLD)
        _reproduce(
            report, result, ranking, rows[0], next(filter(None, (result.evidence(x).commands for x in readings)), ())
        )
        if ranking is not rankings[-1]:
            report.new_page()
    return report


def _facts(report: Report, result: Result, ranking: Ranking, rows: Sequence[Estimate]) -> None:
    row = rows[0]
    rank = list(ranking.verdict.by_variant).index(row.point.variant) + 1
    count = sum(point.variant == row.point.variant for point, _ in ranking.measurements)
    place = "the winner" if row is ranking.verdict.winner else f"number {rank} of {len(ranking.verdict.by_variant)}"
    report.text(f"One config of {result.title_on(ranking)}, in detail", "small")
    report.heading(result.describe(row.point.variant), "title")
    trust = f"That was measured {words.times(1 + row.repeats)}{', and held under load' * bool(row.held_s)}"
    report.text(
        f"This config is {place}. It has {answer.describe_config(result, ranking, row)}. In "
        f"{words.plural(count, 'measurement')}, it {'did best' if row.passes else 'came nearest to the goal'} with "
        f"{words.load_in_words(row.point.demands)}: "
        f"{words.describe_figures(row.figures, row.overloaded, row.intervals)}. "
        f"{trust}{'' if result.is_confirmed(row) else ', and is not confirmed'}."
    )
    report.text(blocks.setting(result, ranking), "small")
    blocks.gains(report, result, ranking, row)
    report.text(" ".join(answer.margin_sentences(result, row)))
    blocks.why(report, result, ranking, row)


def _measurements(report: Report, result: Result, ranking: Ranking, rows: Sequence[Estimate]) -> None:
    figures = totals(rows[0])
    tags = [THROUGHPUT, P99, AVERAGE_LATENCY, QUEUE, "perf_server_compute_infer"]
    if TOKEN_THROUGHPUT in figures:
        tags[2:] = [TOKEN_THROUGHPUT, words.FIRST_TOKEN, words.BETWEEN_TOKENS]
    tags += [GPU_MEMORY, GPU_UTILIZATION, GPU_POWER] if GPU_MEMORY in figures else [RAM]
    ordered = sorted(rows, key=lambda row: row.point.demands)

    def mean_batch(row: Estimate) -> str:
        stages = ranking.behind(row.point)[-1].outcome.stages
        return (
            f"{stages[0].mean_batch:.1f}"
            if len(stages) == 1 and stages[0].mean_batch and not result.is_one_engine
            else ""
        )

    has_limits = any(result.goal.limits()) or not all(row.passes for row in rows)
    lines = [
        [
            blocks.load_cell(row),
            *(blocks.figure(row, tag) for tag in tags),
            mean_batch(row),
            blocks.status(row) * has_limits,
        ]
        for row in ordered
    ]
    report.heading("Every measurement")
    report.table(
        [blocks.load_heading(rows), *map(words.heading, tags), "Mean batch", "Meets the goal"],
        lines,
        [ordered.index(rows[0])],
    )
    for point, failure in ranking.failures:
        if point.variant == rows[0].point.variant:
            report.text(f"Failed at {words.describe_load(point.demands)}: {failure.message}", "small")


def _repeats(report: Report, ranking: Ranking, rows: Sequence[Estimate]) -> None:
    lines = []
    for row in (row for row in rows if row.repeats):
        record = ranking.history.records[row.point]
        for repeat in sorted(record.readings):
            one = ranking.measurements[row.point, repeat]
            reading = reading_of(one.outcome, row.point, ranking.always_gpus, ranking.goal)
            figures = (
                reading.failure.message
                if reading.failure
                else words.describe_figures(reading.figures, reading.overloaded)
            )
            requests = f"{sum(load.requests for load in one.outcome.loads):,}"
            lines.append(
                [
                    blocks.load_cell(row),
                    _name_of_reading(repeat, repeat in record.counted),
                    one.agent,
                    figures,
                    requests,
                ]
            )
    if lines:
        report.heading("Repeats")
        report.table([blocks.load_heading(rows), "Measurement", "Host", "Figures", "Requests"], lines)


def _name_of_reading(repeat: int, is_counted: bool) -> str:
    name = "Held under load" if repeat >= FIRST_HOLD else f"Repeat {repeat}" if repeat else "First"
    return name if is_counted else f"{name}, not counted"


def _reproduce(report: Report, result: Result, ranking: Ranking, row: Estimate, commands: Sequence[str]) -> None:
    hardware = ranking.hardware
    if not result.is_triton:
        if lines := start_command.printed_lines(result, row.point.variant):
            report.heading("The command that starts it")
            report.code(lines)
        return
    if commands:
        report.heading("To measure it again by hand")
        driver = f", driver {hardware.driver}" if hardware.driver else ""
        server = f" Triton also had: {result.sweep.server}" if result.sweep.server else ""
        how = (
            "The intervals are the microseconds between requests."
            if row.point.is_open_loop
            else "Of two concurrencies, the first is only a lead-in."
            if re.search(r"--concurrency-range=\d+:", " ".join(commands))
            else "tritune leaves the start of the load out. Raise the measurement interval to make it count for little."
        )
        report.text(
            f"Triton {hardware.triton}, perf_analyzer {hardware.perf_analyzer}, tritune "
            f"{result.sweep.version}{driver}; launch mode "
            f"{result.sweep.launch_mode}. Serve the config below, and put in your own address and input files. "
            f"{how}{server}"
        )
        report.code(commands)
    report.heading("The full config")
    for model, config in zip(result.sweep.models, result.served_configs(row.point.variant, ranking), strict=True):
        report.code([f"# {model.name}/config.pbtxt", *answer.field_lines(config)])
    if lines := answer.other_changes(result, row):
        report.code(lines)
