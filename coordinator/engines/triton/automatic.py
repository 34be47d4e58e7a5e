"""The settings that are searched without being asked for: instances, batch size and queue delay."""

from collections.abc import Iterable, Mapping

from tritune.common import model_config
from tritune.common.model_config import ModelConfig
from tritune.common.settings import UNSET, Choice, Role, Setting
from tritune.coordinator.config.config_sweep import Changes
from tritune.coordinator.config.ranges import doubling, search_range
from tritune.coordinator.engines.engine import Model
from tritune.coordinator.engines.triton.configs import as_plain

_SHORT_DELAY_DIVISOR = 8  # Between no delay and the longest, this tries one that is short but not nothing.


def automatic_settings(model: Model) -> list[Setting]:
    options, served = model.options, model.served
    is_off = options.run_config_search_disable or options.model_config_parameters or model.server.keep_loaded
    if is_off or model_config.is_ensemble(served):
        return []
    fewest, most = search_range(options, "instance_count")
    settings = [_setting("instance_group[0].count", Role.INSTANCES, range(fewest, most + 1))]
    if served.max_batch_size:
        sizes = {max(size, model.least_batch) for size in doubling(*search_range(options, "model_batch_size"))}
        settings.append(_setting("max_batch_size", Role.BATCH, sizes))
    if served.max_batch_size and not model_config.is_sequence(served):
        own = served.dynamic_batching.max_queue_delay_microseconds
        shortest, longest = search_range(options, "queue_delay_microseconds")
        delays = {shortest, max(shortest, longest // _SHORT_DELAY_DIVISOR), longest, min(max(own, shortest), longest)}
        path = "dynamic_batching.max_queue_delay_microseconds"
        settings.append(_setting(path, Role.DELAY, delays if model.is_guided else [own]))
    return settings


def changes_for(model: Model, values: Mapping[Role, int]) -> Changes:
    """Returns the part of the config that gives the settings with a role these values."""
    # The kind of the instances is the user's to choose, so only the first group's count changes.
    first, *others = as_plain(model.config).get("instance_group") or [{"kind": _kind(model.served)}]
    changes: Changes = {"instance_group": [{**first, "count": values[Role.INSTANCES]}, *others]}
    if size := values.get(Role.BATCH):
        changes["max_batch_size"] = size
    if size and Role.DELAY in values:
        changes["dynamic_batching"] = {
            "preferred_batch_size": [one for one in model.config.dynamic_batching.preferred_batch_size if one <= size],
            "max_queue_delay_microseconds": values[Role.DELAY],
        }
    return changes


def _setting(path: str, role: Role, values: Iterable[int]) -> Setting:
    choices = tuple(Choice(str(value), value) for value in sorted(values))
    return Setting(path, choices, Choice(UNSET, None), role, is_automatic=True)


def _kind(served: ModelConfig) -> int:
    """A GPU is not named, so that hosts without one can serve the variant too."""
    kinds = {group.kind for group in served.instance_group}
    return int(model_config.KIND_MODEL if kinds == {model_config.KIND_MODEL} else model_config.KIND_AUTO)
