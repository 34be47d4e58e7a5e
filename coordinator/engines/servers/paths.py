"""What a path under `tune` means to an engine that is a program: one of its flags, or a variable."""

import json
import re

from tritune.common.settings import UNSET, Change, Choice, Target
from tritune.common.trial import Server
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.engines.paths import SettingPath, Variable, label_of, typed
from tritune.coordinator.engines.servers import command_line
from tritune.coordinator.engines.servers.programs import Program

_OURS = ("port", "host")


class ProgramPaths:
    def __init__(self, program: Program, server: Server) -> None:
        self._program, self._server = program, server

    def resolve(self, path: str, node: Node) -> SettingPath:
        kind, colon, rest = (part.strip() for part in path.partition(":"))
        if colon and kind == "env":
            return Variable(rest, node, self._server)
        if colon and kind == "flag":
            return ProgramFlag(rest, node, self._program, self._server)
        name = (rest if colon else path).lstrip("-").removeprefix("flag.")
        raise node.error(f"unknown path '{path}': an engine has `flag:` and `env:` paths. Did you mean 'flag:{name}'?")

    def join(self, path: str, node: Node) -> dict[str, Node] | None:
        items = node.mapping("a section")
        is_nested = path in ("env", "flag") and not any(isinstance(child.value, dict) for child in items.values())
        return {f"{path}:{name}": child for name, child in items.items()} if is_nested else None


class ProgramFlag(SettingPath):
    """`flag:NAME`. Only the program knows its flags, so a wrong one shows when it starts."""

    def __init__(self, written: str, node: Node, program: Program, server: Server) -> None:
        if not re.fullmatch(r"-{0,2}[A-Za-z][\w.-]*", written, re.ASCII):
            raise node.error(f"'{written}' cannot name a flag. Write `flag:NAME: [1, 2]`.")
        name = program.name_of(written)
        if name in _OURS:
            raise node.error(f"an agent sets the {name}, so it cannot be tuned. Remove it.")
        # The flags of someone's own program are passed on as they are written.
        self._flag = f"--{name}" if program.words else written if written.startswith("-") else f"--{written}"
        self._value = command_line.values_in(program, server.command).get(name, program.defaults.get(name))
        self._negates = program.negates

    def current(self) -> Choice:
        if self._value is None:
            return Choice(UNSET, None, (Change(Target.FLAG, (self._flag,), None),))
        return self.read(
            Node(self._value, "", is_quoted=self._value in ("true", "false")) if self._value else Node("true", "")
        )

    def is_current(self, choice: Choice) -> bool:
        is_left_out = choice.value is False and self._value is None and not self._negates
        return is_left_out or super().is_current(choice)

    def read(self, node: Node) -> Choice:
        """`true` and `false` turn a switch on and off. A section becomes JSON, as vLLM's configs take."""
        value = typed(node, as_typed=True)
        if isinstance(node.value, dict | list):
            return Choice(label_of(value), value, (Change(Target.FLAG, (self._flag,), json.dumps(value)),))
        word = value if value is None or isinstance(value, bool) else node.text("one value")
        label = UNSET if value is None else str(node.value)
        return Choice(
            label, typed(node) if isinstance(value, str) else value, (Change(Target.FLAG, (self._flag,), word),)
        )
