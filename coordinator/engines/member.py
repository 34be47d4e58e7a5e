"""The variants of one model.

There may be millions, so they are not listed. Base variants are: they differ in instances and batching, or are the
ones that the user wrote. The other settings are overlays, any combination of which may be laid over any base.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from tritune.common.digest import digest
from tritune.common.points import DEFAULT_KEY, OVERLAY_MARK, ModelVariant
from tritune.common.settings import Change, Role, Setting

Labels = Mapping[str, str]  # From the path of each setting to the label of its value.


@dataclass(frozen=True)
class Member:
    name: str
    default: ModelVariant
    variants: tuple[ModelVariant, ...] = ()  # The base variants.
    written: bool = False  # The user wrote the base variants, so each must be measured.
    # By a base variant's key: the instances that do not depend on the number of GPUs, and those that each GPU adds.
    placements: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    overlays: tuple[Setting, ...] = ()
    in_bases: tuple[Setting, ...] = ()  # Settings under `tune` that change instances or batching.
    is_fixed: bool = False  # No automatic setting is searched.
    keeps_size: bool = False  # Its max_batch_size is not searched, and rises only where its ensemble's does.
    is_engine: bool = False  # It serves a language model, batches by itself, and is dear to start.
    gpus_needed: Callable[[ModelVariant], int] | None = None  # Set where its settings say how many GPUs it takes.
    # Whether the engine takes a variant's settings together. It never rules out the default.
    allows: Callable[[ModelVariant], bool] = lambda variant: True
    # Variants with a smaller max_batch_size than the default's. They refuse requests that it takes, so they are bases
    # only on hardware that has no room for the default.
    shrunk: tuple[ModelVariant, ...] = ()

    @property
    def settings(self) -> tuple[Setting, ...]:
        """All those under `tune`."""
        return (*self.in_bases, *self.overlays)

    @property
    def is_automatic(self) -> bool:
        return bool(self.variants) and not (self.written or self.is_fixed)

    @property
    def bases(self) -> tuple[ModelVariant, ...]:
        return self.variants or (self.default,)

    @property
    def count(self) -> int:
        return len(self.bases) * sum(math.prod(map(len, labels.values())) for labels in self._labels_by_build())

    def build_of(self, labels: Labels) -> str:
        """Returns the label of the build among those of a variant, or nothing if the model has only one."""
        return labels[self._build_setting.path] if self._build_setting else ""

    def may_outgrow(self, called: "Member") -> bool:
        """Returns whether the search could give it larger batches than a model that it calls takes, and need not.

        Where the default's sizes differ so already, it does not hand its batches on whole. Listed sizes are all tried.
        """
        if not self.is_automatic or any(setting.role == Role.BATCH for setting in self.in_bases):
            return False
        can_fit = min(base.batch_limit for base in self.bases) <= max(base.max_batch_size for base in called.bases)
        return can_fit and 0 < self.default.max_batch_size <= called.default.max_batch_size

    def without_room(self) -> "Member":
        """Returns the member for hardware on which its default runs out of memory as it loads."""
        # They come first, so `nearest` takes them before a variant with the same batches and a larger size.
        return dataclasses.replace(self, variants=(*self.shrunk, *self.variants), shrunk=())

    def all_variants(self) -> Iterator[ModelVariant]:
        for options in self._labels_by_build():
            for labels in itertools.product(*options.values()):
                for base in self.bases:
                    yield self.overlay(base, dict(zip(options, labels, strict=True)))

    def _labels_by_build(self) -> Iterator[dict[str, list[str]]]:
        """Yields, for each build, the labels that each overlay may have with it."""
        for build in self._build_setting.labels if self._build_setting else [""]:
            own = {one.path: one.labels if one.is_for(build) else [one.default.label] for one in self.overlays}
            yield own | ({self._build_setting.path: [build]} if self._build_setting else {})

    def overlay(self, base: ModelVariant, labels: Labels) -> ModelVariant:
        """A value that the model has already changes nothing, so the variant keeps its key and its measurements."""
        build = self.build_of(labels)
        own = (one for one in self.overlays if one.is_for(build))
        changed = {one.path: labels[one.path] for one in own if labels[one.path] != one.default.label}
        if not changed:
            return base
        overlay_key = digest(sorted(self._choice_keys[pair] for pair in changed.items()))
        key = base.key.removeprefix(f"{DEFAULT_KEY}-") + OVERLAY_MARK + overlay_key
        return replace(base, key=key, settings=tuple(sorted([*base.settings, *changed.items()])))

    def base_of(self, variant: ModelVariant) -> ModelVariant:
        return self._bases_by_key.get(variant.base_key, variant)

    def labels(self, variant: ModelVariant) -> dict[str, str]:
        return {setting.path: setting.default.label for setting in self.settings} | dict(variant.settings)

    def changes(self, variant: ModelVariant) -> list[Change]:
        labels = dict(variant.settings)
        return [
            change for one in self.settings if one.path in labels for change in one.choice(labels[one.path]).changes
        ]

    def with_labels(self, variant: ModelVariant, labels: Labels) -> ModelVariant | None:
        """Returns the variant that differs only in those settings. None where that combination was skipped."""
        wanted = self.labels(variant) | dict(labels)
        if all(setting.path not in labels for setting in self.in_bases):
            return self.overlay(self.base_of(variant), wanted)
        return self.nearest(variant.instances, variant.batch_limit, wanted, variant.delay_us)

    def nearest(self, instances: float, batch: float, labels: Labels, delay_us: int = 0) -> ModelVariant | None:
        """Returns the variant with those settings whose instances and batch are nearest to the ones given."""

        def distance(base: ModelVariant) -> tuple[float, int]:
            pairs = ((base.instances, instances), (base.batch_limit, batch))
            apart = sum(abs(math.log(max(have, 1) / max(want, 1))) for have, want in pairs)
            return round(apart, 6), abs(base.delay_us - delay_us)

        fixed = [setting.path for setting in self.in_bases if setting.path in labels]
        bases = [base for base in self.bases if all(self.labels(base)[path] == labels[path] for path in fixed)]
        return self.overlay(min(bases, key=distance), labels) if bases else None

    @functools.cached_property
    def _build_setting(self) -> Setting | None:
        return next((setting for setting in self.overlays if setting.chooses_build), None)

    @functools.cached_property
    def _bases_by_key(self) -> dict[str, ModelVariant]:
        own = {self.default.key.removeprefix(f"{DEFAULT_KEY}-"): self.default}
        return own | {base.key: base for base in (*self.bases, *self.shrunk)}

    @functools.cached_property
    def _choice_keys(self) -> dict[tuple[str, str], str]:
        return {
            (setting.path, choice.label): choice_key(setting, choice.label)
            for setting in self.overlays
            for choice in setting.choices
        }


def choice_key(setting: Setting, label: str) -> str:
    """Spelt out, as the keys of stored variants depend on it."""
    choice = setting.choice(label)
    changes = [(one.target.value, one.file, one.keys, one.value) for one in choice.changes]
    return digest(setting.path, label, changes, *filter(None, [choice.files]))
