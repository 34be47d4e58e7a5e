"""A model on an engine other than Triton, and the files that decide its results."""

import os
from collections.abc import Mapping
from pathlib import Path

from tritune.common.digest import digest
from tritune.common.engines import CHAT
from tritune.common.hardware import Hardware
from tritune.common.tree import sent_copy_of
from tritune.common.trial import ModelSetup, Server
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.servers import weights
from tritune.coordinator.engines.servers.engine import ServerEngine
from tritune.coordinator.plan import files, named_files
from tritune.coordinator.plan.builds import Build, builds_of
from tritune.coordinator.plan.files import Beside, Source
from tritune.coordinator.plan.inputs import endpoint_for, gather_prompts
from tritune.coordinator.plan.named_files import Named, NamedFiles
from tritune.coordinator.plan.subject import Subject
from tritune.coordinator.traffic.request_log import RequestLog


class ServerSubject(Subject):
    engine: ServerEngine

    def __init__(
        self,
        engine: ServerEngine,
        options: Options,
        entries: dict[str, Options],
        logs: Mapping[str, RequestLog],
        warn: Warn,
    ) -> None:
        super().__init__(options, entries)
        self.engine = engine
        self.inputs = {self.name: gather_prompts(self.lead, "0", logs.get(self.name), warn)}
        self.endpoint = endpoint_for(self.lead, self.inputs[self.name])
        self.builds = builds_of(self.lead, self.endpoint)
        self.default_label = next(iter(self.builds))
        # By build, once the files are hashed: the hash of its weights, and of all that it names.
        self._weights: dict[str, str] = {}
        self.build_hashes: dict[str, str] = {}

    @property
    def models(self) -> dict[str, Options]:
        return self.entries

    def server(self, streams: bool = False) -> Server:
        return self.builds[self.default_label].server

    def other_servers(self) -> list[Server]:
        by_program: dict[object, Server] = {}
        for server in (build.server for build in self.builds.values()):
            by_program.setdefault((server.command[:1], server.traits.version_command), server)
        return list(by_program.values())[1:]

    def default_configs(self) -> list[str]:
        return [""]

    def default_setups(self, hardware: Hardware) -> tuple[ModelSetup, ...]:
        return self.setups_of(self.default_label)

    def setups_of(self, build: str) -> tuple[ModelSetup, ...]:
        return (ModelSetup(self.name, tree=self._weights.get(build, "") if self._sends_files else ""),)

    @property
    def _sends_files(self) -> bool:
        """The weights may be huge, and the coordinator's own agent reads them where they are."""
        return not self.options.has_own_agent

    def _hash_models(self) -> None:
        named = self._hash_named_files(_named_by(self.builds[self.default_label]))
        for label, build in self.builds.items():
            self._weights[label] = self._hash_weights(build, named)
            self.build_hashes[label] = digest(self._weights[label], named.hash_of(_named_by(build)))
        self.trees[self.name] = self._weights[self.default_label]
        if command := self.lead.quality_command:
            modules = [str(one) for word in command for one in named_files.imported_by(word)]
            hashed = named.hash_of(named_files.in_words([*command[1:], *modules]))
            self.evaluation_hash = digest(named.steady(command), hashed)
        if self._sends_files and (sent := self._files_to_send()):
            self.beside = Beside(trees=(self.bundle.add_tree(sent),))

    def _hash_weights(self, build: Build, named: NamedFiles) -> str:
        sources = _sources_at(build.local_model)
        # A folder that is served where it lies may get files of the server's own, which do not count.
        is_served_in_place = not self._sends_files and None in sources.values()
        tree = named.hash_of([("", build.server.model_path)]) if is_served_in_place else ""
        bundle = self.bundle if self._sends_files else files.Bundle()
        return tree or (bundle.add_tree(sources) if sources else "")

    def _files_to_send(self) -> dict[str, Source | None]:
        """Returns what commands name beside the weights, by its place on an agent. So what we read is what runs."""
        names = [word for word in self.lead.quality_command[1:] if os.path.isfile(word)]
        for build in self.builds.values():
            names += filter(os.path.isfile, build.engine.config_files(build.server, build.options.tune))
            names += filter(os.path.exists, [build.engine.draft_model(build.options)])
        return {
            f"{os.path.dirname(sent_copy_of(name))}/{path}": source
            for name in names
            for path, source in (_sources_at(Path(name)) | _modules_beside(name)).items()
        }

    def _own_context(self, server: Server) -> list[object]:
        hub_name = "" if self.trees.get(self.name) else server.model_path
        command = self._named.steady(server.command) if self._named else server.command
        named = self.named_hash or files.Bundle().add_tree({})
        # What earlier releases did not have goes in only where it is used, so that their sweeps keep their names.
        later = [self.endpoint, self.lead.think_time] if self.endpoint != CHAT or self.lead.think_time else []
        return [*self._log_digests(), server.engine, command, hub_name, named, *later]


def _named_by(build: Build) -> list[Named]:
    command, variables = build.engine.deciding_texts(build.options)
    words = [word for place, word in enumerate(command) if place or "/" in word]  # Or it is on PATH.
    changed = ((str(one.keys[0]).lstrip("-"), one.value) for one in build.changes if isinstance(one.value, str))
    return [*named_files.in_words(words), *variables.items(), *changed]


def _modules_beside(script: str) -> dict[str, Source | None]:
    return {
        os.path.relpath(one, os.path.dirname(os.path.abspath(script))): one for one in named_files.imported_by(script)
    }


def _sources_at(path: Path | None) -> dict[str, Source | None]:
    if path is None:
        return {}
    if path.is_dir():
        return {path.name: None, **dict(files.walk(path, f"{path.name}/"))}
    return {one.name: one for one in weights.parts_of(path)}
