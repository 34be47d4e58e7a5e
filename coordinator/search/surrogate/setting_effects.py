"""The prior belief about tuned settings: each may do nothing, shift a metric, or interact with others and the load."""

from collections.abc import Sequence

import numpy as np

from tritune.common.settings import Setting
from tritune.coordinator.search.surrogate.columns import Array, Indices

# The kinds of effect that a setting may have. Each has the deviation of its own effect on a metric's logarithm, that of
# the part which depends on instances, batch and load, and its chance before anything is measured.
_KINDS = np.array(
    [
        (0.004, 0.002, 0.25),  # Nothing.
        (0.05, 0.025, 0.2),  # A few percent.
        (0.18, 0.04, 0.2),  # A steady gain or loss.
        (0.14, 0.16, 0.2),  # A gain here and a loss there, as with threads and instances.
        (0.45, 0.14, 0.15),  # Several times the speed, as with precision.
    ]
)
KIND_COUNT = len(_KINDS)
LOG_CHANCES = np.log(_KINDS[:, 2])
SLIGHT, UNKNOWN = 1, 3  # The kinds to assume of a tail's length, and of anything before the readings are weighed.
_PAIR_SHARE = 0.35  # Two settings interact by this share of their own effects.
_ORDERED_SHARE = 0.9  # How much of a numeric value's effect is shared with its neighbours.
_ORDERED_REACH = 0.6  # Of the whole list.


class SettingEffects:
    """Knows how alike the choices of each tuned setting are."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self._likeness = list(map(_likeness_of, settings))

    def __len__(self) -> int:
        return len(self._likeness)

    def likeness(self, left: Indices, right: Indices) -> Array:
        """Returns how alike each pair of points is in each setting, from 0 to 1."""
        tables = (table[left[:, index]][:, right[:, index]] for index, table in enumerate(self._likeness))
        return np.array(list(tables)).reshape(len(self), len(left), len(right))


def covariance(kinds: Indices, likeness: Array, smooth: Array) -> Array:
    """Returns the covariance that settings add, as a matrix for each row of `kinds`.

    `smooth` says how alike the points' instances and loads are.
    """
    own, varying, flat = _KINDS[kinds, 0], _KINDS[kinds, 1], likeness.reshape(len(likeness), -1)
    pairs = ((own @ flat) ** 2 - own**2 @ flat**2) / 2
    total = own**2 @ flat + smooth.ravel() * (varying**2 @ flat) + _PAIR_SHARE**2 * pairs
    return np.asarray(total.reshape(len(kinds), *smooth.shape))


def variance(kinds: Indices) -> float:
    """Returns the prior variance that settings with these kinds of effect add at any point."""
    return float(covariance(kinds[None], np.ones((len(kinds), 1, 1)), np.ones((1, 1))).item())


def _likeness_of(setting: Setting) -> Array:
    """Returns how alike each pair of choices is. The last row and column are for a default that was not listed."""
    count = len(setting.choices)
    table = np.eye(count + 1)
    if setting.is_ordered and count > 2:
        places = np.argsort(np.argsort([choice.value for choice in setting.choices])) / (count - 1)
        distance = np.sqrt(3) * np.abs(places[:, None] - places) / _ORDERED_REACH
        table[:count, :count] += _ORDERED_SHARE * ((1 + distance) * np.exp(-distance) - np.eye(count))
    return table
