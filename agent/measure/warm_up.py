"""Warm-up: short runs that never count, until a model has stopped speeding up."""

import math
from collections.abc import Awaitable, Callable

from tritune.agent.load.generator import Clients, RunKind
from tritune.agent.load.runs import Run
from tritune.agent.load.trend import Part
from tritune.agent.load.work import Work
from tritune.common.metrics import P99
from tritune.common.outcome import SETTLED_SPREAD

_SHORTEST_SPAN_S = 0.6
_FIRST_WATCH_S = 1.8  # A slow start can look steady, so a model's first start is watched this long.
_LONGEST_WARM_UP_S = 60.0
_SLOW_START = 1.3  # Times the settled latency.
_STALL_TAIL = 1.6  # A p99 of this many mean latencies may hold a stall.


def is_needed(work: Work, latency_s: float, fresh: bool, is_evidence: bool) -> bool:
    only_lone_items = work.load.batch_size == 1 and 1 in (work.capacity.batch_limit, work.load.concurrency)
    # A lead-in meets most batch sizes, and a run that stalls on another is taken again. Evidence takes no chances.
    led_in = work.capacity.starts_collide(work.load) and not (work.is_as_reported or is_evidence)
    exposed = _compiling_would_matter(work, latency_s) and not only_lone_items and not led_in
    return not work.traits.watched or (fresh and work.traits.settle_s > 0) or exposed


class WarmUp:
    """Warms one load up, and learns for how long the model starts slowly."""

    def __init__(self, run: Callable[[Clients], Awaitable[Run | None]], work: Work, clock: Callable[[], float]) -> None:
        self._run, self._work, self._traits, self._clock = run, work, work.traits, clock
        self._is_first = not work.traits.watched
        self._started = self._clock()
        self._seen: list[Part] = []
        self._watched_at_s = 0.0  # The latency at which the first watch was handed over to a reading.

    async def run(self, latency_s: float, fresh: bool, reading_s: float = 0.0) -> Run | None:
        """Runs the load until latency has stopped falling and no new batch size can be holding it up.

        It returns the last run. A reading of `reading_s` that follows does the last part of a model's first watch.
        """
        traits, started, run = self._traits, self._clock(), None
        least_s = traits.settle_s if fresh else 0.0
        if not traits.watched:
            least_s = _FIRST_WATCH_S - min(reading_s, _FIRST_WATCH_S / 3)
        span = max(_SHORTEST_SPAN_S, 2 * latency_s, 0.0 if traits.watched else least_s / 1.5)
        while self._clock() - started < _LONGEST_WARM_UP_S:
            if (run := await self._run(Clients(RunKind.WARM_UP, span, latency_s))) is None:
                span *= 3
                continue
            self._seen += [one for one in run.trend.parts if one.throughput]
            latency_s = run.trend.settled_latency_s
            span = max(_SHORTEST_SPAN_S, 2 * latency_s)
            if self._has_settled(run) and self._clock() - started >= least_s:
                break
        self._learn(latency_s, span, fresh)
        self._watched_at_s = latency_s if reading_s and not traits.watched else 0.0
        traits.watched = True
        return run

    def ended_early(self, reading: Run) -> bool:
        """Returns whether the model sped up after its first warm-up, so that the reading belongs to the warm-up."""
        before_s, self._watched_at_s = self._watched_at_s, 0.0
        if before_s <= (1 + SETTLED_SPREAD) * reading.trend.settled_latency_s:
            return False
        self._seen += [one for one in reading.trend.parts if one.throughput]
        return True

    def _has_settled(self, run: Run) -> bool:
        before, last = run.trend.steady[-2:]
        falling = max(before.latency_s, self._seen[-3:][0].latency_s / 1.1) > (1 + SETTLED_SPREAD) * last.latency_s
        may_stall = _has_stalled(run) or _compiling_would_matter(self._work, run.trend.settled_latency_s)
        return not (falling or (run.met_new_batch_size and may_stall))

    def _learn(self, latency_s: float, span_s: float, fresh: bool) -> None:
        slow = [one.ended - self._started for one in self._seen if one.latency_s > _SLOW_START * latency_s]
        if self._is_first and slow and self._seen[0].latency_s > _SLOW_START * latency_s:
            self._traits.settle_s = slow[-1] + span_s
        elif fresh and not slow and span_s == _SHORTEST_SPAN_S:  # Longer runs would hide a slow start.
            self._traits.settle_s = 0.0  # A busy host had faked it.


def has_compiled(work: Work, run: Run) -> bool:
    """Returns whether this run stalled to compile for a new batch size, which is a cause that will not come back."""
    return work.may_compile and _has_stalled(run) and run.met_new_batch_size


def _compiling_would_matter(work: Work, latency_s: float) -> bool:
    """Returns whether compiling for a new batch size would show in the latency.

    The first inference tells roughly what a new batch size could cost.
    """
    return work.may_compile and work.first_s - work.lone_s > latency_s / 2


def _has_stalled(run: Run) -> bool:
    return run.reported.get(P99, math.inf) > _STALL_TAIL * 1000 * run.trend.settled_latency_s
