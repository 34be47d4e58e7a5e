"""Writes the input data for a streaming model, going by the input names that the usual LLM backends have."""

import json
import math
import random
from pathlib import Path
from typing import Any

from tritune.common import model_config
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Prompts

_TEXT = ("text_input", "prompt", "prompts", "text", "input_text", "query")
_TOKEN_IDS = ("input_ids", "token_ids", "input_tokens")
_INPUT_LENGTH = ("input_lengths", "input_length")
_OUTPUT_LENGTH = (
    "max_tokens",
    "max_new_tokens",
    "request_output_len",
    "output_len",
    "output_length",
    "min_length",
)
_SWITCHED_ON = ("stream", "streaming", "exclude_input_in_output")
# Short and common, so that each is one token in the usual vocabularies.
_WORDS = "the of and to in is it for on as with at by from this that we can time day way work new good high".split()  # noqa: SIM905


def write_input_data(
    config: ModelConfig, prompts: Prompts, shapes: dict[str, list[int]], inputs: Path, target: Path
) -> None:
    chance = random.Random(prompts.seed)
    if prompts.file:
        texts = json.loads((inputs / prompts.file).read_bytes())
    else:
        lengths = (
            max(1, round(chance.gauss(prompts.input_length, prompts.input_stddev))) for _ in range(prompts.count)
        )
        texts = [" ".join(chance.choices(_WORDS, k=length)) for length in lengths]
    requests = [_request(config, text, prompts.output_length, shapes, chance) for text in texts]
    target.write_text(json.dumps({"data": requests}))


def _request(
    config: ModelConfig, text: str, output_length: int, shapes: dict[str, list[int]], chance: random.Random
) -> dict[str, Any]:
    words = len(text.split())
    request = {}
    for spec in config.input:
        name, data_type = spec.name.lower(), model_config.type_name(spec.data_type)
        free_size = words if name in (*_TOKEN_IDS, "attention_mask") else 1
        shape = shapes.get(spec.name) or [size if size > 0 else free_size for size in spec.dims]
        value: Any
        if name == "sampling_parameters":
            value = json.dumps({"max_tokens": output_length, "ignore_eos": True})
        elif spec.optional and name not in (*_TEXT, *_TOKEN_IDS, *_INPUT_LENGTH, *_OUTPUT_LENGTH, *_SWITCHED_ON):
            continue
        elif data_type == "BYTES":
            value = "" if name.endswith("_words") else text
        elif data_type == "BOOL":
            value = name in _SWITCHED_ON
        else:
            value = output_length if name in _OUTPUT_LENGTH else words if name in _INPUT_LENGTH else 1
            value = float(value) if data_type.startswith("FP") else value  # perf_analyzer insists.
        count = math.prod(shape)
        content = [chance.randrange(100, 1000) for _ in range(count)] if name in _TOKEN_IDS else [value] * count
        request[spec.name] = {"content": content, "shape": shape}
    return request
