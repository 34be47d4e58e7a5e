"""What a path under `tune` means to an engine that is a program: one of its flags, or a variable."""

import json
import re

from tritune.common.settings import UNSET, Change, Choice, Target
from tritune.common.trial import Server
from tritune.coordinator.config import builds
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.engines.paths import SettingPath, Variable, label_of, typed
from tritune.coordinator.engines.servers import command_line
from tritune.coordinator.engines.servers.program import Program, opposite_of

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
        if path in builds.KEYS:
            raise node.error(f"'{path}' is set by named alternatives, as in `build: {{small: {{{path}: ...}}, ...}}`.")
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
        is_short_form = written[0] == "-" != written[1] and name == written[1:]  # One whose long form we do not know.
        if program.words and not is_short_form:
            self._flag = program.flag_of(name)
        else:  # As are all flags of someone's own program, it is passed on as it is written.
            self._flag = written if written.startswith("-") else f"--{written}"
        values = command_line.all_values(program, server.command)
        section = name.partition(".")[0]
        if program.words and section != name and section in values:
            raise node.error(
                f"the engine would drop all that you give as --{section} in favour of this one key. Give those keys as "
                f"--{section}.KEY VALUE, or tune whole sections as `flag:{section}`."
            )
        self._program, self._value = program, values.get(name, program.defaults.get(name))
        self._is_turned_off = opposite_of(name) in values
        in_config = command_line.values_in_config(program, server.command)
        self._is_in_config = name in in_config
        if program.config_wins and (self._is_in_config or opposite_of(name) in in_config):
            raise node.error(f"the engine's config file may overrule {self._flag}. Take it out of there.")

    def current(self) -> Choice:
        if self._is_turned_off and not self._is_left_out(False):
            return self.read(Node("false", ""))
        if self._value is None:
            return Choice(UNSET, None, (Change(Target.FLAG, (self._flag,), None),))
        if not self._value:
            return self.read(Node("true", ""))
        is_switch = self._program.words_for(self._flag, True) == [self._flag]
        return self.read(Node(self._value, "", is_quoted=is_switch and self._value in ("true", "false")))

    def is_current(self, choice: Choice) -> bool:
        is_left_out = choice.value is False and self._value is None and self._is_left_out(False)
        return is_left_out or super().is_current(choice)

    def read(self, node: Node) -> Choice:
        """`true` and `false` turn a switch on and off. A section becomes JSON, as vLLM's configs take."""
        value = typed(node, as_typed=True)
        if isinstance(node.value, dict | list):
            return Choice(label_of(value), value, (Change(Target.FLAG, (self._flag,), json.dumps(value)),))
        word = value if value is None or isinstance(value, bool) else node.text("one value")
        if self._is_in_config and self._is_left_out(word):
            raise node.error(f"the engine's config file sets {self._flag}, which no flag undoes. Take it out of there.")
        label = UNSET if value is None else str(node.value)
        return Choice(
            label, typed(node) if isinstance(value, str) else value, (Change(Target.FLAG, (self._flag,), word),)
        )

    def _is_left_out(self, value: str | bool | None) -> bool:
        return not self._program.words_for(self._flag, value)
