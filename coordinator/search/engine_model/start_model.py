"""What each combination of an engine's settings is likely to reach, from the few that have been started.

A score alone says little, as several causes hide each other. So the causes are learnt apart: how long a request takes
beside so many others, how many requests fit, and each figure that the goal limits. Each draw of them is a world, in
which every combination gets its best load.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tritune.common.metrics import (
    GOODPUT,
    METRICS,
    OUTPUT_TAGS,
    PER_GPU,
    RATES,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
    TOKENS_PER_GPU,
)
from tritune.coordinator.ranking.goal import SMALLEST_VALUE
from tritune.coordinator.search.engine_model import running
from tritune.coordinator.search.engine_model.running import Seen, Tried
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.surrogate import kernels, setting_effects
from tritune.coordinator.search.surrogate.columns import Array, Columns, Indices
from tritune.coordinator.search.surrogate.gaussian_process import GaussianProcess

Curve = Callable[[Array], Array]  # From the running requests to a figure's logarithm, for each world and combination.

_WORLDS = 48
_RATES = (*RATES, GOODPUT, PER_GPU)
_KNEES = 2.0 ** np.arange(0, 11)  # The running requests at which a request takes twice as long as alone.
_GPU_POWER, _GPU_ROOM = 0.7, 1.3  # Speed and room grow by about these powers of the GPUs.
_FURTHEST = 8  # Times the most requests that were seen running.
_COARSE_LOADS, _REFINEMENTS = 6, 5
_BROKEN = 10.0  # Comes off the score where a limit is broken.
_LARGEST_GAIN = 1.0
_READINGS_KEPT = 4  # Of one variant.


def expected_gains(
    problem: Problem, tried: Sequence[Tried], slots: int | None, rows: Indices, gpus: Array, pending: int
) -> Array:
    """Returns how far each row of choices is expected to beat the best.

    The first `pending` rows are being measured. They count as tried, which sends other agents elsewhere.
    """
    every = np.vstack([[one.choices for one in tried], rows])
    worlds = _Worlds(problem, tried, slots, every, np.concatenate([[one.gpus for one in tried], gpus]))
    scores, known = worlds.best_scores(), len(tried) + pending
    gains = scores[:, known:] - scores[:, :known].max(1, keepdims=True)
    return np.asarray(np.clip(gains, 0, _LARGEST_GAIN).mean(0))


class _Worlds:
    """Draws from the posterior: each says how fast every combination of settings is, and how much fits it."""

    def __init__(self, problem: Problem, tried: Sequence[Tried], place: int | None, rows: Indices, gpus: Array) -> None:
        self._problem, self._tried, self._rows, self._gpus = problem, tried, rows, np.log(gpus, dtype=np.float32)
        settings = problem.space.members[0].overlays
        self._prior = kernels.ENGINE.assuming(setting_effects.SettingEffects(settings), setting_effects.UNKNOWN)
        self._chance = np.random.default_rng(len(tried))
        self._slots = np.full(len(rows), math.inf)
        if place is not None:
            self._slots = np.array(running.slots_of(settings[place]))[rows[:, place]]
        self._has_slots = place is not None
        self._most = max(one.fullest.running for one in tried)
        self._middle = float(np.mean([math.log2(one.fullest.running) for one in tried]))
        self._cap = np.minimum(self._room(), self._slots, dtype=np.float32)
        self._seconds = self._curve(lambda one: one.running / one.figures[THROUGHPUT], -_GPU_POWER)
        goal = problem.goal
        tags = {*(tag for _, tag, _ in goal.terms()), *(limit.tag for _, limit in goal.limits())} - {*OUTPUT_TAGS}
        read = (tag for tag in sorted(tags) if any(tag in one.figures for start in tried for one in start.readings))
        self._figures = {tag: self._figure(tag) for tag in read}

    def best_scores(self) -> Array:
        entry = self._problem.space.entries[0]
        if entry.loads_written and not self._problem.space.is_open_loop:
            return np.asarray(np.max([self._score(np.full_like(self._cap, load)) for load in entry.loads], axis=0))
        top = np.log(np.maximum(1, np.minimum(self._cap, min(_FURTHEST * self._most, entry.loads[-1]))))
        best, score = top, self._score(np.exp(top))
        step = top / (_COARSE_LOADS - 1)
        rivals = [step * number for number in range(_COARSE_LOADS - 1)]
        for _ in range(_REFINEMENTS + 1):
            for rival in rivals:
                own = self._score(np.exp(rival))
                best, score = np.where(own > score, rival, best), np.maximum(own, score)
            step = step / 2
            rivals = [np.maximum(best - step, 0), np.minimum(best + step, top)]
        return score

    def _score(self, clients: Array) -> Array:
        at_once, goal = np.minimum(clients, self._cap), self._problem.goal
        seconds = self._seconds(at_once)
        waiting_ms = 1000 * np.exp(seconds) * (clients / at_once - 1)
        figures = {}
        for tag, curve in self._figures.items():
            figures[tag] = curve(at_once) + (np.log(at_once) - seconds if tag in _RATES else 0)
            if running.includes_waiting(tag) and waiting_ms.any():
                figures[tag] = np.log(np.exp(figures[tag]) + waiting_ms)
        score, excess = np.zeros_like(clients), np.zeros_like(clients)
        for _, tag, share in goal.terms():
            score += share * figures.get(tag, 0)
        for limit in (limit for _, limit in goal.limits() if limit.tag in figures and limit.bound > 0):
            sign = 1 if limit.is_max else -1
            bound = math.log(limit.bound * (1 - sign * self._problem.margin(limit, {})))
            excess += np.maximum(0, sign * (figures[limit.tag] - bound))
        return np.where(excess > 0, -_BROKEN - excess, score)

    def _figure(self, tag: str) -> Curve:
        """Returns a metric's curve over the running requests.

        A rate follows from the time of a request, so its curve is only the factor to its unit.
        """
        if tag in _RATES:
            of_rate = TOKEN_THROUGHPUT if tag == TOKENS_PER_GPU else tag if tag in RATES else THROUGHPUT
            figures = self._tried[0].readings[0].figures
            unit = math.log(figures.get(of_rate, 1) / figures[THROUGHPUT])
            log_gpus = self._gpus if tag in (TOKENS_PER_GPU, PER_GPU) else np.zeros_like(self._gpus)
            return lambda _: unit - log_gpus
        metric = METRICS[tag]
        sign = -1 if metric.higher_is_better else 1
        is_clean = not all(one.is_full for start in self._tried for one in start.readings)

        def value(one: Seen) -> float | None:
            if tag not in one.figures or (one.is_full and is_clean and running.includes_waiting(tag)):
                return None
            return float(max(one.figures[tag], SMALLEST_VALUE) ** sign)

        curve = self._curve(value, -_GPU_POWER if metric.is_timing else 0.0)
        return lambda at_once: sign * curve(at_once)

    def _curve(self, value: Callable[[Seen], float | None], gpu_power: float) -> Curve:
        """Learns a figure that grows with the running requests as a straight line does, or nearly so."""
        found = []
        for number, start in enumerate(self._tried):
            own = sorted((one.running, given) for one in start.readings if (given := value(one)) is not None)
            kept = np.unique(np.linspace(0, len(own) - 1, min(len(own), _READINGS_KEPT)).round().astype(int))
            found += [(number, *own[place]) for place in kept]
        if not found:
            return np.zeros_like
        numbers, at_once, values = np.array(found).T
        owners, by_gpus = numbers.astype(int), gpu_power * self._gpus
        left = np.log(values) - by_gpus[owners] - np.log1p(at_once / _KNEES[:, None])
        seen = Columns.of_choices(self._rows[owners]).at(at_once)
        evidence = np.logaddexp.reduce(GaussianProcess(self._prior, seen).evidence(left), axis=1)
        drawn = np.argmax(evidence + self._chance.gumbel(size=(_WORLDS, len(_KNEES))), axis=1)
        knees = _KNEES[drawn, None].astype(np.float32)
        # What the knee leaves unexplained is drawn at three loads, and interpolated between them.
        loads = 2 ** (self._middle + kernels.ENGINE_DOUBLINGS * np.array([-1, 0, 1]))
        light, middle, heavy = self._draw(seen, left[drawn], loads) + by_gpus

        def curve(at: Array) -> Array:
            side = np.clip((np.log2(at) - self._middle) / kernels.ENGINE_DOUBLINGS, -1, 1)
            return np.asarray(
                middle + np.abs(side) * (np.where(side > 0, heavy, light) - middle) + np.log1p(at / knees)
            )

        return curve

    def _draw(self, seen: Columns, residuals: Array, loads: Array) -> Array:
        """Returns draws from what each world's residuals imply: for each load, each world and each combination."""
        process = GaussianProcess.learning_effects(self._prior, seen, residuals, self._chance)
        at = Columns.of_choices(np.tile(self._rows, (len(loads), 1))).at(loads.repeat(len(self._rows)))
        draws = process.sample(residuals, at, Columns.of_choices(self._rows[:0]), self._chance)
        return draws.reshape(_WORLDS, len(loads), len(self._rows)).swapaxes(0, 1)

    def _room(self) -> Array:
        """Returns how many requests the memory has room for. Most variants show only that it is more than they ran."""
        most = [one.fullest for one in self._tried]
        lacks_room = [one.is_full and not one.is_near(slots) for one, slots in zip(most, self._slots, strict=False)]
        # Where the number of slots is left to the engine, it may be those that were full.
        exact = np.flatnonzero(np.array(lacks_room) & ~(np.isinf(self._slots[: len(most)]) & self._has_slots))
        room = np.full((_WORLDS, len(self._rows)), math.inf, np.float32)
        if len(exact):
            by_gpus = _GPU_ROOM * self._gpus
            left = np.log([most[number].running for number in exact]) - by_gpus[exact]
            (drawn,) = self._draw(Columns.of_choices(self._rows[exact]), np.tile(left, (_WORLDS, 1)), np.ones(1))
            room = np.exp(drawn + by_gpus)
        for number, one in enumerate(most):
            room[:, number] = one.running if lacks_room[number] else np.maximum(room[:, number], one.running)
        return room
