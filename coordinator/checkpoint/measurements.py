"""A checkpoint's measurements. Each stays on disk until it is asked for, and its samples until a report wants them."""

import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from tritune.common.errors import RunError
from tritune.common.outcome import Evidence
from tritune.coordinator.checkpoint import records, upgrade
from tritune.coordinator.checkpoint.records import Measurement


class Place(Struct, frozen=True, gc=False):
    offset: int
    size: int


class Measurements(Mapping[str, Measurement]):
    def __init__(self) -> None:
        self._all: dict[str, Measurement | Place] = {}
        self._read: dict[str, Measurement] = {}  # Without their samples.
        self._descriptor, self._path = -1, Path()

    def keep_open(self, file: BinaryIO) -> None:
        """Holds on to the file that the places are in, as mending a checkpoint gives its name to another."""
        self._descriptor, self._path = os.dup(file.fileno()), Path(file.name)
        weakref.finalize(self, os.close, self._descriptor)

    def add(self, measurement: Measurement, place: Place | None) -> None:
        self._read.pop(measurement.key, None)
        self._all[measurement.key] = place or measurement

    def remove(self, key: str) -> None:
        self._read.pop(key, None)
        self._all.pop(key, None)

    def evidence(self, measurement: Measurement) -> Evidence:
        return self._whole(measurement.key).evidence

    def __getitem__(self, key: str) -> Measurement:
        if isinstance(held := self._all[key], Measurement):
            return held
        if key not in self._read:
            self._read[key] = replace(self._whole(key), packed_evidence=b"")
        return self._read[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def _whole(self, key: str) -> Measurement:
        if isinstance(held := self._all[key], Measurement):
            return held
        record = records.unpack(payload := os.pread(self._descriptor, held.size, held.offset))
        if not isinstance(record, Measurement) or record.key != key:
            raise RunError(f"{self._path} was overwritten while it was read. Run the same command again.")
        return upgrade.measurement(record, payload)
