"""The settings that are worth trying for a model, as YAML to paste under `tune`."""

import json
from collections.abc import Iterator

from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.engines.triton.backends import Suggestion, backend_of
from tritune.coordinator.engines.triton.model import Model
from tritune.coordinator.engines.triton.paths import TritonPaths


def suggest(model: Model) -> list[str]:
    """Leaves out what is tuned already, and what this launch mode or these files would not take."""
    tuned = model.options.tune.mapping("settings") if model.options.tune else {}
    paths, lines = TritonPaths(model, lambda _: None), []
    for suggestion in _candidates(model):
        path = suggestion.path.format(version=_versions(model)[-1])
        try:
            paths.resolve(path if isinstance(suggestion.values, str) else "optimization", Node(None, ""))
        except InputError:
            continue
        if path in tuned:
            continue
        if isinstance(suggestion.values, str):
            lines.append(f"{path}: {suggestion.values}  # {suggestion.why}")
        else:
            lines += [f"{path}:  # {suggestion.why}", *(f"  {line}" for line in suggestion.values)]
    return lines


def _candidates(model: Model) -> Iterator[Suggestion]:
    if model_config.is_ensemble(model.served):
        return
    backend, folder = backend_of(model), model.folder
    latest = folder / _versions(model)[-1] if folder else None
    files = sorted(path.name for pattern in backend.model_files for path in (latest.glob(pattern) if latest else ()))
    if files[1:]:
        yield Suggestion("default_model_filename", json.dumps(files), "The model files that it has.")
    kinds = {group.kind for group in model.served.instance_group}
    device = "cpu" if kinds == {model_config.KIND_CPU} else "gpu" if kinds == {model_config.KIND_GPU} else ""
    yield from (one for one in backend.suggestions if not (device and one.device) or one.device == device)


def _versions(model: Model) -> list[str]:
    names = [path.name for path in model.folder.iterdir() if path.name.isdecimal()] if model.folder else []
    return sorted(names, key=int) or ["1"]
