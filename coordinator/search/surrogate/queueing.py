"""A family of queueing models of a Triton server: the search's prior belief about throughput.

A theory says how a batch's time splits between work that instances overlap and a device that they share, how that time
grows with the batch, and at which size it jumps. Times are in units of one lone request.
"""

from typing import NamedTuple

import numpy as np

from tritune.coordinator.search.surrogate.columns import Array, Columns


class _Theories(NamedTuple):
    """The parameters of many queueing models.

    Each field lies between 0 and 1, where every value is equally likely. The ranges below give it its meaning.
    """

    host_share: Array
    device_growth: Array
    host_growth: Array
    lanes: Array
    width: Array
    knee_place: Array
    knee_height: Array
    round_trip: Array


DIMENSIONS = len(_Theories._fields)

# The host's share of a lone request. The range overshoots, since many models are nearly all host or all device.
_HOST_SHARE, _PUREST = (-0.15, 1.15), 0.01
_GROWTH = (0.004, 1.1)  # What one more item adds to a batch's time: from nearly nothing to as much as the first.
_LANES, _ONE_LANE = (1, 6), 0.5  # The batches that a device runs at once, and the chance that it is one.
# Some backends, such as those of language models, run many requests in one instance.
_WIDTH, _IS_WIDE, _IS_WIDE_IF_STREAMING = (1, 256), 0.03, 0.5
# Past a knee between batches of 3 and 128, the time jumps to as much as four times. Most models have none.
_KNEE_DOUBLINGS, _KNEE_HEIGHT, _NO_KNEE = (1.5, 7.0), (1, 4), 0.55
_ROUND_TRIP = (0.003, 0.5)
_SHARPNESS = 10  # The slower of host and device decides, softened because they never overlap perfectly.


def log_throughput(theories: Array, at: Columns, lone_ms: float, streams: bool) -> Array:
    """Returns the logarithm of the throughput, up to a constant: a row for each theory, a column for each point."""
    theory = _Theories(*theories.T[:, :, None])
    host = np.clip(_linear(theory.host_share, _HOST_SHARE), _PUREST, 1 - _PUREST)
    lanes = at.devices * _geometric(_beyond(theory.lanes, _ONE_LANE), _LANES)
    width = _geometric(_beyond(theory.width, 1 - (_IS_WIDE_IF_STREAMING if streams else _IS_WIDE)), _WIDTH)

    items = at.fill() * at.client_batch
    past_knee = np.clip(np.log2(items) - _linear(theory.knee_place, _KNEE_DOUBLINGS), 0, 1)
    slowdown = 1 + past_knee * (_linear(_beyond(theory.knee_height, _NO_KNEE), _KNEE_HEIGHT) - 1)
    device_time = (1 - host) * (1 + _geometric(theory.device_growth, _GROWTH) * (items - 1)) * slowdown
    host_time = host * (1 + _geometric(theory.host_growth, _GROWTH) * (items - 1)) * slowdown
    batch_time = device_time + host_time + at.delay_ms / np.float32(lone_ms) * (at.fill() < at.gather)
    round_trip = batch_time + _geometric(theory.round_trip, _ROUND_TRIP)

    by_instances = np.maximum(batch_time / (at.instances * width * items), round_trip / (at.load * at.client_batch))
    by_device = device_time / (lanes * width * items)
    slower, quicker = np.maximum(by_instances, by_device), np.minimum(by_instances, by_device)
    overlap = np.maximum(quicker / slower, 0.1) ** _SHARPNESS  # Single precision is slow at far smaller numbers.
    return np.asarray(-np.log(slower) - np.log1p(overlap) / _SHARPNESS, np.float32)


def _beyond(share: Array, start: float) -> Array:
    """Stretches the part from `start` to 1 over the whole range."""
    return np.asarray(np.maximum(0, (share - start) / (1 - start)))


def _linear(share: Array, ends: tuple[float, float]) -> Array:
    return np.asarray(ends[0] + (ends[1] - ends[0]) * share, np.float32)


def _geometric(share: Array, ends: tuple[float, float]) -> Array:
    return np.asarray(ends[0] * np.exp(share * np.float32(np.log(ends[1] / ends[0]))), np.float32)
