"""What each kind of metric is expected to depend on. The figures were fitted on recorded tables."""

import itertools
from collections.abc import Sequence

import numpy as np

from tritune.coordinator.search.surrogate.columns import Array, Columns
from tritune.coordinator.search.surrogate.gaussian_process import Hypothesis, Kernel

# Length scales: a metric is expected to change its course within so many doublings of each feature.
_SCALES = {"items": 2.5, "instances": 1.5, "queue": 3, "pressure": 5, "max_batch": 14, "client_batch": 4, "delay": 4}
_PRESSURE_RANGE = (-3, 2)  # Doublings. Beyond these, more or less load changes nothing in kind.
ENGINE_DOUBLINGS = 2.5  # Of the running requests, over which a setting may change its effect.
_UNEVEN_FROM_DOUBLINGS = 3  # Batches of eight vary as much as any.
_LARGE_BATCH = 64  # The unit in which memory is expected to grow.
# The deviations of the linear terms.
_ANY_LEVEL, _TAIL_LEVEL = 5, 0.05
_UNEVEN_SLOPE, _MEMORY_SLOPE, _OTHER_SLOPE = 0.15, 0.3, 0.6


def uneven(at: Columns) -> Array:
    """Returns how uneven each point's batches are, from 0 to 1.

    It is near 1 where batches form, but the load does not fill them. Their sizes then vary, and the tail is long.
    """
    is_batched = np.clip(np.log2(at.fill()) / _UNEVEN_FROM_DOUBLINGS, 0, 1)
    return np.asarray(is_batched * np.clip((at.full_load - at.load) / at.gather, 0, 1))


def _pressure(at: Columns) -> Array:
    """Returns the load against what the instances hold when full, in doublings."""
    return np.asarray(np.clip(np.log2(at.load / (at.instances * at.gather)), *_PRESSURE_RANGE))


def _features(at: Columns) -> list[Array]:
    fill = at.fill()
    return [
        np.log2(fill * at.client_batch) / _SCALES["items"],
        np.log2(at.instances) / _SCALES["instances"],
        np.clip(np.log2(at.load / (at.instances * fill)), *_PRESSURE_RANGE) / _SCALES["queue"],
        _pressure(at) / _SCALES["pressure"],
        np.log2(at.max_batch) / _SCALES["max_batch"],
        np.log2(at.client_batch) / _SCALES["client_batch"],
        np.log2(1 + at.delay_ms) / _SCALES["delay"],
        np.log2(at.devices),
    ]


def _footprint(at: Columns) -> list[Array]:
    """Returns the features in which memory is linear.

    Memory is a sum: the server, each instance's weights, and each instance's room for a batch.
    """
    sizes = (at.ones(), at.max_batch / _LARGE_BATCH, at.fill() * at.client_batch / _LARGE_BATCH)
    return [
        at.ones(),
        at.devices,
        *(_MEMORY_SLOPE * count * size for count in (at.ones(), at.instances) for size in sizes),
    ]


def _hypotheses(amplitudes: Sequence[float], noises: Sequence[float]) -> tuple[Hypothesis, ...]:
    return tuple(itertools.starmap(Hypothesis, itertools.product(amplitudes, noises)))


THROUGHPUT = Kernel(
    _features,
    lambda at: [_ANY_LEVEL * at.ones()],
    _hypotheses(amplitudes=(0.04, 0.1, 0.3), noises=(0.012, 0.03)),
)
TAIL = Kernel(
    _features,
    lambda at: [_TAIL_LEVEL * at.ones(), _UNEVEN_SLOPE * uneven(at)],
    _hypotheses(amplitudes=(0.04, 0.1, 0.3), noises=(0.03, 0.08)),
)
MEMORY = Kernel(_features, _footprint, _hypotheses(amplitudes=(0.02, 0.1, 0.4), noises=(0.005, 0.03)))
OTHER = Kernel(
    _features,
    lambda at: [_ANY_LEVEL * at.ones(), *(_OTHER_SLOPE * feature for feature in _features(at)[:3])],
    _hypotheses(amplitudes=(0.1, 0.4, 1.0), noises=(0.02, 0.08)),
)
# An engine batches by itself, so its figures depend only on its settings and on the requests that run at once.
ENGINE = Kernel(
    lambda at: [np.log2(at.load) / ENGINE_DOUBLINGS / 2],
    lambda at: [_ANY_LEVEL * at.ones()],
    _hypotheses(amplitudes=(0.05, 0.2), noises=(0.02, 0.05)),
)
