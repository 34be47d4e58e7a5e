"""The configs to try for one model: those that the user wrote, or the automatic ones that make sense for it."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import json_format

from tritune.common import model_config
from tritune.common.digest import digest
from tritune.common.errors import InputError
from tritune.common.model_config import KIND_CPU, ModelConfig
from tritune.common.points import DEFAULT_KEY, ModelVariant
from tritune.coordinator.config.config_sweep import Changes
from tritune.coordinator.config.options import Options
from tritune.coordinator.search.space import Member, doubling


@dataclass
class Choices:
    member: Member
    configs: dict[str, ModelConfig]  # By the key of each shape.
    skipped: list[tuple[str, str]] = field(default_factory=list)


def search_range(options: Options, name: str) -> tuple[int, int]:
    """A bound that the user did not give yields to the one that they did."""
    low_name = f"run_config_search_min_{name}"
    low, high = getattr(options, low_name), getattr(options, f"run_config_search_max_{name}")
    return (low, max(low, high)) if low_name in options.given else (min(low, high), high)


def default_config(config: ModelConfig, cpu_only: bool) -> ModelConfig:
    if not cpu_only or model_config.is_ensemble(config):
        return config
    moved = model_config.on_cpu(config)
    for group in moved.instance_group or [moved.instance_group.add()]:
        group.kind = group.kind or KIND_CPU
    return moved


def choices(name: str, base: ModelConfig, served: ModelConfig, options: Options, floor: int, guided: bool) -> Choices:
    """`served` is the base as Triton completes it. `floor` is the largest max_batch_size among its ensembles."""
    default = model_variant_of(served, _key(base), is_default=True)
    result = Choices(Member(name, default, placements={default.key: _placement(base, default)}), {default.key: base})
    written = options.model_config_parameters
    if options.reload_model_disable and options.triton_launch_mode == "remote":
        result.skipped += [(_describe(name, changes), "reload_model_disable is set") for changes in written]
        return result
    if not written and (options.run_config_search_disable or model_config.is_ensemble(served)):
        return result
    model_variants = {}
    for changes in written or _automatic(base, served, options, floor, guided):
        try:
            config, completed = (default_config(_apply(one, changes), options.cpu_only) for one in (base, served))
        except json_format.Error as error:
            result.skipped.append((_describe(name, changes), _conflict(served, error)))
            continue
        if 0 < completed.max_batch_size < floor:
            raise InputError(
                f"{options.given['model_config_parameters']}: a max_batch_size of {completed.max_batch_size} for "
                f"'{name}' is below its ensemble's {floor}, and Triton would unload the ensemble. Use {floor} or more."
            )
        if (preferred := max(completed.dynamic_batching.preferred_batch_size, default=0)) > completed.max_batch_size:
            reason = f"the preferred batch size {preferred} is above the max_batch_size {completed.max_batch_size}"
            result.skipped.append((_describe(name, changes), reason))
            continue
        model_variant = model_variant_of(completed, _key(config), is_default=False)
        model_variants[model_variant.key], result.configs[model_variant.key] = model_variant, config
    placements = {
        model_variant.key: _placement(result.configs[model_variant.key], model_variant)
        for model_variant in (default, *model_variants.values())
    }
    result.member = Member(name, default, tuple(model_variants.values()), bool(written), placements)
    return result


def _placement(config: ModelConfig, model_variant: ModelVariant) -> tuple[int, int]:
    """The instances that do not depend on the number of GPUs, and those that each GPU adds."""
    if not config.instance_group:
        return 0, model_variant.instances
    on_one, on_two = (model_config.total_instances(config, gpus) for gpus in (1, 2))
    return 2 * on_one - on_two, on_two - on_one


def model_variant_of(config: ModelConfig, key: str, is_default: bool) -> ModelVariant:
    batching = config.max_batch_size > 0 and (config.HasField("dynamic_batching") or model_config.is_sequence(config))
    instances = 0 if model_config.is_ensemble(config) else model_config.instance_count(config)
    delay = config.dynamic_batching.max_queue_delay_microseconds
    return ModelVariant(
        instances, config.max_batch_size, batching, delay, f"{DEFAULT_KEY}-{key}" if is_default else key
    )


def for_host(config: ModelConfig, has_gpu: bool, gpu_count: int) -> ModelConfig:
    """The config as one hardware class serves it."""
    if not has_gpu:
        return model_config.on_cpu(config)
    if not gpu_count or model_config.is_ensemble(config):
        return config
    placed = model_config.copy(config)
    for group in placed.instance_group:
        if group.kind == model_config.KIND_GPU:
            group.gpus[:] = range(gpu_count)
    return placed


def swept_fields(base: ModelConfig, config: ModelConfig) -> dict[str, str]:
    """Where a config departs from its base, by dotted path. An empty value is a field that was taken out."""
    before, after = flatten(base), flatten(config)
    paths = [path for path in {**after, **before} if before.get(path) != after.get(path)]
    return {path: after.get(path, "") for path in paths if after.get(path) or before[path] != "{}"}


def flatten(config: ModelConfig) -> dict[str, str]:
    return dict(_flatten(_plain(config), ""))


def _flatten(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and (value or not path):
        for key, item in sorted(value.items()):
            yield from _flatten(item, path if key == "string_value" else f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{path}[{index}]")
    else:
        yield path, value if isinstance(value, str) else json.dumps(value).replace('"', "")


def _automatic(base: ModelConfig, served: ModelConfig, options: Options, floor: int, guided: bool) -> Iterator[Changes]:
    low, high = search_range(options, "instance_count")
    sizes: tuple[int, ...] = (0,)
    if served.max_batch_size:
        sizes = tuple(sorted({max(size, floor) for size in doubling(*search_range(options, "model_batch_size"))}))
    # The kind of the instances is the user's to choose, so only the first group's count changes.
    first, *others = _plain(base).get("instance_group") or [{"kind": _kind(served)}]
    own_delay = served.dynamic_batching.max_queue_delay_microseconds
    shortest, longest = search_range(options, "queue_delay_microseconds")
    delays = sorted({shortest, max(shortest, longest // 8), longest, min(max(own_delay, shortest), longest)})
    for count, size in itertools.product(range(low, high + 1), sizes):
        changes: Changes = {"instance_group": [{**first, "count": count}, *others]}
        if size:
            changes["max_batch_size"] = size
        if not size or model_config.is_sequence(served):
            yield changes
            continue
        preferred = [one for one in base.dynamic_batching.preferred_batch_size if one <= size]
        for delay in (delays if size > 1 else delays[:1]) if guided else [own_delay]:
            yield changes | {
                "dynamic_batching": {"preferred_batch_size": preferred, "max_queue_delay_microseconds": delay}
            }


def _kind(served: ModelConfig) -> int:
    """A GPU is not named, so that hosts without one can serve the variant too."""
    kinds = {group.kind for group in served.instance_group}
    return int(model_config.KIND_MODEL if kinds == {model_config.KIND_MODEL} else model_config.KIND_AUTO)


def _apply(config: ModelConfig, changes: Changes) -> ModelConfig:
    def merge(old: Any, new: Any) -> Any:
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {key: merge(old.get(key), value) for key, value in new.items()}
        return new

    plain = _plain(config)
    merged = merge(plain, changes)
    # A written group that names no kind keeps the model's.
    kinds = [{"kind": group["kind"]} for group in plain.get("instance_group", [])[:1] if "kind" in group] or [{}]
    if "instance_group" in changes:
        merged["instance_group"] = [kinds[0] | group for group in changes["instance_group"]]
    return json_format.ParseDict(merged, model_config.parse())


def _conflict(served: ModelConfig, error: Exception) -> str:
    if model_config.is_sequence(served):
        return "a sequence model keeps its sequence batcher"
    return "an ensemble has no batcher of its own" if model_config.is_ensemble(served) else str(error)[:200]


def _plain(config: ModelConfig) -> dict[str, Any]:
    return json_format.MessageToDict(config, preserving_proto_field_name=True)


def _key(config: ModelConfig) -> str:
    return digest(_plain(config))


def _describe(name: str, changes: Changes) -> str:
    return f"{name} with " + ", ".join(f"{path} {value}" for path, value in _flatten(changes, ""))
