"""Draws of every metric at every point, given the readings: queueing theories, corrected by Gaussian processes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritune.common.metrics import AVERAGE_LATENCY, GOODPUT, METRICS, P99, THROUGHPUT
from tritune.common.points import Point
from tritune.coordinator.ranking.goal import SMALLEST_VALUE
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.space import Space
from tritune.coordinator.search.surrogate import kernels, queueing, setting_effects
from tritune.coordinator.search.surrogate.columns import Array, Columns, Indices
from tritune.coordinator.search.surrogate.gaussian_process import GaussianProcess, Kernel
from tritune.coordinator.search.surrogate.setting_effects import SettingEffects

DRAWS = 128
_THEORIES = 2000
_REFINEMENTS = 8  # Before the effects of tuned settings are learnt, and again after.
_STEP, _MOVED_SHARE = 0.15, 0.3  # Of a Metropolis step, which moves a few of a theory's numbers.
_WRITTEN_SPREAD = 0.25  # Configs that a user wrote may differ in anything, such as a model's own parameters.
_LEAST_MEMORY_SHARE = 0.01
# How far a p99 lies above the mean, as a logarithm: always, and where batches are uneven. Other tails are shorter.
_TAIL_LENGTH, _UNEVEN_TAIL_LENGTH, _SHORTER_TAIL = 0.07, 0.25, 0.6


class Surrogate:
    """Predicts the metrics at the points of `at`, as draws from a posterior.

    `draws[tag]` holds the logarithm of a metric: a row for each draw, a column for each point of `at`.
    """

    def __init__(
        self, space: Space, seen: Sequence[tuple[Point, Reading]], pending: Sequence[Point], at: Columns
    ) -> None:
        # Seeded by the count alone, so that equal results give equal proposals.
        self._chance = np.random.default_rng(len(seen))
        self._own = _WRITTEN_SPREAD if space.members[0].written else 0.0
        self._streams = space.entries[0].streams
        self._figures = [reading.figures[0] for _, reading in seen]
        self._seen = Columns.of(space, [point for point, _ in seen])
        self._log_rate = np.log([figures[THROUGHPUT] for figures in self._figures])
        self._seen_latency = np.log(1000 * self._seen.load * self._seen.client_batch) - self._log_rate
        self._lone_ms = float(np.exp(self._seen_latency).min())
        self._at, self._pending = at, Columns.of(space, pending)
        self._effects = SettingEffects(space.members[0].settings)
        self._fit()
        correction = self._process.sample(self._residuals(self._theories), at, self._pending, self._chance)
        throughput = self._theory(self._theories, at) + np.float32(np.log(1000 / self._lone_ms)) + correction
        self.log_latency = np.log(1000 * at.client_batch * at.load) - throughput  # By Little's law.
        self._draws = {THROUGHPUT: throughput}

    def draws(self, tag: str) -> Array | None:
        """Returns the draws of a metric, or None if it was not read."""
        if tag == GOODPUT:  # Within its limits, nearly all of a point's requests are on time.
            return np.asarray(self._draws[THROUGHPUT] - np.log(self._at.client_batch))
        if tag not in self._draws:
            read = np.array([index for index, figures in enumerate(self._figures) if tag in figures], np.intp)
            if not len(read):
                return None
            self._draws[tag] = self._draw(tag, read)
        return self._draws[tag]

    def _draw(self, tag: str, read: Indices) -> Array:
        metric, seen = METRICS[tag], self._seen.take(read)
        values = np.maximum([self._figures[index][tag] for index in read], SMALLEST_VALUE)

        def regress(kernel: Kernel, residuals: Array, own: float) -> Array:
            rows = np.tile(residuals, (DRAWS, 1))
            kind = setting_effects.SLIGHT if kernel is kernels.TAIL else setting_effects.UNKNOWN
            prior = replace(kernel, own=own).assuming(self._effects, kind)
            if kernel is kernels.TAIL:
                process = GaussianProcess(prior, seen)
            else:
                process = GaussianProcess.learning_effects(prior, seen, rows, self._chance)
            return process.sample(rows, self._at, self._pending, self._chance)

        if metric.unit == "MB":
            shares = regress(kernels.MEMORY, values / values.mean(), self._own)
            return np.asarray(np.log(np.maximum(shares, _LEAST_MEMORY_SHARE) * np.float32(values.mean())))
        if tag.startswith("perf_latency_"):  # The mean follows from Little's law; the tail is a ratio to it.
            length = {AVERAGE_LATENCY: 0.0, "perf_latency_p50": 0.0, P99: 1.0}.get(tag, _SHORTER_TAIL)
            ratios = np.log(values) - self._seen_latency[read] - length * _usual_tail(seen)
            return np.asarray(self.log_latency + length * _usual_tail(self._at) + regress(kernels.TAIL, ratios, 0.0))
        if metric.is_timing and metric.higher_is_better:
            base, drawn = self._log_rate[read], self._draws[THROUGHPUT]
        elif metric.is_timing and not tag.startswith(("inter_token", "perf_server_compute", "perf_client_send")):
            base, drawn = self._seen_latency[read], self.log_latency
        else:
            base, drawn = np.zeros(len(read)), np.zeros(1, np.float32)
        ratios = np.log(values) - base
        return drawn + np.float32(ratios.mean()) + regress(kernels.OTHER, ratios - ratios.mean(), self._own)

    def _theory(self, theories: Array, at: Columns) -> Array:
        return queueing.log_throughput(theories, at, self._lone_ms, self._streams)

    def _residuals(self, theories: Array) -> Array:
        return np.asarray(self._log_rate - np.log(1000 / self._lone_ms) - self._theory(theories, self._seen))

    def _fit(self) -> None:
        """Draws theories by their evidence. With tuned settings, their effects are learnt halfway through."""
        prior = replace(kernels.THROUGHPUT, own=self._own).assuming(self._effects, setting_effects.UNKNOWN)
        self._process = GaussianProcess(prior, self._seen)
        theories = self._chance.random((_THEORIES, queueing.DIMENSIONS), np.float32)
        scores = self._evidence(theories)
        weights = np.exp(scores - scores.max())
        self._theories = theories[self._chance.choice(_THEORIES, DRAWS, p=weights / weights.sum())]
        self._refine()
        self._process = GaussianProcess.learning_effects(
            prior, self._seen, self._residuals(self._theories), self._chance
        )
        self._refine()

    def _evidence(self, theories: Array) -> Array:
        return np.asarray(np.logaddexp.reduce(self._process.evidence(self._residuals(theories)), axis=1))

    def _refine(self) -> None:
        """Lets each theory take Metropolis steps, so that they fit and yet stay varied."""
        chance, theories = self._chance, self._theories
        scores = self._evidence(theories)
        for _ in range(_REFINEMENTS):
            step = _STEP * chance.standard_normal(theories.shape)
            moved = theories + step * (chance.random(theories.shape) < _MOVED_SHARE)
            trial = np.abs((moved + 1) % 2 - 1).astype(np.float32)  # Mirrored at 0 and 1.
            trial_scores = self._evidence(trial)
            better = np.log(chance.random(DRAWS)) < trial_scores - scores
            theories[better], scores[better] = trial[better], trial_scores[better]


def _usual_tail(at: Columns) -> Array:
    """Returns the logarithm of the ratio of a p99 to the mean latency, before any has been read.

    Requests leave in whole batches. With two and a half batches in flight, the slowest wait for three. So the shortest
    tails are at loads that fill all batches exactly, and a lighter load may well have a longer one.
    """
    batches = np.maximum(at.load, at.full_load) / at.gather
    return np.asarray(_TAIL_LENGTH + np.log(np.ceil(batches) / batches) + _UNEVEN_TAIL_LENGTH * kernels.uneven(at))
