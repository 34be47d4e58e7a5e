"""Reads a model's `tune` section into settings. The engine says what each path means."""

import itertools
import re
from collections.abc import Iterator
from typing import Protocol

from tritune.common.secrets import holds_secret
from tritune.common.settings import UNSET, Choice, Setting
from tritune.coordinator.config import kinds
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.engines.paths import SettingPath

MOST_SETTINGS = 40
MOST_CHOICES = 256
_RANGE = re.compile(r"\d+:\d+(:\d+)?", re.ASCII)
_RANGE_KEYS = {"start", "stop", "step"}


class Paths(Protocol):
    def resolve(self, path: str, node: Node) -> SettingPath:
        """Raises InputError for a path that is unknown, or that the launch mode cannot apply."""

    def join(self, path: str, node: Node) -> dict[str, Node] | None:
        """Where a section only spells paths by indentation, as `parameters:` does, returns its items by whole path."""


def read_settings(section: Node | None, paths: Paths) -> list[Setting]:
    items = list(_flattened(section.mapping("settings, each written `path: [values]`"), paths)) if section else []
    if section and len(items) > MOST_SETTINGS:
        raise section.error(f"tune has {len(items)} settings, and the limit is {MOST_SETTINGS}. Leave some out.")
    settings = [_group(path, node, paths) if _is_group(node) else _plain(path, node, paths) for path, node in items]
    for setting, (_, node) in zip(settings, items, strict=True):
        changes = (change for choice in (setting.default, *setting.choices) for change in choice.changes)
        if any(holds_secret(str(key), str(change.value)) for change in changes for key in change.keys):
            raise node.error("tuned values are stored and shown, so a secret cannot be one. Remove it.")
    for (first, _), (second, (_, node)) in itertools.combinations(zip(settings, items, strict=True), 2):
        if overlap(first, second):
            raise node.error(
                f"'{second.path}' changes what '{first.path}' changes. Keep one, or make one group of them."
            )
    return settings


def overlap(first: Setting, second: Setting) -> bool:
    ours, theirs = (
        {(one.target, one.file, one.keys): one for choice in setting.choices for one in choice.changes}.values()
        for setting in (first, second)
    )
    return any(one.overlaps(other) for one in ours for other in theirs)


def _flattened(items: dict[str, Node], paths: Paths) -> Iterator[tuple[str, Node]]:
    for path, node in items.items():
        joined = paths.join(path.strip(), node) if isinstance(node.value, dict) and node.value else None
        yield from [(path.strip(), node)] if joined is None else _flattened(joined, paths)


def _is_group(node: Node) -> bool:
    return isinstance(node.value, dict) and bool(node.value.keys() - _RANGE_KEYS)


def _plain(path: str, node: Node, paths: Paths) -> Setting:
    target = paths.resolve(path, node)
    choices = _distinct(path, node, [_read(target, value) for value in _values(path, node)])
    default = next((choice for choice in choices if target.is_current(choice)), target.current())
    if default not in choices and default.label in (choice.label for choice in choices):
        default = Choice(f"{default.label} (as it is)", default.value)
    return Setting(path, choices, default, target.role)


def _read(target: SettingPath, node: Node) -> Choice:
    if node.is_blank:
        raise node.error("a value is missing here. Write one, or write `null` to take the present one out.")
    return target.read(node)


def _values(path: str, node: Node) -> list[Node]:
    """Takes a list, a range, values with commas between them, or one value. Quotes make one value of anything."""
    if node.value in (None, [], {}):
        raise node.error(f"'{path}' has no values. List those to try, as in `{path}: [1, 2]`.")
    if isinstance(node.value, list):
        return node.value
    text = "" if node.is_quoted or isinstance(node.value, dict) else str(node.value)
    # Some flags take `GPU:bytes`, and others `backend,name=value`.
    is_range = _RANGE.fullmatch(text) and (text.count(":") == 2 or not path.startswith("flag:"))
    if isinstance(node.value, dict) or is_range:
        return [Node(str(number), node.where) for number in kinds.read_whole_numbers(node, low=0)]
    return kinds.items(node) if "," in text.strip(", ") and "=" not in text else [node]


def _group(name: str, node: Node, paths: Paths) -> Setting:
    choices, default = [], None
    for label, child in node.mapping("named alternatives").items():
        if isinstance(child.value, str | list):
            paths.resolve(f"{name}.{label}", child)  # Most likely it is a misspelt path, and then that is the error.
        section = child.mapping(f"the changes that make up '{label}', each written `path: value`")
        items = [(paths.resolve(path, value), value) for path, value in _flattened(section, paths)]
        parts = [(target, _read(target, value)) for target, value in items]
        choices.append(Choice(label, label, tuple(change for _, part in parts for change in part.changes)))
        if default is None and all(target.is_current(part) for target, part in parts):
            default = choices[-1]
    return Setting(name, _distinct(name, node, choices), default or Choice(UNSET, None))


def _distinct(path: str, node: Node, choices: list[Choice]) -> tuple[Choice, ...]:
    by_label = {choice.label: choice for choice in choices}
    if len(by_label) > MOST_CHOICES:
        raise node.error(f"'{path}' has {len(by_label):,} values, and the limit is {MOST_CHOICES}. Use larger steps.")
    return tuple(by_label.values())
