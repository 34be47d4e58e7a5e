"""Reads variants that were stored without their preferred batch size, as releases up to 0.2.0 stored them."""

from collections import defaultdict

from msgspec.structs import replace

from tritune.common import model_config
from tritune.common.points import ModelVariant
from tritune.coordinator.checkpoint.records import NamedVariant
from tritune.coordinator.ranking.outputs import Check, batch_limits

_Limits = tuple[int, ...]


class PreferredSizes:
    """Takes the size from the stored config, so that a variant equals the one that a plan makes of that config."""

    def __init__(self) -> None:
        # From an output key and the batch limits that a check was stored under, to the limits that it stands for.
        self._moved: dict[tuple[str, _Limits], set[_Limits]] = defaultdict(set)

    def variant(self, named: NamedVariant) -> NamedVariant:
        if not any("preferred_batch_size" in text for text in named.configs):
            return named
        variant = replace(named.variant, models=tuple(map(_with_size, named.variant.models, named.configs)))
        if batch_limits(variant) != batch_limits(named.variant):
            self._moved[named.output_key, batch_limits(named.variant)].add(batch_limits(variant))
        return replace(named, variant=variant)

    def checks(self, check: Check) -> list[Check]:
        """Returns an output check, and a copy for each variant that was checked under another batch limit."""
        moved = self._moved.get((check.settings, check.batch_limits), ())
        return [check, *(replace(check, batch_limits=limits) for limits in moved)]


def _with_size(model: ModelVariant, text: str) -> ModelVariant:
    if model.preferred_size or "preferred_batch_size" not in text:
        return model
    config = model_config.parse(text)
    config.max_batch_size = model.max_batch_size  # Triton may have filled it in.
    return replace(model, preferred_size=model_config.preferred_size(config))
