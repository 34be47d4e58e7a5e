"""The inputs of a model on Triton: tensors from files or from a request log, and perf_analyzer's other files."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.common.model_config import ModelConfig
from tritune.common.text import read_text
from tritune.common.trial import Flag
from tritune.coordinator.config import kinds
from tritune.coordinator.config.kinds import LogColumns
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.tool_flags import PERF_FILES, Given
from tritune.coordinator.plan.files import Source, walk
from tritune.coordinator.plan.inputs import ROWS_THAT_ANY_RUN_SENDS, Inputs, add_log_prompts, add_prompts_file
from tritune.coordinator.plan.json_files import parse_json
from tritune.coordinator.plan.triton import log_tensors
from tritune.coordinator.plan.triton.input_encoding import DataFile
from tritune.coordinator.traffic.request_log import RequestLog
from tritune.coordinator.traffic.row_fields import listed, without

_LOADED_MB = 64  # A larger input-data file is read row by row, to spare memory.


@dataclass
class TritonInputs(Inputs):
    data: dict[str, DataFile] = field(default_factory=dict)  # Those of the sources that hold requests.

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

    def _data_files(self) -> list[str]:
        return [str(file.path) for file in self.data.values()]

    def _sizes(self) -> dict[str, tuple[tuple[int, int], ...]]:
        by_input = defaultdict(list)
        for name, shape in sorted(shape for file in self.data.values() for shape in file.seen):
            by_input[name].append(shape)
        return {name: tuple((min(one), max(one)) for one in zip(*own, strict=False)) for name, own in by_input.items()}


def gather(options: Options, config: ModelConfig, folder: str, log: RequestLog | None, warn: Warn) -> TritonInputs:
    types = [model_config.type_name(spec.data_type) for spec in config.input]
    inputs = TritonInputs(log=log, takes_text=not types or "BYTES" in types)
    if log:
        _add_log(options, config, folder, log, inputs, warn)
    _add_flags(options, config, folder, inputs, warn)
    add_prompts_file(options, folder, inputs, warn)
    return inputs


def _add_flags(options: Options, config: ModelConfig, folder: str, inputs: TritonInputs, warn: Warn) -> None:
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


def _add_log(
    options: Options, config: ModelConfig, folder: str, log: RequestLog, inputs: TritonInputs, warn: Warn
) -> None:
    """Takes the tensors in a log's rows, or else their prompts and lengths."""
    path, columns = Path(options.traffic), options.traffic_columns or LogColumns()
    rows = log.rows.items()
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
    if not add_log_prompts(options, folder, log, inputs, warn):
        log_tensors.refuse_loose_tensors(path, log.rows, config)


def _input_data(path: Path, given: Given, config: ModelConfig, inputs: TritonInputs) -> Source:
    if path.stat().st_size > _LOADED_MB << 20:
        inputs.has_many_rows = True
        return path
    document = parse_json(read_text(path, _LOADED_MB), path)
    if not (isinstance(document, dict) and isinstance(document.get("data"), list | dict) and document["data"]):
        raise InputError(f'{path} ({given.where}) holds no request. Write {{"data": [{{"INPUT": [1, 2]}}]}}.')
    inputs.has_many_rows |= bool(inputs.data) or len(document["data"]) > ROWS_THAT_ANY_RUN_SENDS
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
