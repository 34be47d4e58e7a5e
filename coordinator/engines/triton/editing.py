"""Lays changes over a model's config, quickly enough for the hundred variants of each of hundreds of models.

Protobuf's conversions are slow. Instance groups and batching never affect each other, so each of the two halves is
converted by itself, and once for all the variants and models that share it.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tritune.common import completion, model_config
from tritune.common.model_config import ModelConfig
from tritune.common.settings import Change, Target
from tritune.coordinator.config.config_sweep import Changes
from tritune.coordinator.engines.paths import put
from tritune.coordinator.engines.triton import batch_ties
from tritune.coordinator.engines.triton.configs import as_plain, default_config, from_plain, merged, placement_of
from tritune.coordinator.engines.triton.model import Model

_GROUPS = ("instance_group",)
_SCHEDULERS = ("dynamic_batching", "sequence_batching", "ensemble_scheduling")
_BATCHING = ("max_batch_size", *_SCHEDULERS, "model_warmup", "optimization")


@dataclass(frozen=True)
class Half:
    plain: dict[str, Any]  # The fields as they are written.
    written: ModelConfig
    completed: ModelConfig  # As Triton is likely to serve them.

    @functools.cached_property
    def placement(self) -> tuple[int, int] | None:
        return placement_of(self.written)


@dataclass(frozen=True)
class Edited:
    plain: dict[str, Any]  # The whole config.
    groups: Half
    batching: Half


class Editor:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._plains = (as_plain(model.config), as_plain(completion.as_written(model.served, model.config)))
        self._parts: dict[tuple[str, ...], tuple[bytes, dict[str, Any]]] = {}
        self._cpu_only = model.options.cpu_only and not model_config.is_ensemble(model.served)

    def edited(self, changes: Changes, edits: Sequence[Change]) -> Edited:
        """Raises protobuf's own error for changes that no config can hold."""
        edits = [edit for edit in edits if edit.target == Target.CONFIG]
        named = (*changes, *(str(edit.keys[0]) for edit in edits))
        others = (*_BATCHING, *(name for name in named if name not in _BATCHING and name not in _GROUPS))
        # Where the user wrote the sizes, nothing else changes unless Triton insists.
        is_written = bool(self._model.options.model_config_parameters)
        groups, batching = (
            _half(
                self._part(fields)[0],
                msgspec.json.encode({name: value for name, value in changes.items() if name in fields}),
                msgspec.json.encode([edit for edit in edits if edit.keys[0] in fields]),
                lifts_caps=not is_written,
                cpu_only=self._cpu_only and fields is _GROUPS,
            )
            for fields in (_GROUPS, others)
        )
        return Edited(self._part(others)[1] | groups.plain | batching.plain, groups, batching)

    def _part(self, fields: tuple[str, ...]) -> tuple[bytes, dict[str, Any]]:
        """Returns those fields as written and as served, and the fields that belong to neither half."""
        if fields not in self._parts:
            own = [{name: plain[name] for name in fields if name in plain} for plain in self._plains]
            rest = {name: value for name, value in self._plains[0].items() if name not in (*fields, *_GROUPS)}
            self._parts[fields] = (msgspec.json.encode(own), rest)
        return self._parts[fields]


def with_changes(config: ModelConfig, changes: Iterable[Change]) -> ModelConfig:
    if not (changes := [change for change in changes if change.target == Target.CONFIG]):
        return config
    plain = as_plain(config)
    for change in changes:
        put(plain, change.keys, change.value)
    return from_plain(plain)


@functools.lru_cache(maxsize=4096)
def _half(fields_json: bytes, changes_json: bytes, edits_json: bytes, lifts_caps: bool, cpu_only: bool) -> Half:
    changes, edits = msgspec.json.decode(changes_json), msgspec.json.decode(edits_json, type=list[Change])
    tuned_sizes = [edit.value or 0 for edit in edits if edit.keys == ("max_batch_size",)]
    size = tuned_sizes[-1] if tuned_sizes else changes.get("max_batch_size")
    written, *served = (
        default_config(with_changes(from_plain(merged(plain, changes)), edits), cpu_only)
        for plain in _resized(fields_json, size, lifts_caps and not tuned_sizes)
    )
    return Half(as_plain(written), written, served[0] if served else written)


@functools.lru_cache(maxsize=256)
def _resized(fields_json: bytes, size: int | None, lifts_caps: bool) -> list[dict[str, Any]]:
    """Returns the fields as written and, where they differ, as served."""
    written, served = msgspec.json.decode(fields_json)
    plains, own_size = [written, served][: 1 + (served != written)], served.get("max_batch_size", 0)
    if size is None or size == own_size:
        return plains
    return [as_plain(batch_ties.resized(from_plain(plain), own_size, size, lifts_caps)) for plain in plains]
