"""A figure's logarithm as a sum of one effect for each setting, learnt from a few readings.

Each draw is one way in which the readings could have come about. Which settings matter is drawn too, so that a large
change is put down to one setting rather than to a little of each.
"""

from collections.abc import Sequence

import numpy as np

from tritune.common.settings import Setting
from tritune.coordinator.search.surrogate.columns import Array, Indices
from tritune.coordinator.search.surrogate.setting_effects import likeness_of

# The kinds of effect that a setting may have: the deviation of its effect, and the chance of that kind.
_DEVIATIONS, _CHANCES = np.array([0.005, 0.04, 0.13, 0.4]), np.array([0.3, 0.25, 0.3, 0.15])
_ORDERED_SHARE, _ORDERED_REACH = 0.95, 0.7  # An engine's sizes act more smoothly than most settings.
_CHAINS, _GIBBS_SWEEPS = 8, 2
_JOINT_SHARE = 0.05  # Of the effects: what no sum explains, as settings work together.
_LEAST_JOINT = 0.01


class SettingSums:
    """A Bayesian additive model of how settings affect a figure.

    An effect may change with the load. `terms` have a column for each way in which it can, the first all ones.
    """

    def __init__(self, settings: Sequence[Setting], slight: Array, shares: Array, shared: Array, noise: float) -> None:
        """`slight` marks settings that seldom matter. `shares` and `shared` are deviations, one for each term."""
        self._roots = [np.linalg.cholesky(likeness_of(one, _ORDERED_SHARE, _ORDERED_REACH)) for one in settings]
        self._shares, self._shared, self._noise = shares, shared, noise
        self._log_chances = np.log(_CHANCES) - 1.5 * np.outer(slight, np.arange(len(_CHANCES)))

    def draw(
        self, seen: Indices, terms: Array, values: Array, at: Indices, draws: int, chance: np.random.Generator
    ) -> tuple[Array, Indices]:
        """Returns the weights of the terms: for each term, each draw and each row of choices in `at`.

        `values` has a row for each guess at the shape that all variants share. Each draw's guess is returned too.
        """
        varying = (terms * self._shares**2) @ terms.T
        parts = np.array([root[seen[:, s]] @ root[seen[:, s]].T * varying for s, root in enumerate(self._roots)])
        own = (seen[:, None] == seen).all(2) * varying
        fixed = (terms * self._shared**2) @ terms.T + self._noise**2 * np.eye(len(seen))

        def covariance(kinds: Indices) -> Array:
            variances = _DEVIATIONS[kinds] ** 2
            return np.asarray(fixed + np.tensordot(variances, parts, 1) + _joint(variances)[..., None, None] * own)

        kinds = chance.choice(len(_CHANCES), (_CHAINS, len(parts)), p=_CHANCES)
        guesses = np.zeros(_CHAINS, np.intp)
        for _ in range(_GIBBS_SWEEPS):
            guesses = _pick(_evidence(covariance(kinds), values.T[None]), chance)
            for setting in chance.permutation(len(parts)):
                rivals = np.repeat(kinds[:, None], len(_CHANCES), axis=1)
                rivals[..., setting] = np.arange(len(_CHANCES))
                evidence = _evidence(covariance(rivals), values[guesses][:, None, :, None])[..., 0]
                kinds[:, setting] = _pick(evidence + self._log_chances[setting], chance)

        # A draw from the prior, moved by what it misses at the readings, is a draw from the posterior.
        chains = np.arange(draws) % _CHAINS
        deviations = np.repeat(_DEVIATIONS[kinds[chains]], list(map(len, self._roots)), axis=1)
        of_all = np.tile(self._shared[:, None], (draws, 1, 1))
        scales = np.concatenate([deviations[:, None] * self._shares[:, None], of_all], axis=2)
        effects, features = scales * chance.standard_normal(scales.shape), self._features(seen)
        unexplained = _joint(_DEVIATIONS[kinds] ** 2)[:, None, None] * own + self._noise**2 * np.eye(len(seen))
        missed = values[guesses[chains]] - (effects @ features * terms.T).sum(1)
        missed = missed[..., None] + np.linalg.cholesky(unexplained)[chains] @ chance.normal(size=(draws, len(seen), 1))
        pulls = np.linalg.solve(covariance(kinds)[chains], missed).swapaxes(1, 2) * terms.T
        effects += scales**2 * (pulls @ features.T)
        return effects.swapaxes(0, 1).astype(np.float32) @ self._features(at).astype(np.float32), guesses[chains]

    def _features(self, rows: Indices) -> Array:
        return np.vstack([*(root[rows[:, s]].T for s, root in enumerate(self._roots)), np.ones(len(rows))])


def _joint(variances: Array) -> Array:
    return np.asarray(_LEAST_JOINT**2 + _JOINT_SHARE**2 * variances.sum(-1))


def _evidence(covariances: Array, columns: Array) -> Array:
    """Returns the log likelihood of each column under each matrix."""
    columns = np.broadcast_to(columns, (*covariances.shape[:-1], columns.shape[-1]))
    quadratic = (columns * np.linalg.solve(covariances, columns)).sum(-2)
    return np.asarray(-(quadratic + np.linalg.slogdet(covariances)[1][..., None]) / 2)


def _pick(log_weights: Array, chance: np.random.Generator) -> Indices:
    return np.asarray(np.argmax(log_weights + chance.gumbel(size=log_weights.shape), axis=1))
