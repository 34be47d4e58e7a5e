"""The value that a variant gives to each tuned setting."""

from typing import Any

from tritune.common.points import ModelVariant
from tritune.coordinator.checkpoint.records import Model


def labels_of(model: Model, variant: ModelVariant) -> dict[str, str]:
    """Returns the label of each of a model's tuned settings."""
    return {setting.path: setting.default.label for setting in model.settings} | dict(variant.settings)


def settings_of(model: Model, variant: ModelVariant) -> dict[str, Any]:
    """Returns the value of each of a model's tuned settings."""
    values = {
        (setting.path, choice.label): choice.value
        for setting in model.settings
        for choice in (setting.default, *setting.choices)
    }
    # With all_points a variant may have a value that only an earlier sweep searched.
    labels = labels_of(model, variant)
    build = next((labels[one.path] for one in model.settings if one.chooses_build), "")
    of_others = {one.path for one in model.settings if not one.is_for(build)}
    return {path: values.get((path, label), label) for path, label in labels.items() if path not in of_others}
