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
from tritune.coordinator.config.kinds import LogColumns
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.tool_flags import PERF_FILES, Given
from tritune.coordinator.plan import log_tensors
from tritune.coordinator.plan.files import Source, walk
from tritune.coordinator.plan.input_encoding import DataFile
from tritune.coordinator.plan.json_files import parse_json
from tritune.coordinator.plan.prompt_sets import PromptSet, prompts_in_log, read_prompts
from tritune.coordinator.traffic.request_log import RequestLog
from tritune.coordinator.traffic.row_fields import listed, without
from tritune.coordinator.words import plural

_LOADED_MB = 64  # A larger input-data file is read row by row, to spare memory.
_ROWS_THAT_ANY_RUN_SENDS = 8


@dataclass
class Inputs:
    flags: tuple[Flag, ...] = ()
    prompts_file: str = ""
    prompt_set: PromptSet = field(default_factory=PromptSet)  # What that file holds.
    sources: dict[str, Source | None] = field(default_factory=dict)
    data: dict[str, DataFile] = field(default_factory=dict)  # Those of the sources that hold requests.
    has_many_rows: bool = False
    cycle_s: float = 0.0  # What a file of request intervals adds up to.
    log: RequestLog | None = None
    takes_text: bool = True  # A model that takes only token ids gets made-up ones, whatever the prompts say.
    notes: list[str] = field(default_factory=list)  # Sentences on how the log and the prompts were read.

    @property
    def prompts(self) -> list[PromptRow]:
        return list(self.prompt_set.rows.values())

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
        own_text = ""
        if are_prompts and (rows := self.prompts):
            files = [options.traffic if self.is_private else options.prompts_file]
            if not self.takes_text or not any(row.text for row in rows):
                own_text = "none"
            else:
                own_text = "all" if all(row.text and not row.padding for row in rows) else "some"
        by_input = defaultdict(list)
        for name, shape in sorted(shape for file in self.data.values() for shape in file.seen):
            by_input[name].append(shape)
        sizes = {name: tuple((min(one), max(one)) for one in zip(*own, strict=False)) for name, own in by_input.items()}
        given = SentInputs.of(files, given_shapes(self.flags))
        return SentInputs(given.files, sizes or given.sizes, are_prompts, own_text)


def gather(options: Options, config: ModelConfig, folder: str, log: RequestLog | None, warn: Warn) -> Inputs:
    types = [model_config.type_name(spec.data_type) for spec in config.input]
    inputs = Inputs(log=log, takes_text=not types or "BYTES" in types)
    if log:
        _add_log(options, config, folder, log, inputs)
    if options.engine == TRITON:
        _add_flags(options, config, folder, inputs, warn)
    if options.prompts_file:
        _add_prompts_file(options, folder, inputs, warn)
    return inputs


def _add_flags(options: Options, config: ModelConfig, folder: str, inputs: Inputs, warn: Warn) -> None:
    log_has_tensors = bool(inputs.data)
    for given in options.perf_analyzer_flags:
        if given.name == "input-data" and log_has_tensors:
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


def _add_log(options: Options, config: ModelConfig, folder: str, log: RequestLog, inputs: Inputs) -> None:
    """Takes the tensors in a log's rows, or else their prompts and lengths."""
    path, columns = Path(options.traffic), options.traffic_columns or LogColumns()
    inputs.notes.append(f"Read as the time: {log.time_key}.")
    rows = log.rows.items() if options.engine == TRITON else ()
    if tensors := {line: held for line, row in rows if (held := log_tensors.find_tensors(row, columns.inputs))}:
        inputs.log = log.with_inputs({line: log_tensors.as_input_row(one.value) for line, one in tensors.items()})
        name, data = f"{folder}/input-data-0.json", json.dumps({"data": list(inputs.log.inputs.values())}).encode()
        inputs.flags, inputs.sources[name] = (Flag("input-data", name, is_file=True),), data
        inputs.data[name] = DataFile(path, data, list(tensors))
        inputs.notes.append(f"Read as the inputs: {listed(one.path for one in tensors.values())}.")
        others = (one for line, held in tensors.items() for one in without(log.rows[line], [held]))
        if unread := listed(one.path for one in others if not one.has_parts):
            inputs.notes.append(f"Not read: {unread}.")
        return
    found = prompts_in_log(path, log.rows, columns)
    inputs.notes += found.describe()
    if found.rows:
        inputs.log = log.with_inputs(found.rows, are_lengths=not any(row.text for row in found.rows.values()))
        _add_prompts(found, folder, inputs)
    else:
        log_tensors.refuse_loose_tensors(path, log.rows, config)


def _add_prompts_file(options: Options, folder: str, inputs: Inputs, warn: Warn) -> None:
    if inputs.is_private:
        warn(f"{options.given['prompts_file']}: 'prompts_file' has no effect here: the log has requests of its own.")
        return
    found = read_prompts(path := Path(options.prompts_file))
    inputs.notes += [f"{path.name} has {plural(len(found.rows), 'request')}.", *found.describe()]
    _add_prompts(found, folder, inputs)


def _add_prompts(found: PromptSet, folder: str, inputs: Inputs) -> None:
    inputs.prompt_set, inputs.prompts_file = found, f"{folder}/prompts.json"
    # Text alone stays a plain string, as the names of stored measurements rest on that form.
    plain = [row.text if row == PromptRow(row.text) else msgspec.to_builtins(row) for row in inputs.prompts]
    inputs.sources[inputs.prompts_file] = json.dumps(plain).encode()
    inputs.has_many_rows |= len(plain) > _ROWS_THAT_ANY_RUN_SENDS


def _input_data(path: Path, given: Given, config: ModelConfig, inputs: Inputs) -> Source:
    if path.stat().st_size > _LOADED_MB << 20:
        inputs.has_many_rows = True
        return path
    document = parse_json(read_text(path, _LOADED_MB), path)
    if not (isinstance(document, dict) and isinstance(document.get("data"), list | dict) and document["data"]):
        raise InputError(f'{path} ({given.where}) holds no request. Write {{"data": [{{"INPUT": [1, 2]}}]}}.')
    inputs.has_many_rows |= bool(inputs.data) or len(document["data"]) > _ROWS_THAT_ANY_RUN_SENDS
    floats = {spec.name for spec in config.input if model_config.type_name(spec.data_type).startswith("FP")}
    try:
        return json.dumps(_with_floats(document, floats, False), separators=(",", ":")).encode()
    except OverflowError:
        raise InputError(f"{path}: this JSON has too long a number. Mend it.") from None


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
