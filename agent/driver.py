"""Drives perf_analyzer for one load: a run of a given length, or an endless one in the background."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import NoReturn

from tritune.agent import perf_analyzer, perf_csv, perf_export
from tritune.agent.failures import TrialFailed, diagnose, failed
from tritune.agent.launchers.base import Launcher
from tritune.agent.pacing import Windows
from tritune.agent.perf_analyzer import Pass, PerfRun
from tritune.agent.workload import Workload
from tritune.common import outcome, tasks
from tritune.common.metrics import THROUGHPUT
from tritune.common.trial import Flag

_WINDOW_PER_INTERVAL = 1.2  # perf_analyzer's window is this much longer than its --measurement-interval.
_ANY_SPREAD = "100000"  # We judge stability ourselves: its test takes the steps of whole batches for noise.
_TIMING_FLAGS = ("measurement-", "stability-", "max-trials")
_STALL_S = 60.0
_REPORT, _EXPORT = "report.csv", "export.json"


@dataclass(frozen=True)
class Run:
    windows: Windows
    row: perf_csv.Row
    client_busy: float
    command: str


class Driver:
    def __init__(self, launcher: Launcher, work: Workload, keep_log: Callable[[str], None]) -> None:
        self._launcher, self._work, self._keep_log = launcher, work, keep_log
        self._folder = launcher.site.folder
        self._untimed = [flag for flag in work.flags if not flag.name.startswith(_TIMING_FLAGS)]

    async def run(self, span_s: float, warm_up: bool = False) -> Run | None:
        """None when a longer span may do better."""
        work, load = self._work, self._work.load
        flags = list(self._untimed if warm_up else work.flags)
        names = {flag.name for flag in flags}
        lead_in = work.own_windows and not warm_up and work.capacity.needs_lead_in(load)
        adjustable = warm_up or not work.fixed_windows
        if adjustable:
            flags.append(_interval(span_s / (3 if lead_in else 2)))
        if warm_up or work.own_windows:
            flags.append(Flag("stability-percentage", _ANY_SPREAD))
            flags += [] if "max-trials" in names else [Flag("max-trials", "5")]
        if work.metrics_url and not warm_up:
            wanted = {"collect-metrics": "", "metrics-url": work.metrics_url, "metrics-interval": "200"}
            flags += [Flag(name, value) for name, value in wanted.items() if name not in names]
        program, words = self._launcher.perf_analyzer(), perf_analyzer.arguments(load, flags, lead_in)
        command = _for_reports([*program.arguments, *words]).replace(f"{self._folder}/", "")
        words += ["-f", _REPORT, *([f"--profile-export-file={_EXPORT}"] if load.prompts and not warm_up else [])]
        for name in (_REPORT, _EXPORT):
            (self._folder / name).unlink(missing_ok=True)
        async with perf_analyzer.running(program, words, self._launcher.site) as run:
            try:
                windows = Windows(await tasks.race(self._collect(run), self._stall(span_s)), lead_in)
            finally:
                self._keep_log("\n".join([command, *run.lines, ""]))
        try:
            report = self._folder / _REPORT
            text = report.read_text(errors="replace") if report.exists() else ""
            row = perf_csv.read_row(text, load.concurrency or load.request_rate)
            if len(windows.passes) < 4 or not all(one.throughput for one in windows.counted):
                raise perf_csv.BadReport("it printed fewer than three windows")
        except perf_csv.BadReport as error:
            failure = _failure(run, str(error))
            if adjustable and failure.failure.kind == outcome.UNSTABLE:
                return None
            raise failure from None
        return Run(windows, row, run.client_busy(), command)

    @contextlib.asynccontextmanager
    async def in_background(self, window_s: float) -> AsyncIterator[None]:
        """Keeps the load on the server, from before the block starts until after it ends."""
        endless = [_interval(window_s), Flag("stability-percentage", "0.00001"), Flag("max-trials", "1000000")]
        words = perf_analyzer.arguments(self._work.load, [*self._untimed, *endless], lead_in=False)
        async with perf_analyzer.running(self._launcher.perf_analyzer(), words, self._launcher.site) as run:
            ramped = asyncio.Event()

            async def read() -> None:
                async for one in run.passes():
                    if one.throughput:
                        ramped.set()
                ramped.set()

            reader = asyncio.create_task(read())
            try:
                await ramped.wait()
                if not reader.done():
                    yield
                if reader.done():
                    raise _failure(run, "it stopped while the other models were measured")
            finally:
                await tasks.cancel(reader)

    def token_metrics(self, row: perf_csv.Row, throughput: float) -> dict[str, float]:
        """From the export of the last run."""
        load, path = self._work.load, self._folder / _EXPORT
        assert load.prompts is not None
        responses = row.responses_per_s * load.batch_size / row.metrics[THROUGHPUT] if row.responses_per_s else 1.0
        try:
            with path.open("rb") as file:
                return perf_export.token_metrics(
                    file, responses, throughput / load.batch_size, load.prompts.token_output
                )
        except perf_csv.BadReport as error:
            hint = "Name the output that holds the tokens in token_output. A NaN in any tensor also spoils the export."
            raise failed(outcome.BAD_OUTPUT, f"perf_analyzer gave no token timings: {error}.", hint) from None
        finally:
            path.unlink(missing_ok=True)

    async def _collect(self, run: PerfRun) -> list[Pass]:
        passes = []
        async for one in run.passes():
            passes.append(one)
            one.counters = await self._launcher.counters(self._work.models)
        return passes

    async def _stall(self, span_s: float) -> NoReturn:
        """perf_analyzer waits for ever on a model that hangs."""
        patience = max(_STALL_S, 10 * self._work.first_s, 5 * span_s)
        before = None
        while True:
            await asyncio.sleep(patience / 10 if before is None else patience)
            now = await self._launcher.counters(self._work.models)
            if now and now == before:
                raise failed(outcome.TIMEOUT, f"The model hangs: it answered no request for {patience:.0f} s.")
            before = now


def _failure(run: PerfRun, lack: str) -> TrialFailed:
    status = run.child.returncode or 0
    if status == 0 or status > 128:
        # Ended by a signal or a full disk, unless its output says more.
        reason = f"signal {status - 128} ended it" if status else lack
        return diagnose(outcome.CRASHED, f"perf_analyzer gave no result: {reason}.", list(run.lines))
    return diagnose(outcome.BAD_LOAD, f"perf_analyzer failed with exit status {status}.", list(run.lines))


def _interval(window_s: float) -> Flag:
    return Flag("measurement-interval", str(round(window_s / _WINDOW_PER_INTERVAL * 1000)))


def _for_reports(words: list[str]) -> str:
    """Without the values of headers, which may be secrets."""
    pairs = zip(["", *words], words, strict=False)
    return shlex.join(
        ["perf_analyzer", *(f"{word.partition(':')[0]}:..." if flag == "-H" else word for flag, word in pairs)]
    )
