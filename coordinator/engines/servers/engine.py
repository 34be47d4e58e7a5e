"""The `Engine` protocol for a program with flags. It has no config.pbtxt, and all its variants are overlays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from tritune.common import engines, model_config
from tritune.common.model_config import ModelConfig
from tritune.common.points import DEFAULT_KEY, ModelVariant
from tritune.common.settings import Change, Choice, Setting, Target
from tritune.common.trial import Server
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.engines import parallelism, tune
from tritune.coordinator.engines.engine import Launch, Model, Variants
from tritune.coordinator.engines.member import Member
from tritune.coordinator.engines.paths import changed_environment
from tritune.coordinator.engines.servers import command_line
from tritune.coordinator.engines.servers.paths import ProgramPaths
from tritune.coordinator.engines.servers.programs import PROGRAMS

USUAL_PORT = "8000"
_SMALLEST_CONTEXT, _CONTEXT_TO_SPARE = 1024, 1.5


class ProgramEngine:
    def __init__(self, name: str) -> None:
        self._name, self._program = name, PROGRAMS[name]

    def settings(self, model: Model, warn: Warn) -> Sequence[Setting]:
        """A flag that the user has set or tuned is theirs. The engine's other usual flags are searched unasked."""
        program, paths = self._program, ProgramPaths(self._program, model.server)
        tuned = tune.read_settings(model.options.tune, paths)
        taken = {*command_line.values_in(program, model.server.command), *self._flags_of(tuned)}
        space = {} if model.options.run_config_search_disable else program.space
        section = {
            f"flag:{name}": Node([Node(value, self._name) for value in values], self._name)
            for name, values in space.items()
            if name not in taken
            and not (parallelism.is_parallelism(name) and any(map(parallelism.is_parallelism, taken)))
        }
        automatic = [structs.replace(one, is_automatic=True) for one in tune.read_settings(Node(section, ""), paths)]
        if self._name != engines.LLAMACPP or "ctx-size" in taken:
            return [*automatic, *tuned]
        return [_with_context(one, model.longest_request) for one in (*automatic, *tuned)]

    def variants(self, model: Model, settings: Sequence[Setting]) -> Variants:
        default = ModelVariant(1, 0, False, 0, f"{DEFAULT_KEY}-{self._name}")
        member = Member(model.name, default, overlays=tuple(settings), is_engine=True)

        def gpus_needed(variant: ModelVariant) -> int:
            command = command_line.changed(self._program, model.server.command, member.changes(variant))
            return parallelism.gpus_for(command_line.values_in(self._program, command))

        flags = [*command_line.values_in(self._program, model.server.command), *self._flags_of(settings)]
        counts_gpus = self._program.takes_one_gpu or any(map(parallelism.is_parallelism, flags))
        return Variants(
            replace(member, gpus_needed=gpus_needed) if counts_gpus else member, lambda _: model_config.parse()
        )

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

    def _changed(self, server: Server, changes: Sequence[Change]) -> Server:
        command = command_line.changed(self._program, server.command, changes)
        return structs.replace(server, command=command, environment=changed_environment(server.environment, changes))

    def _flags_of(self, settings: Sequence[Setting]) -> set[str]:
        changes = (change for setting in settings for choice in setting.choices for change in choice.changes)
        return {self._program.name_of(str(one.keys[0])) for one in changes if one.target == Target.FLAG}


def _with_context(setting: Setting, longest_request: int) -> Setting:
    """llama.cpp divides its context among its slots, so a number of slots brings the context that the requests need."""
    each = max(_SMALLEST_CONTEXT, 1 << round(_CONTEXT_TO_SPARE * longest_request).bit_length())

    def with_context(choice: Choice) -> Choice:
        slots = [one.value for one in choice.changes if one.keys == ("--parallel",) and str(one.value).isdecimal()]
        context = [Change(Target.FLAG, ("--ctx-size",), str(each * int(count))) for count in slots]
        return choice if choice == setting.default else structs.replace(choice, changes=(*choice.changes, *context))

    return structs.replace(setting, choices=tuple(map(with_context, setting.choices)))
