"""What is asked of a Triton model config: its variant, its form on a host, and where it differs from another."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import json_format
from msgspec.structs import replace

from tritune.common import model_config
from tritune.common.model_config import KIND_CPU, ModelConfig
from tritune.common.points import DEFAULT_KEY, ModelVariant


def default_config(config: ModelConfig, cpu_only: bool) -> ModelConfig:
    if not cpu_only or model_config.is_ensemble(config):
        return config
    moved = model_config.on_cpu(config)
    for group in moved.instance_group or [moved.instance_group.add()]:
        group.kind = group.kind or KIND_CPU
    return moved


def merged(plain: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with a part laid over it. All that the part does not name stays, in instance groups too."""
    groups = _merged_groups(plain.get("instance_group", []), changes.get("instance_group", []))
    return dict(_merge(plain, changes), instance_group=groups)


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merge(old.get(key), value) for key, value in new.items()}
    return new


def _merged_groups(own: list[dict[str, Any]], written: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A written group changes the model's group of its name, or else the next of its kind, or else the next of all."""
    places: dict[int, int] = {}
    for key in ("name", "kind", None):
        for number, group in enumerate(written):
            free = [index for index in range(len(own)) if index not in places.values()]
            fitting = [index for index in free if key is None or (key in group and own[index].get(key) == group[key])]
            if fitting and number not in places:
                places[number] = fitting[0]
    groups = list(own)
    for number, group in enumerate(written):
        if number not in places:  # One that is added, and names no kind, has the model's.
            groups.append({key: first[key] for first in own[:1] for key in first if key == "kind"} | group)
            continue
        kept = own[places[number]]
        if group.get("kind") in ("KIND_CPU", "KIND_MODEL"):  # Triton refuses `gpus` there.
            kept = {key: value for key, value in kept.items() if key != "gpus"}
        groups[places[number]] = _merge(kept, group)
    return groups


def model_variant_of(config: ModelConfig, key: str, is_default: bool) -> ModelVariant:
    batching = config.max_batch_size > 0 and (config.HasField("dynamic_batching") or model_config.is_sequence(config))
    instances = 0 if model_config.is_ensemble(config) else model_config.instance_count(config)
    delay = config.dynamic_batching.max_queue_delay_microseconds
    key = f"{DEFAULT_KEY}-{key}" if is_default else key
    preferred = model_config.preferred_size(config)
    return ModelVariant(instances, config.max_batch_size, batching, delay, key, preferred_size=preferred)


def with_preferred_size(model: ModelVariant, text: str) -> ModelVariant:
    """Returns a variant with the preferred batch size that the text of its config gives, if it has none yet."""
    if model.preferred_size or "preferred_batch_size" not in text:
        return model
    config = model_config.parse(text)
    config.max_batch_size = model.max_batch_size  # Triton may have filled it in.
    return replace(model, preferred_size=model_config.preferred_size(config))


def placement_of(config: ModelConfig) -> tuple[int, int] | None:
    """The instances that do not depend on the number of GPUs, and those that each GPU adds. None without a group."""
    if not config.instance_group:
        return None
    on_one, on_two = (model_config.total_instances(config, gpus) for gpus in (1, 2))
    return 2 * on_one - on_two, on_two - on_one


def for_host(config: ModelConfig, has_gpu: bool, gpu_count: int) -> ModelConfig:
    """The config as one hardware class serves it. A group that names its GPUs keeps them."""
    if not has_gpu:
        return model_config.on_cpu(config)
    if config.backend == "vllm" and {group.kind for group in config.instance_group} != {model_config.KIND_MODEL}:
        # With any other kind, the backend sets CUDA_VISIBLE_DEVICES itself, and may take another slot's GPU.
        config = model_config.copy(config)
        del config.instance_group[:]
        config.instance_group.add(count=1, kind=model_config.KIND_MODEL)
    if not gpu_count or model_config.is_ensemble(config):
        return config
    placed = model_config.copy(config)
    for group in placed.instance_group or [placed.instance_group.add()]:
        if group.kind in (model_config.KIND_GPU, model_config.KIND_AUTO) and not group.gpus:
            group.gpus[:] = range(gpu_count)
    return placed


def deciding_outputs(configs: Sequence[ModelConfig]) -> object:
    """Returns all of the configs that could change the answer to a request that is sent alone."""
    kept = []
    for config in configs:
        plain = {
            key: value for key, value in as_plain(config).items() if key not in ("max_batch_size", "dynamic_batching")
        }
        groups = plain.pop("instance_group", None) or [{}]
        kept.append((plain, [{key: value for key, value in group.items() if key != "count"} for group in groups]))
    return kept


def swept_fields(base: ModelConfig, config: ModelConfig) -> dict[str, str]:
    """Where a config departs from its base, by dotted path. An empty value is a field that was taken out."""
    before, after = flatten(base), flatten(config)
    paths = [path for path in {**after, **before} if before.get(path) != after.get(path)]
    return {path: after.get(path, "") for path in paths if after.get(path) or before[path] != "{}"}


def flatten(config: ModelConfig) -> dict[str, str]:
    return dict(flatten_plain(as_plain(config), ""))


def flatten_plain(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and (value or not path):
        for key, item in sorted(value.items()):
            yield from flatten_plain(item, path if key == "string_value" else f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from flatten_plain(item, f"{path}[{index}]")
    else:
        yield path, value if isinstance(value, str) else json.dumps(value).replace('"', "")


def as_plain(config: ModelConfig) -> dict[str, Any]:
    return json_format.MessageToDict(config, preserving_proto_field_name=True)


def from_plain(plain: dict[str, Any]) -> ModelConfig:
    return json_format.ParseDict(plain, model_config.parse())
