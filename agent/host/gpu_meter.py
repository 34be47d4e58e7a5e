"""One GPU's readings, each with the earliest moment that it may cover.

The driver averages utilisation and power, and publishes them now and then. So just after a load has begun they still
show what came before it. Memory has no such lag.
"""

import math
import time
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tritune.agent.host.nvml import Nvml
from tritune.common.metrics import GPU_POWER, GPU_UTILIZATION

LONGEST_PERIOD_S = 1.0  # The driver averages over up to this long, and publishes at least this often.
_INSTANT_POWER_S = 0.1  # The sensor's own period.
_USUAL_POLL_S, _CLOSE_POLL_S = 0.1, 0.05
_POLLS_UNTIL_DRY = 25  # On some boards the driver's buffer gets no samples while the GPU is idle.
_PERIOD_SAMPLES = 9


class Value(NamedTuple):
    tag: str
    value: float
    since: float  # This and the next are on the monotonic clock.
    read_at: float


class _Averaged:
    """Follows a figure of which the driver does not say when it was published. Its changes tell that."""

    def __init__(self) -> None:
        self.step_s = LONGEST_PERIOD_S  # It is published at least this often.
        self.has_moved = False
        self._value: float | None = None
        self._read_at = self._changed_after = -math.inf

    def since(self, value: float, asked_at: float, now: float) -> float:
        if self._value is not None and value != self._value:
            self.step_s = min(self.step_s, now - self._changed_after)
            self._changed_after, self.has_moved = self._read_at, True
        self._value, self._read_at = value, asked_at
        return max(self._changed_after, asked_at - self.step_s) - LONGEST_PERIOD_S


class GpuMeter:
    def __init__(self, nvml: Nvml, uuid: str) -> None:
        self._nvml, self.uuid = nvml, uuid
        self._averaged: dict[str, _Averaged] = {}
        self._made_at = time.monotonic()
        self._asked_at = -math.inf
        self._stamps_us: list[int] = []  # Of the buffer's latest samples. Their clock differs from board to board.
        self._dry_polls = _POLLS_UNTIL_DRY

    @property
    def poll_s(self) -> float:
        """Returns how often to read it. Without the buffer, the polls alone tell when a figure was published."""
        return _USUAL_POLL_S if self._period_s else _CLOSE_POLL_S

    def read(self) -> tuple[dict[str, float], list[Value]]:
        """Returns the figures as they stand, and each value with its time."""
        asked_at = time.monotonic()
        metrics, instant_watts = self._nvml.read(self.uuid).metrics, self._nvml.instant_power(self.uuid)
        samples = self._nvml.utilization_samples(self.uuid, max(self._stamps_us, default=0))
        now = time.monotonic()
        values = self._from_buffer(samples, now)
        if instant_watts is not None:
            metrics[GPU_POWER] = instant_watts
        for tag, value in metrics.items():
            if tag == GPU_POWER and instant_watts is not None:
                values.append(Value(tag, value, asked_at - 2 * _INSTANT_POWER_S, now))
            elif tag in (GPU_UTILIZATION, GPU_POWER):
                since = self._averaged.setdefault(tag, _Averaged()).since(value, asked_at, now)
                values += [] if tag == GPU_UTILIZATION and self._period_s else [Value(tag, value, since, now)]
            else:
                values.append(Value(tag, value, asked_at, now))
        self._asked_at = asked_at
        return metrics, values

    def lag_s(self, is_used: bool) -> float:
        """Returns how long a load must last for each figure to be read at least once from within it."""
        lags = [
            2 * (self._period_s + self.poll_s)
            if tag == GPU_UTILIZATION and self._period_s
            else LONGEST_PERIOD_S + averaged.step_s + self.poll_s
            for tag, averaged in self._averaged.items()
            if not self.is_constant(tag, is_used)
        ]
        return max(lags, default=0.0)

    def is_constant(self, tag: str, is_used: bool) -> bool:
        """Returns whether a figure cannot lag: the model is not on this GPU, and none of its loads has moved it."""
        averaged, was_watched = self._averaged.get(tag), time.monotonic() > self._made_at + 2 * LONGEST_PERIOD_S
        return bool(averaged and was_watched and not (is_used or averaged.has_moved))

    @property
    def _period_s(self) -> float:
        """Returns the time between the samples of the driver's buffer, or 0 if it gets none."""
        if self._dry_polls >= _POLLS_UNTIL_DRY or len(self._stamps_us) < 2:
            return 0.0
        return min(LONGEST_PERIOD_S, median(later - earlier for earlier, later in pairwise(self._stamps_us)) / 1e6)

    def _from_buffer(self, samples: list[tuple[int, float]], now: float) -> list[Value]:
        """Each sample covers one period. The newest was published after the last poll, which dates them all."""
        self._dry_polls = 0 if samples else self._dry_polls + 1
        self._stamps_us = [*self._stamps_us, *(stamp for stamp, _ in samples)][-_PERIOD_SAMPLES:]
        if not (samples and (period_s := self._period_s)):
            return []
        newest_us = samples[-1][0]
        return [
            Value(GPU_UTILIZATION, percent, self._asked_at - (newest_us - stamp) / 1e6 - period_s, now)
            for stamp, percent in samples
        ]
