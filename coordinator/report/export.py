"""Writes a run's results in Model Analyzer's export tree, and says where they are."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from tritune.common.errors import InputError, suggest
from tritune.common.points import Variant
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.config.output_paths import AUTOSCALING, BEST, COMMANDS
from tritune.coordinator.report import autoscaling, economics, measurements, repositories
from tritune.coordinator.report.closing import closing_lines
from tritune.coordinator.report.output import Output, safe_name, withdraw, writing
from tritune.coordinator.report.results import Result
from tritune.coordinator.report.summary_json import Tally, summary
from tritune.coordinator.report.tables import tables
from tritune.coordinator.terminal import Terminal

if TYPE_CHECKING:  # ReportLab is imported only when a PDF is wanted.
    from tritune.coordinator.report.pdf import Report


def load_renderer() -> None:
    importlib.import_module("tritune.coordinator.report.summary_pdf")


def write_all(results: list[Result], options: ReportOptions, terminal: Terminal, tally: Tally | None) -> None:
    """Writes the results that have any readings. An earlier answer goes also where every point has now failed."""
    renewed = [result.sweep.subject for result in results if result.rankings or result.first_failure]
    if not (results := [result for result in results if result.rankings]):
        withdraw(Path(options.export_path), renewed)
        return
    classes = {ranking.name for result in results for ranking in result.rankings}
    for name in options.prices_per_hour.keys() - classes:
        terminal.warn(
            f"The price of '{name}' has no effect here: no hardware class has that name. {suggest(name, classes)}"
        )
    files = []
    with writing(Path(options.export_path), renewed) as output:
        written = dict(tables(results, options, terminal.warn))
        if measurements.FILE_NAME in written:
            terminal.warn(f"A table is named {measurements.FILE_NAME}, so that of all the readings is left out.")
        for name, content in ({measurements.FILE_NAME: measurements.as_csv(results)} | written).items():
            output.write("", ("results", name), content)
        files.append(
            (
                "Tables",
                output.write("", ("results", "summary.json"), summary(results, options, tally or Tally())).parent,
            )
        )
        repositories.write_variants(results, options, output)
        notes = repositories.write_best(results, options, output)
        manifests = [
            output.write(result.sweep.subject, (AUTOSCALING, f"{result.sweep.subject}-keda.yaml"), manifest)
            for result in results
            if (manifest := autoscaling.manifest(result, economics.offers(result, options)[0]))
        ]
        if not options.skip_summary_reports:
            files += [("Summary", path) for path in _write_summaries(results, options, output)]
        if not options.skip_detailed_reports:
            details = [
                _write_detail(result, variant, options, output)
                for result in results
                for variant in _top(result, options)
            ]
            files.append(("Details", details[0].parent.parent))
    winners = [result for result in results if result.rankings[0].verdict.winner]
    if any(result.is_triton for result in winners) and (output.root / BEST).is_dir():
        files.append(("Serve", output.root / BEST))
    scripts = (output.root / COMMANDS / safe_name(f"{result.sweep.subject}.sh") for result in winners)
    files += [("Start", script) for script in scripts if script.is_file()]
    files += [("Scale", path) for path in manifests]
    lines = [line for result in results for line in closing_lines(result, options)]
    if tally:
        lines += [
            "",
            f"Search points: {tally.measured} measured, {tally.reused} from the checkpoint, {tally.failed} failed.",
        ]
    for line in (*lines, *([] if tally else [""]), *notes):
        terminal.paragraph(line)
    for label, path in files:
        terminal.say(f"{label + ':':9}{path}")


def write_detailed(results: list[Result], options: ReportOptions, terminal: Terminal) -> None:
    measured = {
        result.variants[variant].name: (result, variant)
        for result in results
        for ranking in result.rankings
        for variant in ranking.verdict.by_variant
    }
    wanted, asked = [], list(options.report_model_configs)
    while asked:
        # The name of concurrent models' variant has commas, at which the list was split.
        length = next((n for n in range(len(asked), 0, -1) if ",".join(asked[:n]) in measured), 0)
        if not length:
            where = options.given["report_model_configs"]
            raise InputError(
                f"{where}: the checkpoint has no measurement of '{asked[0]}'. {suggest(asked[0], measured)}"
            )
        wanted.append(",".join(asked[:length]))
        asked = asked[length:]
    with writing(Path(options.export_path), ()) as output:
        paths = [_write_detail(*measured[name], options, output) for name in wanted]
    for path in paths:
        terminal.say(str(path))


def _top(result: Result, options: ReportOptions) -> list[Variant]:
    best = [rows[0].point.variant for rows in result.rankings[0].rivals[: options.num_configs_per_model]]
    return list(dict.fromkeys([*best, *(ranking.featured.point.variant for ranking in result.rankings)]))


def _write_summaries(results: list[Result], options: ReportOptions, output: Output) -> list[Path]:
    from tritune.coordinator.report import summary_pdf

    reports = [(result.sweep.subject, result.sweep.subject, summary_pdf.summary(result, options)) for result in results]
    if options.num_top_model_configs:
        reports.append(("", summary_pdf.ACROSS_MODELS, summary_pdf.across_models(results, options)))
    return [
        _write_report(report, subject, ("summaries", name, "result_summary"), options, output)
        for subject, name, report in reports
    ]


def _write_detail(result: Result, variant: Variant, options: ReportOptions, output: Output) -> Path:
    from tritune.coordinator.report.detailed_pdf import detailed

    name = result.variants[variant].name
    report = detailed(result, variant, options, options.report_model_configs.get(name, ()))
    return _write_report(report, result.sweep.subject, ("detailed", name, "detailed_report"), options, output)


def _write_report(
    report: "Report", subject: str, place: tuple[str, str, str], options: ReportOptions, output: Output
) -> Path:
    from tritune.coordinator.report import chart

    kind, name, stem = place
    pdf = report.render()
    for plot, drawing in report.charts.items():
        output.write(
            subject,
            ("plots", "detailed" if plot == "latency_breakdown" else "simple", name, f"{plot}.png"),
            chart.png(drawing),
        )
    for number, page in enumerate(chart.pages_as_png(pdf) if options.output_formats == "png" else (), 1):
        output.write(subject, ("reports", kind, name, f"{stem}-{number}.png"), page)
    return output.write(subject, ("reports", kind, name, f"{stem}.pdf"), pdf)
