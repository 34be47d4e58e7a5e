"""A recorded table with made-up settings laid over it, for replaying a search of thousands of variants.

Each setting scales the time of every batch, by a factor that may depend on the instances, the batch and the other
settings. In a closed loop that scales throughput and latency together. Some combinations fail to load.
"""

import itertools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from replay import Surface
from tritune.common.outcome import LOAD_REFUSED, OUT_OF_MEMORY, Failure
from tritune.common.points import ModelVariant, Point, Variant
from tritune.common.settings import Choice, Setting

FEWEST_VARIANTS = 5000


@dataclass(frozen=True)
class Situation:
    instances: int
    batch: float  # That the load fills.
    values: Mapping[str, int]  # The number of each setting's value.


Speed = Callable[[int, Situation], float]  # From the number of a setting's own value.


def inert(count: int, chance: random.Random, other: str) -> Speed:
    return lambda value, _: 1.0


def precision(count: int, chance: random.Random, other: str) -> Speed:
    """Steady gains, which are larger for larger batches."""
    gains = [1.0, *(chance.uniform(0.8, 2.4) for _ in range(count - 1))]
    return lambda value, at: gains[value] ** (0.6 + 0.4 * min(1.0, math.log2(at.batch) / 4))


def threads(count: int, chance: random.Random, other: str) -> Speed:
    """Amdahl's law, until the instances' threads outnumber the cores."""
    cores, serial, crowding = chance.choice([4, 8, 16]), chance.uniform(0.3, 0.7), chance.uniform(0.1, 0.3)

    def speed(value: int, at: Situation) -> float:
        used = max(1.0, min(2**value, cores / at.instances))
        return 1 / (serial + (1 - serial) / used) / max(1.0, 2**value * at.instances / cores) ** crowding

    return speed


def peak(count: int, chance: random.Random, other: str) -> Speed:
    best, fall = chance.uniform(0, count - 1), chance.uniform(0.02, 0.06)
    return lambda value, _: math.exp(-fall * (value - best) ** 2)


def small_batches(count: int, chance: random.Random, other: str) -> Speed:
    """As CUDA graphs do, it gains where batches are small, and may lose where they are large."""
    gains = [0.0, *(chance.uniform(0.1, 0.5) for _ in range(count - 1))]
    return lambda value, at: math.exp(gains[value] * (1 - math.log2(at.batch) / 3.5))


def partner(count: int, chance: random.Random, other: str) -> Speed:
    """Its effect is turned round by half of another setting's values."""
    gains = [0.0, *(chance.uniform(-0.15, 0.2) for _ in range(count - 1))]
    return lambda value, at: math.exp(gains[value] * (1 if at.values[other] % 2 else -0.5))


def cliff(count: int, chance: random.Random, other: str) -> Speed:
    """More is a little better, until it is far worse."""
    edge, rise = chance.randrange(2, count), chance.uniform(0.04, 0.1)
    return lambda value, _: math.exp(rise * value) * (0.4 if value >= edge else 1.0)


def matched_to_batch(count: int, chance: random.Random, other: str) -> Speed:
    """The best value grows with the batch, as a workspace's does."""
    fall = chance.uniform(0.05, 0.12)
    return lambda value, at: math.exp(-fall * abs(value - min(1.0, math.log2(at.batch) / 5) * (count - 1)))


KINDS = (precision, threads, peak, small_batches, partner)
HELD_OUT_KINDS = (cliff, matched_to_batch)  # The search was never tuned on these.
_NAMED = (precision, small_batches, partner)  # Their values have no order.


class ComposedSurface(Surface):
    """Four settings: one does nothing. One pair of values is refused, and large variants of one value lack memory."""

    def __init__(self, path: Path, seed: int, held_out: bool = False) -> None:
        super().__init__(path)
        chance, recorded, member = random.Random(f"{path.stem} {seed}"), self.rows, self.space.members[0]
        kinds = [inert, *chance.sample(KINDS, 3 - held_out), *chance.sample(HELD_OUT_KINDS, held_out)]
        counts = [chance.choice([3, 4]) for _ in kinds]
        while math.prod(counts) * len(member.variants) < FEWEST_VARIANTS:
            counts[counts.index(min(counts))] += 1
        names = [kind.__name__ for kind in kinds]
        speeds = [
            kind(count, chance, chance.choice([name for name in names[1:] if name != kind.__name__]))
            for kind, count in zip(kinds, counts, strict=True)
        ]
        settings = []
        for kind, count in zip(kinds, counts, strict=True):
            choices = tuple(Choice(str(n), f"v{n}" if kind in _NAMED else n) for n in range(count))
            settings.append(Setting(kind.__name__, choices, choices[0]))
        self._refused = [
            (names[index], str(chance.randrange(1, counts[index]))) for index in chance.sample(range(4), 2)
        ]
        hungry = chance.randrange(1, 4)
        self._hungry = (names[hungry], str(chance.randrange(1, counts[hungry])))
        self._room = chance.choice([16, 32, 64])
        self.kinds, member = names, replace(member, overlays=tuple(settings))
        self.space, self.rows = replace(self.space, members=(member,)), {}
        for numbers in itertools.product(*map(range, counts)):
            values = dict(zip(names, numbers, strict=True))
            labels = {name: str(number) for name, number in values.items()}
            models = {base: member.overlay(base, labels) for base in (member.default, *member.variants)}
            for point, figures in recorded.items():
                model, demand = models[point.variant.models[0]], point.demands[0]
                gathered = min(max(1.0, demand.load / model.instances), model.batch_limit)
                at = Situation(model.instances, gathered * demand.batch_size, values)
                speed = math.prod(own(number, at) for own, number in zip(speeds, numbers, strict=True))
                own_figures = {} if self._failure(model) else _scaled(figures, speed)
                self.rows[Point(Variant((model,)), point.demands)] = own_figures

    def failure_at(self, point: Point) -> Failure:
        return self._failure(point.variant.models[0]) or super().failure_at(point)

    def _failure(self, model: ModelVariant) -> Failure | None:
        if all(pair in model.settings for pair in self._refused):
            return Failure(LOAD_REFUSED, "These settings do not go together.", whole_variant=True)
        if self._hungry in model.settings and model.instances * model.max_batch_size > self._room:
            return Failure(OUT_OF_MEMORY, "Out of memory.", whole_variant=True)
        return None


def _scaled(figures: dict[str, float], speed: float) -> dict[str, float]:
    timed = {tag: value / speed for tag, value in figures.items() if tag.startswith("perf_")}
    return figures | timed | {"perf_throughput": figures["perf_throughput"] * speed} if figures else {}
