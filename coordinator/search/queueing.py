"""A family of queueing models of a Triton server: the search's prior belief about throughput.

A theory is a row of numbers between 0 and 1, each uniformly likely. It says how a batch's time splits between
work that instances overlap and a device that they share, how that time grows with the batch, and where it breaks
down. Times are in units of one lone request.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritune.common.points import Point
from tritune.coordinator.search.space import Space

Array = NDArray[np.floating[Any]]  # Single precision where it is large.
DIMENSIONS = 14


@dataclass(frozen=True)
class Columns:
    """Points, one array for each coordinate."""

    instances: Array
    devices: Array
    max_batch: Array
    gather: Array  # The most requests in one batch.
    client_batch: Array
    delay_ms: Array
    load: Array  # Requests in flight; or the rate, until it has been translated.
    identity: Array  # Equal where the configs are.

    @classmethod
    def of(cls, space: Space, points: Sequence[Point]) -> "Columns":
        rows = []
        for point in points:
            model_variant, demand, instances = point.variant.models[0], point.demands[0], space.instances(point.variant)
            devices = instances / max(1, model_variant.instances) or 1
            gather = max(1, model_variant.max_batch_size // demand.batch_size) if model_variant.batching else 1
            identity = int.from_bytes(model_variant.key.encode()[-12:], "little") % 16_777_213  # Exact in a float32.
            sizes = (max(1, model_variant.max_batch_size), gather, demand.batch_size)
            rows.append((instances, devices, *sizes, model_variant.delay_us / 1000, demand.load or 1, identity))
        return cls(*np.array(rows, np.float32).reshape(-1, len(fields(cls))).T)

    def __len__(self) -> int:
        return len(self.load)

    def take(self, index: NDArray[np.intp]) -> "Columns":
        return Columns(*(getattr(self, field.name)[index] for field in fields(self)))

    def join(self, other: "Columns") -> "Columns":
        return Columns(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    def at(self, load: Array) -> "Columns":
        return replace(self, load=load.astype(np.float32))

    def saturated(self) -> "Columns":
        """Under a load that fills every batch."""
        return self.at(2 * (self.instances + 1) * self.gather)

    def fill(self, waiting: float | Array = 0.7) -> Array:
        """The batch that a load can fill. While each instance runs one, about `waiting` more is in the queue."""
        return np.asarray(np.clip(self.load / (self.instances + waiting), 1, self.gather), np.float32)


def log_throughput(theories: Array, at: Columns, lone_ms: float, streams: bool) -> Array:
    """For each theory and point, up to a constant."""
    u = theories.T[:, :, None]
    host = np.clip(1.3 * u[0] - 0.15, 0.01, 0.99)
    device_growth = _between(u[1], 0.004, 1.1)
    host_growth = np.where(u[2] < 0.4, device_growth, _between((u[2] - 0.4) / 0.6, 0.004, 1.1))
    lanes = at.devices * _between(np.maximum(0, 2 * u[3] - 1), 1, 6)
    crowding = np.where(u[4] < 0.5, 0, _between(2 * u[4] - 1, 0.005, 0.4))
    # Some backends, such as those of language models, run many requests in one instance.
    share = 0.5 if streams else 0.03
    width = _between(np.maximum(0, (u[5] - 1 + share) / share), 1, 256)

    delay = at.delay_ms / np.float32(lone_ms)
    waiting = (0.3 + 0.7 * u[6]) * (1 - 0.7 * np.minimum(1, 8 * delay))
    fill = at.fill(waiting)
    items = fill * at.client_batch
    busy = np.minimum(at.instances, np.maximum(at.load, 1))

    # Past a knee, time jumps. The knee is in the batch, in all batches at once, or in the configured maximum.
    extent = np.where(u[7] < 0.7, items, np.where(u[7] < 0.87, items * busy, at.max_batch))
    past_knee = np.clip((np.log2(extent) - 1.5 - 5.5 * u[8]) * _between(u[9], 0.4, 4), 0, 1)
    slowdown = (1 + crowding * (busy - 1)) * (1 + past_knee * np.maximum(0, u[10] - 0.55) * 7)
    device_time = (1 - host) * (1 + device_growth * (items - 1)) * slowdown
    batch_time = device_time + host * (1 + host_growth * (items - 1)) * slowdown + delay * (fill < at.gather)

    round_trip = batch_time + _between(u[11], 0.003, 0.5)
    per_item = (
        np.maximum(batch_time / (at.instances * width * items), round_trip / (at.load * at.client_batch)),
        device_time / (lanes * width * items),
        _between(u[12], 0.0005, 0.4) / at.client_batch,  # What the front end takes for each request.
    )
    # The slowest part decides, softened because the parts never overlap perfectly.
    sharpness = _between(u[13], 4, 30)
    logs = [np.log(np.asarray(part, np.float32)) for part in per_item]
    slowest = np.maximum(np.maximum(logs[0], logs[1]), logs[2])
    overlap = sum(np.exp(np.maximum(sharpness * (part - slowest), -30)) for part in logs)
    return np.asarray(-slowest - np.log(overlap) / sharpness, np.float32)


def _between(share: Array, low: float, high: float) -> Array:
    return np.asarray(low * np.exp(share * np.float32(np.log(high / low))), np.float32)
