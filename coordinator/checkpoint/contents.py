"""A checkpoint's records, indexed in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tritune.common.errors import InputError
from tritune.common.points import CRASH, Point, Proposal
from tritune.coordinator.checkpoint import log, records, upgrade
from tritune.coordinator.checkpoint.measurements import Measurements, Place
from tritune.coordinator.checkpoint.model_analyzer import reader
from tritune.coordinator.checkpoint.records import (
    Ending,
    HardwareClass,
    Inspection,
    Measurement,
    NamedVariant,
    OutputCheck,
    Packing,
    Record,
    Reuse,
    SlowHost,
    SlowSpell,
    Sweep,
    TimeSpent,
)
from tritune.coordinator.checkpoint.upgrade import PreferredSizes
from tritune.coordinator.ranking.outputs import Check, OutputFindings

Warn = Callable[[str], None]


class Contents:
    def __init__(self) -> None:
        self.classes: dict[str, HardwareClass] = {}
        self.sweeps: list[Sweep] = []
        self.variants: dict[str, NamedVariant] = {}
        self.inspections: dict[str, Inspection] = {}
        self.measurements = Measurements()
        self.slow_hosts: list[SlowHost] = []
        self.slow_spells: list[SlowSpell] = []
        self.output_checks: dict[tuple[str, str, str], list[Check]] = defaultdict(list)
        self.endings: dict[str, Ending] = {}  # By subject.
        self.runs: dict[float, TimeSpent] = {}  # By when each began.
        self.packing: Packing | None = None
        self.roles: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)  # By scope, then by key.
        self._upgrades = PreferredSizes()

    def load(self, path: Path) -> log.Scan:
        with path.open("rb") as file:
            self.measurements.keep_open(file)
            return log.scan(file, self._take)

    def _take(self, payload: bytes, offset: int) -> None:
        if (record := records.unpack(payload)) is not None:
            self.add(record, Place(offset, len(payload)))

    def add(self, record: Record, place: Place | None = None) -> None:
        if isinstance(record, Measurement | Reuse):
            if isinstance(record, Measurement):
                self.measurements.add(record, place)
                if (named := self.variants.get(record.variant)) and not records.is_of_a_packing(record.scope):
                    self.endings.pop(named.subject, None)  # Another run has begun.
            roles = self.roles[record.scope]
            if record.role not in (known := roles.get(record.key, ())):
                roles[record.key] = (*known, record.role)
        elif isinstance(record, NamedVariant):
            self.variants[record.id] = self._upgrades.variant(record)
        elif isinstance(record, Sweep):
            self.sweeps.append(upgrade.sweep(record))
            self.endings.pop(record.subject, None)
        elif isinstance(record, Ending):
            self.endings[record.subject] = record
        elif isinstance(record, Packing):
            self.packing = record
        elif isinstance(record, TimeSpent):
            self.runs[record.began] = record
        elif isinstance(record, SlowSpell):
            self.slow_spells = [*(one for one in self.slow_spells if not record.replaces(one)), record]
        elif isinstance(record, OutputCheck):
            self.output_checks[record.context, record.hardware, record.default] += self._upgrades.checks(record.check)
        elif isinstance(record, Inspection):
            self.inspections[record.key] = record
        elif isinstance(record, HardwareClass):
            self.classes[record.hardware.class_id] = record
        else:
            self.slow_hosts += [record] if isinstance(record, SlowHost) else []
            for key in record.keys:
                self.measurements.remove(key)

    def latest_sweeps(self) -> dict[str, Sweep]:
        """Returns the latest sweep of each subject.

        A sweep that was stopped before its first result does not hide the one before.
        """
        latest: dict[str, Sweep] = {}
        for sweep in self.sweeps:
            if self.roles.get(sweep.scope) or sweep.subject not in latest:
                latest[sweep.subject] = sweep
        return latest

    def asked(self, scope: str) -> Iterator[tuple[Proposal, Measurement]]:
        """Yields a scope's measurements, once for each role. Those whose variant was lost to damage are left out."""
        for key, roles in self.roles.get(scope, {}).items():
            measurement = self.measurements.get(key)
            if measurement and (named := self.variants.get(measurement.variant)):
                point = Point(named.variant, measurement.demands)
                for role in roles:
                    yield Proposal(point, role, measurement.repeat), measurement

    def output_findings(self, sweep: Sweep, hardware: str, default: NamedVariant | None) -> OutputFindings:
        findings = OutputFindings(sweep.checks_outputs, sweep.evaluation)
        if findings.has_metrics and default:
            findings.name(default.variant, default.output_key)
            checks = self.output_checks.get((sweep.context, hardware, default.id), ())
            findings.add(one for one in checks if one.compares_parts or not sweep.compares_parts)
        return findings

    def related_scopes(self, sweep: Sweep) -> list[str]:
        """Returns the scopes of all sweeps of the same files and settings, whatever they searched."""
        related = (one for one in self.sweeps if (one.context, one.subject) == (sweep.context, sweep.subject))
        return list(dict.fromkeys(one.scope for one in (*related, sweep)))

    def crashes(self, sweep: Sweep) -> list[tuple[Proposal, Measurement]]:
        """Returns the crashes in any sweep of the same files and settings."""
        scopes = [*self.related_scopes(sweep), sweep.capacity_scope]
        return [(proposal, one) for scope in scopes for proposal, one in self.asked(scope) if proposal.role == CRASH]


class Journal:
    """Takes records into the contents at once, and keeps them for whoever writes to the disk."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._unwritten: list[Record] = []

    def save(self, new: Iterable[Record]) -> None:
        for record in new:
            self.contents.add(record)
            self._unwritten.append(record)

    def drain(self) -> tuple[Record, ...]:
        drained, self._unwritten = tuple(self._unwritten), []
        return drained


def read(folder: Path, warn: Warn) -> Contents:
    """Reads a checkpoint without opening it for writing, for commands that only read.

    Model Analyzer's own checkpoint is read in place where we have none.
    """
    contents, path = Contents(), folder / log.FILE_NAME
    if path.is_file():
        if (found := contents.load(path)).damaged_bytes:
            warn(log.describe_damage(path, found))
        imported = {sweep.scope for sweep in contents.sweeps if sweep.launch_mode == records.IMPORTED}
        rows = (contents.measurements.get(key) for scope in imported for key in contents.roles.get(scope, ()))
        if hidden := reader.hidden_rows(filter(None, rows)):
            warn(
                f"An earlier tritune imported different rows into {folder} as one point, which hides {hidden} of them "
                f"and may misname others. Run `tritune import` on the same file again, with -s {folder}."
            )
    elif theirs := reader.latest_in(folder):
        warn(f"Reading Model Analyzer's {theirs}. `tritune import` would keep its results beside new ones.")
        translation = reader.translate(theirs)
        for record in translation.records:
            contents.add(record)
        for warning in translation.warnings:
            warn(warning)
    else:
        raise InputError(f"There is no checkpoint in {folder}. Give the folder that `tritune profile` had as -s.")
    return contents


class Checkpoint(Contents):
    """Holds a checkpoint that is open for writing."""

    def __init__(self, folder: Path, warn: Warn) -> None:
        super().__init__()
        self._writer = log.Writer(folder, self.load, warn)

    def save(self, new: Iterable[Record]) -> None:
        self.write(new := list(new))
        for record in new:
            self.add(record)

    def write(self, new: Sequence[Record]) -> None:
        """Appends records to the file. A journal must already have taken them in."""
        if new:
            self._writer.append(map(records.pack, new))

    def close(self) -> None:
        self._writer.close()
