"""A build is an engine with its weights and its command. One sweep may compare several, each with its own settings."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tritune.common.settings import Change, Choice, Setting, Target
from tritune.common.trial import Server
from tritune.coordinator.config.nodes import Node, Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines import tune
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.engines.servers import command_line, weights
from tritune.coordinator.engines.servers.engine import ServerEngine
from tritune.coordinator.engines.servers.paths import ProgramPaths

AS_GIVEN = "as given"  # The label of the model's own section, where no alternative is the same.


@dataclass(frozen=True, eq=False)
class Build:
    options: Options
    changes: tuple[Change, ...] = ()  # The flags and variables that its alternative sets.

    @property
    def engine(self) -> ServerEngine:
        engine = ENGINES[self.options.engine]
        assert isinstance(engine, ServerEngine)
        return engine

    @property
    def server(self) -> Server:
        return self.engine.changed(self.engine.server(self.options), self.changes)

    @property
    def local_model(self) -> Path | None:
        return self.engine.local_model(self.options)

    @functools.cached_property
    def precision(self) -> str:
        flags = command_line.all_values(self.engine.program, self.server.command)
        return weights.precision_of(self.local_model, self.options.model_path, flags)


def builds_of(model: Options, endpoint: str) -> dict[str, Build]:
    """Returns a model's builds by their labels, the default first."""
    own = Build(dataclasses.replace(model, endpoint=endpoint))
    if model.builds is None:
        return {AS_GIVEN: own}
    found = {}
    for label, options in model.builds.options.items():
        build = Build(dataclasses.replace(options, endpoint=endpoint))
        written = model.builds.changes[label]
        section = Node({model.builds.name: Node({label: written}, written.where)}, written.where)
        (setting,) = tune.read_settings(section, ProgramPaths(build.engine.program, build.server))
        found[label] = Build(build.options, setting.choices[0].changes)
    same = (
        label for label, build in found.items() if (build.server, build.local_model) == (own.server, own.local_model)
    )
    default = model.builds.default or next(same, AS_GIVEN)
    return {default: found.get(default, own)} | found


def settings_of(builds: Mapping[str, Build], has_real_prompts: bool, warn: Warn) -> dict[str, Sequence[Setting]]:
    """Returns the settings of each build. A tuned flag that some of the engines are known to have is only theirs."""
    found = {
        label: build.engine.settings(
            dataclasses.replace(build.options, has_real_prompts=has_real_prompts), build.server, warn
        )
        for label, build in builds.items()
    }
    known = {
        label: {one.path for one in found[label] if build.engine.knows_flags_of(one)} for label, build in builds.items()
    }
    return {
        label: [
            one for one in own if one.path in known[label] or not any(one.path in paths for paths in known.values())
        ]
        for label, own in found.items()
    }


def joined(name: str, choices: Sequence[Choice], settings: Mapping[str, Sequence[Setting]]) -> list[Setting]:
    """Returns the setting that chooses the build, and after it the builds' own. Those that are alike become one."""
    owners: list[tuple[Setting, list[str]]] = []
    for label, own in settings.items():
        for setting in own:
            if (labels := next((labels for other, labels in owners if other == setting), None)) is None:
                owners.append((setting, labels := []))
            labels.append(label)
    paths = [setting.path for setting, _ in owners]
    merged = [
        replace(
            setting,
            path=setting.path if paths.count(setting.path) == 1 else f"{setting.path} ({labels[0]})",
            builds=() if len(labels) == len(settings) else tuple(labels),
        )
        for setting, labels in owners
    ]
    return [Setting(name, tuple(choices), choices[0]), *merged]


def own_variables(build: Build) -> dict[str, str]:
    return {str(one.keys[0]): one.value for one in build.changes if one.target == Target.ENVIRONMENT and one.value}
