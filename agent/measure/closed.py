"""Measures one closed-loop load: warm up, choose the span, and run until there is enough."""

import contextlib
import time
from collections.abc import Callable

from tritune.agent.failures import TrialFailed, failed
from tritune.agent.load.driver import Driver
from tritune.agent.load.generator import Clients, RunKind
from tritune.agent.load.runs import Run
from tritune.agent.measure import warm_up
from tritune.agent.measure.falling_behind import fell_behind, may_catch_up
from tritune.agent.measure.reading import Reading
from tritune.common import outcome
from tritune.common.digest import digest
from tritune.common.outcome import SETTLED_SPREAD, Event, Phase
from tritune.common.trial import Purpose

_SCATTER = 0.15  # One part in three that is off by this share moves the mean by 5%.
_LONG_SPAN_S = 3.0
_SHORT_BY = 0.7  # A span below this share of what its latency needs is mostly the start of the load.
_MOST_COMPILING_RUNS = 2
_LIKE_LOAD = 4  # Up to this many times the clients.


class ClosedLoop:
    def __init__(
        self, driver: Driver, emit: Callable[[Event], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        work, trial = driver.work, driver.work.trial
        self.work, self._driver, self._emit = work, driver, emit
        self._point = digest(trial.models, trial.server, trial.loads, trial.gpu_count, work.load.model)
        self._latency_s = work.traits.latencies.get(self._point) or self._guess_latency()
        self._compiling_runs = 0
        self._phase = Phase("holding" if work.purpose is Purpose.HOLD else "measuring")
        self._warming = warm_up.WarmUp(self._run, work, clock)

    async def measure(self, fresh: bool) -> Reading:
        """Returns a reading of the load. `fresh` says that the server has had no load since it started."""
        work, last = self.work, None
        if self._needs_warm_up(fresh):
            is_read = not work.is_as_reported and work.purpose not in (Purpose.CONTROL, Purpose.HOLD)
            last = await self._warm_up(fresh, reading_s=self._span_s() if is_read else 0.0)
        if last and work.purpose is Purpose.CONTROL:
            runs = [last]
        else:
            self._emit(self._phase)
            runs = await (self._hold() if work.purpose is Purpose.HOLD else self._read())
        self._remember_latency()
        return Reading.of(work, runs)

    async def warm_up_for_open_loop(self, fresh: bool) -> None:
        """Warms the model up with clients that wait, as they cannot bury a model that is still slow."""
        is_warm = self.work.purpose is Purpose.HOLD and not fresh
        if not is_warm and warm_up.is_needed(self.work, self._latency_s, fresh, is_evidence=True):
            await self._warm_up(fresh)

    def in_background(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._driver.in_background(self._latency_s)

    async def _read(self) -> list[Run]:
        """Returns the runs of a reading. A run that is not true to the load is dropped, and taken again."""
        work, span_s = self.work, self._span_s()
        runs: list[Run] = []
        last = None
        for _ in range(work.trial.settings.max_adjusts + 1):
            if (run := await self._run(Clients(RunKind.READING, span_s, self._latency_s))) is None:
                span_s *= 3
                continue
            last, self._latency_s = run, run.usual_latency_s
            if work.takes_runs_as_they_come:
                order = Clients(RunKind.READING, span_s, self._latency_s)
                return [run, *filter(None, [await self._run(order) for _ in range(work.runs_in_a_reading - 1)])]
            if self._warming.ended_early(run):
                await self._warm_up_again()
            elif not runs and self._cannot_win(run):
                break
            elif not runs and self._was_too_short(run, span_s):
                span_s = self._span_s()
            elif work.is_as_reported or not await self._was_compiling(run):
                runs.append(run)
                if self._has_enough(runs):
                    break
        if last is None:
            raise _no_steady_run()
        return runs or [last]

    def _has_enough(self, runs: list[Run]) -> bool:
        """Returns whether a reading has all its runs: one, or two if the first one's latency scattered."""
        # Repeats are pooled with each other, so they need no second run.
        if len(runs) > 1 or self.work.is_as_reported or self.work.purpose is Purpose.REPEAT:
            return True
        return self._is_overloaded(runs[0]) or not _is_scattered(runs[0])

    async def _hold(self) -> list[Run]:
        work = self.work
        runs: list[Run] = []
        least_s, adjusts = self._span_s(), 0
        while (left_s := work.trial.hold_s - sum(run.seconds for run in runs)) > 0 or not runs:
            span_s = max(work.closed_hold_span_s(left_s, self._latency_s), least_s)
            if (run := await self._run(Clients(RunKind.HOLD, span_s, self._latency_s))) is None:
                adjusts += 1
                if adjusts > work.trial.settings.max_adjusts:
                    raise _no_steady_run()
                least_s, self._latency_s = 3 * least_s, 3 * self._latency_s
            elif not await self._was_compiling(run):
                self._latency_s = run.usual_latency_s
                runs.append(run)
        return runs

    async def _run(self, order: Clients) -> Run | None:
        """Runs the load, and again while the generator falls behind and may catch up."""
        tries = 0
        while True:
            run, tries = await self._driver.run_clients(order), tries + 1
            if run is None or not (fell_behind(run) and may_catch_up(self._driver, run, tries)):
                return run

    def _needs_warm_up(self, fresh: bool) -> bool:
        work, is_hold = self.work, self.work.purpose is Purpose.HOLD
        if not work.gets_warm_up or (is_hold and not fresh and self._point in work.traits.latencies):
            return False
        is_evidence = work.trial.fresh or work.purpose is Purpose.REPEAT or (fresh and is_hold)
        return warm_up.is_needed(work, self._latency_s, fresh, is_evidence)

    async def _warm_up(self, fresh: bool, reading_s: float = 0.0) -> Run | None:
        self._emit(Phase("warming up"))
        run = await self._warming.run(self._latency_s, fresh, reading_s)
        if run:
            self._latency_s = run.trend.settled_latency_s
        return run

    async def _warm_up_again(self) -> None:
        await self._warm_up(fresh=False)
        self._emit(self._phase)

    async def _was_compiling(self, run: Run) -> bool:
        if self._compiling_runs >= _MOST_COMPILING_RUNS or not warm_up.has_compiled(self.work, run):
            return False
        self._compiling_runs += 1
        await self._warm_up_again()
        return True

    def _cannot_win(self, run: Run) -> bool:
        """Returns whether a run misses a bar, and is true enough to say so: past its start, and not warming up."""
        work = self.work
        if not (work.trial.bars and run.timeline) or work.is_as_reported or warm_up.has_compiled(work, run):
            return False
        left_out_s = run.timeline.began - run.trend.began
        is_past_start = left_out_s >= run.usual_latency_s and run.seconds >= run.usual_latency_s
        if not is_past_start or (run.trend.is_speeding_up and _is_scattered(run)):
            return False
        figures = Reading.of(work, [run]).result.metrics
        return any(bar.is_missed(figures) for bar in work.trial.bars)

    def _was_too_short(self, run: Run, span_s: float) -> bool:
        has_shown_overload = self._is_overloaded(run) and span_s >= 2 * self._latency_s
        return span_s < _SHORT_BY * self._span_s() and not has_shown_overload

    def _is_overloaded(self, run: Run) -> bool:
        return run.trend.is_overloaded(self.work.load, random_arrivals=True)

    def _span_s(self) -> float:
        return self.work.closed_span_s(self._latency_s)

    def _guess_latency(self) -> float:
        work, clients, traits = self.work, self.work.load.concurrency, self.work.traits
        # A pipeline's batches say little about its latency, but its throughput seldom leaps from point to point.
        if work.capacity.members > 1 and 0 < clients <= _LIKE_LOAD * traits.last_clients:
            return max(work.lone_s, traits.last_latency_s * clients / traits.last_clients)
        return work.guess_latency_s() * traits.guess_factor

    def _remember_latency(self) -> None:
        work, traits = self.work, self.work.traits
        if not (work.purpose is Purpose.CONTROL and traits.latencies):  # It says nothing about the points around it.
            traits.guess_factor = self._latency_s / work.guess_latency_s()
            traits.last_clients, traits.last_latency_s = work.load.concurrency, self._latency_s
        traits.latencies[self._point] = self._latency_s


def _is_scattered(run: Run) -> bool:
    if run.trend.is_speeding_up:  # It may still be warming up.
        return run.trend.spread > SETTLED_SPREAD
    # A span is long only when it holds few batches, and then its parts differ by nature.
    return run.trend.spread > (_SCATTER if run.trend.seconds < _LONG_SPAN_S else 2 * _SCATTER)


def _no_steady_run() -> TrialFailed:
    hint = "Raise perf_analyzer_max_auto_adjusts, or set measurement-interval under perf_analyzer_flags."
    return failed(outcome.UNSTABLE, "No window was long enough for a steady reading.", hint)
