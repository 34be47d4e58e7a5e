"""How long a model's batches take on one hardware class, and how much of that time they have the device to themselves.

A batch begins with work that instances overlap, such as decoding and copying, and then takes its turn on the device.
One busy instance shows the whole time. Several show the device's part, as they finish no more batches than it does.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tritune.coordinator.packing.groups import Config


class Batches(NamedTuple):
    """What one reading showed of a model whose instances were all busy."""

    instances: int
    size: float  # In requests.
    ms: float  # For each batch of an instance, with its wait for the device.
    memory: Mapping[str, float] = {}  # The MB above the idle server's, by metric.


@dataclass(frozen=True, eq=False)
class Timings:
    """One model alone on one hardware class."""

    readings: Sequence[Batches]
    configs: Sequence[Config]  # Those that it may be given.
    round_trip_ms: float = 0.0  # What a request spends outside any batch and queue.
    scatter: Sequence[float] = (1.0,)  # Equally likely factors on a batch's time.
    _memory: dict[tuple[str, Config], float] = field(default_factory=dict, init=False)

    @cached_property
    def whole_ms(self) -> list[float]:
        """Returns the time of a batch on an idle device, by its size."""
        fewest = min(one.instances for one in self.readings)
        sizes, times = _by_size((one.size, one.ms) for one in self.readings if one.instances == fewest)
        times = np.maximum.accumulate(times)
        # Past the largest that was seen, each request adds what it added last.
        slope = (times[-1] - times[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else times[0] / sizes[0]
        wanted = np.arange(max(math.ceil(sizes[-1]), *(config.batch for config in self.configs)) + 1)
        return list((np.interp(wanted, sizes, times) + slope * np.maximum(0, wanted - sizes[-1])).tolist())

    @cached_property
    def device_ms(self) -> list[float]:
        """Returns the part of that time in which no other batch can use the device."""
        most, wanted = max(one.instances for one in self.readings), np.arange(len(self.whole_ms))
        sizes, times = _by_size((one.size, one.ms / most) for one in self.readings if one.instances == most)
        shares = times / np.interp(sizes, wanted, self.whole_ms)
        return list((np.minimum(1.0, np.interp(np.log1p(wanted), np.log1p(sizes), shares)) * self.whole_ms).tolist())

    def memory_mb(self, tag: str, config: Config) -> float:
        """Returns a config's peak memory, by the readings with the smallest batches that are at least as large."""
        if (tag, config) not in self._memory:
            counts = sorted({one.instances for one in self.readings})
            peaks = np.maximum.accumulate([self._peak_mb(tag, count, config.batch) for count in counts])
            self._memory[tag, config] = float(np.interp(config.instances, counts, peaks))
        return self._memory[tag, config]

    def _peak_mb(self, tag: str, instances: int, batch: int) -> float:
        own = [one for one in self.readings if one.instances == instances]
        enough = min((one.size for one in own if one.size >= batch), default=math.inf)
        return max(0.0, *(one.memory.get(tag, 0.0) for one in own if one.size <= enough))


def _by_size(pairs: Iterable[tuple[float, float]]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns rising sizes and their times. Readings of nearly one size are averaged, as their slope is only noise."""
    alike: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for size, ms in pairs:
        alike[round(np.log2(size))].append((size, ms))
    means: ArrayLike = [[fmean(values) for values in zip(*alike[key], strict=True)] for key in sorted(alike)]
    sizes, times = np.array(means).T
    return sizes, times
