"""Timings in buckets of equal relative width, so that those of several runs can be merged without loss."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Checkpoints store bucket numbers, so neither of these may ever change.
_LOG_WIDTH = math.log(1.004)  # A value is known to within 0.2%.
_STORED = np.dtype([("bucket", "<i2"), ("count", "<u4")])
_SHORTEST_MS = 1e-4


@dataclass(frozen=True)
class Histogram:
    buckets: NDArray[np.int64]  # Ascending.
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, values_ms: ArrayLike) -> "Histogram":
        numbers = np.round(np.log(np.maximum(values_ms, _SHORTEST_MS)) / _LOG_WIDTH).astype(np.int64)
        return cls(*np.unique(numbers, return_counts=True))

    @classmethod
    def decode(cls, encoded: Iterable[bytes]) -> "Histogram":
        """Merges all the histograms that are given."""
        entries = np.frombuffer(b"".join(encoded), _STORED)
        buckets, places = np.unique(entries["bucket"], return_inverse=True)
        return cls(buckets.astype(np.int64), np.bincount(places, entries["count"]).astype(np.int64))

    def encode(self) -> bytes:
        entries = np.empty(len(self.buckets), _STORED)
        entries["bucket"], entries["count"] = self.buckets, self.counts
        return entries.tobytes()

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    @property
    def values_ms(self) -> NDArray[np.float64]:
        return np.asarray(np.exp(self.buckets * _LOG_WIDTH))

    @property
    def mean(self) -> float:
        return float(self.values_ms @ self.counts) / self.total

    def quantile(self, share: float) -> float:
        """Returns the least value that at least this share of the timings do not exceed."""
        rank = min(max(math.ceil(share * self.total - 1e-9), 1), self.total)
        return math.exp(self.buckets[np.searchsorted(self.counts.cumsum(), rank)] * _LOG_WIDTH)

    def split(self, bound_ms: float) -> tuple["Histogram", "Histogram"]:
        """Returns the timings up to a bound, and those above it."""
        cut = np.searchsorted(self.values_ms, bound_ms, side="right")
        return Histogram(self.buckets[:cut], self.counts[:cut]), Histogram(self.buckets[cut:], self.counts[cut:])
