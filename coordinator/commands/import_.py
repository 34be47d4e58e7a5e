"""`tritune import`: take in a Model Analyzer checkpoint."""

import argparse
import contextlib

from tritune.coordinator.checkpoint import log, peer
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.checkpoint.names import name_class
from tritune.coordinator.checkpoint.records import HardwareClass, Measurement, Sweep
from tritune.coordinator.terminal import Terminal


def run(given: argparse.Namespace) -> int:
    terminal, folder = Terminal(), given.checkpoint_directory
    path = (given.file.is_dir() and peer.latest_in(given.file)) or given.file
    records = peer.translate(path)  # Before the folder is touched, so that a bad file changes nothing.
    measurements = [record for record in records if isinstance(record, Measurement)]
    with contextlib.closing(Checkpoint(folder, terminal.warn)) as checkpoint:
        if all(measurement.key in checkpoint.measurements for measurement in measurements):
            terminal.say(f"{folder / log.FILE_NAME} already holds the {len(measurements)} measurements of {path}.")
            return 0
        classes = [record.hardware for record in records if isinstance(record, HardwareClass)]
        new_classes = [name_class(checkpoint, one) for one in classes if one.class_id not in checkpoint.classes]
        checkpoint.save([*new_classes, *(record for record in records if not isinstance(record, HardwareClass))])
    subjects = "; ".join(record.subject for record in records if isinstance(record, Sweep))
    terminal.say(f"Imported {len(measurements)} measurements of {subjects}. Next: tritune report -s {folder} -e OUT")
    return 0
