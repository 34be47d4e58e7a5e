"""`model_config_parameters`: a list sweeps, and a field that is itself a list sweeps as a list of lists."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tritune.common.errors import suggest
from tritune.coordinator.config import kinds
from tritune.coordinator.config.kinds import Kind
from tritune.coordinator.config.nodes import Node, Warn

MOST_VARIANTS = 5_000
Changes = dict[str, Any]  # Part of a model config, in protobuf's JSON form.
NOT_SWEPT = ("name", "ensemble_scheduling")


def is_field(name: str) -> bool:
    """Returns whether config.pbtxt has a field of that name."""
    from tritune.common import model_config

    return name in model_config.parse().DESCRIPTOR.fields_by_name


def _read(node: Node, _: Warn) -> tuple[Changes, ...]:
    from tritune.common import model_config

    for name in NOT_SWEPT:
        if isinstance(node.value, dict) and name in node.value:
            raise node.value[name].error(f"'{name}' cannot be swept. Remove it.")
    return tuple(changes for changes in _messages(node, model_config.parse().DESCRIPTOR) if changes)


def _messages(node: Node, message: Any) -> list[Any]:
    if isinstance(node.value, list):
        return _either(node, [_messages(item, message) for item in node.value] or [[{}]])
    if isinstance(node.value, str) and kinds.truth(node.value):  # `dynamic_batching: true`
        return [{}]
    parts = node.mapping(f"a section with the fields of {message.name}")
    kinds.check_keys(parts, list(message.fields_by_name), "model config field")
    choices = [read_field(child, message.fields_by_name[name]) for name, child in parts.items()]
    return [dict(zip(parts, values, strict=True)) for values in _all(node, choices)]


def read_field(node: Node, field: Any) -> list[Any]:
    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        if isinstance(node.value, list):
            return _either(node, [read_field(item, field) for item in node.value])
        entries = node.mapping("a section of names")
        choices = [_one(child, field.message_type.fields_by_name["value"]) for child in entries.values()]
        return [dict(zip(entries, values, strict=True)) for values in _all(node, choices)]
    if not field.is_repeated:
        return _one(node, field)
    parts = kinds.items(node)
    if parts and all(isinstance(part.value, list) for part in parts):
        return _either(node, [read_field(part, field) for part in parts])
    return [list(values) for values in _all(node, [_one(part, field) for part in parts])]


def _one(node: Node, field: Any) -> list[Any]:
    if field.message_type is not None:
        if list(field.message_type.fields_by_name) == ["string_value"] and not _has_section(node):
            node = Node({"string_value": node}, node.where)
        return _messages(node, field.message_type)
    if node.value is None or node.value == []:
        raise node.unexpected(f"a value for '{field.name}'")
    if field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_INT64, field.CPPTYPE_UINT32, field.CPPTYPE_UINT64):
        may_be_negative = field.name in ("dims", "shape", "level")
        high = 2**31 - 1 if field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_UINT32) else 10**15
        return list(kinds.read_whole_numbers(node, -1 if may_be_negative else int(field.name == "count"), high))
    if isinstance(node.value, list):
        return _either(node, [_one(item, field) for item in node.value])
    if field.enum_type is not None:
        text, names = node.text("a name").strip().upper(), list(field.enum_type.values_by_name)
        if text not in names:
            raise node.error(f"'{node.value}' is no value of '{field.name}'. {suggest(text, names)}")
        return [text]
    if field.cpp_type == field.CPPTYPE_BOOL:
        return [kinds.read_switch(node)]
    return [node.text("text") if field.cpp_type == field.CPPTYPE_STRING else kinds.read_number(node)]


def _has_section(node: Node) -> bool:
    return any(isinstance(item.value, dict) for item in (node.value if isinstance(node.value, list) else [node]))


def _all(node: Node, choices: Sequence[list[Any]]) -> list[tuple[Any, ...]]:
    _check_count(node, math.prod(map(len, choices)))
    return list(itertools.product(*choices))


def _either(node: Node, choices: Sequence[list[Any]]) -> list[Any]:
    _check_count(node, sum(map(len, choices)))
    return list(itertools.chain(*choices))


def _check_count(node: Node, count: int) -> None:
    if count > MOST_VARIANTS:
        raise node.error(f"this gives more than the limit of {MOST_VARIANTS:,} configs. Shorten the lists.")


CONFIG_SWEEP = Kind("YAML", _read, {"type": ["object", "array", "null"]}, is_section=True)
