"""A model on an engine other than Triton, and the files that decide its results."""

import os
from collections.abc import Mapping
from pathlib import Path

from tritune.common.hardware import Hardware
from tritune.common.tree import sent_copy_of
from tritune.common.trial import ModelSetup, Server
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.servers.engine import ServerEngine
from tritune.coordinator.plan import files, named_files
from tritune.coordinator.plan.files import Beside, Source
from tritune.coordinator.plan.inputs import gather_prompts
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

    @property
    def models(self) -> dict[str, Options]:
        return self.entries

    def server(self, streams: bool = False) -> Server:
        return self.engine.server(self.lead)

    def default_configs(self) -> list[str]:
        return [""]

    def default_setups(self, hardware: Hardware) -> tuple[ModelSetup, ...]:
        return (ModelSetup(self.name, tree=self.trees.get(self.name, "") if self._sends_files else ""),)

    @property
    def _sends_files(self) -> bool:
        """The weights may be huge, and the coordinator's own agent reads them where they are."""
        return not self.options.has_own_agent

    def _hash_models(self) -> None:
        server, weights = self.server(), _weights_at(self.engine.local_model(self.lead))
        command, variables = self.engine.deciding_texts(self.lead)
        words = [word for place, word in enumerate(command) if place or "/" in word]  # Or it is on PATH.
        named = self._hash_named_files([*named_files.in_words(words), *variables.items()])
        # A folder that is served where it lies may get files of the server's own, which do not count.
        is_served_in_place = not self._sends_files and None in weights.values()
        tree = named.hash_of([("", server.model_path)]) if is_served_in_place else ""
        bundle = self.bundle if self._sends_files else files.Bundle()
        self.trees[self.name] = tree or (bundle.add_tree(weights) if weights else "")
        if self._sends_files and (configs := self._config_files()):
            self.beside = Beside(trees=(self.bundle.add_tree(configs),))

    def _config_files(self) -> dict[str, Source | None]:
        """Returns the engine's config files, by their places on an agent. They travel, so what we read is what runs."""
        names = self.engine.config_files(self.server(), self.lead.tune)
        return {sent_copy_of(name): Path(name) for name in names if os.path.isfile(name)}

    def _own_context(self, server: Server) -> list[object]:
        hub_name = "" if self.trees.get(self.name) else server.model_path
        command = self._named.steady(server.command) if self._named else server.command
        return [*self._log_digests(), server.engine, command, hub_name, self.named_hash or files.Bundle().add_tree({})]


def _weights_at(path: Path | None) -> dict[str, Source | None]:
    if path is None:
        return {}
    if path.is_dir():
        return {path.name: None, **dict(files.walk(path, f"{path.name}/"))}
    # A GGUF model may be split into files that are numbered, of which the first is named.
    stem, is_split, _ = path.name.partition("-00001-of-")
    return {
        one.name: one for one in path.parent.iterdir() if one == path or (is_split and one.name.startswith(f"{stem}-0"))
    }
