"""What a language model's files say of it: its precision, its size, and the memory that each token takes."""

import contextlib
import json
import re
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tritune.common.engines import CHAT, EMBEDDINGS, RERANK

_GGUF_VALUES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # By type, for `struct`.
_GGUF_TEXT, _GGUF_LIST = 8, 9
# By their numbers: the types of a tensor, and those of a whole file, which may mix several.
_GGUF_TENSORS = """F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS
IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4"""
_GGUF_FILES = """F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K
IQ2_XXS IQ2_XS Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M BF16 - - - TQ1_0 TQ2_0 MXFP4"""
_GGUF_RANK_POOLING = 4
_LONGEST_TEXT = 1 << 24
_IN_A_NAME = re.compile(
    r"(?<![a-z0-9])(i?q\d(?:_[a-z0-9]{1,3}){1,2}|b?f(?:p)?16|f(?:p)?32|(?:nv|mx)?fp[48]|int[48]|awq|gptq|w\da\d+)(?![a-z0-9])",
    re.IGNORECASE,
)
_WEIGHT_FILES = (r"model.*\.safetensors", r".*\.safetensors", r"pytorch_model.*\.bin")
_ENCODERS = re.compile(r"(bert|bertforMaskedLM|roberta|mpnet)(Model)?$", re.IGNORECASE)
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "half": "F16", "float32": "F32", "float": "F32"}


@dataclass(frozen=True)
class Weights:
    """Describes a model. What its files do not tell is empty or 0."""

    precision: str = ""
    size_bytes: int = 0
    context: int = 0  # In tokens.
    heads: int = 0
    cache_bytes_per_token: int = 0  # Of its keys and values, in half precision.
    endpoint: str = CHAT


def read(path: Path) -> Weights:
    """Returns what a GGUF file or a Hugging Face folder says. Whether it is whole is for the engine to find."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error):
        if path.is_dir():
            sizes = {one.name: one.stat().st_size for one in path.iterdir() if one.is_file()}
            return of_config(json.loads((path / "config.json").read_bytes()), sizes)
        with path.open("rb") as file:
            return _of_gguf(file, sum(one.stat().st_size for one in parts_of(path)))
    return Weights()


def parts_of(path: Path) -> list[Path]:
    """Returns a GGUF file with its further parts. A split model is named by the first of its numbered files."""
    stem, is_split, _ = path.name.partition("-00001-of-")
    return [one for one in path.parent.iterdir() if one == path or (is_split and one.name.startswith(f"{stem}-0"))]


def of_config(config: Mapping[str, Any], file_sizes: Mapping[str, int]) -> Weights:
    """Returns what a config.json says, with the sizes of the files beside it."""
    # A folder may have its weights in several of these forms. The first counts.
    forms = ([size for name, size in file_sizes.items() if re.fullmatch(form, name)] for form in _WEIGHT_FILES)
    text, method = {**config, **config.get("text_config", {})}, config.get("quantization_config") or {}

    def number(*names: str) -> int:
        """Of a list, which has one for each layer, this is the largest."""
        value = next(filter(None, map(text.get, names)), 0)
        return int(max(value) if isinstance(value, list) else value)

    heads = number("num_attention_heads", "n_head")
    width = number("head_dim") or number("hidden_size", "n_embd") // max(1, heads)
    each_layer = 2 * (number("num_key_value_heads") or heads) * width
    if rank := number("kv_lora_rank"):  # Latent attention keeps one short vector.
        each_layer = rank + number("qk_rope_head_dim")
    architecture = "".join(config.get("architectures") or ())
    is_encoder = "modules.json" in file_sizes or bool(_ENCODERS.search(architecture))
    return Weights(
        precision=_quantization(method) or _DTYPES.get(str(text.get("dtype") or text.get("torch_dtype")), ""),
        size_bytes=sum(next(filter(None, forms), [])),
        context=number("max_position_embeddings", "n_positions"),
        heads=heads,
        cache_bytes_per_token=2 * each_layer * number("num_hidden_layers", "n_layer"),
        endpoint=RERANK if "SequenceClassification" in architecture else EMBEDDINGS if is_encoder else CHAT,
    )


def _quantization(section: Mapping[str, Any]) -> str:
    """compressed-tensors is only a container, whose groups say what the weights are."""
    for group in (section.get("config_groups") or {}).values():
        if isinstance(group, dict) and (weights := group.get("weights")):
            return f"{'FP' if weights.get('type') == 'float' else 'INT'}{weights['num_bits']}"
    return str(section.get("quant_method", "")).upper()


def precision_of(local: Path | None, name: str, flags: Mapping[str, str]) -> str:
    """Returns the precision in which an engine with those flags runs a model, or nothing if that is not known."""
    if method := flags.get("quantization"):
        return method.upper()
    stored = read(local).precision if local else ""
    stored = stored or "".join(_IN_A_NAME.findall(Path(name).name)[-1:]).upper()
    return _DTYPES.get(flags.get("dtype", ""), stored) if stored in ("", *_DTYPES.values()) else stored


def _of_gguf(file: IO[bytes], size_bytes: int) -> Weights:
    """Reads the header alone. The `gguf` package takes seconds for it, as it makes an array of each token."""
    if file.read(4) != b"GGUF":
        raise ValueError
    _, tensors, keys = _numbers(file, "IQQ")
    facts = {_text(file): _value(file, *_numbers(file, "I")) for _ in range(keys)}
    kinds: Counter[int] = Counter()
    for _ in range(tensors):
        name, (rank,) = _text(file), _numbers(file, "I")
        kind = _numbers(file, f"{min(rank, 8)}QIQ")[-2]
        kinds[kind] += rank > 1 and name.startswith("blk.")
    own = {
        key.partition(".")[2]: value for key, value in facts.items() if key.startswith(facts["general.architecture"])
    }
    heads, pooling = own.get("attention.head_count") or 0, own.get("pooling_type")
    width = own.get("attention.key_length") or own.get("embedding_length", 0) // max(1, heads)
    return Weights(
        precision=_named(_GGUF_FILES, facts.get("general.file_type"))
        or _named(_GGUF_TENSORS, max(kinds, key=kinds.__getitem__, default=None)),
        size_bytes=size_bytes,
        context=own.get("context_length", 0),
        heads=heads,
        cache_bytes_per_token=4 * (own.get("attention.head_count_kv") or heads) * width * own.get("block_count", 0),
        endpoint=RERANK if pooling == _GGUF_RANK_POOLING else EMBEDDINGS if pooling else CHAT,
    )


def _named(names: str, number: int | None) -> str:
    return {place: name.strip("-") for place, name in enumerate(names.split())}.get(
        -1 if number is None else number, ""
    )


def _numbers(file: IO[bytes], form: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{form}", file.read(struct.calcsize(f"<{form}")))


def _text(file: IO[bytes]) -> str:
    (size,) = _numbers(file, "Q")
    if size > _LONGEST_TEXT:
        raise ValueError
    return file.read(size).decode(errors="replace")


def _value(file: IO[bytes], kind: int) -> Any:
    """Returns a value. Of a list, which has one for each layer or token, that is the largest."""
    if kind == _GGUF_LIST:
        inner, count = _numbers(file, "IQ")
        return max((_value(file, inner) for _ in range(count)), default=None)
    return _text(file) if kind == _GGUF_TEXT else _numbers(file, _GGUF_VALUES[kind])[0]
