"""Draws of every metric at every point, given the readings: queueing theories, corrected by Gaussian processes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tritune.common.metrics import AVERAGE_LATENCY, METRICS, P99, THROUGHPUT
from tritune.common.points import Point
from tritune.coordinator.ranking.goal import SMALLEST_VALUE
from tritune.coordinator.ranking.history import Reading
from tritune.coordinator.search import queueing
from tritune.coordinator.search.gaussian_process import GaussianProcess, Kernel
from tritune.coordinator.search.queueing import Array, Columns
from tritune.coordinator.search.space import Space

DRAWS = 128
_THEORIES = 2000
_REFINEMENTS = 30
_WRITTEN_SPREAD = 0.25  # Configs that a user wrote may differ in anything, such as a model's own parameters.
_IN_FLIGHT = np.geomspace(0.02, 512, 18).astype(np.float32)


def _ones(at: Columns) -> Array:
    return np.ones(len(at), np.float32)


def _pressure(at: Columns) -> Array:
    """The load against what the instances hold when full, in doublings."""
    return np.asarray(np.clip(np.log2(at.load / (at.instances * at.gather)), -3, 2))


def _uneven(at: Columns) -> Array:
    """Near 1 where batches form but are not held to their maximum: their sizes then vary, and the tail is long."""
    return np.asarray(np.clip(np.log2(at.fill()) / 3, 0, 1) * np.clip((1.5 - _pressure(at)) / 2, 0, 1))


def _features(at: Columns) -> list[Array]:
    fill = at.fill()
    return [
        np.log2(fill * at.client_batch) / 2.5,
        np.log2(at.instances) / 1.5,
        np.clip(np.log2(at.load / (at.instances * fill)), -3, 3) / 3,
        _pressure(at) / 5,
        np.log2(at.max_batch) / 14,
        np.log2(at.client_batch) / 4,
        np.log2(1 + at.delay_ms) / 4,
        np.log2(at.devices),
    ]


def _tail_features(at: Columns) -> list[Array]:
    return [
        np.log2(at.fill()) / 3,
        np.log2(at.instances) / 2,
        _pressure(at) / 1.5,
        np.log2(at.load) / 5,
        at.delay_ms / 5,
    ]


def _footprint(at: Columns) -> list[Array]:
    """Memory is a sum: the server, each instance's weights, and each instance's room for a batch."""
    sizes = (_ones(at), at.max_batch / 64, at.fill() * at.client_batch / 64)
    return [_ones(at), at.devices, *(0.3 * count * size for count in (_ones(at), at.instances) for size in sizes)]


def _trends(at: Columns) -> list[Array]:
    return [3 * _ones(at), *(0.6 * feature for feature in _features(at)[:3])]


def _settings(sizes: Sequence[float], noises: Sequence[float]) -> tuple[tuple[float, float], ...]:
    return tuple(itertools.product(sizes, noises))


_THROUGHPUT = Kernel(_features, lambda at: [5 * _ones(at)], _settings((0.04, 0.1, 0.3), (0.012, 0.03)))
_TAIL = Kernel(
    _tail_features, lambda at: [0.15 * _ones(at), 0.2 * _uneven(at)], _settings((0.05, 0.12, 0.3), (0.02, 0.05))
)
_MEMORY = Kernel(_features, _footprint, _settings((0.02, 0.1, 0.4), (0.005, 0.03)))
_OTHER = Kernel(_features, _trends, _settings((0.1, 0.4, 1.0), (0.02, 0.08)))


class Surrogate:
    """`draws[tag]` holds the logarithm of a metric: a row for each draw, a column for each point of `at`."""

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
        self._process = GaussianProcess(replace(_THROUGHPUT, own=self._own), self._seen)
        self._theories = self._fit_theories()
        self.overloaded = np.zeros((DRAWS, len(at)), bool)
        if by_rate:
            throughput, in_flight = self._at_rates(at)
            self._at = at.at(np.exp(in_flight.mean(0)))
        else:
            throughput, in_flight, self._at = self._closed_loop(at), np.log(at.load), at
        self.log_latency = np.log(1000 * at.client_batch) + in_flight - throughput
        self._draws = {THROUGHPUT: throughput}

    def draws(self, tag: str) -> Array | None:
        """None for a metric that was not read."""
        if tag not in self._draws:
            read = np.array([index for index, figures in enumerate(self._figures) if tag in figures], np.intp)
            if not len(read):
                return None
            self._draws[tag] = self._draw(tag, read)
        return self._draws[tag]

    def _draw(self, tag: str, read: "np.typing.NDArray[np.intp]") -> Array:
        metric, seen = METRICS[tag], self._seen.take(read)
        values = np.maximum([self._figures[index][tag] for index in read], SMALLEST_VALUE)

        def regress(kernel: Kernel, residuals: Array, own: float) -> Array:
            process = GaussianProcess(replace(kernel, own=own), seen)
            return process.sample(np.tile(residuals, (DRAWS, 1)), self._at, self._pending, self._chance)

        if metric.unit == "MB":
            shares = regress(_MEMORY, values / values.mean(), self._own)
            return np.asarray(np.log(np.maximum(shares, 0.01) * np.float32(values.mean())))
        if tag.startswith("perf_latency_"):  # The mean follows from Little's law; the tail is a ratio to it.
            length = {AVERAGE_LATENCY: 0.0, "perf_latency_p50": 0.0, P99: 1.0}.get(tag, 0.6)
            before, after = (length * (0.05 + 0.25 * _uneven(side)) for side in (seen, self._at))
            ratios = np.log(values) - self._seen_latency[read] - before
            return self.log_latency + after + np.maximum(regress(_TAIL, ratios, 0.0), -0.1 - after)
        if metric.is_timing and metric.higher_is_better:
            base, drawn = self._log_rate[read], self._draws[THROUGHPUT]
        elif metric.is_timing and not tag.startswith(("inter_token", "perf_server_compute", "perf_client_send")):
            base, drawn = self._seen_latency[read], self.log_latency
        else:
            base, drawn = np.zeros(len(read)), np.zeros(1, np.float32)
        ratios = np.log(values) - base
        return drawn + np.float32(ratios.mean()) + regress(_OTHER, ratios - ratios.mean(), self._own)

    def _theory(self, theories: Array, at: Columns) -> Array:
        return queueing.log_throughput(theories, at, self._lone_ms, self._streams)

    def _residuals(self, theories: Array) -> Array:
        return np.asarray(self._log_rate - np.log(1000 / self._lone_ms) - self._theory(theories, self._seen))

    def _fit_theories(self) -> Array:
        """Draws theories by their evidence, then lets each take Metropolis steps, so that they stay varied."""

        def evidence(theories: Array) -> Array:
            return np.asarray(np.logaddexp.reduce(self._process.evidence(self._residuals(theories)), axis=1))

        chance = self._chance
        theories = chance.random((_THEORIES, queueing.DIMENSIONS), np.float32)
        scores = evidence(theories)
        weights = np.exp(scores - scores.max())
        chosen = chance.choice(_THEORIES, DRAWS, p=weights / weights.sum())
        theories, scores = theories[chosen], scores[chosen]
        for _ in range(_REFINEMENTS):
            steps = chance.standard_normal(theories.shape) * chance.choice([0.05, 0.2, 0.6], (DRAWS, 1))
            moved = theories + steps * (chance.random(theories.shape) < 0.25)
            trial = np.abs((moved + 1) % 2 - 1).astype(np.float32)  # Mirrored at 0 and 1.
            trial_scores = evidence(trial)
            better = np.log(chance.random(DRAWS)) < trial_scores - scores
            theories[better], scores[better] = trial[better], trial_scores[better]
        return theories

    def _closed_loop(self, at: Columns) -> Array:
        correction = self._process.sample(self._residuals(self._theories), at, self._pending, self._chance)
        return self._theory(self._theories, at) + np.float32(np.log(1000 / self._lone_ms)) + correction

    def _at_rates(self, at: Columns) -> tuple[Array, Array]:
        """Finds on each closed-loop curve the number in flight at which it serves the rate."""
        keys = np.stack([at.identity, at.client_batch, at.devices], axis=1)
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
        position = upper - 1 + np.minimum((wanted - low) / np.maximum(high - low, 1e-4), 1)
        capacity = curves[:, line, -1]
        self.overloaded = capacity < wanted + 0.02
        in_flight = np.log(_IN_FLIGHT[0]) + position * np.log(_IN_FLIGHT[1] / _IN_FLIGHT[0])
        return np.minimum(wanted, capacity), in_flight.astype(np.float32)


def chance_of_working(working: Columns, failed: Columns, at: Columns) -> Array:
    """Failures such as out of memory lie past some bound on instances, batch and load. This weighs such bounds."""
    if not len(failed):
        return _ones(at)
    chance = np.random.default_rng(0)
    slopes = (chance.random((400, 4)) * (chance.random((400, 4)) < [0.6, 0.6, 0.35, 0.15])).astype(np.float32)

    def sizes(side: Columns) -> Array:
        extents = [side.instances, side.max_batch, side.fill() * side.client_batch, side.load]
        return np.asarray(slopes @ np.log2(extents))

    good, bad = sizes(working), sizes(failed)
    lowest_bad = bad.min(1, keepdims=True)
    highest_good = np.where(good < lowest_bad, good, lowest_bad - 3).max(1, keepdims=True, initial=-3.0)
    bound = highest_good + chance.random((400, 1)) * (lowest_bad - highest_good)
    weights = np.exp(-4.0 * (good >= lowest_bad).sum(1))
    # A little weight is left for failures that follow no bound.
    return np.asarray((weights @ (sizes(at) < bound) + 0.01) / (weights.sum() + 0.01), np.float32)
