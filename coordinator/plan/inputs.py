"""A model's input files: read, and named for sending to agents."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tritune.common import model_config
from tritune.common.engines import TRITON
from tritune.common.errors import InputError
from tritune.common.input_data import given_shapes
from tritune.common.language import PromptRow
from tritune.common.model_config import ModelConfig
from tritune.common.text import read_text
from tritune.common.trial import Flag
from tritune.coordinator.checkpoint.records import SentInputs
from tritune.coordinator.config import kinds
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.tool_flags import PERF_FILES, Given
from tritune.coordinator.plan.files import Source, walk
from tritune.coordinator.plan.input_encoding import DataFile
from tritune.coordinator.plan.prompt_rows import prompt_row
from tritune.coordinator.traffic.request_log import RequestLog

MOST_PROMPTS_MB = 100
_LOADED_MB = 64  # A larger input-data file is read row by row, to spare memory.
_ROWS_THAT_ANY_RUN_SENDS = 8


@dataclass
class Inputs:
    flags: tuple[Flag, ...] = ()
    prompts_file: str = ""
    prompts: list[PromptRow] = field(default_factory=list)  # What that file holds.
    sources: dict[str, Source | None] = field(default_factory=dict)
    data: dict[str, DataFile] = field(default_factory=dict)  # Those of the sources that hold requests.
    has_many_rows: bool = False
    cycle_s: float = 0.0  # What a file of request intervals adds up to.
    log: RequestLog | None = None

    @property
    def is_private(self) -> bool:
        """Returns whether the requests are those of a log, which holds users' data."""
        return bool(self.log and self.log.inputs)

    @property
    def unequal_shapes(self) -> str:
        """Names two rows that cannot share a client's batch, once the data has been encoded."""
        shapes = {shape: where for file in self.data.values() for shape, where in file.shapes.items()}
        return " and ".join(f"{where} has {shape}" for shape, where in list(shapes.items())[:2]) * (len(shapes) > 1)

    @property
    def other_sources(self) -> dict[str, Source | None]:
        """Returns the files that travel as they are. The input data is encoded first."""
        folders = tuple(f"{name}/" for name in self.data)
        return {name: one for name, one in self.sources.items() if not f"{name}/".startswith(folders)}

    def sent(self, options: Options, are_prompts: bool) -> SentInputs:
        """Says what the model is sent, once the data has been encoded."""
        files = [str(file.path) for file in self.data.values()]
        if are_prompts and self.prompts:
            files = [options.traffic if self.is_private and options.engine != TRITON else options.prompts_file]
        by_input = defaultdict(list)
        for name, shape in sorted(shape for file in self.data.values() for shape in file.seen):
            by_input[name].append(shape)
        sizes = {name: tuple((min(one), max(one)) for one in zip(*own, strict=False)) for name, own in by_input.items()}
        given = SentInputs.of(files, given_shapes(self.flags))
        return SentInputs(given.files, sizes or given.sizes, are_prompts)


def gather(options: Options, config: ModelConfig, folder: str, log: RequestLog | None, warn: Warn) -> Inputs:
    inputs = Inputs(log=log)
    if options.engine != TRITON:
        return _for_an_engine(options, folder, inputs, warn)
    if log and log.inputs:
        name, rows = f"{folder}/input-data-0.json", json.dumps({"data": list(log.inputs.values())}).encode()
        inputs.flags, inputs.sources[name] = (Flag("input-data", name, is_file=True),), rows
        inputs.data[name] = DataFile(Path(options.traffic), rows, list(log.inputs))
    for given in options.perf_analyzer_flags:
        if given.name == "input-data" and inputs.is_private:
            warn(f"{given.where}: 'input-data' has no effect here: the request log has inputs of its own.")
            continue
        if given.name not in PERF_FILES or not given.value.startswith("/"):
            inputs.flags += (Flag(given.name, given.value),)
            continue
        # The user's own name is left behind, so that moving the file costs no measurement.
        path, name = Path(given.value), f"{folder}/{given.name}-{sum(f.name == given.name for f in inputs.flags)}"
        if not path.exists():
            raise InputError(f"{given.where}: the {given.name} {path} does not exist. Check the path.")
        if path.is_dir():
            inputs.sources |= {name: None, **dict(walk(path, f"{name}/"))}
        elif given.name == "input-data":
            name += ".json"
            inputs.sources[name] = _input_data(path, given, config, inputs)
        elif given.name == "request-intervals":
            intervals = _intervals(path)
            inputs.sources[name], inputs.cycle_s = (
                "".join(f"{one}\n" for one in intervals).encode(),
                sum(intervals) / 1e6,
            )
        else:
            inputs.sources[name] = path
        if given.name == "input-data":
            inputs.data[name] = DataFile(path, inputs.sources[name] or path)
        inputs.flags += (Flag(given.name, name, is_file=True),)
    if options.prompts_file:
        _add_prompts(read_prompts(Path(options.prompts_file)), folder, inputs)
    return inputs


def _for_an_engine(options: Options, folder: str, inputs: Inputs, warn: Warn) -> Inputs:
    if inputs.log and inputs.log.inputs:
        if options.prompts_file:
            warn(
                f"{options.given['prompts_file']}: 'prompts_file' has no effect here: the log has requests of its own."
            )
        rows = (prompt_row(row, f"{options.traffic}, line {line:,}") for line, row in inputs.log.inputs.items())
        _add_prompts(list(rows), folder, inputs)
    elif options.prompts_file:
        _add_prompts(read_prompts(Path(options.prompts_file)), folder, inputs)
    return inputs


def _add_prompts(rows: list[PromptRow], folder: str, inputs: Inputs) -> None:
    # Text alone stays a plain string, as the names of stored measurements rest on that form.
    plain = [row.text if row == PromptRow(row.text) else msgspec.to_builtins(row) for row in rows]
    inputs.prompts, inputs.prompts_file = rows, f"{folder}/prompts.json"
    inputs.sources[inputs.prompts_file] = json.dumps(plain).encode()
    inputs.has_many_rows |= len(rows) > _ROWS_THAT_ANY_RUN_SENDS


def _input_data(path: Path, given: Given, config: ModelConfig, inputs: Inputs) -> Source:
    if path.stat().st_size > _LOADED_MB << 20:
        inputs.has_many_rows = True
        return path
    document = _json(read_text(path, _LOADED_MB), path)
    if not (isinstance(document, dict) and isinstance(document.get("data"), list | dict) and document["data"]):
        raise InputError(f'{path} ({given.where}) holds no request. Write {{"data": [{{"INPUT": [1, 2]}}]}}.')
    inputs.has_many_rows |= bool(inputs.data) or len(document["data"]) > _ROWS_THAT_ANY_RUN_SENDS
    floats = {spec.name for spec in config.input if model_config.type_name(spec.data_type).startswith("FP")}
    try:
        return json.dumps(_with_floats(document, floats, False), separators=(",", ":")).encode()
    except (RecursionError, OverflowError):
        raise InputError(f"{path}: this JSON nests too deeply, or has too long a number.") from None


def _with_floats(value: Any, floats: set[str], inside: bool) -> Any:
    """Returns the input data with the whole numbers in its float tensors turned into floats.

    Many programs write `1` for `1.0`. The names of stored measurements rest on this form, in which the two are one.
    """
    if isinstance(value, dict):
        return {k: _with_floats(v, floats, k == "content" if inside else k in floats) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_floats(item, floats, inside) for item in value]
    return float(value) if inside and type(value) is int else value


def _intervals(path: Path) -> list[int]:
    lines = enumerate(read_text(path, _LOADED_MB).split("\n"), 1)
    nodes = (Node(line.strip(), f"{path}, line {number}") for number, line in lines if line.strip())
    intervals = [round(kinds.read_number(node, high=1e12)) for node in nodes]
    if not any(intervals):
        raise InputError(f"{path} holds no interval. Write the microseconds between requests, one to a line.")
    return intervals


def read_prompts(path: Path) -> list[PromptRow]:
    text = read_text(path, MOST_PROMPTS_MB)
    lines = [(number, line) for number, line in enumerate(text.split("\n")) if line.strip()]
    entries: list[tuple[str, Any]] = [("", line) for _, line in lines]
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if is_json and text.lstrip().startswith("["):
        entries = [(f"entry {number}", entry) for number, entry in enumerate(_json(text, path), 1)]
    elif is_json:
        entries = [(f"line {number + 1}", _json(line, path, number)) for number, line in lines]
    if not entries:
        raise InputError(f"{path} must hold prompts: lines of text, or JSON objects with prompt or messages.")
    return [prompt_row(entry, f"{path}, {place}") for place, entry in entries]


def _json(text: str, path: Path, lines_before: int = 0) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        mend = "JSON has double quotes, no comments, and no comma before a closing bracket."
        if not text.strip():
            mend = "The file is empty."
        elif text.lstrip().startswith("```"):
            mend = "Remove the ``` lines around it."
        elif error.msg == "Extra data":
            mend = 'It must hold one document. Rows of input-data stand in one list: {"data": [{...}, {...}]}.'
        raise InputError(f"{path}, line {error.lineno + lines_before}: broken JSON: {error.msg}. {mend}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: this JSON nests too deeply, or has too long a number.") from None
