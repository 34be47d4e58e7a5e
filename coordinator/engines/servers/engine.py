"""The `Engine` protocol for a program with flags. It has no config.pbtxt, and all its variants are overlays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from tritune.common import engines, model_config
from tritune.common.errors import InputError
from tritune.common.model_config import ModelConfig
from tritune.common.points import DEFAULT_KEY, ModelVariant
from tritune.common.settings import Change, Setting, Target
from tritune.common.trial import Server
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.engines import parallelism, tune
from tritune.coordinator.engines.engine import Launch, Model, Variants
from tritune.coordinator.engines.member import Member
from tritune.coordinator.engines.paths import changed_environment
from tritune.coordinator.engines.servers import command_line, llama_cpp
from tritune.coordinator.engines.servers.paths import ProgramPaths
from tritune.coordinator.engines.servers.programs import PROGRAMS, Program

USUAL_PORT = "8000"


class ProgramEngine:
    def __init__(self, name: str) -> None:
        self._name, self._program = name, PROGRAMS[name]

    def settings(self, model: Model, warn: Warn) -> Sequence[Setting]:
        """A flag that the user has set, in the command or its config file, or tuned is theirs. Others are searched."""
        program, paths = self._program, ProgramPaths(self._program, model.server)
        tuned = tune.read_settings(model.options.tune, paths)
        commands = _commands(program, model.server, tuned)
        unread = self._unread_config(commands)
        if unread and (model.server.local_folder or not unread.startswith("/")):
            raise InputError(
                f"'{model.name}' has --config {unread}, which is no file on this host. Check the path. If the file is "
                "within a container, use `engine: command`."
            )
        if unread:
            warn(
                f"Only the agents have {unread}, so it may set anything: '{model.name}' gets all the GPUs of its slot, "
                "only the flags under tune are searched, and an edit goes unnoticed. Copy it to this host."
            )
        automatic = []
        if not (unread or model.options.run_config_search_disable):
            section = self._automatic(model, commands, self._flags_of(tuned))
            automatic = [structs.replace(one, is_automatic=True) for one in tune.read_settings(section, paths)]
        theirs = {*command_line.values_in(program, model.server.command), *self._flags_of(tuned)}
        if self._name != engines.LLAMACPP or theirs & {"kv-unified", "no-kv-unified"}:
            return [*automatic, *tuned]
        return [llama_cpp.with_shared_context(one) for one in (*automatic, *tuned)]

    def variants(self, model: Model, settings: Sequence[Setting]) -> Variants:
        program, default = self._program, ModelVariant(1, 0, False, 0, f"{DEFAULT_KEY}-{self._name}")
        member = Member(model.name, default, overlays=tuple(settings), is_engine=True)
        commands = _commands(program, model.server, settings)
        filed = {command_line.config_of(program, one): command_line.values_in_config(program, one) for one in commands}

        def gpus_needed(variant: ModelVariant) -> int:
            command = command_line.changed(program, model.server.command, member.changes(variant))
            in_config = filed[command_line.config_of(program, command)]
            return parallelism.gpus_for(in_config | command_line.values_in(program, command))

        flags = [*command_line.values_in(program, model.server.command), *self._flags_of(settings)]
        if (program.takes_one_gpu or any(map(parallelism.is_parallelism, flags))) and not self._unread_config(commands):
            return Variants(replace(member, gpus_needed=gpus_needed), lambda _: model_config.parse())
        return Variants(member, lambda _: model_config.parse())

    def render(self, model: Model, base: ModelConfig, changes: Sequence[Change], server: Server) -> Launch:
        return Launch(base, self._changed(server, changes), {})

    def export(
        self, folder: Path | None, config_file: str, config: ModelConfig, changes: Sequence[Change]
    ) -> Mapping[str, bytes]:
        return {}

    def command(self, server: Server, changes: Sequence[Change], repository: str) -> tuple[dict[str, str], list[str]]:
        server = self._changed(server, changes)
        words = (word.replace(engines.PORT, USUAL_PORT) for word in server.command)
        return server.environment, [word.replace(engines.MODEL_PATH, server.model_path) for word in words]

    def suggest(self, model: Model) -> list[str]:
        return []

    def config_files(self, server: Server, section: Node | None) -> list[str]:
        """Returns each file that the default command or a value in the `tune` section gives as --config."""
        commands = _commands(self._program, server, tune.read_settings(section, ProgramPaths(self._program, server)))
        return [name for words in commands if (name := command_line.config_of(self._program, words))]

    def _automatic(self, model: Model, commands: Sequence[Sequence[str]], tuned: set[str]) -> Node:
        """Returns the usual flags that the user has left open, written as a `tune` section."""
        program = self._program
        theirs = tuned | {name for words in commands for name in command_line.all_values(program, words)}
        values = {k: v for k, v in command_line.all_values(program, model.server.command).items() if k not in tuned}
        space = {
            name: choices
            for name, choices in program.space.items()
            if name not in theirs
            and not (parallelism.is_parallelism(name) and any(map(parallelism.is_parallelism, theirs)))
        }
        # vLLM refuses more sequences than batched tokens.
        if "max-num-seqs" in space and (tokens := values.get("max-num-batched-tokens", "")).isdecimal():
            space["max-num-seqs"] = tuple(one for one in space["max-num-seqs"] if int(one) <= int(tokens))
        section: dict[str, Any] = {f"flag:{name}": list(choices) for name, choices in space.items() if choices}
        if self._name == engines.LLAMACPP and (ways := llama_cpp.attention(theirs, values)):
            section["attention"] = {label: {"flag": flags} for label, flags in ways.items()}
        return _as_node(section, self._name)

    def _unread_config(self, commands: Sequence[Sequence[str]]) -> str:
        """Returns a config file that is not on this host, if the commands name one."""
        names = (command_line.config_of(self._program, words) for words in commands)
        return next((name for name in names if name and not os.path.isfile(name)), "")

    def _changed(self, server: Server, changes: Sequence[Change]) -> Server:
        command = command_line.changed(self._program, server.command, changes)
        return structs.replace(server, command=command, environment=changed_environment(server.environment, changes))

    def _flags_of(self, settings: Sequence[Setting]) -> set[str]:
        changes = (change for setting in settings for choice in setting.choices for change in choice.changes)
        return {self._program.name_of(str(one.keys[0])) for one in changes if one.target == Target.FLAG}


def _commands(program: Program, server: Server, settings: Sequence[Setting]) -> list[tuple[str, ...]]:
    """Returns the default command, and one for each other config file that a setting gives it."""
    choices = (choice for setting in settings for choice in setting.choices)
    commands = [*(command_line.changed(program, server.command, one.changes) for one in choices), server.command]
    return list({command_line.config_of(program, words): words for words in commands}.values())


def _as_node(value: Any, where: str) -> Node:
    if isinstance(value, dict):
        return Node({key: _as_node(child, where) for key, child in value.items()}, where)
    return Node([_as_node(child, where) for child in value] if isinstance(value, list) else value, where)
