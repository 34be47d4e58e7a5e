"""The settings of a model on Triton, the variants that they make, and what serves each."""

from collections.abc import Sequence

from tritune.common.errors import InputError
from tritune.common.model_config import ModelConfig
from tritune.common.settings import Change, Setting, Target
from tritune.common.trial import Server
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.engines import tune
from tritune.coordinator.engines.paths import split_keys
from tritune.coordinator.engines.triton import automatic, editing, suggestions, variants, whole_engines
from tritune.coordinator.engines.triton.configs import flatten_plain
from tritune.coordinator.engines.triton.model import Launch, Model, Variants
from tritune.coordinator.engines.triton.model_files import edited_files
from tritune.coordinator.engines.triton.paths import TritonPaths, changed_server


def settings_of(model: Model, warn: Warn) -> Sequence[Setting]:
    """Returns the automatic settings and those under `tune`. Raises InputError for any that cannot be applied."""
    tuned = tune.read_settings(model.options.tune, TritonPaths(model, warn))
    _refuse_written_twice(model, tuned)
    if whole_engines.is_whole_engine(model):
        return [*whole_engines.automatic_settings(model, TritonPaths(model, lambda _: None), tuned), *tuned]
    return [*automatic.automatic_settings(model), *tuned]


def variants_of(model: Model, settings: Sequence[Setting]) -> Variants:
    found = variants.variants_of(model, settings)
    if whole_engines.is_whole_engine(model):
        found.member = whole_engines.with_its_rules(model, found.member)
    return found


def render(model: Model, base: ModelConfig, changes: Sequence[Change], server: Server) -> Launch:
    # A base variant has its instances and batching already, fitted to the model and to cpu_only.
    further = [change for change in changes if change.keys[0] not in variants.BATCHING_FIELDS]
    files = edited_files(model.folder, changes) if model.folder else {}
    return Launch(editing.with_changes(base, further), changed_server(server, changes), files)


def suggest(model: Model) -> list[str]:
    """Returns lines of YAML to paste under `tune`."""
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
