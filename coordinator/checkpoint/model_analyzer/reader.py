"""Reads a checkpoint of Triton Model Analyzer, which is JSON, into our records."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf import json_format
from msgspec.structs import replace

from tritune.common import model_config
from tritune.common.digest import digest, file_sha256
from tritune.common.errors import InputError
from tritune.common.hardware import Gpu, Hardware
from tritune.common.metrics import BYTES_PER_MB, METRICS, THROUGHPUT
from tritune.common.outcome import LoadResult, Outcome
from tritune.common.points import SEARCH, Demand, Variant
from tritune.common.text import read_text
from tritune.coordinator.checkpoint.model_analyzer import keys
from tritune.coordinator.checkpoint.model_analyzer.rows import RESULTS, Row, gpu_readings, rows_by_subject, whole
from tritune.coordinator.checkpoint.records import (
    IMPORTED,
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
_AGENT = "Model Analyzer"


@dataclass
class Translation:
    records: list[Record] = field(default_factory=list)
    scopes: set[str] = field(default_factory=set)  # All under which any release has filed this file's rows.
    left_out: list[str] = field(default_factory=list)  # Each row that has no record, and why.
    notes: list[str] = field(default_factory=list)  # What a reader of the imported rows must know.

    @property
    def measurements(self) -> list[Measurement]:
        return [record for record in self.records if isinstance(record, Measurement)]

    @property
    def warnings(self) -> list[str]:
        rows = len(self.measurements) + len(self.left_out)
        verb = "are" if self.left_out[1:] else "is"
        heading = f"{len(self.left_out)} of {rows} rows {verb} left out:"
        return [*self.notes, *(["\n  ".join([heading, *self.left_out])] if self.left_out else [])]


def latest_in(folder: Path) -> Path | None:
    numbered = [path for path in folder.glob("*.ckpt") if path.stem.isdecimal()]
    return max(numbered, key=lambda path: int(path.stem), default=None)


def translate(path: Path) -> Translation:
    """Accounts for every row of a Model Analyzer checkpoint or raises, so that a bad file changes nothing."""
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
    if not isinstance(document, dict) or RESULTS not in document:
        raise InputError(f"{foreign}: it has no '{RESULTS}'. {mend}")
    try:
        found = _Translator(document, file_sha256(path)[:24], path.stat().st_mtime).run()
        found.records = [
            msgspec.convert(msgspec.to_builtins(one, builtin_types=(bytes,)), type(one)) for one in found.records
        ]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, json_format.Error) as error:
        raise InputError(f"{foreign}: {type(error).__name__} {str(error)[:120]}. {mend}") from None
    if not found.measurements:
        usable = " that can be used" if found.left_out else ""
        raise InputError(" ".join([f"{path} holds no measurements{usable}. {mend}", *found.warnings]))
    return found


def hidden_rows(measurements: Iterable[Measurement]) -> int:
    """Returns how many imported rows lie under another at the same point, as earlier releases left some."""
    points = [(one.scope, one.variant, one.demands) for one in measurements if one.agent == _AGENT]
    return len(points) - len(set(points))


def _starts_with(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(mark)) == mark


class _Translator:
    def __init__(self, document: dict[str, Any], source: str, moment: float) -> None:
        self._document, self._source, self._moment = document, source, moment
        self._idle = gpu_readings(document.get("ResultManager.server_only_data") or {})
        boards = document.get("MetricsManager.gpus") or {reading.uuid: {} for reading in self._idle}
        gpus = tuple(
            Gpu(uuid, str(board.get("name", "")), whole(float(board.get("total_memory") or 0) / BYTES_PER_MB))
            for uuid, board in boards.items()
        )
        self._hardware = Hardware(gpus, cpu="as measured by Model Analyzer")
        self._found = Translation([HardwareClass(self._hardware, self._hardware.short_name)])
        self._name_uses: Counter[str] = Counter()

    def run(self) -> Translation:
        for subject, rows in rows_by_subject(self._document).items():
            self._found.scopes.add(digest(self._source, subject))
            groups = self._comparable(rows)
            names = [f"{subject}@{number}" if number > 1 else subject for number in range(1, len(groups) + 1)]
            for name, group in zip(names, groups, strict=True):
                self._add_sweep(name, digest(self._source, name), group)
            if groups[1:]:
                self._found.notes.append(_describe_groups(names, groups))
        return self._found

    def _comparable(self, rows: list[Row]) -> list[list[Row]]:
        """Returns the usable rows in groups that had the same models and workload, the largest first."""
        groups: dict[object, dict[object, Row]] = defaultdict(dict)
        for row in rows:
            if row.fault:
                self._found.left_out.append(f"{row.title}: {row.fault}.")
                continue
            points = groups[frozenset(row.served), row.entries, row.flags]
            point = (row.labels, row.demands)
            if point in points:
                self._found.left_out.append(f"{points[point].title}: a later row measured the same again.")
            points[point] = row
        return sorted((list(points.values()) for points in groups.values()), key=len, reverse=True)

    def _add_sweep(self, subject: str, scope: str, rows: list[Row]) -> None:
        defaults = (row for row in rows if all(label.endswith("_default") for label in row.labels))
        base, class_id = next(defaults, rows[0]), self._hardware.class_id
        models = tuple(
            Model(
                name,
                platform=one.config.platform or one.config.backend,
                is_ensemble=model_config.is_ensemble(one.config),
            )
            for name, one in base.served.items()
        )
        # The peer shows GPU readings unless it was told that a model is for the CPU alone.
        shown = {"always_report_gpu_metrics": not all(base.served[entry].cpu_only for entry in base.entries)}
        goal = Goal((ModelGoal(),) * len(base.entries))
        self._found.scopes.add(scope)
        sweep = Sweep(scope, scope, subject, models, base.entries, goal, launch_mode=IMPORTED, presentation=shown)
        records = self._found.records
        records += [
            replace(sweep, inputs=tuple(map(keys.sent_inputs, base.flags))),
            Inspection(scope, scope, class_id, Outcome(gpus=self._idle)),
        ]
        if example := _shared_name(rows):
            self._found.notes.append(
                f"Model Analyzer gave one name to configs of {subject} with different members, such as {example}. "
                "Here they are told apart by .2, .3 and so on. It does not reload members between two runs under one "
                "name, so such a row may have had the members of the run before. Measure the winner again."
            )
        variants: dict[frozenset[str], NamedVariant] = {}
        for row in rows:
            if row.labels not in variants:
                variants[row.labels] = self._variant(subject, row, base)
                records.append(variants[row.labels])
            variant, outcome = variants[row.labels].id, _outcome(row, len(self._hardware.gpus))
            key = digest(scope, variant, row.key)
            records.append(
                Measurement(key, scope, SEARCH, variant, row.demands, 0, class_id, _AGENT, self._moment, outcome)
            )

    def _variant(self, subject: str, row: Row, base: Row) -> NamedVariant:
        served = {name: row.served[name] for name in base.served}
        variant = Variant(
            tuple(
                model_variant_of(one.config, digest(self._source, one.label), one.label.endswith("_default"))
                for one in served.values()
            )
        )
        # Reports are filed and asked for by name, and the peer gives one name to a BLS model whatever its members.
        self._name_uses[row.name] += 1
        suffix = f".{self._name_uses[row.name]}" if self._name_uses[row.name] > 1 else ""
        labels = {name: one.label + suffix * (name in row.entries) for name, one in served.items()}
        return NamedVariant(
            variant_id(subject, variant),
            subject,
            ",".join(labels[entry] for entry in row.entries),
            variant,
            tuple(labels.values()),
            tuple(model_config.render(one.config) for one in served.values()),
            tuple(swept_fields(base.served[name].config, one.config) for name, one in served.items()),
        )


def _shared_name(rows: list[Row]) -> str:
    """Returns a name that the peer gave to more than one set of members, if there is one."""
    variants = dict.fromkeys((row.name, row.labels) for row in rows)
    return next((name for name, count in Counter(name for name, _ in variants).items() if count > 1), "")


def _describe_groups(names: list[str], groups: list[list[Row]]) -> str:
    def traits(row: Row) -> list[str]:
        flags = [
            f"{flag} for {entry}" if row.entries[1:] else flag
            for entry, own in zip(row.entries, row.flags, strict=True)
            for flag in own
        ]
        return [*flags, *(f"the member {name}" for name in row.served if name not in row.entries)]

    each = [traits(group[0]) for group in groups]
    lines = [f"The rows of {names[0]} differ in perf_analyzer's flags or in their members, so they are ranked apart:"]
    for name, group, own in zip(names, groups, each, strict=True):
        # A header may hold a secret.
        special = ["-H ..." if keys.name_of(one) == "-H" else one for one in own if not all(one in o for o in each)]
        lines.append(f"{name} ({len(group)} of them) has {', '.join(special) or 'none of these'}.")
    return "\n  ".join(lines)


def _outcome(row: Row, gpu_count: int) -> Outcome:
    # A CPU-only run of the peer has zeros for RAM unless it was told to collect it.
    host = {tag: value for tag, value in row.figures[0].items() if METRICS[tag].source == "host" and value}
    placement = {
        name: model_config.placement(one.config, gpu_count)
        for name, one in row.served.items()
        if not model_config.is_ensemble(one.config)
    }
    return Outcome(None, tuple(map(_load, row.entries, row.figures, row.demands)), row.gpus, host, placement=placement)


def _load(model: str, figures: dict[str, float], demand: Demand) -> LoadResult:
    metrics = {tag: value for tag, value in figures.items() if METRICS[tag].source != "host"}
    return LoadResult(model, metrics, overloaded=metrics[THROUGHPUT] / demand.batch_size < 0.9 * demand.request_rate)
