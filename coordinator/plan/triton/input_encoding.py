"""Checks every row of the input data against the served config, and writes it in the one form that always works.

perf_analyzer reads no FP16, nested lists, quoted numbers or bare values, and its refusals name no row. Raw bytes with
their shape suit any tensor.
"""

import base64
import io
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from tritune.common import model_config
from tritune.common.errors import InputError, suggest
from tritune.common.json_tokens import MOST_DEPTH, TooDeep, tokens
from tritune.common.model_config import ModelConfig
from tritune.coordinator.plan.files import Source
from tritune.coordinator.plan.triton import tensor_values
from tritune.coordinator.plan.triton.tensor_values import Misfit

_DATA, _EXPECTED = "data", "validation_data"
_IGNORED_KEY = "model"  # perf_analyzer allows it in any row.
_MOST_BYTES_IN_MEMORY = 64 << 20
Shape = tuple[str, tuple[int, ...]]  # Of an input, with its name.


class DataFile:
    """Stands for one file or folder that `input-data` names."""

    def __init__(self, path: Path, source: Source, lines: Sequence[int] = ()) -> None:
        """`lines` are those of the rows, where they were taken from a request log."""
        self.path, self._source, self._lines = path, source, lines
        self._encoded: dict[str, Source] = {}
        self.shapes: dict[str, str] = {}  # The first two sets of shapes among its rows, each with where it stands.
        self.seen: set[Shape] = set()

    def encoded(self, model: str, config: ModelConfig, shapes: Mapping[str, list[int]], is_whole: bool) -> Source:
        """Unless the config `is_whole`, tensors that it lacks are passed over, as Triton may yet add them."""
        tensors = [(one.name, one.data_type, list(one.dims)) for one in (*config.input, *config.output)]
        if (key := repr((tensors, [one.optional for one in config.input]))) in self._encoded:
            return self._encoded[key]
        rows = _RowEncoder(model, config, shapes, is_whole)
        is_large = isinstance(self._source, Path) and self._source.stat().st_size > _MOST_BYTES_IN_MEMORY
        with tempfile.TemporaryFile() if is_large else io.BytesIO() as target:
            self._write(rows, target)
            encoded = target.getvalue() if isinstance(target, io.BytesIO) else self._kept(target)
        self.shapes, self.seen = rows.shapes_seen, rows.seen
        if not rows.passed_over:
            self._encoded[key] = encoded
        return encoded

    def _kept(self, file: IO[bytes]) -> Path:
        """The file has no name on the disk, so not even a kill leaves it behind."""
        weakref.finalize(self, os.close, descriptor := os.dup(file.fileno()))
        return Path(f"/proc/self/fd/{descriptor}")

    def _write(self, rows: "_RowEncoder", target: IO[bytes]) -> None:
        counts: dict[str, int] = {}
        for key, entry in _folder_entries(self.path, rows.config) if self.path.is_dir() else self._entries():
            opening = "," if key in counts else f'],"{key}":[' if counts else f'{{"{key}":['
            counts[key] = counts.get(key, 0) + 1
            where = f"{self.path}, row {counts[key]}" + (f" of {key}" if key == _EXPECTED else "")
            where = f"{self.path}, line {self._lines[counts[key] - 1]:,}" if self._lines else where
            encoded = rows.encode(entry, str(self.path) if self.path.is_dir() else where, key == _DATA)
            target.write((opening + json.dumps(encoded, separators=(",", ":"))).encode())
        target.write(b"]}")
        if not counts.get(_DATA):
            raise InputError(f'{self.path} holds no request. Write it in UTF-8, as {{"data": [{{"INPUT": [1, 2]}}]}}.')
        if counts.get(_EXPECTED, counts[_DATA]) != counts[_DATA]:
            raise InputError(f"{self.path}: {_EXPECTED} must have one row for each of the {counts[_DATA]:,} of data.")

    def _entries(self) -> Iterator[tuple[str, Any]]:
        if isinstance(self._source, bytes):
            document = json.loads(self._source)
            lists = ((key, document.get(key) or []) for key in (_DATA, _EXPECTED))
            yield from ((key, row) for key, rows in lists for row in (rows if isinstance(rows, list) else [rows]))
            return
        key, depth, start, number = "", 0, 0, 0
        with self._source.open("rb") as file:
            for position, token in tokens(file):
                depth += (token in b"[{") - (token in b"]}")
                if depth > MOST_DEPTH:
                    raise InputError(f"{self.path}: {TooDeep()}. Mend that JSON.")
                if depth == 1 and token.startswith(b'"'):
                    key, number = token[1:-1].decode(errors="replace"), 0
                elif depth == 3 and token in b"[{":
                    start = position
                elif depth == 2 and token in b"]}" and key in (_DATA, _EXPECTED):
                    number += 1
                    try:
                        yield key, json.loads(os.pread(file.fileno(), position + 1 - start, start))
                    except ValueError as error:
                        raise InputError(f"{self.path}, row {number}: broken JSON: {error}. Mend it.") from None
        if depth:
            raise InputError(f"{self.path} is cut off. Write it again.")


class _RowEncoder:
    def __init__(self, model: str, config: ModelConfig, shapes: Mapping[str, list[int]], is_whole: bool) -> None:
        self._model, self.config, self._shapes, self._is_whole = model, config, shapes, is_whole
        self.passed_over = False
        self.shapes_seen: dict[str, str] = {}
        self.seen: set[Shape] = set()
        self._specs = {
            is_input: {spec.name: spec for spec in specs if spec.dims and spec.data_type}
            for is_input, specs in ((True, config.input), (False, config.output))
        }

    def encode(self, row: Any, where: str, is_input: bool, in_list: bool = False) -> Any:
        if isinstance(row, list) and row and not in_list:  # The steps of a sequence.
            return [self.encode(step, f"{where}, step {n}", is_input, True) for n, step in enumerate(row, 1)]
        if not isinstance(row, dict):
            raise InputError(f'{where}: a request names its tensors. Write it as {{"INPUT": [1, 2]}}.')
        specs, kind = self._specs[is_input], "input" if is_input else "output"
        for name in [name for name in row if name not in specs and name != _IGNORED_KEY]:
            if self._is_whole:
                raise InputError(f"{where}: '{name}' is no {kind} of '{self._model}'. {suggest(name, specs)}")
            self.passed_over = True
        encoded = {}
        for name, spec in specs.items():
            if row.get(name) is not None:
                encoded[name] = self._tensor(row[name], spec, f"{where}, {kind} '{name}'")
                if not is_input and -1 in spec.dims:
                    raise InputError(
                        f"{where}: perf_analyzer cannot validate '{name}', which has a size of -1. Remove "
                        f"{_EXPECTED}: the output check still compares each config's outputs with the default's."
                    )
            elif is_input and not spec.optional:
                near = suggest(name, row.keys() - specs.keys()).replace("Did you mean", "Is it")
                mend = near if near.startswith("Is it") else "Add them."
                raise InputError(f"{where}: there are no values for the input '{name}' of '{self._model}'. {mend}")
        self.seen.update((name, tuple(one["shape"])) for name, one in encoded.items() if is_input)
        if is_input and len(self.shapes_seen) < 2:
            self.shapes_seen.setdefault(", ".join(f"'{name}' {one['shape']}" for name, one in encoded.items()), where)
        return encoded

    def _tensor(self, value: Any, spec: ModelConfig, where: str) -> dict[str, Any]:
        try:
            data_type = model_config.type_name(spec.data_type)
            shape, raw = tensor_values.encode(value, data_type, list(spec.dims), self._shapes.get(spec.name))
        except Misfit as error:
            raise InputError(f"{where}: {error}.") from None
        return {"content": {"b64": base64.b64encode(raw).decode()}, "shape": shape}


def _folder_entries(folder: Path, config: ModelConfig) -> Iterator[tuple[str, Any]]:
    """A folder is one request. It has a file for each tensor: raw bytes, or a line for each element of text."""
    specs, outputs = {one.name: one for one in (*config.output, *config.input)}, {one.name for one in config.output}
    rows: dict[str, dict[str, Any]] = {_DATA: {}}
    for path in sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")):
        is_text = path.name in specs and model_config.type_name(specs[path.name].data_type) == "BYTES"
        parts = path.read_bytes().splitlines() if is_text else [path.read_bytes()]
        values = [{"b64": base64.b64encode(part).decode()} for part in parts]
        rows.setdefault(_EXPECTED if path.name in outputs else _DATA, {})[path.name] = values if is_text else values[0]
    yield from rows.items()
