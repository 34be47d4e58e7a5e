"""The rows of a Model Analyzer checkpoint, each with the configs and the load that it was really measured with."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format

from tritune.common import model_config
from tritune.common.metrics import METRICS, OLD_TAGS, THROUGHPUT
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import GpuReading
from tritune.common.points import Demand
from tritune.coordinator.checkpoint.model_analyzer import keys

RESULTS = "ResultManager.results"
_NAMES = "ModelManager.model_variant_name_manager"
_MEMBER_FIELDS = (  # The newest release's first.
    "_composing_config_variants",
    "_composing_configs",
    "_bls_composing_configs",
    "_ensemble_composing_configs",
    "_ensemble_subconfigs",
)
_LOADS = {"batch-size": "batch size", "concurrency-range": "concurrency", "request-rate-range": "request rate"}


@dataclass(frozen=True)
class Served:
    label: str
    config: ModelConfig
    cpu_only: bool


@dataclass(frozen=True)
class Row:
    key: str
    title: str  # Names it for a user.
    fault: str  # Why it cannot be imported, if it cannot.
    entries: tuple[str, ...]
    served: dict[str, Served]  # By model, members first.
    flags: tuple[tuple[str, ...], ...]
    demands: tuple[Demand, ...]
    figures: tuple[dict[str, float], ...]
    gpus: tuple[GpuReading, ...]

    @property
    def name(self) -> str:
        """Returns the peer's name for the variant, which leaves out the members."""
        return ",".join(self.served[entry].label for entry in self.entries)

    @property
    def labels(self) -> frozenset[str]:
        return frozenset(one.label for one in self.served.values())


def rows_by_subject(document: dict[str, Any]) -> dict[str, list[Row]]:
    subjects = {subject: list(variants.values()) for subject, variants in document[RESULTS]["_results"].items()}
    catalogue = _Catalogue(document, [run for pairs in subjects.values() for run, _ in pairs])
    return {
        subject: [row for run, measured in pairs for row in _rows(run["_model_run_configs"], measured, catalogue)]
        for subject, pairs in subjects.items()
    }


class _Catalogue:
    """Finds a member's config by its variant name. The peer's list of names lacks the defaults, which runs have."""

    def __init__(self, document: dict[str, Any], runs: list[Any]) -> None:
        self._listed = (document.get(_NAMES) or {}).get("_model_config_dicts") or {}
        members = [one for run in runs for model in run["_model_run_configs"] for one in _members(model)]
        self._known = {one.label: one for one in members}
        self._cpu_only = {one.config.name for one in members if one.cpu_only}

    def find(self, label: str) -> Served | None:
        plain = self._listed.get(label)
        # An ensemble is listed with a key in place of a config.
        if label not in self._known and plain and "key" not in plain:
            cpu_only = _model_of(label) in self._cpu_only
            self._known[label] = _served({"model_config": plain, "variant_name": label, "cpu_only": cpu_only})
        return self._known.get(label)


def _rows(run: list[dict[str, Any]], measurements: dict[str, Any], catalogue: _Catalogue) -> Iterator[Row]:
    callers = [_served(one.get("_model_config_variant") or one["_model_config"], one["_model_name"]) for one in run]
    entries = tuple(one.config.name for one in callers)
    members = list(map(_members, run))
    stored = {one.label: one for own in members for one in own}
    names = [(one.config.name, one.label) for one in callers], [[one.label for one in own] for own in members]
    split_keys = {key: keys.split(key, *names) for key in measurements}
    # Releases whose keys name no members gave each set of members a variant of its own.
    keys_name_members = any(part.members for parts in split_keys.values() for part in parts)
    for key, measured in measurements.items():
        labels = [label for part in split_keys[key] for label in part.members] if keys_name_members else list(stored)
        found = {label: stored.get(label) or catalogue.find(label) for label in labels}
        parts = measured["_model_config_measurements"]
        if not 0 < len(parts) == len(entries):
            raise ValueError(f"a row has figures of {len(parts)} models, and configs of {len(entries)}")
        figures = tuple(_metrics(part["_non_gpu_data"]) for part in parts)
        loads = [
            {"request-rate-range": told.request_rate, **part["_model_specific_pa_params"]}
            for part, told in zip(parts, split_keys[key], strict=True)
        ]
        demands = tuple(demand for demand in map(_demand, loads) if demand)
        fault = ""
        if missing := [label for label, one in found.items() if one is None]:
            fault = f"the checkpoint lacks the config of {', '.join(missing)}"
        elif not all(own.get(THROUGHPUT) for own in figures):
            fault = "it has no throughput"
        elif len(demands) < len(loads):
            fault = "its load is not one whole number"
        variant = ",".join(one.label for one in callers) + (f": {', '.join(labels)}" if labels else "")
        yield Row(
            key,
            f"{variant} at {' and '.join(map(_describe_load, loads))}",
            fault,
            entries,
            {one.config.name: one for one in (*found.values(), *callers) if one},
            tuple(part.flags for part in split_keys[key]),
            demands,
            figures,
            gpu_readings(measured.get("_gpu_data") or {}),
        )


def _members(model: dict[str, Any]) -> list[Served]:
    return [_served(stored) for stored in next(filter(None, map(model.get, _MEMBER_FIELDS)), [])]


def _served(stored: dict[str, Any], name: str = "") -> Served:
    plain = dict(stored.get("model_config", stored))  # Older releases stored the bare config.
    label = stored.get("variant_name") or plain["name"]
    cpu_only = bool(plain.pop("cpu_only", False) or stored.get("cpu_only"))
    config = json_format.ParseDict(plain, model_config.parse(), ignore_unknown_fields=True)
    config.name = name or _model_of(label)
    if cpu_only and not config.instance_group and not model_config.is_ensemble(config):
        config.instance_group.add(kind=model_config.KIND_CPU)
    return Served(label, config, cpu_only)


def _model_of(label: str) -> str:
    return label.rpartition("_config_")[0] or label


def _describe_load(parameters: dict[str, Any]) -> str:
    return ", ".join(f"{word} {parameters[name]}" for name, word in _LOADS.items() if parameters.get(name)) or "no load"


def _demand(parameters: dict[str, Any]) -> Demand | None:
    """Returns None for a fraction, and for a range, of which the peer keeps one step without saying which."""
    numbers = []
    for name in _LOADS:
        start, *others = map(float, str(parameters.get(name) or 0).split(":")[:2])
        if not start.is_integer() or others not in ([], [start]):
            return None
        numbers.append(whole(start))
    size, concurrency, rate = numbers
    return Demand(size or 1, 0 if rate else concurrency, rate)


def whole(value: float) -> int:
    if not 0 <= round(value) < 2**31:
        raise ValueError(f"{value} is out of range")
    return round(value)


def _metrics(pairs: list[Any]) -> dict[str, float]:
    values = {OLD_TAGS.get(tag, tag): float(record["_value"]) for tag, record in pairs}
    return {tag: value for tag, value in values.items() if tag in METRICS and math.isfinite(value) and value >= 0}


def gpu_readings(by_uuid: dict[str, Any]) -> tuple[GpuReading, ...]:
    return tuple(GpuReading(uuid, _metrics(pairs)) for uuid, pairs in by_uuid.items())
