"""The chance that a point works, learnt from those that were refused, ran out of memory, or answered wrongly."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tritune.common import outcome
from tritune.common.outcome import Failure
from tritune.common.settings import Setting
from tritune.coordinator.search.surrogate.columns import Array, Columns

Causes = Mapping[str, float]  # How likely each measure of size is to be the one that decides. "" stands for none.
Blame = Callable[[Setting], float]  # How likely a setting is to be at fault, against 1 for any.

_UNKNOWN_ROOM = 3  # Doublings below a failure at which things are taken to work, where nothing is known to.
_FLUKE = 0.01  # The weight of a failure's following no rule.

_ONE_SETTING, _TWO_SETTINGS = 1.0, 0.4  # The weights of such rules, against 1 for a rule about size alone.
_MOST_PAIRED = 8  # Settings.
_SIZE_RANGE = 5.0  # The doublings over which a bound is equally likely to lie anywhere.
_SHARED_CAUSE = 2.0  # What each other failure that a rule explains adds to its log weight.

BY_SETTINGS: Causes = {"": 1.0}
BY_BATCH: Causes = {"batch_limit": 1.0}
_BY_MEMORY: Causes = {"": 0.05, "instances": 0.3, "max_batch": 0.3, "both": 1.0}
_BY_REFUSAL: Causes = {"": 1.0, "instances": 0.1, "max_batch": 0.4, "both": 0.1}
_BY_LOAD: Causes = {"": 0.2, "batch": 1.0, "in_flight": 0.5, "load": 0.3}
BY_CRASH: Causes = {"": 0.5, "batch_limit": 1.0, "both": 0.3}


def causes_of(failure: Failure) -> Causes:
    """Returns the likely causes of a failure of this kind."""
    if not failure.whole_variant:
        return _BY_LOAD
    return BY_CRASH if failure.is_crash else _BY_MEMORY if failure.kind == outcome.OUT_OF_MEMORY else _BY_REFUSAL


def any_setting(_: Setting) -> float:
    """Blames all settings equally."""
    return 1.0


def chance_of_working(
    settings: Sequence[Setting],
    working: Columns,
    failed: Columns,
    causes: Sequence[Causes],
    at: Columns,
    blame: Blame = any_setting,
) -> Array:
    """Returns the chance that each point of `at` works.

    It explains each failure by rules such as "int8 with CUDA graphs" or "fp32 above this size".

    A rule that a working point contradicts is out. The others are weighed by how simple they are, and by how many
    failures they explain.
    """
    everything = working.join(failed).join(at)
    sizes, good, bad = _sizes(everything), slice(len(working)), slice(len(working), len(working) + len(failed))
    risk = np.zeros(len(everything), np.float32)
    for row, own_causes in enumerate(causes, len(working)):
        priors, conditions = map(np.array, zip(*_conditions(settings, everything.choices, row, blame), strict=True))
        weights, matches = [], []
        for name, cause_weight in own_causes.items():
            size = sizes[name]
            floor = size[row] - _UNKNOWN_ROOM if name else -1.0
            highest_good = np.where(conditions[:, good], size[good], -np.inf).max(1, initial=-np.inf)
            start = np.where(np.isfinite(highest_good), highest_good, max(floor, -1.0))
            room = size[row] - start
            possible = room > 0
            beyond = np.clip((size - start[possible, None]) / room[possible, None], 0, 1).astype(np.float32)
            matches.append(conditions[possible] * beyond)
            weights.append(cause_weight * priors[possible] * (room[possible] / _SIZE_RANGE if name else 1.0))
        match = np.concatenate(matches)
        weight = np.concatenate(weights) * np.exp(_SHARED_CAUSE * (match[:, bad].sum(1, dtype=np.float64) - 1))
        risk = np.maximum(risk, weight @ match / (weight.sum() + _FLUKE))
    return np.asarray(1 - risk[len(working) + len(failed) :], np.float32)


def _sizes(at: Columns) -> dict[str, Array]:
    batch = at.fill() * at.client_batch
    extents = {
        "": at.ones(),
        "instances": at.instances,
        "max_batch": at.max_batch,
        "batch_limit": at.largest_batch,
        "both": at.instances * at.max_batch,
        "batch": batch,
        "in_flight": batch * np.minimum(at.instances, at.load),
        "load": at.load,
    }
    return {name: np.log2(extent) for name, extent in extents.items()}


def _conditions(
    settings: Sequence[Setting], choices: NDArray[np.intp], row: int, blame: Blame
) -> Iterator[tuple[float, NDArray[np.bool_]]]:
    """Yields each condition on settings that one point meets: its prior weight, and all the points that meet it."""
    yield 1.0, np.ones(len(choices), bool)
    singles = []
    for index, setting in enumerate(settings):
        column, own = choices[:, index], choices[row, index]
        masks = [column == own]
        if setting.is_ordered and len(setting.choices) > 2 and own < len(setting.choices):
            values = np.array([*(choice.value for choice in setting.choices), np.nan])[column]
            masks += [values >= values[row], values <= values[row]]
        singles.append((blame(setting), masks))
        yield from ((blame(setting) * _ONE_SETTING / len(masks), mask) for mask in masks)
    # The values that are rarest among the points are the likeliest to be at fault.
    paired = sorted(singles, key=lambda pair: int(pair[1][0].sum()))[:_MOST_PAIRED]
    for (a, first), (b, second) in itertools.combinations(paired, 2):
        pairs = list(itertools.product(first[:2], second[:2]))
        yield from ((a * b * _TWO_SETTINGS / len(pairs), ours & theirs) for ours, theirs in pairs)
