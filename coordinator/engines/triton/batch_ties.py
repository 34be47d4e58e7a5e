"""The parts of a config that are tied to its max_batch_size, and the limits that a model itself puts on that size."""

import re
from collections.abc import Iterable
from typing import Any

from tritune.common import model_config
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import Failure
from tritune.common.settings import Setting, Target

# How a backend refuses a size. Each pattern has the size that was asked for, and the model's own.
_TOO_LARGE = (
    r"(?:specified max-batch (?P<asked>\d+) but \w+ )?engine only supports max-batch (?P<limit>\d+)",
    r"configuration maximum batch size (?P<asked>\d+) for .*, model maximum is (?P<limit>\d+)",
    r"specified max_batch_size (?P<asked>\d+), but in auto-complete-config .* specified max_batch_size (?P<limit>\d+)",
)
_SAME_ENGINE = ("optimization", "dynamic_batching", "sequence_batching", "model_warmup")
_OVERWRITTEN = r"another config of .*: max_batch_size is (?P<limit>\d+), not (?P<asked>\d+)"


def resized(config: ModelConfig, own_size: int, size: int, lifts_caps: bool) -> ModelConfig:
    """Returns the config with all that Triton would refuse at the new size brought down to it.

    With `lifts_caps`, whatever the user set equal to `own_size` rises too. Left as it is, it would keep batches at
    the old size.
    """
    config = model_config.copy(config)
    is_lifted = lifts_caps and size > own_size > 0
    for batcher in _batchers(config):
        if sizes := list(batcher.preferred_batch_size):
            lifted = [size] if is_lifted and max(sizes) == own_size else []
            batcher.preferred_batch_size[:] = [one for one in sizes if one <= size] + lifted
    if is_lifted and config.sequence_batching.oldest.max_candidate_sequences == own_size:
        config.sequence_batching.oldest.max_candidate_sequences = size
    for sample in config.model_warmup:
        sample.batch_size = min(sample.batch_size, max(1, size))
    graphs = config.optimization.cuda.graph_spec
    for index in reversed([index for index, graph in enumerate(graphs) if graph.batch_size > size]):
        del graphs[index]
    return config


def cap(config: ModelConfig) -> tuple[int, str] | None:
    """Returns the size below max_batch_size at which the batcher stops gathering, and the field that says so."""
    undelayed = (one for one in _batchers(config) if not one.max_queue_delay_microseconds)
    caps = [(max(one.preferred_batch_size, default=0), "preferred_batch_size") for one in undelayed]
    caps.append((config.sequence_batching.oldest.max_candidate_sequences, "max_candidate_sequences"))
    return min((one for one in caps if 0 < one[0] < config.max_batch_size), default=None)


def largest_preferred(config: ModelConfig) -> int:
    return max((int(size) for batcher in _batchers(config) for size in batcher.preferred_batch_size), default=0)


def has_one_limit(settings: Iterable[Setting]) -> bool:
    """Returns whether it is certain that none of the settings chooses another engine, which may take other sizes."""
    changes = (change for setting in settings if not setting.role for one in setting.choices for change in one.changes)
    return all(
        change.target == Target.FLAG or (change.target == Target.CONFIG and change.keys[0] in _SAME_ENGINE)
        for change in changes
    )


def bounds_from(failure: Failure, sizes: dict[str, int]) -> tuple[str, tuple[int, int]] | None:
    """Returns the model that refused its size in `sizes`, with the least and the most that it takes."""
    text = failure.explain()
    found = next(filter(None, (re.search(pattern, text) for pattern in (*_TOO_LARGE, _OVERWRITTEN))), None)
    if found is None or not (limit := int(found["limit"])):
        return None
    asked = int(found["asked"] or 0)
    suspects = [name for name, size in sizes.items() if (size == asked if asked else size > limit)]
    if suspects[1:]:
        line = text[text.rfind("\n", 0, found.start()) + 1 : found.end()]
        suspects = [name for name in suspects if f"'{name}'" in line]
    if len(suspects) != 1:
        return None
    return suspects[0], (limit if found.re.pattern == _OVERWRITTEN else 0, limit)


def _batchers(config: ModelConfig) -> tuple[Any, Any]:
    return config.dynamic_batching, config.sequence_batching.oldest
