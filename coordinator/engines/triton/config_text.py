"""Edits the text of a config.pbtxt so that it gives another config, and keeps its comments and its order.

Protobuf's own parser drops both, so this one only finds where each field stands.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.common.model_config import MOST_CONFIG_MB, ModelConfig
from tritune.common.text import read_text

_TOKEN = re.compile(r"""#[^\n]*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")

_Tokens = deque[re.Match[str]]
_Edit = tuple[int, int, str]  # What takes the place of the text from a start to an end.


@dataclass
class _Value:
    start: int
    end: int
    fields: list["_Field"] | None = None  # Set for a message.


@dataclass
class _Field:
    """One mention of a field. In brackets it holds several values."""

    name: str
    start: int
    end: int = 0
    values: list[_Value] = field(default_factory=list)


def rewritten(source: Path | None, wanted: ModelConfig) -> str:
    """Returns the text of `wanted`: the user's own with the fewest edits, or else a plain rendering."""
    try:
        text = edited(read_text(source, MOST_CONFIG_MB).replace("\u00a0", " "), wanted) if source else ""
        if model_config.parse(text) == wanted:  # What is served matters more than how it looks.
            return text
    except (InputError, text_format.ParseError, LookupError):
        pass
    return model_config.render(wanted)


def edited(text: str, wanted: ModelConfig) -> str:
    text += "\n" * (not text.endswith("\n"))
    had = model_config.parse(text)
    tokens = deque(token for token in _TOKEN.finditer(text) if not token[0].startswith("#"))
    edits = list(_edits(text, _Value(0, len(text), _read_fields(tokens)), had, wanted, is_top=True))
    for start, end, new in sorted(edits, key=lambda edit: edit[:2])[::-1]:
        text = text[:start] + new + text[end:]
    return text


def _read_fields(tokens: _Tokens) -> list[_Field]:
    fields = []
    while tokens and tokens[0][0] not in ("}", ">"):
        name = tokens.popleft()
        fields.append(mention := _Field(name[0], name.start()))
        _take(tokens, ":")
        if _take(tokens, "["):
            while tokens[0][0] != "]":
                mention.values.append(_read_value(tokens))
                _take(tokens, ",")
            mention.end = tokens.popleft().end()
        else:
            mention.values.append(_read_value(tokens))
            mention.end = mention.values[0].end
        mention.end = _take(tokens, ",", ";") or mention.end
    return fields


def _read_value(tokens: _Tokens) -> _Value:
    first = last = tokens.popleft()
    if first[0] in ("{", "<"):
        fields = _read_fields(tokens)
        return _Value(first.start(), tokens.popleft().end(), fields)
    while first[0][0] in "\"'" and tokens and tokens[0][0][0] in "\"'":  # Neighbouring strings are one.
        last = tokens.popleft()
    return _Value(first.start(), last.end())


def _take(tokens: _Tokens, *marks: str) -> int:
    """Returns where the mark ends, or 0 if another token comes next."""
    return tokens.popleft().end() if tokens and tokens[0][0] in marks else 0


def _edits(text: str, message: _Value, had: Any, wanted: Any, is_top: bool = False) -> Iterator[_Edit]:
    added = []
    for descriptor in had.DESCRIPTOR.fields:
        name, new_lines = descriptor.name, _lines(wanted, descriptor)
        if _lines(had, descriptor) == new_lines:
            continue
        mentions = [one for one in message.fields or () if one.name == name]
        values = [value for mention in mentions for value in mention.values]
        old, new = getattr(had, name), getattr(wanted, name)
        if descriptor.message_type is not None and descriptor.message_type.GetOptions().map_entry:
            for mention in mentions:
                yield from _map_edits(text, mention, had, wanted)
            added += [_entry_line(wanted, name, key) for key in sorted(new) if key not in old]
        elif not mentions:
            added += new_lines
        elif descriptor.message_type is not None and descriptor.is_repeated and len(old) == len(new):
            for value, before, after in zip(values, old, new, strict=True):
                yield from _edits(text, value, before, after)
        elif descriptor.message_type is not None and not descriptor.is_repeated and new_lines and not values[1:]:
            yield from _edits(text, values[0], old, new)
        elif descriptor.message_type is None and not descriptor.is_repeated and new_lines:
            yield from ((value.start, value.end, new_lines[0].partition(": ")[2]) for value in values)
        else:
            for mention in mentions:
                replacement = new_lines if mention is mentions[0] else []
                yield _replacement(text, mention.start, mention.end, replacement)
    if added:
        yield _addition(text, message, added, is_top)


def _lines(message: Any, descriptor: Any) -> list[str]:
    """Renders one field of a message, with a line for each of its values that is a message."""
    if descriptor not in [one for one, _ in message.ListFields()]:
        return []
    value = getattr(message, descriptor.name)
    is_list = descriptor.is_repeated and descriptor.message_type and not descriptor.message_type.GetOptions().map_entry
    return [_line(type(message)(**{descriptor.name: one})) for one in ([[x] for x in value] if is_list else [value])]


def _line(message: Any) -> str:
    return text_format.MessageToString(message, as_utf8=True, as_one_line=True, use_short_repeated_primitives=True)


def _entry_line(message: Any, name: str, key: str) -> str:
    return _line(type(message)(**{name: {key: getattr(message, name)[key]}}))


def _map_edits(text: str, mention: _Field, had: Any, wanted: Any) -> Iterator[_Edit]:
    old, new = getattr(had, mention.name), getattr(wanted, mention.name)
    entry = old.GetEntryClass()
    keys = [text_format.Merge(text[one.start + 1 : one.end - 1], entry()).key for one in mention.values]
    if any(key not in new for key in keys):
        kept = [_entry_line(wanted, mention.name, key) for key in keys if key in new]
        yield _replacement(text, mention.start, mention.end, kept)
        return
    for key, value in zip(keys, mention.values, strict=True):
        yield from _edits(text, value, entry(key=key, value=old[key]), entry(key=key, value=new[key]))


def _replacement(text: str, start: int, end: int, lines: list[str]) -> _Edit:
    """The comments within what is replaced stay, above the new lines."""
    comments = [token[0] for token in _TOKEN.finditer(text, start, end) if token[0].startswith("#")]
    return start, end, f"\n{_indent_at(text, start)}".join([*comments, *(lines or [""])])


def _addition(text: str, message: _Value, lines: list[str], is_top: bool) -> _Edit:
    if is_top:
        return message.end, message.end, "".join(f"{line}\n" for line in lines)
    closer = message.end - 1
    line_start = text.rfind("\n", 0, closer) + 1
    if text[line_start:closer].strip():
        return closer, closer, " " * (text[closer - 1] != " ") + " ".join(lines) + " "
    indent = _indent_at(text, message.fields[-1].start) if message.fields else _indent_at(text, closer) + "  "
    return line_start, line_start, "".join(f"{indent}{line}\n" for line in lines)


def _indent_at(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip())]
