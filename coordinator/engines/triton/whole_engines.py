"""Models of Triton's vLLM and TensorRT-LLM backends. An instance is a whole engine, whose settings are in a file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritune.common import language
from tritune.common.points import ModelVariant
from tritune.common.settings import Setting, Target
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.engines import parallelism, trtllm, tune, vllm
from tritune.coordinator.engines.member import Member
from tritune.coordinator.engines.servers.engine import SEQUENCES, TOKENS
from tritune.coordinator.engines.triton.model import Model
from tritune.coordinator.engines.triton.model_files import content_of

# By the name of the file that a backend reads.
SPACES = {
    "model.json": {
        flag.replace("-", "_"): ", ".join(values)
        for flag, values in vllm.Vllm.program.space.items()
        if not parallelism.is_parallelism(flag)
    },
    "model.yaml": {
        "max_batch_size": ", ".join(SEQUENCES),
        "max_num_tokens": ", ".join(TOKENS),
        "kv_cache_config.free_gpu_memory_fraction": "0.8, 0.9, 0.95",
    },
}
# A TensorRT-LLM engine that was built beforehand has these in its config.pbtxt, and its sizes are fixed.
_PARAMETERS = {
    "kv_cache_free_gpu_mem_fraction": "0.8, 0.9, 0.95",
    "batch_scheduler_policy": "guaranteed_no_evict, max_utilization",
}


def is_whole_engine(model: Model) -> bool:
    takes_sampling = any(spec.name == language.SAMPLING for spec in model.served.input)
    return language.is_engine(model.served) or (takes_sampling and _settings_file(model) is not None)


def automatic_settings(model: Model, paths: tune.Paths, tuned: Sequence[Setting]) -> list[Setting]:
    """They are laid over the config as those under `tune` are."""
    options, file = model.options, _settings_file(model)
    if options.run_config_search_disable or options.model_config_parameters or model.server.is_remote:
        return []
    if model.served.backend == "tensorrtllm":
        section = {f"parameters.{name}": values for name, values in _PARAMETERS.items()}
    else:
        section = {f"file:{file}:{key}": values for key, values in _space(model, file).items()} if file else {}
    found = tune.read_settings(Node({path: Node(values, model.name) for path, values in section.items()}, ""), paths)
    return [one for one in found if not any(tune.overlap(one, other) for other in tuned)]


def _space(model: Model, file: Path) -> dict[str, str]:
    space = dict(SPACES[file.name])
    if "max_num_tokens" not in space or model.folder is None:
        return space
    written = content_of(model.folder / file)
    own, reads_in_chunks = written.get("max_num_tokens"), written.get("enable_chunked_prefill") is True
    budgets = trtllm.token_budgets(own if isinstance(own, int) else trtllm.USUAL_MAX_NUM_TOKENS, reads_in_chunks)
    return space | {"max_num_tokens": ", ".join(budgets)}


def with_its_rules(model: Model, member: Member) -> Member:
    """Returns the member as an engine, whose file decides how many GPUs it takes and which settings go together."""
    engine = replace(member, is_engine=True)
    if model.folder is None or (file := _settings_file(model)) is None or model.served.backend == "tensorrtllm":
        return engine
    written: dict[str, Any] = dict(content_of(model.folder / file))

    def values(variant: ModelVariant) -> dict[str, Any]:
        changes = (change for change in member.changes(variant) if change.target == Target.FILE)
        return written | {str(change.keys[0]): change.value for change in changes}

    def allows(variant: ModelVariant) -> bool:
        flags = {str(name).replace("_", "-"): str(value) for name, value in values(variant).items()}
        return variant == member.default or vllm.fits_its_batch(flags)

    if model.options.gpu_counts:
        return replace(engine, allows=allows)
    return replace(engine, allows=allows, gpus_needed=lambda variant: parallelism.gpus_for(values(variant)))


def _settings_file(model: Model) -> Path | None:
    """Returns that of the latest version, as a path within the model."""
    files = [path for name in SPACES for path in model.folder.glob(f"[0-9]*/{name}")] if model.folder else []
    latest = max(files, key=lambda path: (len(path.parent.name), path.parent.name), default=None)
    return Path(latest.parent.name, latest.name) if latest else None
