"""YAML as a tree that remembers its lines. Scalars stay text until an option says what type they have."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tritune.common.errors import InputError

MOST_DEPTH = 40
# After aliases are expanded.
MOST_NODES = 200_000
MOST_TEXT_MB = 8
_NULL_TAG, _MERGE_TAG = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    where: str  # The file and line of its key, or the flag.
    is_quoted: bool = False
    is_blank: bool = False  # Nothing was written, not even `null`.

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def text(self, expected: str) -> str:
        if not isinstance(self.value, str):
            raise self.unexpected(expected)
        if "\0" in self.value or any("\ud800" <= letter <= "\udfff" for letter in self.value):
            raise self.error("this value holds a character that is not text. Remove it.")
        return self.value

    def mapping(self, expected: str) -> "dict[str, Node]":
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.unexpected(expected)
        return self.value

    def unexpected(self, expected: str) -> InputError:
        kinds = {list: "a list", dict: "a section", type(None): "nothing"}
        found = kinds.get(type(self.value)) or f"'{str(self.value)[:60]}'"
        return self.error(f"expected {expected}, but found {found}.")


def parse(text: str, source: str, warn: Warn, with_lines: bool = True) -> Node:
    import yaml

    def place(mark: Any) -> str:
        return f"{source}, line {mark.line + 1}" if with_lines and mark else source

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    text = _without_odd_spaces(text, source)
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, loader)):  # Composing recurses, so measure first.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH or count > 2 * MOST_NODES:
                raise _too_big(place(event.start_mark))
        documents = [root for root in yaml.compose_all(text, loader) if root.tag != _NULL_TAG]
    except yaml.MarkedYAMLError as error:
        began = f" ({error.context}, line {error.context_mark.line + 1})" if error.context_mark and with_lines else ""
        mend = "Check the indentation, quotes and brackets there."
        raise InputError(f"{place(error.problem_mark)}: broken YAML: {error.problem}{began}. {mend}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source}: this is not YAML text: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise InputError(f"{place(documents[1].start_mark)}: a second document starts here. Remove the '---' above.")
    remaining, remaining_bytes = MOST_NODES, MOST_TEXT_MB << 20

    def convert(raw: Any, where: str, depth: int) -> Node:
        nonlocal remaining, remaining_bytes
        own_texts = [key for key, _ in raw.value] if isinstance(raw, yaml.MappingNode) else [raw]
        remaining -= 1
        remaining_bytes -= sum(
            len(one.value.encode(errors="replace")) for one in own_texts if isinstance(one, yaml.ScalarNode)
        )
        if remaining < 0 or remaining_bytes < 0 or depth > MOST_DEPTH:
            raise _too_big(where)
        if isinstance(raw, yaml.ScalarNode):
            return Node(
                None if raw.tag == _NULL_TAG else raw.value,
                where,
                bool(raw.style),
                raw.tag == _NULL_TAG and not raw.value,
            )
        if isinstance(raw, yaml.SequenceNode):
            return Node([convert(item, place(item.start_mark), depth + 1) for item in raw.value], where)
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in raw.value:
            child = convert(value, place(key.start_mark), depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise child.error("a key must be plain text.")
            if key.tag == _MERGE_TAG:
                for part in child.value if isinstance(child.value, list) else [child]:
                    merged = part.mapping("a section to merge") | merged
                continue
            if key.value in own:
                earlier = own[key.value].where.rpartition(", ")[2]
                warn(f"{child.where}: '{key.value}' was already given at {earlier}. The last one counts.")
            own[Node(key.value, child.where).text("a key")] = child
        return Node(merged | own, where)

    return convert(documents[0], place(documents[0].start_mark), 0) if documents else Node(None, source)


def of_value(value: object, source: str, warn: Warn) -> Node:
    """Reads a Python value as the YAML that spells it, so that a program and a file mean the same."""
    import msgspec
    import yaml

    def plain(one: Any) -> object:
        if isinstance(one, os.PathLike):
            return os.fsdecode(one)
        if isinstance(one, range) and len(one) <= MOST_NODES:
            return list(one)
        if isinstance(one, Mapping):
            return dict(one)
        if hasattr(one, "tolist"):  # numpy's numbers and arrays.
            return one.tolist()
        raise InputError(f"{source}: {one!r:.60} is no option's value. Give text, numbers, paths, lists or dicts.")

    try:
        text = yaml.safe_dump(msgspec.to_builtins(value, enc_hook=plain), sort_keys=False)
    except RecursionError:
        raise _too_big(source) from None
    return parse(text, source, warn, with_lines=False)


def quoted(text: str) -> str:
    """Returns text as YAML, with quotes only where some reader needs them."""
    is_keyword = text.lower() in ("null", "true", "false", "yes", "no", "on", "off")
    is_plain = re.fullmatch(r"[A-Za-z_./][\w./-]*", text) and not is_keyword
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _too_big(where: str) -> InputError:
    return InputError(
        f"{where}: a config may nest {MOST_DEPTH} levels deep and hold {MOST_NODES:,} values and {MOST_TEXT_MB} MB of "
        "text, aliases expanded. Look for an alias that repeats itself, or split the sweep."
    )


def _without_odd_spaces(text: str, source: str) -> str:
    """Turns indenting tabs and pasted no-break spaces into spaces.

    It refuses a mix of tabs and spaces, which could mean anything.
    """
    lines = text.replace("\u00a0", " ").split("\n")
    indents = [line[: len(line) - len(line.lstrip(" \t"))] if line.strip()[:1] not in "#" else "" for line in lines]
    tabbed = [number for number, indent in enumerate(indents, 1) if "\t" in indent]
    if tabbed and any(indent.startswith(" ") for indent in indents):
        raise InputError(f"{source}, line {tabbed[0]}: a tab indents this line, and spaces others. Use spaces only.")
    bodies = (line.lstrip(" \t") for line in lines)
    return "\n".join(
        line[: len(line) - len(body)].replace("\t", "  ") + body for line, body in zip(lines, bodies, strict=True)
    )
