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
_REFINEMENTS = 30
_STEP_SIZES, _MOVED_SHARE = (0.05, 0.2, 0.6), 0.25  # Of Metropolis steps, which move a few of a theory's numbers.
_EFFECT_HYPOTHESES = 6
_WRITTEN_SPREAD = 0.25  # Configs that a user wrote may differ in anything, such as a model's own parameters.
_IN_FLIGHT = np.geomspace(0.02, 512, 18).astype(np.float32)
_LEAST_MEMORY_SHARE = 0.01
# How far a p99 lies above the mean, as a logarithm: always, and where batches are uneven. Other tails are shorter.
_TAIL_LENGTH, _UNEVEN_TAIL_LENGTH, _SHORTER_TAIL = 0.05, 0.25, 0.6
_SHORTEST_TAIL = -0.1
_RATE_TO_SPARE = 0.02  # A rate that is closer than this to the capacity overloads it.
_LEAST_RISE = 1e-4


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
        by_rate = bool(seen[0][0].demands[0].request_rate)
        if by_rate:  # Little's law turns a reading at a rate into one at a number of requests in flight.
            seconds = np.array([one.get(AVERAGE_LATENCY) or one.get(P99, 1.0) for one in self._figures]) / 1000
            self._seen = self._seen.at(np.exp(self._log_rate) / self._seen.client_batch * seconds)
        self._seen_latency = np.log(1000 * self._seen.load * self._seen.client_batch) - self._log_rate
        self._lone_ms = float(np.exp(self._seen_latency).min())
        # Where a rate in flight will land is not known, so it is given no made-up reading.
        self._pending = Columns.of(space, [] if by_rate else pending)
        self._effects = SettingEffects(space.members[0].settings)
        self._fit()
        self.overloaded = np.zeros((DRAWS, len(at)), bool)
        if by_rate:
            throughput, in_flight = self._at_rates(at)
            self._at = at.at(np.exp(in_flight.mean(0)))
        else:
            throughput, in_flight, self._at = self._closed_loop(at), np.log(at.load), at
        self.log_latency = np.log(1000 * at.client_batch) + in_flight - throughput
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
            is_learnt = len(self._effects) > 0 and kernel is not kernels.TAIL
            process = self._with_effects(prior, seen, rows) if is_learnt else GaussianProcess(prior, seen)
            return process.sample(rows, self._at, self._pending, self._chance)

        if metric.unit == "MB":
            shares = regress(kernels.MEMORY, values / values.mean(), self._own)
            return np.asarray(np.log(np.maximum(shares, _LEAST_MEMORY_SHARE) * np.float32(values.mean())))
        if tag.startswith("perf_latency_"):  # The mean follows from Little's law; the tail is a ratio to it.
            length = {AVERAGE_LATENCY: 0.0, "perf_latency_p50": 0.0, P99: 1.0}.get(tag, _SHORTER_TAIL)
            before, after = (
                length * (_TAIL_LENGTH + _UNEVEN_TAIL_LENGTH * kernels.uneven(side)) for side in (seen, self._at)
            )
            ratios = np.log(values) - self._seen_latency[read] - before
            return self.log_latency + after + np.maximum(regress(kernels.TAIL, ratios, 0.0), _SHORTEST_TAIL - after)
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
        if len(self._effects):
            self._refine(_REFINEMENTS // 2)
            self._process = self._with_effects(prior, self._seen, self._residuals(self._theories))
        self._refine(_REFINEMENTS // 2 if len(self._effects) else _REFINEMENTS)

    def _with_effects(self, prior: Kernel, seen: Columns, residuals: Array) -> GaussianProcess:
        process = GaussianProcess(prior.learn_effects(seen, residuals[:_EFFECT_HYPOTHESES], self._chance), seen)
        process.weigh_equally(residuals)
        return process

    def _evidence(self, theories: Array) -> Array:
        return np.asarray(np.logaddexp.reduce(self._process.evidence(self._residuals(theories)), axis=1))

    def _refine(self, steps: int) -> None:
        """Lets each theory take Metropolis steps, so that they fit and yet stay varied."""
        chance, theories = self._chance, self._theories
        scores = self._evidence(theories)
        for _ in range(steps):
            step = chance.standard_normal(theories.shape) * chance.choice(_STEP_SIZES, (DRAWS, 1))
            moved = theories + step * (chance.random(theories.shape) < _MOVED_SHARE)
            trial = np.abs((moved + 1) % 2 - 1).astype(np.float32)  # Mirrored at 0 and 1.
            trial_scores = self._evidence(trial)
            better = np.log(chance.random(DRAWS)) < trial_scores - scores
            theories[better], scores[better] = trial[better], trial_scores[better]

    def _closed_loop(self, at: Columns) -> Array:
        correction = self._process.sample(self._residuals(self._theories), at, self._pending, self._chance)
        return self._theory(self._theories, at) + np.float32(np.log(1000 / self._lone_ms)) + correction

    def _at_rates(self, at: Columns) -> tuple[Array, Array]:
        """Finds on each closed-loop curve the number in flight at which it serves the rate."""
        keys = np.column_stack([at.identity, at.client_batch, at.devices, at.choices])
        _, firsts, line = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        steps = len(_IN_FLIGHT)
        grid = at.take(np.repeat(firsts, steps)).at(np.tile(_IN_FLIGHT, len(firsts)))
        curves = np.maximum.accumulate(self._closed_loop(grid).reshape(DRAWS, len(firsts), steps), axis=2)
        line, wanted = line.reshape(-1), np.log(at.load * at.client_batch)
        below = np.zeros((DRAWS, len(at)), np.int8)
        for step in range(steps):
            below += curves[:, line, step] < wanted
        upper = np.clip(below, 1, steps - 1).astype(np.intp)
        rows = np.arange(DRAWS)[:, None]
        low, high = curves[rows, line, upper - 1], curves[rows, line, upper]
        position = upper - 1 + np.minimum((wanted - low) / np.maximum(high - low, _LEAST_RISE), 1)
        capacity = curves[:, line, -1]
        self.overloaded = capacity < wanted + _RATE_TO_SPARE
        in_flight = np.log(_IN_FLIGHT[0]) + position * np.log(_IN_FLIGHT[1] / _IN_FLIGHT[0])
        return np.minimum(wanted, capacity), in_flight.astype(np.float32)
