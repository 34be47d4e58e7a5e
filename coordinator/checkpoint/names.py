"""Names that stay the same for as long as a checkpoint lives: of variants, and of hardware classes."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from tritune.common.hardware import Hardware
from tritune.common.points import Variant
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.checkpoint.records import HardwareClass, NamedVariant, variant_id


def name_class(contents: Contents, hardware: Hardware) -> HardwareClass:
    taken = {known.name for known in contents.classes.values()}
    short = hardware.short_name
    names = itertools.chain([short], (f"{short}-v{number}" for number in itertools.count(2)))
    return HardwareClass(hardware, next(name for name in names if name not in taken))


class VariantNames:
    """Numbers a subject's variants in the order in which they are first asked for."""

    def __init__(self, contents: Contents, subject: str, models: Sequence[str], entries: Sequence[int]) -> None:
        self._subject, self._models, self._entries = subject, models, entries
        self._labels: dict[tuple[str, object], str] = {}
        self._next: dict[str, int] = defaultdict(int)
        for known in contents.variants.values():
            if known.subject == subject:
                for index, label in enumerate(known.labels):
                    model, _, number = label.rpartition("_config_")
                    self._next[model] = max(self._next[model], int(number) + 1 if number.isdecimal() else 0)
                    self._labels[model, self._identity(known.variant, index)] = label

    def name(self, variant: Variant, configs: Sequence[str], changes: Sequence[dict[str, str]]) -> NamedVariant:
        labels = tuple(self._label(variant, index) for index in range(len(self._models)))
        name = ",".join(labels[index] for index in self._entries)
        identity = variant_id(self._subject, variant)
        return NamedVariant(identity, self._subject, name, variant, labels, tuple(configs), tuple(changes))

    def _identity(self, variant: Variant, index: int) -> tuple[object, ...]:
        """Returns the key under which one model's variant is named.

        The name of a model that takes requests stands for its members' configs too.
        """
        if index not in self._entries:
            return (0, variant.models[index].key)
        members = (
            model_variant.key for other, model_variant in enumerate(variant.models) if other not in self._entries
        )
        return (variant.gpu_count, variant.models[index].key, *members)

    def _label(self, variant: Variant, index: int) -> str:
        model, identity = self._models[index], self._identity(variant, index)
        if not identity[0] and all(str(key).startswith("default") for key in identity[1:]):
            return f"{model}_config_default"
        if (model, identity) not in self._labels:
            self._labels[model, identity] = f"{model}_config_{self._next[model]}"
            self._next[model] += 1
        return self._labels[model, identity]
