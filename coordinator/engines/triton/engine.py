"""Triton's side of the `Engine` protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tritune.common.errors import InputError
from tritune.common.model_config import CONFIG_FILE, ModelConfig
from tritune.common.settings import Change, Setting, Target
from tritune.common.trial import Server
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.engines import tune
from tritune.coordinator.engines.engine import Launch, Model, Variants
from tritune.coordinator.engines.model_files import edited_files
from tritune.coordinator.engines.paths import split_keys
from tritune.coordinator.engines.triton import automatic, config_text, editing, suggestions, variants, whole_engines
from tritune.coordinator.engines.triton.configs import flatten_plain
from tritune.coordinator.engines.triton.paths import TritonPaths, changed_server


class TritonEngine:
    def settings(self, model: Model, warn: Warn) -> Sequence[Setting]:
        tuned = tune.read_settings(model.options.tune, TritonPaths(model, warn))
        _refuse_written_twice(model, tuned)
        if whole_engines.is_whole_engine(model):
            return [*whole_engines.automatic_settings(model, TritonPaths(model, lambda _: None), tuned), *tuned]
        return [*automatic.automatic_settings(model), *tuned]

    def variants(self, model: Model, settings: Sequence[Setting]) -> Variants:
        found = variants.variants_of(model, settings)
        if whole_engines.is_whole_engine(model):
            needed = None if model.options.gpu_counts else whole_engines.gpus_needed(model, found.member)
            found.member = replace(found.member, is_engine=True, gpus_needed=needed)
        return found

    def render(self, model: Model, base: ModelConfig, changes: Sequence[Change], server: Server) -> Launch:
        # A base variant has its instances and batching already, fitted to the model and to cpu_only.
        further = [change for change in changes if change.keys[0] not in variants.BATCHING_FIELDS]
        files = edited_files(model.folder, changes) if model.folder else {}
        return Launch(editing.with_changes(base, further), changed_server(server, changes), files)

    def export(
        self, folder: Path | None, config_file: str, config: ModelConfig, changes: Sequence[Change]
    ) -> Mapping[str, bytes]:
        files = edited_files(folder, changes) if folder else {}
        text = config_text.rewritten(folder / config_file if folder else None, config).encode()
        # The winner is then served with `model-config-name`, and without it.
        return files | dict.fromkeys((CONFIG_FILE, config_file), text)

    def command(self, server: Server, changes: Sequence[Change], repository: str) -> tuple[dict[str, str], list[str]]:
        server = changed_server(server, changes)
        flags = [f"--{flag.name}={flag.value}" if flag.value else f"--{flag.name}" for flag in server.flags]
        return server.environment, ["tritonserver", f"--model-repository={repository}", *flags]

    def suggest(self, model: Model) -> list[str]:
        return [] if whole_engines.is_whole_engine(model) else suggestions.suggest(model)


def _refuse_written_twice(model: Model, settings: Sequence[Setting]) -> None:
    paths = {path for changes in model.options.model_config_parameters for path, _ in flatten_plain(changes, "")}
    written = [tuple(int(key) if key.isdecimal() else key for key in split_keys(path)) for path in paths]
    for setting in settings if written else ():
        changes = (change for choice in setting.choices for change in choice.changes)
        if any(change.overlaps(Change(Target.CONFIG, keys, None)) for change in changes for keys in written):
            raise InputError(
                f"{model.options.given['tune']}: '{setting.path}' changes what model_config_parameters changes too. "
                "Keep it in one of the two."
            )
