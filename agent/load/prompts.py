"""Writes the input data for a streaming model, going by the input names that the usual LLM backends have."""

import json
import math
import random
from pathlib import Path
from typing import Any

from tritune.agent.load import made_up, tensors
from tritune.common import model_config
from tritune.common.language import INPUT_LENGTH, OUTPUT_LENGTH, SAMPLING, TEXT, TOKEN_IDS, is_signal
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Prompts

_SWITCHED_ON = ("stream", "streaming", "exclude_input_in_output")
_KNOWN = (*TEXT, *TOKEN_IDS, *INPUT_LENGTH, *OUTPUT_LENGTH, *_SWITCHED_ON)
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
    request: dict[str, Any] = {}
    for spec in config.input:
        name, data_type = spec.name.lower(), model_config.type_name(spec.data_type)
        free_size = words if name in (*TOKEN_IDS, "attention_mask") else 1
        shape = shapes.get(spec.name) or [size if size > 0 else free_size for size in spec.dims]
        value: Any
        if name == SAMPLING:
            value = json.dumps({"max_tokens": output_length, "ignore_eos": True})
        elif spec.optional and name not in _KNOWN and spec.name not in shapes:
            continue
        elif is_signal(spec) or data_type in ("FP16", "BF16"):  # perf_analyzer takes half floats only as bytes.
            data = made_up.values(spec.name, data_type, math.prod(shape), ()).reshape(shape)
            request |= tensors.as_row([(spec.name, data_type, data)], is_batched=False)
            continue
        elif data_type == "BYTES":
            value = "" if name.endswith("_words") else text
        elif data_type == "BOOL":
            value = name in _SWITCHED_ON
        else:
            value = output_length if name in OUTPUT_LENGTH else words if name in INPUT_LENGTH else 1
            value = float(value) if data_type.startswith("FP") else value  # perf_analyzer insists.
        count = math.prod(shape)
        content = [chance.randrange(100, 1000) for _ in range(count)] if name in TOKEN_IDS else [value] * count
        request[spec.name] = {"content": content, "shape": shape}
    return request
