"""The settings that are searched without being asked for: instances, batch size and queue delay."""

from collections.abc import Iterable, Mapping

from tritune.common import model_config
from tritune.common.model_config import ModelConfig
from tritune.common.settings import UNSET, Choice, Role, Setting
from tritune.coordinator.config.config_sweep import Changes
from tritune.coordinator.config.ranges import doubling, search_range
from tritune.coordinator.engines.triton.model import Model

_SHORT_DELAY_DIVISOR = 8  # Between no delay and the longest, this tries one that is short but not nothing.
# Clients that wait fill batches by themselves. Real arrivals do not, so an open loop has more and longer delays.
_LONGEST_OPEN_DELAY, _OPEN_DELAYS, _OPEN_DELAY_STEP = 32_000, 7, 2


def automatic_settings(model: Model) -> list[Setting]:
    options, served = model.options, model.served
    is_off = options.run_config_search_disable or options.model_config_parameters or model.server.keep_loaded
    if is_off or model_config.is_ensemble(served):
        return []
    settings = [_setting("instance_group[0].count", Role.INSTANCES, _instance_counts(model))]
    if served.max_batch_size:
        settings.append(_setting("max_batch_size", Role.BATCH, _batch_sizes(model)))
    if served.max_batch_size and not model_config.is_sequence(served):
        own = served.dynamic_batching.max_queue_delay_microseconds
        shortest, longest = search_range(options, "queue_delay_microseconds")
        delays = {shortest, max(shortest, longest // _SHORT_DELAY_DIVISOR), longest, min(max(own, shortest), longest)}
        if options.is_open_loop:
            longest = (
                longest
                if "run_config_search_max_queue_delay_microseconds" in options.given
                else max(longest, _LONGEST_OPEN_DELAY)
            )
            delays = {max(shortest, longest // _OPEN_DELAY_STEP**step) for step in range(_OPEN_DELAYS)}
            delays |= {shortest, min(max(own, shortest), longest)}
        path = "dynamic_batching.max_queue_delay_microseconds"
        settings.append(_setting(path, Role.DELAY, delays if model.is_guided else [own]))
    return settings


def changes_for(model: Model, values: Mapping[Role, int]) -> Changes:
    """Returns the part of the config that gives the settings with a role these values."""
    # The kind of the instances is the user's to choose, so only the first group's count changes.
    kind = {} if model.config.instance_group else {"kind": _kind(model.served)}
    changes: Changes = {"instance_group": [{**kind, "count": values[Role.INSTANCES]}]}
    if size := values.get(Role.BATCH):
        changes["max_batch_size"] = size
    if size and Role.DELAY in values:
        changes["dynamic_batching"] = {"max_queue_delay_microseconds": values[Role.DELAY]}
    return changes


def kept_size(model: Model) -> int:
    """Returns the smallest max_batch_size of an automatic variant.

    Triton refuses a larger request, so it is the model's own, unless the user's range or the engine ends below that.
    """
    if model_config.is_sequence(model.served) and not _keeps_its_slots(model, "model_batch_size"):
        return max(1, model.least_batch)  # Its requests hold one item each, so none is refused.
    return max(model.least_batch, min(model.served.max_batch_size, _largest_size(model)))


def limited(model: Model, changes: Changes) -> Changes | None:
    """Returns changes that form batches no larger than those of `changes`, but keep the model's max_batch_size.

    A preferred size does that only without a queue delay. So there are none if the user's range demands a delay.
    """
    limit, (shortest_delay, _) = changes["max_batch_size"], search_range(model.options, "queue_delay_microseconds")
    if model_config.is_sequence(model.served) or (model.is_guided and shortest_delay):
        return None
    return changes | {"max_batch_size": kept_size(model), "dynamic_batching": _batcher_up_to(model, limit)}


def lifted(model: Model, changes: Changes) -> Changes:
    """Returns the changes with their size as a further preferred one, if the model's own would keep batches below it.

    So the search of a model that was exported with a batch limit still tries larger batches.
    """
    size, batcher = changes["max_batch_size"], changes.get("dynamic_batching")
    if batcher and not batcher["max_queue_delay_microseconds"] and 0 < model_config.preferred_size(model.served) < size:
        return changes | {"dynamic_batching": _batcher_up_to(model, size)}
    return changes


def _batcher_up_to(model: Model, limit: int) -> Changes:
    own = [int(size) for size in model.served.dynamic_batching.preferred_batch_size if size < limit]
    return {"preferred_batch_size": [*own, limit], "max_queue_delay_microseconds": 0}


def _instance_counts(model: Model) -> range:
    fewest, most = search_range(model.options, "instance_count")
    if _keeps_its_slots(model, "instance_count"):
        own = max([1, *(group.count for group in model.served.instance_group[:1])])
        fewest = min(own, most) if "run_config_search_max_instance_count" in model.options.given else own
    return range(fewest, max(fewest, most) + 1)


def _batch_sizes(model: Model) -> set[int]:
    """Returns the doublings of the range, the model's own sizes, and the largest that it is known to take."""
    smallest, largest = search_range(model.options, "model_batch_size")
    sizes = set(doubling(smallest, largest))
    known = (model.served.max_batch_size, model_config.preferred_size(model.served), model.batch_limit)
    sizes |= {size for size in known if smallest <= size <= _largest_size(model)}
    sizes |= {size for size in model.caller_batches if size > max(sizes)}
    return sizes | {max(smallest, kept_size(model))}


def _largest_size(model: Model) -> int:
    """Returns the largest max_batch_size that both the user's range and the engine allow."""
    _, largest = search_range(model.options, "model_batch_size")
    if "run_config_search_max_model_batch_size" not in model.options.given:
        largest = max(largest, model.served.max_batch_size)
    return min(largest, model.batch_limit or largest)


def _keeps_its_slots(model: Model, name: str) -> bool:
    """A sequence holds its slot while it idles, which a load generator's never do. So slots must not be tuned away."""
    return model_config.is_sequence(model.served) and f"run_config_search_min_{name}" not in model.options.given


def _setting(path: str, role: Role, values: Iterable[int]) -> Setting:
    choices = tuple(Choice(str(value), value) for value in sorted(values))
    return Setting(path, choices, Choice(UNSET, None), role, is_automatic=True)


def _kind(served: ModelConfig) -> int:
    """A GPU is not named, so that hosts without one can serve the variant too."""
    kinds = {group.kind for group in served.instance_group}
    return int(model_config.KIND_MODEL if kinds == {model_config.KIND_MODEL} else model_config.KIND_AUTO)
