"""Reading and writing Triton's config.pbtxt, and the facts that both sides take from it."""

from collections import Counter
from typing import Any, TypeAlias

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

ModelConfig: TypeAlias = Any  # tritonclient's generated class has no type information.
MOST_CONFIG_MB = 4
KIND_AUTO, KIND_GPU, KIND_CPU, KIND_MODEL = (
    model_config_pb2.ModelInstanceGroup.Kind.Value(f"KIND_{name}") for name in ("AUTO", "GPU", "CPU", "MODEL")
)


def parse(text: str = "") -> ModelConfig:
    config = model_config_pb2.ModelConfig()
    return text_format.Merge(text, config) if text else config


def render(config: ModelConfig) -> str:
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)


def copy(config: ModelConfig) -> ModelConfig:
    twin = model_config_pb2.ModelConfig()
    twin.CopyFrom(config)
    return twin


def upsets_a_shell(text: str) -> bool:
    """Returns whether the text has characters that are special to a shell.

    The Python backend starts its stub through bash, with the model's name and paths unquoted.
    """
    return bool(set(text) & set(" \t\n'\"\\$`;&|<>()"))


def is_ensemble(config: ModelConfig) -> bool:
    return bool(config.HasField("ensemble_scheduling") or config.platform == "ensemble")


def is_sequence(config: ModelConfig) -> bool:
    return bool(config.HasField("sequence_batching"))


def is_decoupled(config: ModelConfig) -> bool:
    return bool(config.model_transaction_policy.decoupled)


def steps(config: ModelConfig) -> list[str]:
    """Returns the models that an ensemble calls, each once."""
    return list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step))


def instance_count(config: ModelConfig) -> int:
    """Returns the instance count as written, which is for each GPU where the instances are on GPUs."""
    return sum(max(1, group.count) for group in config.instance_group) or 1


def total_instances(config: ModelConfig, gpu_count: int) -> int:
    """Returns the number of instances over all the GPUs that the server is given."""
    return sum(_instances_by_kind(config, gpu_count).values())


def gpus_needed(config: ModelConfig) -> int:
    """Returns how many GPUs a server must see to have all those that the instance groups name."""
    return max((int(gpu) + 1 for group in config.instance_group for gpu in group.gpus), default=0)


def batch_limit(config: ModelConfig) -> int:
    """Returns the most items that the scheduler puts into one execution from separate requests."""
    if not (config.HasField("dynamic_batching") or is_sequence(config)):
        return 1
    # Once a queue delay has run out, Triton passes over the preferred sizes and takes all that waits.
    if preferred_size(config) and not config.dynamic_batching.max_queue_delay_microseconds:
        return preferred_size(config)
    return max(1, int(config.max_batch_size))


def preferred_size(config: ModelConfig) -> int:
    """Returns the largest preferred batch size, or 0 unless that is below max_batch_size.

    A sequence batcher's counts only if it has no queue delay, as that delay is never searched.
    """
    oldest = config.sequence_batching.oldest
    batcher = oldest if is_sequence(config) and not oldest.max_queue_delay_microseconds else config.dynamic_batching
    size = int(max(batcher.preferred_batch_size, default=0))
    return size if size < config.max_batch_size else 0


def placement(config: ModelConfig, gpu_count: int) -> str:
    """Describes the instances by kind, over all GPUs, such as `2:GPU + 1:CPU`."""
    return " + ".join(f"{count}:{kind}" for kind, count in _instances_by_kind(config, gpu_count).items())


def _instances_by_kind(config: ModelConfig, gpu_count: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    for group in config.instance_group or [model_config_pb2.ModelInstanceGroup()]:
        kind = group.kind if group.kind != KIND_AUTO else KIND_GPU if gpu_count else KIND_CPU
        devices = (len(group.gpus) or gpu_count or 1) if kind == KIND_GPU else 1
        counts[model_config_pb2.ModelInstanceGroup.Kind.Name(kind)[5:]] += max(1, group.count) * devices
    return counts


def on_cpu(config: ModelConfig) -> ModelConfig:
    """Returns the same config with its GPU instances moved to the CPU."""
    moved = copy(config)
    for group in moved.instance_group:
        if group.kind == KIND_GPU or group.gpus:
            group.kind = KIND_CPU
            group.ClearField("gpus")
    return moved


def type_name(data_type: int) -> str:
    """Returns the inference protocol's name for a config's data type."""
    return str(model_config_pb2.DataType.Name(data_type)).removeprefix("TYPE_").replace("STRING", "BYTES")
