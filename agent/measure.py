"""Measures one load on a served variant: warm up, choose the span, run, and repeat until the figures hold."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tritune.agent import pacing, stages
from tritune.agent.driver import Driver, Run
from tritune.agent.failures import failed
from tritune.agent.launchers.base import Launcher
from tritune.agent.perf_analyzer import Pass
from tritune.agent.telemetry import Window
from tritune.agent.workload import Workload
from tritune.common import outcome
from tritune.common.digest import digest
from tritune.common.metrics import P99, THROUGHPUT
from tritune.common.outcome import SETTLED_SPREAD, Event, GpuReading, LoadResult, Log, Phase, Stage
from tritune.common.trial import Flag, Trial

_FIRST_WARM_UP_S = 1.8  # A slow start can look steady, so a model's first load is watched this long.
_LONGEST_WARM_UP_S = 60.0
_SLOW_START = 1.3  # Times the settled latency.
_STALL_TAIL = 1.6  # A p99 of this many mean latencies may hold a stall.
_SCATTER = 0.15  # One window in three that is off by this share moves the mean by 5%.
_LONG_SPAN_S = 3.0
_UNSETTLED_TRIES = 2


@dataclass
class Habits:
    """What a slot has learnt about a model, kept across its variants."""

    watched: bool = False
    settle_s: float = 0.0  # How long a fresh load stays slow.
    may_compile: bool = False  # The loaded variant's first inference was slow, so each new batch size may be.
    guess_factor: float = 1.0
    latencies: dict[str, float] = field(default_factory=dict)  # By point, so that a repeat starts with the right span.


@dataclass(frozen=True)
class Measured:
    result: LoadResult
    window: Window
    stages: tuple[Stage, ...]
    gpus: tuple[GpuReading, ...]  # From the server's metrics endpoint.
    command: str


class Measurer:
    def __init__(
        self, launcher: Launcher, trial: Trial, work: Workload, habits: Habits, emit: Callable[[Event], None]
    ) -> None:
        self._trial, self._work, self._habits, self._emit = trial, work, habits, emit
        self._launcher = launcher
        self._driver = Driver(launcher, work, self._keep_log)
        self._guess_s = work.capacity.guess_latency(work.load, work.lone_s)
        self._point = digest(trial.models, trial.loads, trial.gpu_count, work.load.model)
        self._latency_s = habits.latencies.get(self._point, self._guess_s * habits.guess_factor)

    async def measure(self, fresh: bool) -> Measured:
        run = None
        # Inside perf_analyzer the model is loaded anew for each run, so no earlier run can warm it.
        if self._launcher.client and self._needs_warm_up(fresh):
            self._emit(Phase("warming up"))
            run = await self._warm_up(fresh)
        if run is None or not self._trial.rough:
            self._emit(Phase("measuring"))
            run = await self._settled_run()
        load, windows = self._work.load, run.windows
        self._habits.guess_factor = windows.latency_s / self._guess_s
        self._habits.latencies[self._point] = windows.latency_s
        metrics = windows.steady(run.row.metrics, load) if self._work.own_windows else run.row.metrics
        if load.prompts and not self._trial.rough:
            metrics |= await asyncio.to_thread(self._driver.token_metrics, run.row, metrics[THROUGHPUT])
        result = LoadResult(
            load.model,
            metrics,
            requests=round(windows.throughput / load.batch_size * windows.seconds),
            overloaded=windows.is_overloaded(load, Flag("request-distribution", "poisson") in load.flags),
            spread=windows.spread,
            client_busy=run.client_busy,
        )
        first, last = windows.before, windows.passes[-1]
        parts = stages.stages_between(first.counters, last.counters, windows.seconds)
        return Measured(result, (first.ended, last.ended), parts, run.row.gpus, run.command)

    def in_background(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._driver.in_background(max(pacing.SHORTEST_SPAN_S / 2, 1.5 * self._latency_s))

    def _needs_warm_up(self, fresh: bool) -> bool:
        habits, work = self._habits, self._work
        only_lone_items = work.load.batch_size == 1 and 1 in (work.capacity.batch_limit, work.load.concurrency)
        # A lead-in meets most batch sizes, and a run that stalls on another is taken again. A repeat takes no chances.
        led_in = work.own_windows and work.capacity.needs_lead_in(work.load) and not self._trial.repeat
        exposed = self._compiling_would_matter() and not only_lone_items and not led_in
        return not habits.watched or (fresh and habits.settle_s > 0) or exposed

    def _compiling_would_matter(self) -> bool:
        """The first inference tells roughly what a new batch size could cost."""
        return self._habits.may_compile and self._work.first_s - self._work.lone_s > self._latency_s / 2

    async def _warm_up(self, fresh: bool) -> Run | None:
        """Short runs until latency has stopped falling and no new batch size can be holding it up. Returns the last."""
        habits = self._habits
        least_s = _FIRST_WARM_UP_S if not habits.watched else habits.settle_s if fresh else 0.0
        started = time.monotonic()
        seen: list[Pass] = []
        run = None
        span = max(pacing.SHORTEST_SPAN_S, 2 * self._latency_s)
        while time.monotonic() - started < _LONGEST_WARM_UP_S:
            run = await self._driver.run(span, warm_up=True)
            if run is None:
                span *= 3
                continue
            seen += [one for one in run.windows.passes if one.throughput]
            before, last = run.windows.counted
            self._latency_s = min(before.latency_s, last.latency_s)
            falling = max(before.latency_s, seen[-3:][0].latency_s / 1.1) > (1 + SETTLED_SPREAD) * last.latency_s
            compiling = _met_new_batch_size(run.windows) and (_has_stalled(run) or self._compiling_would_matter())
            if not falling and not compiling and time.monotonic() - started >= least_s:
                break
            span = max(pacing.SHORTEST_SPAN_S, 2 * self._latency_s)
        slow = [one.ended - started for one in seen if one.latency_s > _SLOW_START * self._latency_s]
        if not habits.watched and slow and seen[0].latency_s > _SLOW_START * self._latency_s:
            habits.settle_s = slow[-1] + span
        elif fresh and not slow and span == pacing.SHORTEST_SPAN_S:  # Longer windows would hide a slow start.
            habits.settle_s = 0.0  # A busy host had faked it.
        habits.watched = True
        return run

    async def _settled_run(self) -> Run:
        span, unsettled = self._span(), 0
        run = None
        for _ in range(self._trial.settings.max_adjusts + 1):
            run = await self._driver.run(span)
            if run is None:
                span *= 3
                continue
            self._latency_s = run.windows.latency_s
            if self._work.fixed_windows:
                break
            overloaded = run.windows.is_overloaded(self._work.load, random_arrivals=True)
            if span < 0.7 * self._span() and not (overloaded and span >= 2 * self._latency_s):
                span = self._span()
            elif self._work.own_windows and not overloaded and unsettled < _UNSETTLED_TRIES and self._is_unsettled(run):
                if self._has_compiled(run):
                    await self._warm_up(fresh=False)
                # A passing disturbance needs only another try. What comes back needs longer windows.
                span, unsettled = (1 + unsettled) * min(span, 2 * self._span()), unsettled + 1
            else:
                break
        if run is None:
            hint = "Raise perf_analyzer_max_auto_adjusts, or set measurement-interval under perf_analyzer_flags."
            raise failed(outcome.UNSTABLE, "No window was long enough for a steady reading.", hint)
        return run

    def _is_unsettled(self, run: Run) -> bool:
        first, second, third = (one.latency_s for one in run.windows.passes[-3:])
        if first > second > third:  # It may still be warming up.
            allowed = SETTLED_SPREAD
        else:  # A span is long only when it holds few batches, and then windows differ by nature.
            allowed = _SCATTER if run.windows.seconds < _LONG_SPAN_S else 2 * _SCATTER
        return self._has_compiled(run) or run.windows.spread > allowed

    def _has_compiled(self, run: Run) -> bool:
        return self._habits.may_compile and _has_stalled(run) and _met_new_batch_size(run.windows)

    def _span(self) -> float:
        work = self._work
        span = pacing.span_for(self._latency_s, work.load, work.capacity, self._trial.repeat, work.gpus_count)
        if self._trial.rough:
            span = pacing.span_for(self._latency_s, work.load, work.capacity, repeat=False, gpus_count=False) / 2
        # Without the mean latency and our own windows, throughput is a plain count of whole batches.
        return span if work.own_windows and not any(flag.name == "percentile" for flag in work.flags) else 3 * span

    def _keep_log(self, text: str) -> None:
        if self._trial.settings.send_perf_log:
            self._emit(Log("perf_analyzer", text))


def _met_new_batch_size(windows: pacing.Windows) -> bool:
    """A GPU backend compiles and tunes on the first batch of each size."""
    return bool(stages.batch_sizes(windows.passes[-1].counters) - stages.batch_sizes(windows.passes[-4].counters))


def _has_stalled(run: Run) -> bool:
    usual_ms = 1000 * min(one.latency_s for one in run.windows.counted)
    return run.row.metrics.get(P99, math.inf) > _STALL_TAIL * usual_ms
