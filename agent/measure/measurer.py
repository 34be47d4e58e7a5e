"""Measures one load on a served variant: warm up, choose the span, and run until there is enough."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, failed
from tritune.agent.load import pacing, runs
from tritune.agent.load.driver import Driver, RunKind
from tritune.agent.load.runs import Run
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.workload import Workload
from tritune.agent.measure import warm_up
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import outcome
from tritune.common.digest import digest
from tritune.common.input_data import LONGEST_CYCLE_S
from tritune.common.outcome import SETTLED_SPREAD, Event, LoadResult, Log, Phase
from tritune.common.trial import Purpose, Trial

_SCATTER = 0.15  # One window in three that is off by this share moves the mean by 5%.
_LONG_SPAN_S = 3.0
_SHORT_BY = 0.7  # A span below this share of what its latency needs is mostly the start of the load.
_MOST_COMPILING_RUNS = 2
_LIKE_LOAD = 4  # Up to this many times the clients.


@dataclass(frozen=True)
class Measured:
    result: LoadResult
    runs: list[Run]


class Measurer:
    def __init__(
        self, launcher: TritonLauncher, trial: Trial, work: Workload, traits: ModelTraits, emit: Callable[[Event], None]
    ) -> None:
        self._trial, self._work, self._traits, self._emit = trial, work, traits, emit
        self._launcher = launcher
        self.model = work.load.model
        self.driver = Driver(launcher, trial, work, traits, log_keeper(trial, emit))
        self._guess_s = work.capacity.guess_latency(work.load, work.lone_s)
        self._point = digest(trial.models, trial.server, trial.loads, trial.gpu_count, work.load.model)
        self._latency_s = traits.latencies.get(self._point) or self._guess_latency()
        self._compiling_runs = 0
        self._is_control = trial.purpose is Purpose.CONTROL
        self._phase = Phase("holding" if trial.hold_s else "measuring")
        self._warming = warm_up.WarmUp(self.driver, work, traits)

    async def measure(self, fresh: bool) -> Measured:
        trial, work, traits = self._trial, self._work, self._traits
        last = None
        # Inside perf_analyzer the model is loaded anew for each run, so no earlier run can warm it.
        is_evidence = trial.fresh or trial.purpose is Purpose.REPEAT or (fresh and trial.hold_s > 0)
        is_warm = trial.hold_s > 0 and not fresh and self._point in traits.latencies
        if (
            self._launcher.client
            and not is_warm
            and warm_up.is_needed(work, traits, self._latency_s, fresh, is_evidence)
        ):
            is_read = work.own_windows and not (self._is_control or trial.hold_s)
            last = await self._warm_up(fresh, reading_s=self._span() if is_read else 0.0)
        if last and self._is_control:
            taken = [last]
        else:
            self._emit(self._phase)
            taken = await (self._hold() if trial.hold_s else self._read())
        if not (self._is_control and traits.latencies):  # A control says nothing about the points around it.
            traits.guess_factor = self._latency_s / self._guess_s
            traits.last_clients, traits.last_latency_s = work.load.concurrency, self._latency_s
        traits.latencies[self._point] = self._latency_s
        result = runs.pool(taken, work.load, work.capacity, as_reported=not (work.own_windows or trial.hold_s))
        result = replace(self.driver.errors.written_into(result), file_rows=work.rows.count if work.rows else 0)
        return Measured(result, taken)

    async def warm_up_for_open_loop(self, fresh: bool) -> None:
        """An open loop is warmed up by clients that wait, as they cannot bury a model that is still slow."""
        if warm_up.is_needed(self._work, self._traits, self._latency_s, fresh, is_evidence=True) and (
            fresh or not self._trial.hold_s
        ):
            await self._warm_up(fresh)

    def in_background(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.driver.in_background(self._latency_s)

    def _guess_latency(self) -> float:
        """A pipeline's batches say little about its latency, but its throughput seldom leaps from point to point."""
        clients, traits = self._work.load.concurrency, self._traits
        if self._work.capacity.members > 1 and 0 < clients <= _LIKE_LOAD * traits.last_clients:
            return max(self._work.lone_s, traits.last_latency_s * clients / traits.last_clients)
        return self._guess_s * traits.guess_factor

    async def _warm_up(self, fresh: bool, reading_s: float = 0.0) -> Run | None:
        self._emit(Phase("warming up"))
        run = await self._warming.run(self._latency_s, fresh, reading_s)
        if run:
            self._latency_s = warm_up.settled_latency_s(run)
        return run

    async def _warm_up_again(self) -> None:
        await self._warm_up(fresh=False)
        self._emit(self._phase)

    async def _read(self) -> list[Run]:
        """Measures one run, or two if the first one's windows differ. Both then count."""
        work, span = self._work, self._span()
        taken: list[Run] = []
        last = None
        for _ in range(self._trial.settings.max_adjusts + 1):
            if (run := await self.driver.run(span, self._latency_s, RunKind.READING)) is None:
                span *= 3
                continue
            last, self._latency_s = run, run.usual_latency_s
            if work.fixed_seconds:
                break
            overloaded = run.windows.is_overloaded(work.load, random_arrivals=True)
            if self._warming.ended_early(run):
                await self._warm_up_again()
            elif not taken and self._cannot_win(run):
                break
            elif not taken and span < _SHORT_BY * self._span() and not (overloaded and span >= 2 * self._latency_s):
                span = self._span()
            elif not (work.own_windows and await self._was_compiling(run)):
                taken.append(run)
                # Repeats are pooled with each other, so they need no second run.
                if (
                    taken[1:]
                    or overloaded
                    or not work.own_windows
                    or self._trial.purpose is Purpose.REPEAT
                    or not _is_scattered(run)
                ):
                    break
        if last is None:
            raise _no_window()
        return taken or [last]

    def _cannot_win(self, run: Run) -> bool:
        """Returns whether a run misses a bar, and is true enough to say so: past its start, and not warming up."""
        work = self._work
        if not (self._trial.bars and run.timeline and work.own_windows) or warm_up.has_compiled(work, run):
            return False
        left_out_s = run.timeline.began - run.windows.passes[0].ended
        is_past_start = left_out_s >= run.usual_latency_s and run.seconds >= run.usual_latency_s
        if not is_past_start or (_is_speeding_up(run) and _is_scattered(run)):
            return False
        figures = runs.pool([run], work.load, work.capacity, as_reported=False).metrics
        return any(bar.is_missed(figures) for bar in self._trial.bars)

    async def _hold(self) -> list[Run]:
        taken: list[Run] = []
        least_s, adjusts = self._span(), 0
        while (left_s := self._trial.hold_s - sum(run.seconds for run in taken)) > 0:
            most_s = pacing.hold_run_s(self._trial.hold_s, self._latency_s, self._work.load, self._work.capacity)
            run = await self.driver.run(max(min(left_s, most_s) + 0.1, least_s), self._latency_s, RunKind.HOLD)
            if run is None:
                adjusts += 1
                if adjusts > self._trial.settings.max_adjusts:
                    raise _no_window()
                least_s, self._latency_s = 3 * least_s, 3 * self._latency_s
            elif not await self._was_compiling(run):
                self._latency_s = run.usual_latency_s
                taken.append(run)
        return taken

    async def _was_compiling(self, run: Run) -> bool:
        if self._compiling_runs >= _MOST_COMPILING_RUNS or not warm_up.has_compiled(self._work, run):
            return False
        self._compiling_runs += 1
        await self._warm_up_again()
        return True

    def _span(self) -> float:
        work = self._work
        span = pacing.span_for(self._latency_s, work.load, work.capacity, self._trial.purpose is Purpose.REPEAT)
        span /= 2 if self._is_control else 1
        if work.cycle_s and not self._is_control:  # Each of the two windows holds the file a whole number of times.
            span = 2 * min(math.ceil(span / 2 / work.cycle_s) * work.cycle_s, max(span / 2, LONGEST_CYCLE_S))
        # Without the mean latency and our own windows, throughput is a plain count of whole batches.
        return span if work.own_windows and not any(flag.name == "percentile" for flag in work.flags) else 3 * span


def log_keeper(trial: Trial, emit: Callable[[Event], None]) -> Callable[[str], None]:
    """Returns a function that takes perf_analyzer's output, and sends it on if the user wants it."""
    return lambda text: emit(Log("perf_analyzer", text)) if trial.settings.send_perf_log else None


def _is_speeding_up(run: Run) -> bool:
    first, second, third = (one.latency_s for one in run.windows.passes[-3:])
    return first > second > third


def _is_scattered(run: Run) -> bool:
    if _is_speeding_up(run):  # It may still be warming up.
        return run.windows.spread > SETTLED_SPREAD
    # A span is long only when it holds few batches, and then windows differ by nature.
    return run.windows.spread > (_SCATTER if run.windows.seconds < _LONG_SPAN_S else 2 * _SCATTER)


def _no_window() -> TrialFailed:
    hint = "Raise perf_analyzer_max_auto_adjusts, or set measurement-interval under perf_analyzer_flags."
    return failed(outcome.UNSTABLE, "No window was long enough for a steady reading.", hint)
