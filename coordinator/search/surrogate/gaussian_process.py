"""Gaussian processes: what the readings say about the points in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tritune.coordinator.search.surrogate import setting_effects
from tritune.coordinator.search.surrogate.columns import Array, Columns, Indices
from tritune.coordinator.search.surrogate.setting_effects import SettingEffects

_CHAINS, _GIBBS_SWEEPS = 6, 2


class Hypothesis(NamedTuple):
    """One set of a kernel's hyperparameters."""

    amplitude: float
    noise: float
    kinds: tuple[int, ...] = ()  # Of each tuned setting's effect.

    def with_kind(self, index: int, kind: int) -> "Hypothesis":
        return self._replace(kinds=(*self.kinds[:index], kind, *self.kinds[index + 1 :]))


@dataclass(frozen=True)
class Kernel:
    """A covariance function: a Matern part, a linear part, and the effects of tuned settings."""

    smooth: Callable[[Columns], Sequence[Array]]  # Features, each divided by its length scale.
    linear: Callable[[Columns], Sequence[Array]]  # Features, each multiplied by the deviation of its slope.
    hypotheses: tuple[Hypothesis, ...]  # They are weighed by their evidence.
    own: float = 0.0  # How far configs differ in ways that the features do not show.
    effects: SettingEffects = SettingEffects(())

    def assuming(self, effects: SettingEffects, kind: int) -> "Kernel":
        """Returns the kernel with tuned settings, all taken to have the same kind of effect."""
        hypotheses = tuple(one._replace(kinds=(kind,) * len(effects)) for one in self.hypotheses)
        return replace(self, hypotheses=hypotheses, effects=effects)

    def between(self, left: Columns, right: Columns) -> "_Covariance":
        a, b = (np.array(self.smooth(side), np.float64).T for side in (left, right))
        squared = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        distance = np.sqrt(3 * np.maximum(squared, 0))  # Matern's kernel of order 3/2.
        a, b = (np.array(self.linear(side), np.float64).T for side in (left, right))
        fixed = a @ b.T + self.own**2 * (left.identity[:, None] == right.identity)
        return _Covariance(
            (1 + distance) * np.exp(-distance), fixed, self.effects.likeness(left.choices, right.choices)
        )

    def fixed_variance(self, at: Columns) -> Array:
        return np.asarray((np.array(self.linear(at), np.float64) ** 2).sum(0) + self.own**2)

    def learn_effects(self, seen: Columns, residuals: Array, chance: np.random.Generator) -> "Kernel":
        """Returns the kernel with a hypothesis for each row of residuals: which settings matter, and how.

        The hypotheses are drawn by Gibbs sampling.
        """
        covariance, chains = self.between(seen, seen), [self.hypotheses[0]] * len(residuals)

        def draw(rivals: list[list[Hypothesis]], log_chances: Array | float) -> list[Hypothesis]:
            """Takes the rivals of each chain, and returns the one that each moves to."""
            roots = np.linalg.cholesky(covariance.with_noise([one for own in rivals for one in own]))
            whitened = _solve_lower(roots, residuals.repeat(len(rivals[0]), axis=0))
            evidence = (-0.5 * (whitened**2).sum(1) - np.log(roots.diagonal(0, 1, 2)).sum(1)).reshape(len(rivals), -1)
            picks = np.argmax(evidence + log_chances + chance.gumbel(size=evidence.shape), axis=1)
            return [own[pick] for own, pick in zip(rivals, picks, strict=True)]

        for _ in range(_GIBBS_SWEEPS):
            chains = draw([[one._replace(kinds=own.kinds) for one in self.hypotheses] for own in chains], 0.0)
            for index in range(len(self.effects)):
                kinds = range(setting_effects.KIND_COUNT)
                chains = draw(
                    [[own.with_kind(index, kind) for kind in kinds] for own in chains], setting_effects.LOG_CHANCES
                )
        return replace(self, hypotheses=tuple(chains))


@dataclass(frozen=True)
class _Covariance:
    """The parts of a covariance matrix that all hypotheses share."""

    smooth: Array
    fixed: Array
    likeness: Array

    def under(self, hypotheses: Sequence[Hypothesis]) -> Array:
        """Returns a matrix for each hypothesis."""
        total = np.array([one.amplitude**2 for one in hypotheses])[:, None, None] * self.smooth + self.fixed
        if len(self.likeness):
            total += setting_effects.covariance(np.array([one.kinds for one in hypotheses]), self.likeness, self.smooth)
        return np.asarray(total)

    def with_noise(self, hypotheses: Sequence[Hypothesis]) -> Array:
        noises = np.array([one.noise**2 for one in hypotheses])
        return np.asarray(self.under(hypotheses) + noises[:, None, None] * np.eye(len(self.smooth)))


def _solve_lower(roots: Array, rows: Array) -> Array:
    from scipy import linalg  # Loading SciPy takes half a second, which bad input must not wait for.

    pairs = zip(roots, rows.astype(np.float64), strict=True)
    return np.array([linalg.lapack.dtrtrs(root, row, lower=True)[0] for root, row in pairs])


class GaussianProcess:
    """A Gaussian process on the points that were seen, under each of its kernel's hypotheses."""

    def __init__(self, kernel: Kernel, seen: Columns) -> None:
        self._kernel, self._seen = kernel, seen
        self._whiteners = self._whiten(seen)
        self._log_scales = np.array([np.log(whitener.diagonal()).sum() for whitener in self._whiteners])

    @classmethod
    def learning_effects(
        cls, prior: Kernel, seen: Columns, residuals: Array, chance: np.random.Generator
    ) -> "GaussianProcess":
        """Returns a process that has learnt from the residuals which tuned settings matter, and how."""
        if not len(prior.effects):
            return cls(prior, seen)
        process = cls(prior.learn_effects(seen, residuals[:_CHAINS], chance), seen)
        # These hypotheses were drawn by their evidence, which must not count twice.
        process._log_scales = process._log_scales - np.logaddexp.reduce(process.evidence(residuals), axis=0)
        return process

    def evidence(self, residuals: Array) -> Array:
        """Returns the log likelihood of each row of residuals under each hypothesis."""
        quadratic = [((residuals @ whitener.T) ** 2).sum(1) for whitener in self._whiteners]
        return np.asarray(self._log_scales - 0.5 * np.array(quadratic).T)

    def sample(self, residuals: Array, at: Columns, pending: Columns, chance: np.random.Generator) -> Array:
        """Returns one draw at every point for each row of residuals.

        A draw has one deviate for all points, so that near points rise and fall together. Points in flight get
        made-up readings first, which keeps parallel proposals apart.
        """
        evidence = self.evidence(residuals)
        chosen = np.argmax(evidence + chance.gumbel(size=evidence.shape), axis=1)
        seen, whiteners = self._seen, self._whiteners
        if len(pending):
            mean, deviation = self._predict(seen, whiteners, residuals, chosen, pending)
            residuals = np.hstack([residuals, mean + deviation * chance.standard_normal(mean.shape)])
            seen = seen.join(pending)
            whiteners = self._whiten(seen)
        mean, deviation = self._predict(seen, whiteners, residuals, chosen, at)
        half = chance.standard_normal((len(residuals) + 1) // 2)
        deviates = chance.permutation(np.concatenate([half, -half]) / np.sqrt((half**2).mean()))
        return mean + deviation * deviates[: len(residuals), None].astype(np.float32)

    def _whiten(self, seen: Columns) -> list[Array]:
        """Returns for each hypothesis the matrix that makes the readings independent, from their Cholesky factor."""
        roots = np.linalg.cholesky(self._kernel.between(seen, seen).with_noise(self._kernel.hypotheses))
        return list(_solve_lower(roots, np.broadcast_to(np.eye(len(seen)), roots.shape)))

    def _predict(
        self, seen: Columns, whiteners: list[Array], residuals: Array, chosen: Indices, at: Columns
    ) -> tuple[Array, Array]:
        covariance, fixed_variance = self._kernel.between(at, seen), self._kernel.fixed_variance(at)
        mean = np.empty((len(residuals), len(at)), np.float32)
        deviation = np.empty_like(mean)
        for number in np.unique(chosen):
            hypothesis, whitener, rows = self._kernel.hypotheses[number], whiteners[number], chosen == number
            cross = covariance.under([hypothesis])[0] @ whitener.T
            prior = hypothesis.amplitude**2 + fixed_variance
            prior += setting_effects.variance(np.array(hypothesis.kinds)) if hypothesis.kinds else 0.0
            mean[rows] = residuals[rows] @ whitener.T @ cross.T
            deviation[rows] = np.sqrt(np.maximum(prior - (cross**2).sum(1), 0))
        return mean, deviation
