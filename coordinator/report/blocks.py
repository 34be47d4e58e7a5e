"""Parts that the summary and the detailed report share."""

from collections.abc import Sequence

from tritune.common import model_config
from tritune.common.metrics import (
    GPU_MEMORY,
    METRICS,
    OUTPUT_AGREEMENT,
    OUTPUT_COSINE,
    OUTPUT_ERROR,
    P99,
    PER_GPU,
    RAM,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
    TOKENS_PER_USER,
)
from tritune.coordinator import words
from tritune.coordinator.ranking.differences import ROUNDING
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.goal import MUST_BE_ADMITTED
from tritune.coordinator.report import answer, diagnosis, plots, provenance, worth
from tritune.coordinator.report.pdf import Report
from tritune.coordinator.report.results import Ranking, Result, totals


def setting(result: Result, ranking: Ranking) -> str:
    facts = provenance.facts(result, ranking)
    return " ".join(f"{name}: {facts[name]}" for name in ("Goal", "Date", "Hardware", "Versions", "Inputs"))


def figure(row: Estimate, tag: str) -> str:
    """Returns a figure as text.

    For models that share a GPU it gives each one's figure, below their total where figures add.
    """
    figures = totals(row)
    if tag not in figures:
        return ""
    if len(row.figures) == 1 or not METRICS[tag].is_timing:
        return words.figure(tag, figures[tag], row.intervals[0].get(tag))
    each = " / ".join(words.number(own[tag]) for own in row.figures if tag in own)
    return f"{words.number(figures[tag])}\n({each})" if METRICS[tag].adds else each


def load_cell(row: Estimate) -> str:
    return " / ".join(
        f"{words.rate(d.load)}" + (f" x {d.batch_size}" if d.batch_size > 1 else "") for d in row.as_sent.demands
    )


def load_heading(rows: Sequence[Estimate]) -> str:
    demands = [demand for row in rows for demand in row.point.demands]
    name = "Rate (requests/s)" if any(demand.request_rate for demand in demands) else "Clients at once"
    return name + (" x batch" if any(demand.batch_size > 1 for demand in demands) else "")


def status(row: Estimate) -> str:
    if row.standing == Standing.CRASHES:
        return "Crashed"
    if MUST_BE_ADMITTED in row.figures[0] and not row.passes:
        return "Outputs differ" if OUTPUT_COSINE in row.figures[0] else "Outputs unchecked"
    return "Overloaded" if row.overloaded else "Failed once" if row.broke else "Yes" if row.passes else "No"


def key_tags(result: Result, rows: Sequence[Estimate]) -> list[str]:
    figures, likeness = totals(rows[0]), OUTPUT_AGREEMENT if result.is_one_engine else OUTPUT_COSINE
    tags = [
        THROUGHPUT,
        *([likeness] if any(totals(row).get(OUTPUT_ERROR, 0.0) > ROUNDING for row in rows) else []),
        P99,
        *(tag for _, tag, _ in result.goal.terms()),
        *(limit.tag for _, limit in result.goal.limits()),
    ]
    tags += (
        [TOKEN_THROUGHPUT, words.FIRST_TOKEN]
        if TOKEN_THROUGHPUT in figures
        else [GPU_MEMORY if GPU_MEMORY in figures else RAM]
    )
    tags += [PER_GPU] if any(row.point.variant.gpu_count for row in rows) else []
    if not result.is_triton:  # Its users count tokens, not requests.
        tags = [tag for tag in tags if tag not in (THROUGHPUT, P99)] + [words.BETWEEN_TOKENS, TOKENS_PER_USER]
        tags = [*(tag for _, tag, _ in result.goal.terms()), *(one.tag for _, one in result.goal.limits()), *tags]
    return [tag for tag in dict.fromkeys(tags) if tag in figures][:5]


def config_table(report: Report, entries: Sequence[tuple[Result, Ranking, Estimate]]) -> None:
    rows = [row for _, _, row in entries]
    tags = key_tags(entries[0][0], rows)
    lines = []
    for result, ranking, row in entries:
        variant, placement = row.point.variant, ranking.behind(row.point)[-1].outcome.placement
        model_variants = [variant.models[index] for index in result.working]
        in_sequence = [model_config.is_sequence(result.configs(variant)[index]) for index in result.working]
        tuned = words.describe_settings(result.variants[variant]).replace(", ", "\n").replace("; ", "\n")
        batching = [
            "\n".join(result.sweep.models[index].name for index in result.working) * bool(result.working[1:]),
            "\n".join(
                placement.get(result.sweep.models[index].name, "").replace(":", " on ") for index in result.working
            ),
            "\n".join(str(model_variant.max_batch_size) for model_variant in model_variants),
            "\n".join(map(words.describe_batching, model_variants, in_sequence)).replace(" delay", ""),
        ]
        lines.append([
            result.name_of(row).replace(",", ",\n") if result.is_shared else result.name_of(row),
            tuned if result.is_triton else tuned.replace("flag:", ""),
            *([""] * len(batching) if result.is_one_engine else batching),
            load_cell(row),
            *(figure(row, tag).replace(" (", "\n(") for tag in tags),  # So that names need not break.
            "" if all(status(one) == "Yes" for one in rows) else status(row),
        ])  # fmt: skip
    header = [
        "Config",
        "Settings",
        "Model",
        "Instances",
        "Max batch",
        "Dynamic batching",
        load_heading(rows),
        *map(words.heading, tags),
        "Meets the goal",
    ]
    report.table(
        header, lines, [index for index, (_, ranking, row) in enumerate(entries) if row is ranking.verdict.winner]
    )


def gains(report: Report, result: Result, ranking: Ranking, row: Estimate) -> None:
    default = ranking.verdict.default
    if default is None or not (found := answer.gains(result, ranking, row)):
        return
    lines = [
        [
            words.heading(gain.tag) + answer.of_model(result, gain.entry, gain.tag),
            *(
                words.with_interval(one.figures[gain.entry][gain.tag], one.intervals[gain.entry].get(gain.tag))
                for one in (default, row)
            ),
            answer.describe_gain(gain),
            gain.verdict,
        ]
        for gain in found
    ]
    theirs = f"Default, with {words.load_in_words(default.point.demands)}" + " (misses the goal)" * (not default.passes)
    ours = "Tuned" if result.is_shared else result.name_of(row)
    report.table(["", theirs, f"{ours}, with {words.load_in_words(row.point.demands)}", "Change", ""], lines)


def settings(report: Report, result: Result, ranking: Ranking) -> None:
    if not (found := worth.worths(result, ranking)):
        return

    def percent(change: float | None) -> str:
        return "" if change is None else words.percent(change)

    lines = [
        [
            one.model * (len(result.sweep.models) > 1),
            one.setting.path,
            one.label,
            one.other + "*" * (bool(one.other) and not one.is_at_answer),
            percent(one.change),
            percent(one.p99_change) * (one.tag != P99),
            one.verdict,
        ]
        for one in found
    ]
    report.heading("What each setting was worth")
    changes = (f"Change in {words.metric_name(tag)}" for tag in (found[0].tag, P99))
    report.table(["Model", "Setting", "Chosen value", "Compared with", *changes, ""], lines)
    elsewhere = " A * marks a pair whose other settings or load are not those of the answer."
    has_others = any(one.other and not one.is_at_answer for one in found)
    report.text(
        f"Each row compares two measurements at one load that differ only in that setting.{elsewhere * has_others}",
        "small",
    )


def why(report: Report, result: Result, ranking: Ranking, row: Estimate) -> None:
    found = diagnosis.findings(result, ranking, row)
    edges = diagnosis.edges(result, ranking, row) if row is ranking.verdict.winner else []
    if result.is_one_engine and not edges:
        return
    report.heading("What limits it", room=60)
    for finding in found:
        where = f"{finding.model}: " if len(result.sweep.models) > 1 else ""
        report.text(f"{where}{finding.claim} {finding.advice}")
    if not (found or result.is_one_engine):
        report.text("The evidence does not single out one limit.")
    for note in edges:
        report.text(note)


def members(report: Report, result: Result, ranking: Ranking, row: Estimate) -> None:
    models, named = result.sweep.models, result.variants[row.point.variant]
    if len(models) == len(result.sweep.entries):
        return
    outcome = ranking.behind(row.point)[-1].outcome
    stages = {stage.model: stage for stage in outcome.stages}
    report.heading("Each model of the pipeline", room=230 if stages else 90)
    if timed := [stages[models[index].name] for index in result.working if models[index].name in stages]:
        report.plot(plots.member_times(timed), height=150)
    lines = []
    for index in result.working:
        model_variant, stage = row.point.variant.models[index], stages.get(models[index].name)
        times = (stage.queue_ms, stage.compute_ms, stage.mean_batch, stage.busy_instances) if stage else ()
        setup = [
            outcome.placement.get(models[index].name, "").replace(":", " on "),
            str(model_variant.max_batch_size),
            words.describe_batching(model_variant),
        ]
        lines.append([named.labels[index], *setup, *(list(map(words.number, times)) or [""] * 4)])
    report.table(
        [
            "Config",
            "Instances",
            "Max batch",
            "Dynamic batching",
            "Queue (ms)",
            "Compute (ms)",
            "Mean batch",
            "Instances busy",
        ],
        lines,
    )
    if timed and not any(model.is_ensemble for model in models):
        report.text("The compute time of a model that calls others includes their time.", "small")
