"""Measures one load on a served variant: warm up, choose the window, run, and repeat until the figures hold."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from tritune.agent import pacing, perf_analyzer, perf_csv, perf_export, stages
from tritune.agent.failures import TrialFailed, diagnose, failed
from tritune.agent.launchers.base import Launcher, Site
from tritune.agent.perf_analyzer import Pass, PerfRun
from tritune.agent.telemetry import Window
from tritune.agent.toolchain import Program
from tritune.agent.workload import Workload
from tritune.common import outcome, tasks
from tritune.common.metrics import THROUGHPUT
from tritune.common.outcome import SETTLED_SPREAD, Event, GpuReading, LoadResult, Log, Phase, Stage
from tritune.common.trial import Flag, Load, Trial

_WINDOW_PER_INTERVAL = 1.2  # perf_analyzer's window is this much longer than its --measurement-interval.
_ANY_SPREAD = "100000"  # We judge stability ourselves: its test takes the steps of whole batches for noise.
_FIRST_WARM_UP_S = 1.8  # A slow start can look steady, so a model's first load is watched this long.
_LONGEST_WARM_UP_S = 60.0
_STALL_S = 60.0
_UNSETTLED_TRIES = 2
_REPORT, _EXPORT = "report.csv", "export.json"


@dataclass
class Habits:
    """What a slot has learnt about a model, kept across its variants."""

    watched: bool = False
    starts_slowly: bool = False
    settle_s: float = 0.0
    guess_factor: float = 1.0


@dataclass(frozen=True)
class Measured:
    result: LoadResult
    window: Window
    stages: tuple[Stage, ...]
    gpus: tuple[GpuReading, ...]  # From the server's metrics endpoint.
    command: str


@dataclass
class _Run:
    passes: list[Pass]
    row: perf_csv.Row
    client_busy: float
    command: str


class Measurer:
    def __init__(
        self,
        site: Site,
        launcher: Launcher,
        trial: Trial,
        work: Workload,
        habits: Habits,
        emit: Callable[[Event], None],
    ) -> None:
        self._site, self._launcher, self._trial, self._work = site, launcher, trial, work
        self._habits, self._emit = habits, emit
        self._given = {flag.name for flag in work.load.flags}
        self._guess_s = work.capacity.guess_latency(work.load, work.lone_s)
        self._latency_s = self._guess_s * habits.guess_factor

    async def measure(self, fresh: bool) -> Measured:
        # Inside perf_analyzer the model is loaded anew for each run, so no earlier run can warm it.
        if self._launcher.client and (self._habits.starts_slowly or not self._habits.watched):
            self._emit(Phase("warming up"))
            await self._warm_up(fresh)
        self._emit(Phase("measuring"))
        run = await self._settled_run()
        self._habits.guess_factor = pacing.latency(run.passes) / self._guess_s
        load, passes = self._work.load, run.passes
        window = (passes[-3].ended, passes[-1].ended)
        seconds = window[1] - window[0]
        metrics = run.row.metrics
        if self._own_windows:
            metrics = pacing.steady_metrics(metrics, passes, load, closed_loop=bool(load.concurrency))
        if load.prompts:
            metrics |= await asyncio.to_thread(self._token_metrics, run.row, metrics[THROUGHPUT])
        random_arrivals = Flag("request-distribution", "poisson") in load.flags
        result = LoadResult(
            load.model,
            metrics,
            requests=round(metrics[THROUGHPUT] / load.batch_size * seconds * 1.5),
            overloaded=pacing.is_overloaded(passes, load, random_arrivals),
            spread=pacing.spread(passes),
            client_busy=run.client_busy,
        )
        parts = stages.stages_between(passes[-3].counters, passes[-1].counters, seconds)
        return Measured(result, window, parts, run.row.gpus, run.command)

    @contextlib.asynccontextmanager
    async def in_background(self) -> AsyncIterator[None]:
        """Keeps this load on the server, from before the block starts until after it ends."""
        window = max(pacing.SHORTEST_WINDOW_S, self._latency_s)
        endless = [_interval(window), Flag("stability-percentage", "0.00001"), Flag("max-trials", "1000000")]
        timing = ("measurement-", "stability-", "max-trials")
        flags = [flag for flag in self._work.flags if not flag.name.startswith(timing)]
        async with perf_analyzer.running(*self._command([*flags, *endless]), self._site) as run:
            passes = run.passes()

            async def ramped() -> None:
                async for one in passes:
                    if one.throughput:
                        return

            async def drain() -> None:
                async for _ in passes:
                    pass

            await ramped()
            reader = asyncio.create_task(drain())
            try:
                if run.child.returncode is None:
                    yield
                if run.child.returncode is not None:
                    raise self._failure(run, "it stopped while the other models were measured")
            finally:
                await tasks.cancel(reader)

    @property
    def _own_windows(self) -> bool:
        """False where the user has set how perf_analyzer measures; its figures are then taken as they are."""
        return not self._given & {"measurement-interval", "measurement-mode", "stability-percentage"}

    async def _warm_up(self, fresh: bool) -> None:
        """Short runs, thrown away, until latency has stopped falling and no new batch size turns up."""
        habits = self._habits
        least_s = _FIRST_WARM_UP_S if not habits.watched else habits.settle_s if fresh else 0.0
        started = time.monotonic()
        history: list[Pass] = []
        window = max(pacing.SHORTEST_WINDOW_S, pacing.window_for(self._latency_s, *self._shape, False, False) / 3)
        while time.monotonic() - started < _LONGEST_WARM_UP_S:
            run = await self._run(window, warm_up=True)
            if run is None:
                window *= 3
                continue
            history += run.passes[1:]
            self._latency_s = min(one.latency_s for one in run.passes[-2:])
            falling = run.passes[-2].latency_s > (1 + SETTLED_SPREAD) * run.passes[-1].latency_s
            if not falling and not _met_new_batch_size(run.passes[-3:]) and time.monotonic() - started >= least_s:
                break
            window = max(window, self._latency_s)
        slow = [one.ended - started for one in history if one.latency_s > 1.3 * self._latency_s]
        if slow and history[0].latency_s > 1.3 * self._latency_s and not habits.watched:
            habits.starts_slowly, habits.settle_s = True, slow[-1] + window
        habits.watched = True

    async def _settled_run(self) -> _Run:
        window, unsettled = self._window(), 0
        run = None
        for _ in range(self._trial.settings.max_adjusts + 1):
            run = await self._run(window)
            if run is None:
                window *= 3
                continue
            if not self._own_windows and "measurement-interval" in self._given:
                break
            self._latency_s = pacing.latency(run.passes)
            overloaded = pacing.is_overloaded(run.passes, self._work.load, random_arrivals=True)
            if window < 0.7 * self._window() and not (overloaded and window >= self._latency_s):
                window = self._window()
            elif self._own_windows and not overloaded and unsettled < _UNSETTLED_TRIES and self._is_unsettled(run):
                window, unsettled = 1.5 * min(window, 2 * self._window()), unsettled + 1
            else:
                break
        if run is None:
            hint = "Raise perf_analyzer_max_auto_adjusts, or set measurement-interval under perf_analyzer_flags."
            raise failed(outcome.UNSTABLE, "No window was long enough for a steady reading.", hint)
        return run

    def _is_unsettled(self, run: _Run) -> bool:
        compiling = self._habits.starts_slowly and _met_new_batch_size(run.passes[-4:])
        return compiling or pacing.spread(run.passes) > SETTLED_SPREAD

    @property
    def _shape(self) -> tuple[Load, pacing.Capacity]:
        return self._work.load, self._work.capacity

    def _window(self) -> float:
        window = pacing.window_for(self._latency_s, *self._shape, self._trial.repeat, self._work.gpus_count)
        # Without the mean latency and our own windows, throughput is a plain count of whole batches.
        return window if self._own_windows and "percentile" not in self._given else 3 * window

    async def _run(self, window_s: float, warm_up: bool = False) -> _Run | None:
        """None when a longer window may do better."""
        flags = list(self._work.flags)
        if warm_up:
            flags = [flag for flag in flags if not flag.name.startswith(("measurement-", "stability-", "max-trials"))]
        names = {flag.name for flag in flags}
        adjustable = "measurement-interval" not in names and Flag("measurement-mode", "count_windows") not in flags
        if adjustable:
            flags.append(_interval(window_s))
        if warm_up or self._own_windows:
            flags.append(Flag("stability-percentage", _ANY_SPREAD))
            flags += [] if "max-trials" in names else [Flag("max-trials", "5")]
        if self._work.metrics_url and not warm_up:
            wanted = {"collect-metrics": "", "metrics-url": self._work.metrics_url, "metrics-interval": "200"}
            flags += [Flag(name, value) for name, value in wanted.items() if name not in names]
        program, words = self._command(flags)
        command = _for_reports([*program.arguments, *words]).replace(f"{self._site.folder}/", "")
        words += ["-f", _REPORT]
        if self._work.load.prompts and not warm_up:
            words.append(f"--profile-export-file={_EXPORT}")
        for name in (_REPORT, _EXPORT):
            (self._site.folder / name).unlink(missing_ok=True)
        async with perf_analyzer.running(program, words, self._site) as run:
            try:
                passes = await tasks.race(self._collect(run), self._stall(window_s))
            finally:
                if self._trial.settings.send_perf_log:
                    self._emit(Log("perf_analyzer", "\n".join([command, *run.lines, ""])))
            try:
                row = perf_csv.read_row(self._report(), self._work.load.concurrency or self._work.load.request_rate)
                if len(passes) < 3 or not all(one.throughput for one in passes[-2:]):
                    raise perf_csv.BadReport("it printed fewer than three windows")
            except perf_csv.BadReport as error:
                failure = self._failure(run, str(error))
                if adjustable and failure.failure.kind == outcome.UNSTABLE:
                    return None
                raise failure from None
            return _Run(passes, row, run.client_busy(), command)

    def _command(self, flags: list[Flag]) -> tuple[Program, list[str]]:
        return self._launcher.perf_analyzer(), perf_analyzer.arguments(self._work.load, flags)

    async def _collect(self, run: PerfRun) -> list[Pass]:
        passes = []
        async for one in run.passes():
            passes.append(one)
            one.counters = await self._counters()
        return passes

    async def _counters(self) -> stages.Counters:
        return await self._launcher.counters(self._work.models)

    async def _stall(self, window_s: float) -> list[Pass]:
        """perf_analyzer waits for ever on a model that hangs."""
        patience = max(_STALL_S, 10 * self._work.first_s, 20 * self._latency_s, 3 * window_s)
        before = None
        while True:
            await asyncio.sleep(patience / 2 if before is None else patience)
            now = await self._counters()
            if now and now == before:
                raise failed(outcome.TIMEOUT, f"The model hangs: it answered no request for {patience:.0f} s.")
            before = now

    def _report(self) -> str:
        path = self._site.folder / _REPORT
        return path.read_text(errors="replace") if path.exists() else ""

    def _failure(self, run: PerfRun, lack: str) -> TrialFailed:
        status = run.child.returncode or 0
        if status == 0 or status > 128:
            # Ended by a signal or a full disk: nothing that the configuration did.
            reason = f"signal {status - 128} ended it" if status else lack
            return diagnose(outcome.CRASHED, f"perf_analyzer gave no result: {reason}.", list(run.lines)[-5:])
        return diagnose(outcome.BAD_LOAD, f"perf_analyzer failed with exit status {status}.", list(run.lines))

    def _token_metrics(self, row: perf_csv.Row, throughput: float) -> dict[str, float]:
        load, path = self._work.load, self._site.folder / _EXPORT
        assert load.prompts is not None
        requests_per_s = row.metrics[THROUGHPUT] / load.batch_size
        responses = row.responses_per_s / requests_per_s if row.responses_per_s else 1.0
        try:
            with path.open("rb") as file:
                return perf_export.token_metrics(
                    file, responses, throughput / load.batch_size, load.prompts.token_output
                )
        except perf_csv.BadReport as error:
            hint = "Name the output that holds the tokens in token_output."
            raise failed(outcome.BAD_OUTPUT, f"perf_analyzer gave no token timings: {error}.", hint) from None
        finally:
            path.unlink(missing_ok=True)


def _for_reports(words: list[str]) -> str:
    """Without the values of headers, which may be secrets."""
    pairs = zip(["", *words], words, strict=False)
    return shlex.join(
        ["perf_analyzer", *(f"{word.partition(':')[0]}:..." if flag == "-H" else word for flag, word in pairs)]
    )


def _interval(window_s: float) -> Flag:
    return Flag("measurement-interval", str(round(window_s / _WINDOW_PER_INTERVAL * 1000)))


def _met_new_batch_size(passes: list[Pass]) -> bool:
    """A GPU backend compiles and tunes on the first batch of each size."""
    return bool(stages.batch_sizes(passes[-1].counters) - stages.batch_sizes(passes[0].counters))
