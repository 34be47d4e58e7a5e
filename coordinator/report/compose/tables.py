"""The three CSV tables, in Model Analyzer's layout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tritune.common.metrics import (
    CACHE_HITS,
    ERROR_RATE,
    GOODPUT,
    GPU_MEMORY,
    GPU_POWER,
    GPU_UTILIZATION,
    INPUT_TOKENS,
    METRICS,
    OUTPUT_TAGS,
    OUTPUT_TOKENS,
    P99,
    PER_GPU,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
    TOKENS_PER_GPU,
    TOKENS_PER_USER,
)
from tritune.common.outcome import GpuReading
from tritune.coordinator.config.goals import FIELDS, PARAMETER_FIELD
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.totals import totals
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.document import Table

_GPU_TAGS = (GPU_MEMORY, GPU_UTILIZATION, GPU_POWER)
_TOKEN_TAGS = ("inter_token_latency_p99", "time_to_first_token_p99", TOKEN_THROUGHPUT)
_ENGINE_TAGS = (TOKENS_PER_GPU, TOKENS_PER_USER, INPUT_TOKENS, OUTPUT_TOKENS, CACHE_HITS)
_CONFIG_FIELDS = ("instance_group", "max_batch_size", "batch_limit", "dynamic_batching")  # Not every engine has them.
_SWEPT = "swept/"


@dataclass(frozen=True)
class _Line:
    result: Result
    ranking: Ranking
    row: Estimate | None = None  # None for the idle server.
    gpu: GpuReading | None = None


def tables(results: list[Result], options: ReportOptions, warn: Callable[[str], None]) -> Iterator[tuple[str, Table]]:
    """Yields each table's file name and cells. A table without rows is left out."""
    lines = [
        _Line(result, ranking, row)
        for result in results
        for ranking in result.rankings
        for row in _rows(result, ranking)
    ]
    by_gpu = [
        _Line(one.result, one.ranking, one.row, gpu)
        for one in lines
        if one.row
        for gpu in one.ranking.gpus(one.row.point)
    ]
    rankings = {line.ranking.name: line for line in by_gpu}
    idle = [_Line(line.result, line.ranking, None, gpu) for line in rankings.values() for gpu in line.ranking.idle.gpus]
    rows = [line.row for line in lines if line.row]
    demands = [demand for row in rows for demand in row.point.demands]
    hardware = ["hardware"] if len({line.ranking.name for line in lines}) > 1 else []
    loads = [
        name for name in ("concurrency", "request_rate", "traffic_scale") if any(getattr(d, name) for d in demands)
    ]
    loads += [name for name in ("input_length", "output_length") if len({getattr(d, name) for d in demands} - {0}) > 1]
    extras = [
        *(tag for tag in _TOKEN_TAGS if any(tag in figures for row in rows for figures in row.figures)),
        *(["gpu_count", PER_GPU] if any(row.point.variant.gpu_count for row in rows) else []),
        *([GOODPUT] if any(_shows_goodput(result) for result in results) else []),
        *([ERROR_RATE] if any(figures.get(ERROR_RATE) for row in rows for figures in row.figures) else []),
        *(OUTPUT_TAGS if any(_shows_outputs(ranking) for result in results for ranking in result.rankings) else ()),
        *(["batch_limit"] if any(one.preferred_size for row in rows for one in row.point.variant.models) else []),
        *(["overloaded"] if any(row.overloaded for row in rows) else []),
        *(
            tag
            for tag in _ENGINE_TAGS
            if any(tag in totals(one.row) for one in lines if one.row and one.result.is_one_engine)
            if tag != TOKENS_PER_GPU or any(one.hardware.gpus for result in results for one in result.rankings)
        ),
        *dict.fromkeys(_SWEPT + path for result in results for path in result.configs.other_swept_paths()),
    ]
    offered = {column for result in results for column in result.engine.config_columns}
    instances, batch = ([column] if column in offered else [] for column in ("instance_group", "max_batch_size"))
    variant = ["batch_size", *loads, "model_config_path", *instances]
    for name, given, usual, content in (
        (
            options.filename_model_inference,
            options.inference_output_fields,
            [*variant, *batch, "satisfies_constraints", THROUGHPUT, P99, *extras],
            lines,
        ),
        (
            options.filename_model_gpu,
            options.gpu_output_fields,
            ["gpu_uuid", *variant, "satisfies_constraints", *_GPU_TAGS],
            by_gpu,
        ),
        (options.filename_server_only, options.server_output_fields, ["gpu_uuid", *_GPU_TAGS], idle),
    ):
        if not content:
            continue
        fields = list(dict.fromkeys([*given, *hardware] if given else ["model_name", *hardware, *usual]))
        columns = [[_cell(line, field) for line in content] for field in fields]
        for field, column in zip(fields, columns, strict=True):
            if given and not any(column):
                warn(f"The column '{field}' of {name} is empty: nothing was measured for it.")
        yield name, Table(list(map(_header, fields)), list(zip(*columns, strict=True)))


def _shows_goodput(result: Result) -> bool:
    asked = [*(tag for _, tag, _ in result.goal.terms()), *(limit.tag for _, limit in result.goal.limits())]
    return GOODPUT in asked or result.rankings[0].featured.point.is_open_loop


def _shows_outputs(ranking: Ranking) -> bool:
    is_tuned = any(variant.is_tuned for variant in ranking.history.by_variant)
    outputs = ranking.history.outputs
    return bool(outputs.noise) and (is_tuned or outputs.any_differs or any(ranking.goal.output_limits()))


def _rows(result: Result, ranking: Ranking) -> Iterator[Estimate]:
    groups = ranking.verdict.by_variant
    if result.is_imported:  # These stay as Model Analyzer wrote them, and it knows no ties.
        groups = {}
        for row in sorted(ranking.rows, key=lambda row: (row.passes, row.score if row.passes else 0), reverse=True):
            groups.setdefault(row.point.variant, []).append(row)
    for variant, rows in groups.items():
        yield from rows
        yield from (row for row in ranking.asides if row.point.variant == variant and all(row.figures))


def _header(field: str) -> str:
    return METRICS[field].header if field in METRICS else FIELDS.get(field, field.removeprefix(_SWEPT))


def _cell(line: _Line, field: str) -> str:
    result, row = line.result, line.row
    if field == "model_name":
        return result.sweep.subject if row else "triton-server"
    if field == "hardware":
        return line.ranking.name
    if field == "gpu_uuid":
        return line.gpu.uuid if line.gpu else ""
    if field in METRICS:
        return _figure(line, field)
    if row is None:
        return ""
    variant, models = row.point.variant, result.sweep.models
    if field in ("batch_size", "concurrency", "request_rate", "traffic_scale", "input_length", "output_length"):
        return ",".join(str(getattr(demand, field) or "") for demand in row.as_sent.demands)
    if field == "model_config_path":
        named = result.variants[variant]
        members = [
            label for label, model in zip(named.labels, models, strict=True) if model.name not in result.sweep.entries
        ]
        return f"{named.name}: {', '.join(members)}" if members else named.name
    if field in _CONFIG_FIELDS and field not in result.engine.config_columns:
        return ""
    if field == "instance_group":
        placement = line.ranking.behind(row.point)[-1].outcome.placement
        return ",".join(placement.get(models[index].name, "") for index in result.working)
    if field in ("max_batch_size", "batch_limit"):
        return ",".join(str(getattr(variant.models[index], field)) for index in result.working)
    if field == "dynamic_batching":
        return ",".join("Enabled" if variant.models[index].batching else "Disabled" for index in result.working)
    if field.startswith((_SWEPT, PARAMETER_FIELD)):
        path = (
            field.removeprefix(_SWEPT)
            if field.startswith(_SWEPT)
            else f"parameters.{field.removeprefix(PARAMETER_FIELD)}"
        )
        flat = result.configs.fields(variant)
        # An ensemble has no cell of its own, unless the setting is its own.
        indices = [*result.working, *(i for i, one in enumerate(models) if one.is_ensemble and path in flat[i])]
        values = [flat[index].get(path, "") for index in indices]
        return ",".join(values) if any(values) else ""
    return {
        "satisfies_constraints": "Yes"
        if result.goal.passes(row.expected or row.figures) and not row.overloaded
        else "No",
        "overloaded": "Yes" if row.overloaded else "No",
        "gpu_count": str(variant.gpu_count or len(line.ranking.hardware.gpus)),
        "repeats": str(row.repeats),
    }[field]


def _figure(line: _Line, tag: str) -> str:
    if line.gpu and METRICS[tag].source == "gpu":
        figures = line.gpu.metrics
    else:
        figures = totals(line.row) if line.row else line.ranking.idle.host
    if tag not in figures:
        return ""
    if line.row and line.result.is_shared and METRICS[tag].is_timing:
        return f"{figures[tag]:.1f}, [{','.join(f'{own[tag]:.1f}' for own in line.row.figures)}]"
    return f"{figures[tag]:.{6 if tag in (ERROR_RATE, CACHE_HITS, *OUTPUT_TAGS) else 1}f}"
