"""How many requests an engine runs at once, and which of its settings caps that number."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tritune.common.metrics import AVERAGE_LATENCY, BETWEEN_TOKENS, FIRST_TOKEN, LATENCY, THROUGHPUT, TOKEN_THROUGHPUT
from tritune.common.points import Point
from tritune.common.settings import Setting
from tritune.coordinator.ranking.reading import Reading

_SLOTS = re.compile(r"seqs|sequences|slots|requests|concurren|[:_.-](parallel|np)$|max.batch.size")
_QUEUEING = 0.85  # Where a smaller share of the requests in flight is running, the others wait for room.
_FIRST_TOKEN, _BETWEEN_TOKENS = f"{FIRST_TOKEN}_avg", f"{BETWEEN_TOKENS}_avg"
_USUAL_PREFILL = 0.1  # Of the decoding.
_NEAR = 1.25  # The count is an estimate, and may be off by this factor.
_NEAR_BY_CHANCE = 2.5  # Requests that come at random begin to wait while the slots are, on average, far from full.


class Seen(NamedTuple):
    """One reading, by the requests that were running."""

    running: float
    is_full: bool  # Further requests were waiting.
    figures: Mapping[str, float]  # Without that waiting.
    is_open_loop: bool

    def is_near(self, cap: float) -> bool:
        """Returns whether the running requests came near a cap, or passed it."""
        return self.running * (_NEAR_BY_CHANCE if self.is_open_loop else _NEAR) > cap


class Tried(NamedTuple):
    """A variant that works."""

    choices: tuple[int, ...]  # The number of its choice for each setting.
    gpus: int
    readings: list[Seen]

    @property
    def fullest(self) -> Seen:
        """Returns the most requests that ran, and whether others had to wait at about that number."""
        most = max(self.readings, key=lambda one: one.running)
        return most._replace(is_full=any(x.is_full and x.is_near(most.running) for x in self.readings))


def quickest_prefill_ms(readings: Sequence[tuple[Point, Reading]]) -> float:
    """Returns an estimate of the time to a first token for a request that does not wait.

    Every request but a lone client's may have waited. So without one, most of a request is taken to be decoding.
    """
    times = [one.figures[0].get(_FIRST_TOKEN, math.inf) for _, one in readings]
    if all(point.demands[0].concurrency > 1 for point, _ in readings):
        times += [_USUAL_PREFILL * _decoding_ms(one.figures[0]) for _, one in readings]
    return min(times, default=math.inf)


def seen(point: Point, reading: Reading, prefill_ms: float) -> Seen:
    """Returns how many requests ran at once in a reading, and its figures without the waiting.

    By Little's law, the requests that run at once are their rate times the time of one that does not wait.
    """
    figures, clients = dict(reading.figures[0]), point.demands[0].concurrency
    in_flight = clients or figures[THROUGHPUT] * figures.get(AVERAGE_LATENCY, 1000) / 1000
    running = figures[THROUGHPUT] * (prefill_ms + _decoding_ms(figures)) / 1000
    if not 0 < running < _QUEUEING * in_flight:
        return Seen(in_flight, False, figures, not clients)
    first_share = prefill_ms / figures.get(_FIRST_TOKEN, prefill_ms)
    for tag in filter(includes_waiting, figures):
        figures[tag] *= first_share if tag.startswith(FIRST_TOKEN) else running / in_flight
    return Seen(running, True, figures, not clients)


def includes_waiting(tag: str) -> bool:
    """Returns whether a metric includes the time that a request spends in the queue."""
    return tag.startswith((FIRST_TOKEN, LATENCY))


def _decoding_ms(figures: Mapping[str, float]) -> float:
    later_tokens = figures.get(TOKEN_THROUGHPUT, 0.0) / figures[THROUGHPUT] - 1
    return later_tokens * figures[_BETWEEN_TOKENS] if later_tokens > 0 and _BETWEEN_TOKENS in figures else math.inf


def slots_setting(settings: Sequence[Setting], tried: Sequence[Tried]) -> int | None:
    """Returns the place of the setting that caps the running requests. Its name is a hint, and readings are proof."""

    def support(place: int) -> float:
        total = 0.5 if _SLOTS.search(settings[place].path.lower()) else 0.0
        listed = slots_of(settings[place])[:-1]
        for one in tried:
            slots, most = slots_of(settings[place])[one.choices[place]], one.fullest
            if most.running > _NEAR * slots + 0.5:
                return 0.0
            if most.is_full and most.is_near(slots):
                total += 1
            # A default that is not listed is likely to lie among the values that are.
            is_unlisted = one.choices[place] == len(listed)
            if most.is_full and is_unlisted and min(listed) <= _NEAR * most.running < max(listed) < math.inf:
                total += 0.25
        return total

    best = max((place for place, one in enumerate(settings) if one.is_ordered), key=support, default=None)
    return best if best is not None and support(best) else None


def slots_of(setting: Setting) -> list[float]:
    """Returns the cap under each choice, and then under the default. Engines take 0 or -1 for no cap."""
    values = (choice.value for choice in (*setting.choices, setting.default))
    return [float(value) if isinstance(value, int | float) and value >= 1 else math.inf for value in values]
