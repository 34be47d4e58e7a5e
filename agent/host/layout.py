"""Puts a trial's files on disk, so that each model finds around it what it would find under plain Triton."""

import contextlib
import os
from pathlib import Path

from tritune.agent.failures import failed
from tritune.agent.host.slot import Slot
from tritune.agent.host.store import Store
from tritune.common import model_config, outcome
from tritune.common.engines import CONFIG_FILE
from tritune.common.tree import is_plain_name
from tritune.common.trial import ModelSetup, Trial


def lay_out(trial: Trial, slot: Slot, store: Store) -> None:
    """Configs go on disk, not in the load call, because an ensemble silently reverts a member's override."""
    slot.repository.mkdir(parents=True)
    linked: set[str] = set()
    if trial.inputs:
        store.lay_out(trial.inputs, slot.inputs, linked)
    for model in trial.models:
        if not is_plain_name(model.name):
            raise failed(outcome.LOAD_REFUSED, f"The model name '{model.name}' would leave its folder.")
        if model.tree:
            folder = slot.repository / model.name
            store.lay_out(model.tree, folder, linked)
            if model.config:
                (folder / CONFIG_FILE).unlink(missing_ok=True)
                (folder / CONFIG_FILE).write_text(model.config, encoding="utf-8")
    for tree, folder in zip(trial.beside, slot.levels, strict=False):
        store.lay_out(tree, folder, linked)
    if original := trial.server.local_repository:
        for real, folder in zip((Path(original), *Path(original).parents), slot.levels, strict=False):
            # Inside perf_analyzer, Triton would load every folder that it finds in the repository.
            _link_the_rest(real, folder, only_files=trial.server.launch_mode == "c_api" and folder == slot.repository)
    for model in trial.models if trial.server.launch_mode in ("local", "c_api") else ():
        _check_environment(model, slot.repository / model.name)


def _check_environment(model: ModelSetup, folder: Path) -> None:
    parameters = model_config.parse(model.config).parameters
    given = parameters["EXECUTION_ENV_PATH"].string_value.replace("$$TRITON_MODEL_DIRECTORY", str(folder))
    if os.path.isdir(given) and model_config.upsets_a_shell(real := os.path.realpath(given)):
        raise failed(
            outcome.LOAD_REFUSED,
            f"Triton would hang on the environment of '{model.name}', as it hands its path to a shell: {real}.",
            "Pack it as a .tar.gz, or give it and the agent's --state-dir paths without spaces or quotes.",
        )


def _link_the_rest(real: Path, folder: Path, only_files: bool) -> None:
    with contextlib.suppress(PermissionError):
        for name in set(os.listdir(real)) - set(os.listdir(folder)):
            # One dangling link breaks Triton's index.
            if os.path.isfile(real / name) or (os.path.exists(real / name) and not only_files):
                (folder / name).symlink_to(real / name)
