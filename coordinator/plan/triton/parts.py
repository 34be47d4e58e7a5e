"""Finds the models that make up a subject, each with its config and its options."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tritune.common import completion, model_config
from tritune.common.engines import CONFIG_FILE
from tritune.common.errors import InputError
from tritune.common.model_config import ModelConfig
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.output_paths import is_model
from tritune.coordinator.engines.triton import backends
from tritune.coordinator.engines.triton.configs import default_config
from tritune.coordinator.plan import files
from tritune.coordinator.plan.triton.mentions import Mentions
from tritune.coordinator.plan.triton.repository import Repository


@dataclass
class Part:
    """Describes one model of a subject."""

    name: str
    options: Options
    config: ModelConfig  # As written, but for cpu_only.
    folder: Path | None = None  # None where its files are not at hand.
    config_file: str = CONFIG_FILE
    is_whole: bool = False  # Triton will add no tensor or batch size to its config.
    mentions: Mentions = field(default_factory=Mentions)
    is_guessed: bool = False  # Only the code of a model that calls it names it.


@dataclass
class PartFinder:
    options: Options
    entries: dict[str, Options]  # The models that take requests from outside.
    repository: Repository | None
    config_name: str  # The value of Triton's `model-config-name`.
    served: Mapping[str, ModelConfig] | None  # What a remote server has, which counts in place of the repository's.
    _parts: dict[str, Part] = field(default_factory=dict)

    def find(self) -> dict[str, Part]:
        """Returns them by name, members before the models that call them."""
        for name, options in self.entries.items():
            for member, own in (options.bls_composing_models or self.options.bls_composing_models).items():
                if member not in self.entries:
                    self._visit(member, own.where, (name,))
            self._visit(name, options.where, ())
        return self._parts

    @property
    def _is_remote(self) -> bool:
        return self.options.triton_launch_mode == "remote"

    def _visit(self, name: str, where: str, callers: tuple[str, ...]) -> None:
        if name in callers:
            cycle = " -> ".join((*callers[callers.index(name) :], name))
            raise InputError(f"The ensemble '{name}' calls itself: {cycle}. Remove one of these steps.")
        if name in self._parts:
            return
        repository, config, mentions = self.repository, self._config(name, where), Mentions()
        self._visit_steps(name, config, (*callers, name))
        folder = repository.path / name if repository and name in repository.names else None
        if folder:
            mentions.read_files(path for _, path in files.walk(folder) if path)
            mentions.read_code("\n".join(f'"{one.string_value}"' for one in config.parameters.values()))
        for callee in self._callees(mentions, (*callers, name)):
            self._visit(callee, f"A model that '{name}' calls", (*callers, name))
            self._parts[callee].is_guessed = True
        options = self._options(name, callers, is_for_cpu=backends.backend_for(config, folder).is_for_cpu)
        config_file = repository.config_file(name, self.config_name) if repository else CONFIG_FILE
        is_whole = not self._is_remote and completion.is_whole(config, folder)
        config = default_config(config, options.cpu_only)
        self._parts[name] = Part(name, options, config, folder, config_file, is_whole, mentions)

    def _visit_steps(self, name: str, config: ModelConfig, callers: tuple[str, ...]) -> None:
        for step in model_config.steps(config):
            self._visit(step, f"A step of the ensemble '{name}'", callers)
            size = self._parts[step].config.max_batch_size
            if 0 < size < config.max_batch_size:
                raise InputError(
                    f"'{step}' has a max_batch_size of {size}, below the {config.max_batch_size} of its ensemble "
                    f"'{name}', which Triton would not serve. Raise the member's, or lower the ensemble's."
                )

    def _callees(self, mentions: Mentions, callers: tuple[str, ...]) -> list[str]:
        """Plain Triton loads all models, so one can call another unannounced. Where none is named, its code tells."""
        is_named = any(options.bls_composing_models for options in (self.options, *self.entries.values()))
        if self.repository is None or self._is_remote or is_named or not mentions.calls_models:
            return []
        names = (mentions.texts & self.repository.names) - {*callers, *self.entries, *self._parts}
        return sorted(name for name in names if is_model(self.repository.path / name))

    def _config(self, name: str, where: str) -> ModelConfig:
        written = model_config.parse()
        if self.repository and (self.served is None or name in self.repository.names):
            written = self.repository.config(name, where, self.config_name)
        if self.served is None:
            return written
        if self.options.reload_model_disable:
            return self.served[name]
        config = completion.as_written(self.served[name], written)
        # Triton lists all its GPUs in a group that names none, and such a list would stand against gpu_counts.
        if next(iter(self.entries.values())).gpu_counts and not model_config.gpus_needed(written):
            for group in config.instance_group:
                group.ClearField("gpus")
        return config

    def _options(self, name: str, callers: tuple[str, ...], is_for_cpu: bool) -> Options:
        top = self.options
        sections = top.ensemble_composing_models | top.bls_composing_models
        for entry in self.entries.values():
            sections |= entry.bls_composing_models
        options = self.entries.get(name) or _over(self.entries[callers[0]], sections.get(name), top)
        cpu_only = is_for_cpu or options.cpu_only or name in top.cpu_only_composing_models or not top.gpus
        return replace(options, cpu_only=cpu_only and not (self._is_remote and options.reload_model_disable))


def _over(caller: Options, own: Options | None, top: Options) -> Options:
    """Returns a member's options, which are its caller's except for those that its own section gives."""
    inherited = replace(caller, model_config_parameters=(), tune=None, bls_composing_models={})
    if own is None:
        return inherited
    names = [name for name, where in own.given.items() if top.given.get(name) != where]
    given = inherited.given | {name: own.given[name] for name in names}
    return replace(inherited, **{name: getattr(own, name) for name in names}, given=given)
