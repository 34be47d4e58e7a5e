"""What Triton adds to a config as it loads a model, and how to tell that from what the user wrote."""

import re
from pathlib import Path

from tritune.common import model_config
from tritune.common.model_config import ModelConfig

_IDLE_SEQUENCE_US = 1_000_000


def is_whole(config: ModelConfig, folder: Path | None) -> bool:
    """Returns whether it is certain that no backend will add tensors or a batch size to the config."""
    if model_config.is_ensemble(config):
        return True
    if folder is None or not (config.backend == "python" and config.input and config.output):
        return False
    paths = folder.glob(f"*/{config.default_model_filename or 'model.py'}")
    sources = [path.read_bytes() for path in paths if path.is_file()]
    # A class with a base could inherit the method.
    return bool(sources) and all(
        b"auto_complete_config" not in text and re.search(rb"class TritonPythonModel:", text) for text in sources
    )


def fell_back_to_cpu(asked: ModelConfig, served: ModelConfig) -> bool:
    """Returns whether instances that were left to Triton are on the CPU. It does that in silence if it sees no GPU."""
    kinds = [group.kind for group in asked.instance_group] or [model_config.KIND_AUTO]
    pairs = zip(kinds, served.instance_group, strict=False)
    return any(kind == model_config.KIND_AUTO and group.kind == model_config.KIND_CPU for kind, group in pairs)


def as_written(served: ModelConfig, written: ModelConfig) -> ModelConfig:
    """Returns a served config without the defaults that Triton filled in. Those that `written` has stay.

    One of them does harm in another variant: the preferred batch size, which would cap its batches.
    """
    config = model_config.copy(served)
    for batcher, own in (
        (config.dynamic_batching, written.dynamic_batching),
        (config.sequence_batching.oldest, written.sequence_batching.oldest),
    ):
        if list(batcher.preferred_batch_size) == [config.max_batch_size] and not own.preferred_batch_size:
            batcher.ClearField("preferred_batch_size")
    if config.version_policy.latest.num_versions == 1 and not written.HasField("version_policy"):
        config.ClearField("version_policy")
    is_usual_idle = config.sequence_batching.max_sequence_idle_microseconds == _IDLE_SEQUENCE_US
    if is_usual_idle and not written.sequence_batching.max_sequence_idle_microseconds:
        config.sequence_batching.ClearField("max_sequence_idle_microseconds")
    for name in ("input_pinned_memory", "output_pinned_memory"):
        if getattr(config.optimization, name).enable and not written.optimization.HasField(name):
            config.optimization.ClearField(name)
    if not config.optimization.ListFields() and not written.HasField("optimization"):
        config.ClearField("optimization")
    own_names = {group.name for group in written.instance_group}
    for index, group in enumerate(config.instance_group):
        if group.name in {config.name, f"{config.name}_{index}"} - own_names:
            group.ClearField("name")
    return config
