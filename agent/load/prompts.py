"""Writes the input data for a streaming model, going by the input names that the usual LLM backends have."""

import itertools
import json
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tritune.agent.load import made_up, tensors
from tritune.agent.load.input_rows import InputRows
from tritune.agent.load.prompt_source import PromptSource, read_rows
from tritune.common import model_config
from tritune.common.input_data import given_shapes
from tritune.common.language import (
    INPUT_COUNT,
    INPUT_LENGTH,
    OUTPUT_COUNT,
    OUTPUT_LENGTH,
    SAMPLING,
    TEXT,
    TOKEN_IDS,
    is_signal,
    takes_prompt,
)
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Load

_STREAM = ("stream", "streaming")
_SWITCHED_ON = (
    "exclude_input_in_output",
    "ignore_eos",
    f"return_{INPUT_COUNT}",
    f"return_{OUTPUT_COUNT}",
    "sampling_param_ignore_eos",
    "sampling_param_exclude_input_from_output",
)
_KNOWN = (*TEXT, *TOKEN_IDS, *INPUT_LENGTH, *OUTPUT_LENGTH, *_STREAM, *_SWITCHED_ON)


class FreshRows(InputRows):
    """Stands for a file of prompts. Its own rows serve single requests, and each run gets prompts that are new."""

    are_fresh = True

    def __init__(self, path: Path, row: Callable[[int], dict[str, Any]]) -> None:
        super().__init__([path], in_sequence=False)
        self._row = row

    def write(self, numbers: Sequence[int], target: Path) -> None:
        target.write_text(json.dumps({"data": list(map(self._row, numbers))}))


def rows_for(load: Load, config: ModelConfig, streams: bool, inputs: Path, target: Path) -> FreshRows | None:
    """Writes a model's input data. It returns None if the model takes no prompt, and the file is all that it gets."""
    assert load.prompts is not None
    given, shapes = read_rows(load.prompts, inputs), given_shapes(load.flags)
    source = PromptSource(load.prompts, given)

    def row(number: int, is_fresh: bool = True) -> dict[str, Any]:
        return _request(config, *source.request(number, is_fresh), shapes, streams)

    target.write_text(json.dumps({"data": [row(number, False) for number in range(len(given) or load.prompts.count)]}))
    return FreshRows(target, row) if takes_prompt(config) and not load.prompts.without_tokens else None


def _request(
    config: ModelConfig, text: str, output_length: int, shapes: dict[str, list[int]], streams: bool
) -> dict[str, Any]:
    words = len(text.split())
    request: dict[str, Any] = {}
    for spec in config.input:
        name, data_type = spec.name.lower(), model_config.type_name(spec.data_type)
        free_size = words if name in (*TOKEN_IDS, "attention_mask") else 1
        shape = shapes.get(spec.name) or [size if size > 0 else free_size for size in spec.dims]
        value: Any
        if name == SAMPLING:
            value = json.dumps({"max_tokens": output_length, "ignore_eos": True, "temperature": 0})
        elif spec.optional and name not in _KNOWN and spec.name not in shapes:
            continue
        elif is_signal(spec) or data_type in ("FP16", "BF16"):  # perf_analyzer takes half floats only as bytes.
            data = made_up.values(spec.name, data_type, math.prod(shape), ()).reshape(shape)
            request |= tensors.as_row([(spec.name, data_type, data)], is_batched=False)
            continue
        elif data_type == "BYTES":
            value = "" if name.endswith("_words") else text
        elif data_type == "BOOL":
            value = streams if name in _STREAM else name in _SWITCHED_ON  # Only a decoupled model may stream.
        else:
            value = output_length if name in OUTPUT_LENGTH else words if name in INPUT_LENGTH else 1
            value = float(value) if data_type.startswith("FP") else value  # perf_analyzer insists.
        count = math.prod(shape)
        content = _token_ids(text, count) if name in TOKEN_IDS else [value] * count
        request[spec.name] = {"content": content, "shape": shape}
    return request


def _token_ids(text: str, count: int) -> list[int]:
    """Each word stands for one id, so that ids are as fresh, or as shared, as the text."""
    ids = (100 + zlib.crc32(word.encode()) % 900 for word in itertools.cycle(text.split() or [""]))
    return list(itertools.islice(ids, count))
