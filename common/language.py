"""The names by which language models' backends call their tensors, and what they tell of a model that streams."""

import re

from tritune.common import model_config
from tritune.common.model_config import ModelConfig

TEXT = ("text_input", "prompt", "prompts", "text", "input_text", "query")
TOKEN_IDS = ("input_ids", "token_ids", "input_tokens")
INPUT_LENGTH = ("input_lengths", "input_length")
OUTPUT_LENGTH = (
    "max_tokens",
    "max_new_tokens",
    "request_output_len",
    "output_len",
    "output_length",
    "min_length",
    "min_tokens",
    "sampling_param_max_tokens",
    "sampling_param_min_tokens",
)
INPUT_COUNT, OUTPUT_COUNT = "num_input_tokens", "num_output_tokens"  # The vLLM backend's own, given on request.
SAMPLING = "sampling_parameters"
TOKEN_OUTPUTS = ("output_ids", "token_ids", "output_token_ids", "tokens", "token", "text_output")
_WORDS = re.compile("text|token|word|transcript|caption")
_MEDIA = re.compile("audio|wav|pcm|sample|speech|frame|image|jpe?g|png|video")


def takes_prompt(config: ModelConfig) -> bool:
    """Text of an unusual name is a prompt only where no floats, such as a sound's, are the main input."""
    if any(spec.name.lower() in (*TEXT, *TOKEN_IDS) for spec in config.input):
        return True
    required = [spec for spec in config.input if not spec.optional]
    return any(_type(spec) == "BYTES" for spec in required) and not any(map(is_signal, required))


def takes_output_length(config: ModelConfig) -> bool:
    return any(spec.name.lower() in (*OUTPUT_LENGTH, SAMPLING) for spec in config.input)


def gives_tokens(config: ModelConfig) -> bool:
    """Bytes and integers may as well be a JPEG or a count, so their names and the input decide."""
    candidates = [spec.name.lower() for spec in config.output if _type(spec) in ("BYTES", "INT32", "INT64", "UINT32")]
    if any(name in TOKEN_OUTPUTS or _WORDS.search(name) for name in candidates):
        return True
    return takes_prompt(config) and not all(map(_MEDIA.search, candidates))


def is_engine(config: ModelConfig) -> bool:
    """Returns whether one instance is a whole vLLM or TensorRT-LLM, which batches by itself and takes its GPUs whole.

    Either may run as a Python model, which its inputs then give away.
    """
    inputs = {spec.name for spec in config.input}
    return config.backend in ("vllm", "tensorrtllm") or bool(
        inputs & {f"return_{OUTPUT_COUNT}", "sampling_param_max_tokens"}
    )


def is_signal(spec: ModelConfig) -> bool:
    """Returns whether an input holds samples or pixels, of which no prompt says how many there are."""
    is_sampled = _type(spec) in ("FP16", "BF16", "FP32", "FP64", "INT16", "INT8", "UINT8")
    return is_sampled and any(size != 1 for size in spec.dims)


def _type(spec: ModelConfig) -> str:
    return model_config.type_name(spec.data_type)
