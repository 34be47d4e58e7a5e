"""Points as arrays, which is the form in which the guided search predicts thousands at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritune.common.points import ModelVariant, Point
from tritune.coordinator.engines.member import Member
from tritune.coordinator.search.space import Space

Array = NDArray[np.floating[Any]]  # Single precision where it is large.
Indices = NDArray[np.intp]

_IDENTITIES = 16_777_213  # The largest prime that a float32 holds exactly.


@dataclass(frozen=True)
class Columns:
    """Holds many points, as one array for each coordinate."""

    instances: Array
    devices: Array
    max_batch: Array  # The config's max_batch_size, which decides what it allocates and how large a request it takes.
    gather: Array  # The most requests in one batch.
    client_batch: Array
    delay_ms: Array
    load: Array  # Requests in flight.
    identity: Array  # Equal where the base variants are.
    choices: Indices  # A row for each point, with the number of its choice for each tuned setting.

    @classmethod
    def of(cls, space: Space, points: Sequence[Point]) -> "Columns":
        rows, member = [], space.members[0]
        for point in points:
            model, demand, instances = point.variant.models[0], point.demands[0], space.instances(point.variant)
            devices = instances / max(1, model.instances) or 1
            gather = max(1, model.batch_limit // demand.batch_size)
            identity = int.from_bytes(model.base_key.encode()[-12:], "little") % _IDENTITIES
            sizes = (max(1, model.max_batch_size), gather, demand.batch_size)
            rows.append((instances, devices, *sizes, model.delay_us / 1000, demand.load or 1, identity))
        numbers = {model: choice_numbers(member, model) for model in {point.variant.models[0] for point in points}}
        choices = np.array([numbers[point.variant.models[0]] for point in points], np.intp)
        numeric = np.array(rows, np.float32).reshape(-1, len(fields(cls)) - 1).T
        return cls(*numeric, choices=choices.reshape(len(points), len(member.settings)))  # type: ignore[misc]

    @classmethod
    def of_choices(cls, choices: Indices) -> "Columns":
        """Returns points that differ only in their tuned settings, as an engine's do."""
        return cls(*np.ones((len(fields(cls)) - 1, len(choices)), np.float32), choices=choices)  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.load)

    @property
    def largest_batch(self) -> Array:
        """Returns the items of a full batch."""
        return self.gather * self.client_batch

    def take(self, index: Indices) -> "Columns":
        return Columns(*(getattr(self, field.name)[index] for field in fields(self)))

    def join(self, other: "Columns") -> "Columns":
        return Columns(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    def at(self, load: Array) -> "Columns":
        return replace(self, load=load.astype(np.float32))

    @property
    def full_load(self) -> Array:
        """Returns the lightest load that fills every batch: one batch for each instance, and one that waits."""
        return (self.instances + 1) * self.gather

    def saturated(self) -> "Columns":
        """Returns the same variants under a load that fills every batch."""
        return self.at(2 * self.full_load)

    def fill(self) -> Array:
        """Returns the batch that each load can fill."""
        return np.asarray(np.clip(self.load / (self.instances + 1), 1, self.gather), np.float32)

    def ones(self) -> Array:
        return np.ones(len(self), np.float32)


def choice_numbers(member: Member, model: ModelVariant) -> tuple[int, ...]:
    """Returns the number of a variant's choice for each setting.

    A default value that the user did not list has the number after the last choice.
    """
    labels = member.labels(model)
    return tuple([*setting.labels, labels[setting.path]].index(labels[setting.path]) for setting in member.settings)
