"""One real inference, with the data that perf_analyzer will send. It does not look at outputs; we do."""

import base64
import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from tritune.agent.failures import failed
from tritune.agent.triton_client import Tensor, TritonClient
from tritune.common import model_config, outcome
from tritune.common.input_data import first_request, given_shapes
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Flag, Load, flag_values


class Probe:
    def __init__(self, load: Load, config: ModelConfig, in_sequence: bool) -> None:
        self._load, self._in_sequence = load, in_sequence
        self._has_outputs = bool(config.output)
        try:
            self._tensors = _tensors(config, load.flags)
        except (ValueError, TypeError, KeyError, OverflowError, OSError) as error:
            message = f"The input data does not fit the inputs of '{load.model}': {error}."
            raise failed(outcome.BAD_LOAD, message, "Mend input-data or shape under perf_analyzer_flags.") from None

    async def run(self, client: TritonClient) -> float:
        """The seconds that it took."""
        options: dict[str, Any] = {"model_version": "".join(flag_values(self._load.flags, "model-version"))}
        if self._in_sequence:
            options |= {
                "sequence_id": random.randrange(2**30, 2**31),
                "sequence_start": True,
                "sequence_end": True,
            }
        started = time.monotonic()
        responses = await client.infer(self._load.model, self._tensors, self._load.prompts is not None, **options)
        sizes = [size for response in responses for size in response.values()]
        if self._has_outputs and (-1 in sizes or not any(sizes)):
            raise failed(
                outcome.BAD_OUTPUT,
                f"'{self._load.model}' answered with empty outputs, so its speed would mean nothing.",
                "A Python backend built for numpy 1 does this under numpy 2: install 'numpy<2' for it. If the "
                "model finds nothing in made-up input, give `input-data` under perf_analyzer_flags.",
            )
        return time.monotonic() - started


def _tensors(config: ModelConfig, flags: Sequence[Flag]) -> list[Tensor]:
    source = next(iter(flag_values(flags, "input-data")), "random")
    from_file = source not in ("random", "zero") and not Path(source).is_dir()
    given = first_request(json.loads(Path(source).read_bytes())) if from_file else {}
    shapes = given_shapes(flags)
    tensors = []
    for spec in config.input:
        data_type = model_config.type_name(spec.data_type)
        content = given.get(spec.name)
        shape = shapes.get(spec.name, [max(1, size) for size in spec.dims])
        if isinstance(content, dict):
            shape, content = content.get("shape", shape), content.get("content", content)
        if content is not None:
            data = _from_json(content, data_type)
        elif source in ("random", "zero"):
            data = _made_up(int(np.prod(shape)), data_type, source, flags)
        elif not from_file and (path := Path(source) / spec.name).exists():
            text = data_type == "BYTES"
            data = np.array(path.read_bytes().splitlines(), object) if text else _raw(path.read_bytes(), data_type)
        elif spec.optional:
            continue
        else:
            raise ValueError(f"it has no value for '{spec.name}'")
        batched = config.max_batch_size > 0
        tensors.append((spec.name, data_type, data.reshape([1, *shape] if batched else shape)))
    return tensors


def _from_json(content: Any, data_type: str) -> NDArray[Any]:
    if isinstance(content, dict):
        return _raw(base64.b64decode(content["b64"]), data_type)
    if data_type == "BYTES":
        return np.array([str(item).encode() for item in np.array(content, object).flat], object)
    return np.array(content, triton_to_np_dtype(data_type))


def _raw(data: bytes, data_type: str) -> NDArray[Any]:
    if data_type != "BYTES":
        return np.frombuffer(data, triton_to_np_dtype(data_type))
    has_lengths = len(data) >= 4 and int.from_bytes(data[:4], "little") <= len(data) - 4
    return np.array(deserialize_bytes_tensor(data) if has_lengths else [data], object)


def _made_up(size: int, data_type: str, source: str, flags: Sequence[Flag]) -> NDArray[Any]:
    if data_type == "BYTES":
        length = int(next(iter(flag_values(flags, "string-length")), 128))
        return np.array([next(iter(flag_values(flags, "string-data")), "a" * length).encode()] * size, object)
    values = np.random.default_rng(0).random(size) if source == "random" else np.zeros(size)
    return values.astype(triton_to_np_dtype(data_type))
