"""`tritune import`: take in a Model Analyzer checkpoint."""

import argparse
import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from tritune.coordinator import words
from tritune.coordinator.checkpoint import log
from tritune.coordinator.checkpoint.contents import Checkpoint, Contents
from tritune.coordinator.checkpoint.model_analyzer import reader
from tritune.coordinator.checkpoint.names import name_class
from tritune.coordinator.checkpoint.records import (
    HardwareClass,
    Inspection,
    Measurement,
    NamedVariant,
    Record,
    Sweep,
    TakenBack,
)
from tritune.coordinator.terminal import Terminal


def run(given: argparse.Namespace) -> int:
    terminal, folder = Terminal(), given.checkpoint_directory
    path = (given.file.is_dir() and reader.latest_in(given.file)) or given.file
    found = reader.translate(path)  # Before the folder is touched, so that a bad file changes nothing.
    sweeps = [record for record in found.records if isinstance(record, Sweep)]
    keys = {one.key for one in found.measurements}
    with contextlib.closing(Checkpoint(folder, terminal.warn)) as checkpoint:
        held = [key for key, one in checkpoint.measurements.items() if one.scope in found.scopes]
        # Earlier releases filed some rows under the wrong variant.
        wrong = tuple(key for key in held if key not in keys)
        changes = [*([TakenBack(wrong)] if wrong else []), *_lacking(checkpoint, found.records)]
        before = checkpoint.latest_sweeps()
        checkpoint.save(changes)
        after = checkpoint.latest_sweeps()
    for warning in found.warnings:
        terminal.warn(warning)
    for sweep in sweeps:
        if after[sweep.subject].scope != sweep.scope:
            terminal.warn(f"Reports show a later sweep of {sweep.subject} in {folder}. For this one, give another -s.")
        elif before.get(sweep.subject, sweep).scope != sweep.scope:
            terminal.warn(f"Reports now show these results of {sweep.subject}, and not the earlier ones in {folder}.")
    count = words.plural(len(keys), "measurement")
    if not changes:
        terminal.say(f"{folder / log.FILE_NAME} already holds the {count} of {path}.")
        return 0
    subjects = "; ".join(sweep.subject for sweep in sweeps)
    repaired = ", which repairs an earlier import of this file" if held else ""
    terminal.say(f"Imported {count} of {subjects}{repaired}. Next: tritune report -s {folder} -e OUT")
    return 0


def _lacking(contents: Contents, records: list[Record]) -> Iterator[Record]:
    """Yields the records that the checkpoint lacks, or holds in another form."""
    for record in records:
        if isinstance(record, HardwareClass):
            if record.hardware.class_id not in contents.classes:
                yield name_class(contents, record.hardware)
        elif not _is_held(contents, record):
            yield record


def _is_held(contents: Contents, record: Record) -> bool:
    if isinstance(record, Measurement):
        held = contents.measurements.get(record.key)
        return held is not None and replace(held, time=record.time) == record  # A copy of the file has another time.
    if isinstance(record, NamedVariant):
        return contents.variants.get(record.id) == record
    if isinstance(record, Inspection):
        return contents.inspections.get(record.key) == record
    # An earlier release did not record the inputs, which is no fault to repair.
    return record in contents.sweeps or (isinstance(record, Sweep) and replace(record, inputs=()) in contents.sweeps)
