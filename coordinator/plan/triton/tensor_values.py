"""One tensor of an input file, from any form that people write it in to its shape and its raw bytes."""

import base64
import binascii
import json
import math
import struct
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NUMPY_TYPES = {"BOOL": "?", "FP16": "<f2", "BF16": "<f4", "FP32": "<f4", "FP64": "<f8"}
_NUMPY_TYPES |= {
    f"{sign}INT{8 * size}": f"<{kind}{size}" for sign, kind in (("", "i"), ("U", "u")) for size in (1, 2, 4, 8)
}
_LENGTH = struct.Struct("<I")  # It stands before each element of a BYTES tensor.
_FORMS = 'Write a list of values, {"content": [...], "shape": [...]} or {"b64": "..."}'
_EXACT_IN_A_FLOAT = 2**53


class Misfit(ValueError):
    """The values do not suit the tensor. The message says why, and how to mend it."""


def encode(
    value: Any, data_type: str, dims: Sequence[int], usual_shape: Sequence[int] | None
) -> tuple[list[int], bytes]:
    """Returns the shape and the bytes. `usual_shape` is that of the `shape` flag, for values that bring none."""
    written = None
    if isinstance(value, dict):
        written = _written_shape(value["shape"]) if "shape" in value else None
        value = value.get("content", value)
    nesting: list[int] = []
    if isinstance(value, dict):
        raw, count = _from_base64(value, data_type)
    else:
        items, nesting = _flattened(value)
        raw, count = _texts(items) if data_type == "BYTES" else _numbers(items, data_type), len(items)
    shape = _shape(count, dims, written, nesting, usual_shape)
    if math.prod(shape) != count:
        raise Misfit(f"it has {count:,} values, and its shape {shape} takes {math.prod(shape):,}. Mend one of the two")
    return shape, raw


def _written_shape(shape: Any) -> list[int]:
    try:
        sizes = np.frombuffer(_numbers(_flattened(shape)[0], "UINT32"), "<u4")
    except Misfit:
        raise Misfit(f"its shape is {_show(shape)}. Give a list of sizes, with none of them -1") from None
    return list(map(int, sizes))


def _shape(
    count: int, dims: Sequence[int], written: list[int] | None, nesting: list[int], usual: Sequence[int] | None
) -> list[int]:
    if written is not None:
        if (shape := _fitted(written, dims)) is None:
            raise Misfit(f"its shape {written} does not fit the model's dims {list(dims)}. Give it without the batch")
        return shape
    if nesting[1:]:
        if (shape := _fitted(nesting, dims)) is not None:
            return shape
        if sum(size != 1 for size in nesting) > 1:
            raise Misfit(
                f"its lists nest as {nesting}, and the model's dims are {list(dims)}. Give one request in each row"
            )
    if usual is not None or -1 not in dims:
        return list(usual or dims)
    if count == 1:
        return [max(1, size) for size in dims]
    if list(dims).count(-1) > 1:
        raise Misfit(f"a flat list could be many shapes of the dims {list(dims)}. Nest the lists, or give its shape")
    return [size if size > 0 else max(count // -math.prod(dims), int(count > 0)) for size in dims]


def _fitted(shape: list[int], dims: Sequence[int]) -> list[int] | None:
    """Takes off a batch of one, as requests that were copied from a client have it."""
    shape = shape[1:] if len(shape) == len(dims) + 1 and shape[0] == 1 else shape
    fits = len(shape) == len(dims) and all(dim in (-1, size) for dim, size in zip(dims, shape, strict=True))
    return shape if fits else None


def _flattened(value: Any) -> tuple[list[Any], list[int]]:
    items, nesting = [value], []
    while items and isinstance(items[0], list):
        if not all(isinstance(item, list) and len(item) == len(items[0]) for item in items):
            raise Misfit("its inner lists differ in length. Pad them to one length")
        nesting.append(len(items[0]))
        items = [inner for item in items for inner in item]
    return items, nesting


def _texts(items: list[Any]) -> bytes:
    return b"".join(_LENGTH.pack(len(text)) + text for text in map(_text, items))


def _text(item: Any) -> bytes:
    if isinstance(item, dict) and list(item) == ["b64"]:
        return _decoded(item)
    if not isinstance(item, str | int | float):
        raise Misfit(f"it holds {_show(item)} where text belongs. Write a string in quotes")
    try:
        return (item if isinstance(item, str) else json.dumps(item)).encode()
    except UnicodeError:
        raise Misfit("it holds half of a character, which is not text. Remove it") from None


def _numbers(items: list[Any], data_type: str) -> bytes:
    if data_type not in _NUMPY_TYPES:
        raise Misfit(f"its type {data_type} cannot be written as numbers. Give its raw bytes as b64")
    wanted = np.dtype(_NUMPY_TYPES[data_type])
    values = _array(items, is_whole=wanted.kind != "f")
    if wanted.kind == "f":
        with np.errstate(over="ignore"):
            typed = values.astype(wanted)
        is_wrong = np.isinf(typed) & np.isfinite(values)
    else:
        low, high = (0, 1) if wanted.kind == "b" else (int(np.iinfo(wanted).min), int(np.iinfo(wanted).max))
        is_wrong = (values < low) | (values > high)
        typed = np.where(is_wrong, 0, values).astype(wanted)
    if is_wrong.any():
        raise Misfit(f"{_show(items[int(is_wrong.argmax())])} is beyond the range of {data_type}. Mend that value")
    if data_type == "BF16":  # The upper half of a float32, rounded to the nearest.
        bits = typed.view("<u4").astype(np.uint64)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").tobytes()
    return typed.tobytes()


def _array(items: list[Any], is_whole: bool) -> NDArray[Any]:
    if set(map(type, items)) <= ({int} if is_whole else {float}):
        values = np.array(items)
        if not is_whole or values.dtype.kind == "i":
            return values
    if is_whole:
        return np.array([_whole_number(item) for item in items], object)
    return np.array([float(_number(item)) for item in items])


def _whole_number(item: Any) -> int:
    number = _number(item)
    if not number.is_finite() or number != number.to_integral_value():
        raise Misfit(f"{_show(item)} is no whole number, and the model takes only those. Round it")
    if isinstance(item, float) and abs(item) > _EXACT_IN_A_FLOAT:
        raise Misfit(f"{_show(item)} has lost its last digits. Write it as a whole number")
    return int(max(Decimal(-(2**65)), min(number, Decimal(2**65))))  # Past any type's range.


def _number(item: Any) -> Decimal:
    if isinstance(item, str) and item.strip().lower() in ("true", "false"):
        return Decimal(item.strip().lower() == "true")
    try:
        if isinstance(item, str | int | float) and not (number := Decimal(item)).is_snan():
            return number
    except InvalidOperation:
        pass
    raise Misfit(f"{_show(item)} is not a number. Write numbers as in 1234.5")


def _from_base64(value: dict[str, Any], data_type: str) -> tuple[bytes, int]:
    if "b64" not in value:
        raise Misfit(f"it has the keys {_show(list(value))}. {_FORMS}")
    raw = _decoded(value)
    if data_type == "BYTES":
        count = _count_texts(raw)  # Without the lengths it is one element, such as a JPEG.
        return (raw, count) if count else (_LENGTH.pack(len(raw)) + raw, 1)
    size = 2 if data_type == "BF16" else np.dtype(_NUMPY_TYPES.get(data_type, "u1")).itemsize
    if len(raw) % size:
        raise Misfit(f"its {len(raw):,} bytes are no whole number of {data_type} values. Check their type")
    return raw, len(raw) // size


def _decoded(value: dict[str, Any]) -> bytes:
    try:
        return base64.b64decode("".join(value["b64"].split()), validate=True)
    except (AttributeError, binascii.Error, ValueError):
        raise Misfit("its b64 is not Base64 text. Encode the raw bytes again") from None


def _count_texts(raw: bytes) -> int:
    """Returns the number of elements, or 0 if the bytes are not elements with their lengths before them."""
    count = position = 0
    while position + _LENGTH.size <= len(raw):
        count, position = count + 1, position + _LENGTH.size + _LENGTH.unpack_from(raw, position)[0]
    return count if position == len(raw) else 0


def _show(item: Any) -> str:
    text = json.dumps(item, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."
