"""Reads a checkpoint of Triton Model Analyzer, which is JSON, into our records."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf import json_format

from tritune.common import model_config
from tritune.common.digest import digest, file_sha256
from tritune.common.errors import InputError
from tritune.common.hardware import Gpu, Hardware
from tritune.common.metrics import BYTES_PER_MB, METRICS, OLD_TAGS, THROUGHPUT
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import GpuReading, LoadResult, Outcome
from tritune.common.points import SEARCH, Demand, Variant
from tritune.common.text import read_text
from tritune.coordinator.checkpoint.records import (
    HardwareClass,
    Inspection,
    Measurement,
    Model,
    NamedVariant,
    Record,
    Sweep,
    variant_id,
)
from tritune.coordinator.engines.triton.configs import model_variant_of, swept_fields
from tritune.coordinator.ranking.goal import Goal, ModelGoal

MOST_MB = 500
LAUNCH_MODE = "imported"
_RESULTS = "ResultManager.results"


def latest_in(folder: Path) -> Path | None:
    numbered = [path for path in folder.glob("*.ckpt") if path.stem.isdecimal()]
    return max(numbered, key=lambda path: int(path.stem), default=None)


def translate(path: Path) -> list[Record]:
    """Returns all the records of a Model Analyzer checkpoint or raises, so that a bad file changes nothing."""
    foreign = f"{path} is not a whole Model Analyzer checkpoint"
    mend = "Give one of the N.ckpt files in its checkpoint directory."
    with_pickle = path.is_file() and _starts_with(path, b"\x80")
    if with_pickle:
        raise InputError(
            f"{path} is a pickle, which could run code and is never opened. Only JSON checkpoints are read."
        )
    try:
        document = json.loads(read_text(path, MOST_MB))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{foreign}: it is cut off, or is not JSON ({str(error)[:80]}). {mend}") from None
    if not isinstance(document, dict) or _RESULTS not in document:
        raise InputError(f"{foreign}: it has no '{_RESULTS}'. {mend}")
    try:
        found = list(_records(document, file_sha256(path)[:24], path.stat().st_mtime))
        found = [msgspec.convert(msgspec.to_builtins(one, builtin_types=(bytes,)), type(one)) for one in found]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, json_format.Error) as error:
        raise InputError(f"{foreign}: {type(error).__name__} {str(error)[:120]}. {mend}") from None
    if not any(isinstance(record, Measurement) for record in found):
        raise InputError(f"{path} holds no measurements. {mend}")
    return found


def _starts_with(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(mark)) == mark


def _records(document: dict[str, Any], source: str, moment: float) -> Iterator[Record]:
    idle = _gpu_readings(document.get("ResultManager.server_only_data") or {})
    rankings = document.get("MetricsManager.gpus") or {reading.uuid: {} for reading in idle}
    gpus = tuple(
        Gpu(uuid, str(board.get("name", "")), _whole(board.get("total_memory") or 0, BYTES_PER_MB))
        for uuid, board in rankings.items()
    )
    hardware = Hardware(gpus, cpu="as measured by Model Analyzer")
    yield HardwareClass(hardware, hardware.short_name)
    for subject, by_variant in document[_RESULTS]["_results"].items():
        scope = digest(source, subject)
        runs = [run["_model_run_configs"] for run, _ in by_variant.values()]
        served = [_served(run) for run in runs]
        if not served:
            continue
        default = next(
            (one for one in served if all(label.endswith("_default") for label, _ in one.values())), served[0]
        )
        entries = tuple(model["_model_name"] for model in runs[0])
        models = tuple(
            Model(name, platform=config.platform or config.backend, is_ensemble=model_config.is_ensemble(config))
            for name, (_, config) in default.items()
        )
        # The peer shows GPU readings unless it was told that a model is for the CPU alone.
        shown = {"always_report_gpu_metrics": not all(_stored_variant(model).get("cpu_only") for model in runs[0])}
        goal = Goal((ModelGoal(),) * len(entries))
        yield Sweep(scope, scope, subject, models, entries, goal, launch_mode=LAUNCH_MODE, presentation=shown)
        yield Inspection(scope, scope, hardware.class_id, Outcome(gpus=idle))
        for one, (_, measurements) in zip(served, by_variant.values(), strict=True):
            labels, configs = zip(*(one[name] for name in default), strict=True)
            named = _variant(subject, source, labels, configs, default, entries)
            yield named
            placement = {
                name: model_config.placement(config, len(gpus))
                for name, config in zip(default, configs, strict=True)
                if not model_config.is_ensemble(config)
            }
            for text, measured in measurements.items():
                parts = measured["_model_config_measurements"]
                figures = [_metrics(part["_non_gpu_data"]) for part in parts]
                loads = tuple(
                    LoadResult(name, {tag: value for tag, value in own.items() if METRICS[tag].source != "host"})
                    for name, own in zip(entries, figures, strict=True)
                )
                if not all(load.metrics.get(THROUGHPUT) for load in loads):
                    continue
                demands = tuple(_demand(part["_model_specific_pa_params"]) for part in parts)
                loads = tuple(map(_marked, loads, demands))
                # A CPU-only run of the peer has zeros for RAM unless it was told to collect it.
                host = {tag: value for tag, value in figures[0].items() if METRICS[tag].source == "host" and value}
                outcome = Outcome(
                    None, loads, _gpu_readings(measured.get("_gpu_data") or {}), host, placement=placement
                )
                key = digest(scope, named.id, text)
                yield Measurement(
                    key, scope, SEARCH, named.id, demands, 0, hardware.class_id, "Model Analyzer", moment, outcome
                )


def _stored_variant(model: dict[str, Any]) -> Any:
    return model.get("_model_config_variant") or model["_model_config"]


def _served(run: list[dict[str, Any]]) -> dict[str, tuple[str, ModelConfig]]:
    """Returns each model's variant name and config, members first."""
    members: list[dict[str, Any]] = []
    callers = []
    for model in run:
        members += model.get("_composing_config_variants") or model.get("_composing_configs") or []
        callers.append((model["_model_name"], _stored_variant(model)))
    served = {}
    for name, stored in [*((None, member) for member in members), *callers]:
        plain = dict(stored.get("model_config", stored))  # Older releases stored the bare config.
        label = stored.get("variant_name") or plain["name"]
        cpu_only = plain.pop("cpu_only", False) or stored.get("cpu_only")
        config = json_format.ParseDict(plain, model_config.parse(), ignore_unknown_fields=True)
        config.name = name or label.rpartition("_config_")[0] or label
        if cpu_only and not config.instance_group and not model_config.is_ensemble(config):
            config.instance_group.add(kind=model_config.KIND_CPU)
        served[config.name] = (label, config)
    return served


def _variant(
    subject: str,
    source: str,
    labels: tuple[str, ...],
    configs: tuple[ModelConfig, ...],
    default: dict[str, tuple[str, ModelConfig]],
    entries: tuple[str, ...],
) -> NamedVariant:
    model_variants = tuple(
        model_variant_of(config, digest(source, label), label.endswith("_default"))
        for label, config in zip(labels, configs, strict=True)
    )
    changes = tuple(swept_fields(base, config) for (_, base), config in zip(default.values(), configs, strict=True))
    name = ",".join(labels[list(default).index(entry)] for entry in entries)
    texts = tuple(map(model_config.render, configs))
    return NamedVariant(
        variant_id(subject, Variant(model_variants)), subject, name, Variant(model_variants), labels, texts, changes
    )


def _demand(parameters: dict[str, Any]) -> Demand:
    size, concurrency, rate = (
        parameters.get(name) or 0 for name in ("batch-size", "concurrency-range", "request-rate-range")
    )
    return Demand(_whole(size) or 1, 0 if rate else _whole(concurrency), _whole(rate))


def _marked(load: LoadResult, demand: Demand) -> LoadResult:
    served = load.metrics[THROUGHPUT] / demand.batch_size
    return LoadResult(load.model, load.metrics, overloaded=served < 0.9 * demand.request_rate)


def _whole(value: Any, unit: float = 1) -> int:
    number = round(float(str(value).split(":")[0]) / unit)
    if not 0 <= number < 2**31:
        raise ValueError(f"{value} is out of range")
    return number


def _metrics(pairs: list[Any]) -> dict[str, float]:
    values = {OLD_TAGS.get(tag, tag): float(record["_value"]) for tag, record in pairs}
    return {tag: value for tag, value in values.items() if tag in METRICS and math.isfinite(value) and value >= 0}


def _gpu_readings(by_uuid: dict[str, Any]) -> tuple[GpuReading, ...]:
    return tuple(GpuReading(uuid, _metrics(pairs)) for uuid, pairs in by_uuid.items())
