"""A family of queueing models of a Triton server: the search's prior belief about throughput.

A theory says how a batch's time splits between work that instances overlap and a device that they share, how that time
grows with the batch, and where it breaks down. Times are in units of one lone request.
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
    crowding: Array
    width: Array
    waiting: Array
    knee_kind: Array
    knee_place: Array
    knee_steepness: Array
    knee_height: Array
    round_trip: Array
    front_end: Array
    sharpness: Array


DIMENSIONS = len(_Theories._fields)

# The host's share of a lone request. The range overshoots, since many models are nearly all host or all device.
_HOST_SHARE, _PUREST = (-0.15, 1.15), 0.01
_GROWTH = (0.004, 1.1)  # What one more item adds to a batch's time: from nearly nothing to as much as the first.
_GROWS_ALIKE = 0.4  # The chance that host time grows as device time does.
_LANES, _ONE_LANE = (1, 6), 0.5  # The batches that a device runs at once, and the chance that it is one.
_CROWDING, _NO_CROWDING = (0.005, 0.4), 0.5  # What each further busy instance slows the others by.
# Some backends, such as those of language models, run many requests in one instance.
_WIDTH, _IS_WIDE, _IS_WIDE_IF_STREAMING = (1, 256), 0.03, 0.5
_WAITING = (0.3, 1.0)  # The batches that wait while each instance runs one.
_DELAY_DRAINS, _DELAY_TO_DRAIN = 0.7, 1 / 8  # A queue delay of that many lone requests takes this much off the waiting.
# Past a knee, time jumps. The knee is in the batch, or else in all batches at once, or else in the configured maximum.
_KNEE_IN_BATCH, _KNEE_IN_BATCH_OR_ALL = 0.7, 0.87
_KNEE_DOUBLINGS = (1.5, 7.0)  # From a batch of 3 to one of 128.
_KNEE_STEEPNESS = (0.4, 4)  # The share of the jump that each doubling brings.
_NO_KNEE, _KNEE_SLOPE = 0.55, 7  # So the highest jump is to four times the time.
_ROUND_TRIP = (0.003, 0.5)
_FRONT_END = (0.0005, 0.4)  # What the server's front end takes for each request.
_SHARPNESS = (4, 30)  # The slowest part decides, softened because the parts never overlap perfectly.
_LEAST_EXPONENT = -30  # Beyond it, single precision gets slow.


def log_throughput(theories: Array, at: Columns, lone_ms: float, streams: bool) -> Array:
    """Returns the logarithm of the throughput, up to a constant: a row for each theory, a column for each point."""
    theory = _Theories(*theories.T[:, :, None])
    host = np.clip(_linear(theory.host_share, _HOST_SHARE), _PUREST, 1 - _PUREST)
    device_growth = _geometric(theory.device_growth, _GROWTH)
    own_growth = _geometric(_beyond(theory.host_growth, _GROWS_ALIKE), _GROWTH)
    host_growth = np.where(theory.host_growth < _GROWS_ALIKE, device_growth, own_growth)
    lanes = at.devices * _geometric(_beyond(theory.lanes, _ONE_LANE), _LANES)
    crowding = np.where(
        theory.crowding < _NO_CROWDING, 0, _geometric(_beyond(theory.crowding, _NO_CROWDING), _CROWDING)
    )
    width = _geometric(_beyond(theory.width, 1 - (_IS_WIDE_IF_STREAMING if streams else _IS_WIDE)), _WIDTH)

    delay = at.delay_ms / np.float32(lone_ms)
    fill = at.fill(_linear(theory.waiting, _WAITING) * (1 - _DELAY_DRAINS * np.minimum(1, delay / _DELAY_TO_DRAIN)))
    items = fill * at.client_batch
    busy = np.minimum(at.instances, np.maximum(at.load, 1))
    slowdown = (1 + crowding * (busy - 1)) * _knee(theory, at, items, busy)

    device_time = (1 - host) * (1 + device_growth * (items - 1)) * slowdown
    batch_time = device_time + host * (1 + host_growth * (items - 1)) * slowdown + delay * (fill < at.gather)
    round_trip = batch_time + _geometric(theory.round_trip, _ROUND_TRIP)
    per_item = (
        np.maximum(batch_time / (at.instances * width * items), round_trip / (at.load * at.client_batch)),
        device_time / (lanes * width * items),
        _geometric(theory.front_end, _FRONT_END) / at.client_batch,
    )
    sharpness = _geometric(theory.sharpness, _SHARPNESS)
    logs = [np.log(np.asarray(part, np.float32)) for part in per_item]
    slowest = np.maximum(np.maximum(logs[0], logs[1]), logs[2])
    overlap = sum(np.exp(np.maximum(sharpness * (part - slowest), _LEAST_EXPONENT)) for part in logs)
    return np.asarray(-slowest - np.log(overlap) / sharpness, np.float32)


def _knee(theory: _Theories, at: Columns, items: Array, busy: Array) -> Array:
    beyond_one_batch = np.where(theory.knee_kind < _KNEE_IN_BATCH_OR_ALL, items * busy, at.max_batch)
    extent = np.where(theory.knee_kind < _KNEE_IN_BATCH, items, beyond_one_batch)
    doublings = np.log2(extent) - _linear(theory.knee_place, _KNEE_DOUBLINGS)
    past_knee = np.clip(doublings * _geometric(theory.knee_steepness, _KNEE_STEEPNESS), 0, 1)
    return np.asarray(1 + past_knee * np.maximum(0, theory.knee_height - _NO_KNEE) * _KNEE_SLOPE)


def _beyond(share: Array, start: float) -> Array:
    """Stretches the part from `start` to 1 over the whole range."""
    return np.asarray(np.maximum(0, (share - start) / (1 - start)))


def _linear(share: Array, ends: tuple[float, float]) -> Array:
    return np.asarray(ends[0] + (ends[1] - ends[0]) * share, np.float32)


def _geometric(share: Array, ends: tuple[float, float]) -> Array:
    return np.asarray(ends[0] * np.exp(share * np.float32(np.log(ends[1] / ends[0]))), np.float32)
