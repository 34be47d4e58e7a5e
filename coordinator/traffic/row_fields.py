"""The values in a row of a log or a prompts file, at any depth, each with the keys that lead to it."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tritune.common import json_tokens
from tritune.common.errors import InputError

Key = tuple[str, ...]  # A place in a list is one step, as in ("choices", "0", "text").

# What these hold is the user's own content, whose keys may be named anything.
_TAKEN_WHOLE = ("messages", "tools", "functions", "responseformat", "guidedjson", "jsonschema", "structuredoutputs")
_NEVER_JSON = ("prompt", "text", "textinput", "content")  # A prompt may well be a piece of JSON.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOG_LINES = ("message", "msg", "log", "line", "textpayload", "raw")  # These hold a line that a program wrote.
# Of the pairs in such a line, only those that may tell of the work are taken.
_WORK_NAME = re.compile("tok|prompt|messages|input|output|usage|requests|requestid|count|batch|sample|^(?:n|[io]sl)$")
_PAIR = re.compile(r"""(?<![\w.?&/-])([A-Za-z][\w.-]{0,80})(?:=|: |["']: ?)(?=\S)""")
_PLAIN_VALUE = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|(\w(?:[\w.-]|,(?=\d{3}\b))*)""", re.DOTALL)
_MOST_PAIRS = 200
_MOST_FIELDS, _MOST_LISTED = 20_000, 12


class Field(NamedTuple):
    key: Key
    value: Any
    has_parts: bool  # They follow as fields of their own.
    json_text: str = ""  # The text that the value was read from, if it was JSON within a string.

    @property
    def path(self) -> str:
        """Returns the key as users write it."""
        return ".".join(self.key)

    @property
    def steps(self) -> tuple[str, ...]:
        """Returns the plain names on the way to it. A flat `usage.input_tokens` has the steps of a nested one."""
        return _steps(self.key)

    @property
    def name(self) -> str:
        return self.steps[-1]

    def is_named(self, path: str) -> bool:
        return plain_key(self.path) == plain_key(path)

    def is_within(self, other: "Field") -> bool:
        return self.key[: len(other.key)] == other.key


Row = list[Field]


@functools.lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """Returns one form for `Output Tokens`, `output_tokens` and `outputTokens`."""
    return re.sub(r"[\W_]", "", key.lower())


@functools.lru_cache(maxsize=4096)
def words_of(key: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(key))


def fields_of(record: dict[str, Any], where: str) -> Row:
    """Returns every value in a record. Text that holds JSON, as a logged body may, is opened too."""
    try:
        row = list(itertools.islice(_walk(record, ()), _MOST_FIELDS + 1))
    except json_tokens.TooDeep as error:
        raise InputError(f"{where}: {error}. Mend or remove it.") from None
    if len(row) > _MOST_FIELDS:
        raise InputError(f"{where}: it has more than the limit of {_MOST_FIELDS:,} keys. Give each request a row.")
    return row


def is_from_a_line(field: Field) -> bool:
    """Returns whether a field is one of those that a line of text gave."""
    return any(step in _LOG_LINES for step in field.steps[:-1])


def with_pairs(row: Row, where: str) -> Row:
    """Returns a log's row, and the `key=value` and `key: value` pairs in its lines of text, as in `message.key`."""
    lines = (one for one in row if one.name in _LOG_LINES and isinstance(one.value, str))
    return row + [
        pair._replace(key=(*line.key, *pair.key)) for line in lines for pair in fields_of(_pairs(line.value), where)
    ]


def without(row: Row, removed: Iterable[Field]) -> Row:
    """Returns the fields that are neither one of those nor a part of one."""
    keys = {one.key for one in removed}
    sizes = {len(key) for key in keys}
    return [one for one in row if not any(one.key[:size] in keys for size in sizes)]


def listed(paths: Iterable[str]) -> str:
    names = [path[:80] for path in dict.fromkeys(paths)]
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")


def to_ignore(*paths: str) -> str:
    """Returns the option that has a log read without those keys."""
    return f"`traffic_columns: {{ignore: {json.dumps(paths, ensure_ascii=False)}}}`"


@functools.lru_cache(maxsize=4096)
def _steps(key: Key) -> tuple[str, ...]:
    steps = tuple(plain_key(step) for step in ".".join(key).split(".") if not step.isdigit())
    return steps or ("",)


def _walk(container: Any, key: Key) -> Iterator[Field]:
    if len(key) > json_tokens.MOST_DEPTH:
        raise json_tokens.TooDeep
    for step, written in _entries(container):
        name = _steps((step,))[-1]
        value = written if name in _NEVER_JSON else _opened(written)
        is_nested = isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict))
        has_parts = bool(is_nested) and name not in _TAKEN_WHOLE
        yield Field((*key, step), value, has_parts, "" if value is written else written)
        if has_parts:
            yield from _walk(value, (*key, step))


def _pairs(text: str) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    place = 0
    for _ in range(_MOST_PAIRS):
        if not (name := _PAIR.search(text, place)):
            break
        place = name.end()
        if _WORK_NAME.search(plain_key(name[1])):
            value, place = _value_at(text, place)
            pairs.setdefault(name[1], value)
    return pairs


def _value_at(text: str, place: int) -> tuple[Any, int]:
    """Returns the value that starts there, or None if it is cut off, and the place at which to read on."""
    if text[place] in "[{":
        try:
            return json.JSONDecoder().raw_decode(text, place)
        except (ValueError, RecursionError):
            return None, place
    if not (match := _PLAIN_VALUE.match(text, place)):
        return None, place
    quoted = match[1] or match[2] or ""
    return (match[3] or "").rstrip(".") or quoted.replace("\\n", "\n"), match.end()


def _entries(container: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(container, dict):
        yield from container.items()
        return
    for place, item in enumerate(container):
        if isinstance(item, dict) and item.keys() == {"key", "value"}:  # An attribute of OpenTelemetry's.
            value = item["value"]
            yield str(item["key"]), next(iter(value.values()), None) if isinstance(value, dict) else value
        else:
            yield str(place), item


def _opened(value: Any) -> Any:
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    try:
        return json_tokens.parse(value)
    except json_tokens.TooDeep:
        raise
    except ValueError:
        return value
