"""A model's base variants: each combination of the settings that decide its instances and batching."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from google.protobuf import json_format
from msgspec.structs import replace

from tritune.common import model_config
from tritune.common.digest import digest
from tritune.common.errors import InputError
from tritune.common.model_config import ModelConfig
from tritune.common.points import ModelVariant
from tritune.common.settings import Choice, Role, Setting, Target
from tritune.coordinator.config.config_sweep import MOST_VARIANTS, Changes
from tritune.coordinator.engines.member import Member, choice_key
from tritune.coordinator.engines.triton import automatic, batch_ties
from tritune.coordinator.engines.triton.configs import (
    as_plain,
    flatten_plain,
    from_plain,
    model_variant_of,
    placement_of,
)
from tritune.coordinator.engines.triton.editing import Edited, Editor
from tritune.coordinator.engines.triton.model import Model, Variants

BATCHING_FIELDS = ("instance_group", "max_batch_size", "dynamic_batching", "sequence_batching")

_Picks = Sequence[tuple[Setting, Choice]]


class _Skipped(Exception):
    """This combination makes no sense for the model. The message says why."""


def variants_of(model: Model, settings: Sequence[Setting]) -> Variants:
    editor, own = Editor(model), as_plain(model.config)
    default = model_variant_of(model.served, digest(own), is_default=True)
    in_bases = [setting for setting in settings if shapes_batching(setting)]
    configs, placements = {default.key: own}, {default.key: placement_of(model.config) or (0, default.instances)}
    bases: dict[str, ModelVariant] = {}
    shrunk: dict[str, ModelVariant] = {}
    skipped, batchings = [], []

    def add(to: dict[str, ModelVariant], changes: Changes, picks: _Picks, limit: int = 0) -> None:
        base, edited = _base_variant(model, editor, changes, picks)
        if limit and base.batch_limit != limit:  # A tuned delay or preferred size has undone the limit.
            return
        if changes or base.settings:  # Or else it is the default itself.
            configs[base.key], placements[base.key] = edited.plain, edited.groups.placement or (0, base.instances)
            batchings.append(edited.batching.written)
        to[base.key] = base if changes or base.settings else default

    kept_size = automatic.kept_size(model) if _searches_size(settings) else 0
    for changes, picks in _combinations(model, in_bases):
        size = changes.get("max_batch_size", kept_size)
        if size >= kept_size:
            try:
                add(bases, automatic.lifted(model, changes) if kept_size else changes, picks)
            except _Skipped as reason:
                skipped.append((_describe(model.name, changes, picks), str(reason)))
            continue
        # The user asked for neither of these, so one that does not suit their settings goes without a word.
        with contextlib.suppress(_Skipped):
            if limited := automatic.limited(model, changes):
                add(bases, limited, picks, size)
        with contextlib.suppress(_Skipped):
            if size >= model.least_batch:
                add(shrunk, changes, picks)
    skipped += _capped(model, batchings)
    member = Member(
        model.name,
        default,
        tuple(bases.values()),
        written=bool(model.options.model_config_parameters) and not model.server.keep_loaded,
        shrunk=tuple(shrunk.values()),
        placements=placements,
        overlays=tuple(setting for setting in settings if setting not in in_bases),
        in_bases=tuple(setting for setting in in_bases if not setting.is_automatic),
        is_fixed=not any(setting.is_automatic for setting in settings),
        keeps_size=not (model.options.model_config_parameters or any(one.role == Role.BATCH for one in settings)),
    )
    return Variants(member, lambda key: from_plain(configs[key]), skipped)


def shapes_batching(setting: Setting) -> bool:
    changes = (change for choice in setting.choices for change in choice.changes)
    return setting.is_automatic or any(
        one.target == Target.CONFIG and one.keys[0] in BATCHING_FIELDS for one in changes
    )


def _searches_size(settings: Sequence[Setting]) -> bool:
    """Returns whether the batch size is searched, and the user has not listed its values under `tune`."""
    sizes = [setting for setting in settings if setting.role == Role.BATCH]
    return bool(sizes) and all(setting.is_automatic for setting in sizes)


def _combinations(model: Model, settings: Sequence[Setting]) -> Iterator[tuple[Changes, _Picks]]:
    """Yields the changes of each written or automatic variant, and what was picked under `tune` beside them."""
    written = model.options.model_config_parameters
    has_automatic = any(setting.is_automatic for setting in settings)
    tuned_roles = {setting.role for setting in settings if not setting.is_automatic}
    settings = [setting for setting in settings if not (setting.is_automatic and setting.role in tuned_roles)]
    count = max(1, len(written)) * math.prod(len(setting.choices) for setting in settings)
    if tuned_roles and count > MOST_VARIANTS:
        raise InputError(
            f"{model.options.given['tune']}: the settings that change instances or batching give {count:,} "
            f"combinations, and the limit is {MOST_VARIANTS:,}. Shorten their lists, or narrow the automatic ranges."
        )
    for changes in _with_raised(model, written, has_settings=bool(settings), has_automatic=has_automatic):
        for choices in itertools.product(*(setting.choices for setting in settings)):
            picks = list(zip(settings, choices, strict=True))
            values = {one.role: choice.value or int(one.role == Role.INSTANCES) for one, choice in picks if one.role}
            delays = (one.choices.index(choice) for one, choice in picks if one.role == Role.DELAY and one.is_automatic)
            if values.get(Role.BATCH) == 1 and any(delays):  # A batch of one never waits, so one delay is enough.
                continue
            tuned = [(setting, choice) for setting, choice in picks if not setting.is_automatic]
            yield automatic.changes_for(model, values) if has_automatic else changes, tuned


def _with_raised(model: Model, written: Sequence[Changes], has_settings: bool, has_automatic: bool) -> list[Changes]:
    """A member rises with its ensemble's batches, or Triton would unload the ensemble."""
    raised = [{"max_batch_size": size} for size in model.caller_batches if 0 < model.served.max_batch_size < size]
    if written:  # Each of these must suit any of the ensemble's variants.
        return [(raised[-1] if raised else {}) | changes for changes in written]
    if has_automatic or not raised:
        return [{}] if has_settings else []
    return [{}, *raised]


def _base_variant(model: Model, editor: Editor, changes: Changes, picks: _Picks) -> tuple[ModelVariant, Edited]:
    if model.server.keep_loaded:
        raise _Skipped("reload_model_disable is set")
    changed = [(setting, choice) for setting, choice in picks if choice != setting.default]
    # A value that the default has too must still hold against an automatic one.
    edits = [change for _, choice in (picks if changes else changed) for change in choice.changes]
    try:
        edited = editor.edited(changes, edits)
    except json_format.Error as error:
        raise _Skipped(_conflict(model.served, error)) from None
    completed = model_config.copy(edited.batching.completed)
    completed.MergeFrom(edited.groups.completed)
    if 0 < completed.max_batch_size < model.least_batch:
        where = model.options.given.get("tune" if picks else "model_config_parameters", model.options.where)
        raise InputError(
            f"{where}: a max_batch_size of {completed.max_batch_size} for '{model.name}' is below its ensemble's "
            f"{model.least_batch}, and Triton would unload the ensemble. Use {model.least_batch} or more."
        )
    if (preferred := batch_ties.largest_preferred(completed)) > completed.max_batch_size:
        raise _Skipped(f"the preferred batch size {preferred} is above the max_batch_size {completed.max_batch_size}")
    keys = sorted(choice_key(setting, choice.label) for setting, choice in changed)
    key = digest(edited.plain)
    base = model_variant_of(completed, digest(key, keys) if keys else key, is_default=False)
    return replace(base, settings=tuple(sorted((setting.path, choice.label) for setting, choice in changed))), edited


def _capped(model: Model, configs: Sequence[ModelConfig]) -> list[tuple[str, str]]:
    """Tells where a larger variant gathers no larger batches, because of a field that the user did not sweep."""
    larger = [config for config in configs if config.max_batch_size > model.served.max_batch_size]
    if not larger or not all(caps := [batch_ties.cap(config) for config in larger]):
        return []
    size, field = max(filter(None, caps))
    if size > model.served.max_batch_size:
        return []
    return [(f"batches of more than {size} for {model.name}", f"its {field} keeps them from forming")]


def _conflict(served: ModelConfig, error: Exception) -> str:
    if model_config.is_sequence(served):
        return "a sequence model keeps its sequence batcher"
    return "an ensemble has no batcher of its own" if model_config.is_ensemble(served) else str(error)[:200]


def _describe(name: str, changes: Changes, picks: _Picks) -> str:
    pairs = (dict(flatten_plain(changes, "")) | {setting.path: choice.label for setting, choice in picks}).items()
    return f"{name} with " + ", ".join(f"{path} {value}" for path, value in pairs)
