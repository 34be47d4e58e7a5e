"""The paths under `tune`. Each kind knows what the model has now, and which values it can take."""

import abc
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tritune.common.settings import UNSET, Change, Choice, Role, Target
from tritune.common.trial import Server
from tritune.coordinator.config.nodes import Node

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_LONGEST_NUMBER = 30  # Characters. Anything longer is an identifier.


class SettingPath(abc.ABC):
    role: Role | None = None

    @abc.abstractmethod
    def current(self) -> Choice:
        """Returns what the model has now."""

    @abc.abstractmethod
    def read(self, node: Node) -> Choice:
        """Returns the choice for one value. Raises InputError for a value of the wrong type."""

    def is_current(self, choice: Choice) -> bool:
        return bool(choice.changes == self.current().changes)


class Variable(SettingPath):
    """`env:NAME`, a variable in the server's environment."""

    def __init__(self, name: str, node: Node, server: Server) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise node.error(f"'{name}' cannot name a variable. Write `env:NAME: [1, 2]`.")
        if name == "CUDA_VISIBLE_DEVICES":
            raise node.error("each slot sets CUDA_VISIBLE_DEVICES to its own GPUs. Search gpu_counts instead.")
        self._name, self._server = name, server

    def current(self) -> Choice:
        return self.read(Node(self._server.environment.get(self._name), ""))

    def read(self, node: Node) -> Choice:
        text = None if node.value is None else node.text("a number or text")
        return text_choice(node, Change(Target.ENVIRONMENT, (self._name,), text))


def text_choice(node: Node, change: Change) -> Choice:
    """For a value that reaches the model as the very text that the user typed."""
    return Choice(UNSET if node.value is None else str(node.value), typed(node, as_typed=True), (change,))


def typed(node: Node, as_typed: bool = False) -> Any:
    """Returns the value in JSON's types. With `as_typed`, a number that would be spelt otherwise stays text."""
    if isinstance(node.value, dict):
        return {key: typed(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [typed(child) for child in node.value]
    if node.value is None or node.is_quoted:
        return node.value
    text = node.text("a value")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = as_number(text)
    return text if number is None or (as_typed and str(number) != text) else number


def as_number(text: str) -> int | float | None:
    if len(text) > _LONGEST_NUMBER or not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def label_of(value: Any) -> str:
    if value is None:
        return UNSET
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str).replace('"', "")


def split_keys(path: str) -> list[str]:
    """`a.b[0].c` and `a.b.0.c` both give a, b, 0 and c."""
    return re.sub(r"\[(\d+)\]", r".\1", path).split(".")


def put(document: Any, keys: tuple[str | int, ...], value: Any) -> None:
    """Sets a value within nested sections and lists, making those that are missing. None takes it out."""
    for key, following in zip(keys, (*keys[1:], None), strict=True):
        is_there = key < len(document) if isinstance(key, int) else key in document
        if value is None and (following is None or not is_there):
            if is_there:
                del document[key]
            return
        if isinstance(key, int) and not is_there:
            document.append(None)
        if following is None:
            document[key] = value
        elif not is_there or document[key] is None:
            document[key] = [] if isinstance(following, int) else {}
        document = document[key]


def changed_environment(environment: Mapping[str, str], changes: Sequence[Change]) -> dict[str, str]:
    changed = {str(one.keys[0]): one.value for one in changes if one.target == Target.ENVIRONMENT}
    return {name: value for name, value in {**environment, **changed}.items() if value is not None}
