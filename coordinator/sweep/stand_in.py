"""Which variant's outputs are the standard where the default does not start: the nearest to it that does. Pure."""

import math
from collections.abc import Iterator

from tritune.common.points import ModelVariant, Variant
from tritune.common.settings import Setting
from tritune.coordinator.engines.member import Member
from tritune.coordinator.search.space import Space
from tritune.coordinator.sweep.study import Study


def distance(study: Study, space: Space, variant: Variant) -> tuple[float, ...]:
    """Returns a key that is the smaller, the likelier a variant is to answer as the default would.

    A changed name, such as a precision, weighs more than any changed number, which is mostly a size.
    """
    named = study.named(variant)
    if named.output_key == study.named(space.default).output_key:
        return (0,)
    names = numbers = steps = 0.0
    for member, model, changes in zip(space.members, variant.models, named.changes, strict=True):
        for setting, label in _changed(member, model):
            if setting.is_ordered:
                numbers += 1
            else:
                names += 1
            steps += _by_nearness(setting).index(label)
        if member.written and (base := member.base_of(model)) in member.variants:
            names += len(changes.keys() - dict(model.settings).keys())
            steps += member.variants.index(base)
    return (1, names, numbers, steps)


def nearer(space: Space, variant: Variant) -> Iterator[Variant]:
    """Yields the variants that have one setting nearer to the default's."""
    for index, (member, model) in enumerate(zip(space.members, variant.models, strict=True)):
        for setting, own in _changed(member, model):
            labels = _by_nearness(setting)
            others = (member.with_labels(model, {setting.path: label}) for label in labels[: labels.index(own)])
            yield from (variant.with_model(index, other) for other in others if other)


def _changed(member: Member, model: ModelVariant) -> Iterator[tuple[Setting, str]]:
    """Yields the settings that may change the answers, and that differ from the default's.

    The sizes that an engine brings for the search do not change them.
    """
    labels = dict(model.settings)
    for setting in member.settings:
        if setting.path in labels and not (setting.is_automatic and setting.is_ordered):
            yield setting, labels[setting.path]


def _by_nearness(setting: Setting) -> list[str]:
    """Returns a setting's labels from the default's on: numbers by their distance from it, and others as listed."""
    try:
        usual = float(setting.default.label) if setting.is_ordered else math.nan
    except ValueError:
        usual = math.nan
    choices = setting.choices if math.isnan(usual) else sorted(setting.choices, key=lambda one: abs(one.value - usual))
    return list(dict.fromkeys([setting.default.label, *(choice.label for choice in choices)]))
