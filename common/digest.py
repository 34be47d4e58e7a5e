"""Stable names for values. Checkpoints store them, so the recipe must never change."""

import hashlib
from pathlib import Path

import msgspec

CHUNK_BYTES = 1 << 20
_ENCODER = msgspec.json.Encoder(order="sorted")


def digest(*values: object) -> str:
    return hashlib.sha256(_ENCODER.encode(values)).hexdigest()[:24]


def file_sha256(path: Path) -> str:
    state = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            state.update(chunk)
    return state.hexdigest()
