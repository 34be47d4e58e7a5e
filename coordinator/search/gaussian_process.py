"""Gaussian processes: what the readings say about the points in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tritune.coordinator.search.queueing import Array, Columns


@dataclass(frozen=True)
class Kernel:
    smooth: Callable[[Columns], Sequence[Array]]  # Features, each divided by its length scale.
    linear: Callable[[Columns], Sequence[Array]]  # Features, each multiplied by the deviation of its slope.
    settings: tuple[tuple[float, float], ...]  # Pairs of amplitude and noise, weighed by their evidence.
    own: float = 0.0  # How far configs differ in ways that the features do not show.

    def parts(self, left: Columns, right: Columns) -> tuple[Array, Array]:
        """The covariance that the amplitude scales, and the rest."""
        a, b = (np.array(self.smooth(side), np.float64).T for side in (left, right))
        squared = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        distance = np.sqrt(3 * np.maximum(squared, 0))
        a, b = (np.array(self.linear(side), np.float64).T for side in (left, right))
        return (1 + distance) * np.exp(-distance), a @ b.T + self.own**2 * (left.identity[:, None] == right.identity)

    def variance(self, at: Columns) -> Array:
        return np.asarray((np.array(self.linear(at), np.float64) ** 2).sum(0) + self.own**2)


class GaussianProcess:
    def __init__(self, kernel: Kernel, seen: Columns) -> None:
        self._kernel, self._seen = kernel, seen
        self._inverses = self._invert(seen)
        self._log_scales = np.array([0.5 * np.linalg.slogdet(inverse)[1] for inverse in self._inverses])

    def evidence(self, residuals: Array) -> Array:
        """The log likelihood of each row of residuals under each setting."""
        quadratic = [((residuals @ inverse) * residuals).sum(1) for inverse in self._inverses]
        return np.asarray(self._log_scales - 0.5 * np.array(quadratic).T)

    def sample(self, residuals: Array, at: Columns, pending: Columns, chance: np.random.Generator) -> Array:
        """One draw at every point for each row of residuals.

        A draw has one deviate for all points, so that near points rise and fall together. Points in flight get
        made-up readings first, which keeps parallel proposals apart.
        """
        evidence = self.evidence(residuals)
        chosen = np.argmax(evidence + chance.gumbel(size=evidence.shape), axis=1)
        seen, inverses = self._seen, self._inverses
        if len(pending):
            mean, deviation = self._predict(seen, inverses, residuals, chosen, pending)
            residuals = np.hstack([residuals, mean + deviation * chance.standard_normal(mean.shape)])
            seen = seen.join(pending)
            inverses = self._invert(seen)
        mean, deviation = self._predict(seen, inverses, residuals, chosen, at)
        half = chance.standard_normal((len(residuals) + 1) // 2)
        deviates = chance.permutation(np.concatenate([half, -half]) / np.sqrt((half**2).mean()))
        return mean + deviation * deviates[: len(residuals), None].astype(np.float32)

    def _invert(self, seen: Columns) -> list[Array]:
        smooth, rest = self._kernel.parts(seen, seen)
        unit = np.eye(len(seen))
        return [np.linalg.inv(size**2 * smooth + rest + noise**2 * unit) for size, noise in self._kernel.settings]

    def _predict(
        self, seen: Columns, inverses: list[Array], residuals: Array, chosen: NDArray[np.intp], at: Columns
    ) -> tuple[Array, Array]:
        smooth, rest = self._kernel.parts(at, seen)
        prior = self._kernel.variance(at)
        mean = np.empty((len(residuals), len(at)), np.float32)
        deviation = np.empty_like(mean)
        for setting in np.unique(chosen):
            size = self._kernel.settings[setting][0]
            cross = size**2 * smooth + rest
            weights = cross @ inverses[setting]
            mean[chosen == setting] = residuals[chosen == setting] @ weights.T
            deviation[chosen == setting] = np.sqrt(np.maximum(size**2 + prior - (weights * cross).sum(1), 0))
        return mean, deviation
