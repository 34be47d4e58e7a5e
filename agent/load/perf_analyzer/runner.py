"""Runs perf_analyzer for one load: for three windows, through a schedule, or endlessly in the background."""

import asyncio
import contextlib
import dataclasses
import json
import math
import os
import re
import shlex
import signal
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, diagnose, failed
from tritune.agent.load.errors import RequestFailed
from tritune.agent.load.perf_analyzer import export, program, report, windows
from tritune.agent.load.perf_analyzer.program import Pass, PerfRun
from tritune.agent.load.runs import Run
from tritune.agent.load.timeline import Timeline, Values
from tritune.agent.load.triton import tensors
from tritune.agent.load.triton.work import TritonWork
from tritune.common import outcome, tasks
from tritune.common.metrics import THROUGHPUT
from tritune.common.trial import Flag, flag_values

_ANY_SPREAD = "100000"  # We judge stability ourselves: its test takes the steps of whole batches for noise.
# It goes on until three windows running hold an answer. With an export, a stall in those before still counts.
_TRIALS_WITH_EXPORT = "12"
_TIMING_FLAGS = ("measurement-", "stability-", "max-trials")
_USUAL_SEQUENCE_LENGTH = "20"  # As in perf_analyzer.
_RATE_PER_THREAD = 5000  # Requests a second that one thread sends on time.
_GAVE_UP = re.compile(
    r"error: |Usage: |Thread \[\d+\] had error|Failed to obtain stable|No valid requests", re.IGNORECASE
)
_THREAD_ERROR = re.compile(r"Thread \[\d+\] had error: *(.*)")


class _Ran(NamedTuple):
    process: PerfRun
    command: str
    passes: list[Pass]
    row: report.Row


class Runner:
    def __init__(self, work: TritonWork) -> None:
        self._launcher, self._work = work.launcher, work
        self._folder = work.launcher.slot.folder
        # The loads of models that share a GPU run at once, so each has files of its own.
        self._report, self._export, self._intervals = map(work.sample_file.with_suffix, (".csv", ".export", ".us"))
        self.sending_since: float | None = None  # While a run is under way, once it has read its input.
        self.threads = 1  # Of the last schedule.

    async def run(self, plan: windows.Plan, rows: Sequence[int], exports: bool, heeds_user: bool) -> Run | None:
        """Runs perf_analyzer for three windows, and returns None if a longer run may do better.

        With `heeds_user`, windows that the user has set take precedence.
        """
        work, load = self._work, self._work.load
        flags = await self._flags(rows, with_timing=heeds_user)
        names = {flag.name for flag in flags}
        adjustable = not (heeds_user and work.fixed_seconds)
        if adjustable:
            flags.append(windows.interval_flag(plan.seconds / 3))
        if not (heeds_user and work.is_as_reported):
            flags.append(Flag("stability-percentage", _ANY_SPREAD))
            flags += [] if "max-trials" in names else [Flag("max-trials", _TRIALS_WITH_EXPORT if exports else "5")]
        if work.metrics_url:
            wanted = {"collect-metrics": "", "metrics-url": work.metrics_url, "metrics-interval": "200"}
            flags += [Flag(name, value) for name, value in wanted.items() if name not in names]
        try:
            ran = await self._run_to_end(program.arguments(load, flags, plan.has_lead_in), exports)
            run = windows.run_of(ran.passes, plan.has_lead_in, ran.row.metrics) if len(ran.passes) >= 4 else None
            if run is None or not all(one.throughput for one in run.trend.steady):
                raise self._failure(ran.process, "it printed fewer than three windows")
        except TrialFailed as error:
            if adjustable and error.failure.kind == outcome.UNSTABLE:
                return None
            raise
        timeline = await self._timeline(ran) if exports else None
        busy = ran.process.client_busy()
        return dataclasses.replace(run, timeline=timeline, command=ran.command, gpus=ran.row.gpus, client_busy=busy)

    async def send(self, due_s: Values, rows: Sequence[int]) -> tuple[Timeline | None, str]:
        """Sends one request at each of those times, and waits for all the answers.

        It returns their timeline, unless the export cannot be read, and the command.
        """
        microseconds = np.diff(np.round(due_s * 1e6).astype(np.int64), prepend=0)
        self._intervals.write_text("".join(f"{gap}\n" for gap in microseconds))
        self.threads = min(math.ceil(len(due_s) / max(1.0, due_s[-1]) / _RATE_PER_THREAD), len(os.sched_getaffinity(0)))
        pacing = {"request-intervals": self._intervals, "request-count": len(due_s), "max-threads": self.threads}
        flags = [*await self._flags(rows, with_timing=False), *(Flag(k, str(v)) for k, v in pacing.items())]
        ran = await self._run_to_end(program.arguments(self._work.load, flags, lead_in=False), exports=True)
        return await self._timeline(ran), ran.command

    async def _run_to_end(self, words: list[str], exports: bool) -> _Ran:
        load, binary = self._work.load, self._launcher.perf_analyzer()
        command = _for_reports([*binary.arguments, *words]).replace(f"{self._folder}/", "")
        words = [*words, "-f", str(self._report)]
        if exports:
            words.append(f"--profile-export-file={self._export}")
        for path in (self._report, self._export):
            path.unlink(missing_ok=True)
        answered_before = await self.answered()
        async with program.running(binary, words, self._launcher.slot) as run:
            try:
                passes = await self._collect(run)
            finally:
                self.sending_since = None
                self._work.keep_log("\n".join([command, *run.lines, ""]))
        try:
            text = self._report.read_text(errors="replace") if self._report.exists() else ""
            return _Ran(run, command, passes, report.read_row(text, load.concurrency or load.request_rate))
        except report.BadReport as error:
            failure = self._failure(run, str(error))
            if isinstance(failure, RequestFailed):
                failure.answered = await self.answered() - answered_before
            raise failure from None

    async def _timeline(self, ran: _Ran) -> Timeline | None:
        timeline = await tasks.finish(asyncio.to_thread(self._read_export, ran.row))
        return timeline.ending_at(ran.passes[-1].ended) if timeline and timeline.requests else None

    @contextlib.asynccontextmanager
    async def in_background(self, window_s: float, rows: Sequence[int]) -> AsyncIterator[None]:
        """Keeps the load on the server, from before the block starts until after it ends."""
        endless = [
            windows.interval_flag(window_s),
            Flag("stability-percentage", "0.00001"),
            Flag("max-trials", "1000000"),
        ]
        flags = await self._flags(rows, with_timing=False)
        words = program.arguments(self._work.load, [*flags, *endless], lead_in=False)
        async with program.running(self._launcher.perf_analyzer(), words, self._launcher.slot) as run:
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
                    raise self._failure(run, "it stopped while the other models were measured")
            finally:
                await tasks.cancel(reader)

    async def _flags(self, rows: Sequence[int], with_timing: bool) -> list[Flag]:
        work = self._work
        flags = [flag for flag in work.flags if with_timing or not flag.name.startswith(_TIMING_FLAGS)]
        if work.rows:
            await tasks.finish(asyncio.to_thread(work.rows.write, rows, work.sample_file))
        elif tensors.is_made_up(flags) and not any(spec.is_shape_tensor for spec in work.config.input):
            await tasks.finish(asyncio.to_thread(self._write_made_up))
            flags = [flag for flag in flags if not flag.name.startswith("string-")]
            # A file of one step would otherwise make every sequence one request long.
            if work.capacity.in_sequence and not flag_values(flags, "sequence-length"):
                flags.append(Flag("sequence-length", _USUAL_SEQUENCE_LENGTH))
        else:
            return flags
        return [*(flag for flag in flags if flag.name != "input-data"), Flag("input-data", str(work.sample_file))]

    def _write_made_up(self) -> None:
        row = tensors.as_row(self._work.request, is_batched=self._work.config.max_batch_size > 0)
        self._work.sample_file.write_text(json.dumps({"data": [row]}))

    async def answered(self) -> int:
        counters = await self._launcher.counters([self._work.load.model])
        return sum(counter["requests"] for counter in counters.values())

    async def _collect(self, run: PerfRun) -> list[Pass]:
        passes: list[Pass] = []
        async for one in run.passes():
            passes = [one] if one.is_start else [*passes, one]
            self.sending_since = one.ended if one.is_start else None
            one.counters = await self._work.counters()
        return passes

    def _read_export(self, row: report.Row) -> Timeline | None:
        load, path = self._work.load, self._export
        try:
            if load.prompts is None or load.prompts.without_tokens:
                return export.read_timeline(path.read_bytes())
            responses = row.responses_per_s * load.batch_size / row.metrics[THROUGHPUT] if row.responses_per_s else 1.0
            with path.open("rb") as file:
                return export.read_stream(file, responses, load.prompts.token_output)
        except (report.BadReport, FileNotFoundError) as error:
            if not self._work.has_tokens:
                return None
            hint = "Name the output that holds the tokens in token_output. A NaN in any tensor also spoils the export."
            raise failed(outcome.BAD_OUTPUT, f"perf_analyzer gave no token timings: {error}.", hint) from None
        finally:
            path.unlink(missing_ok=True)

    def _failure(self, run: PerfRun, lack: str) -> TrialFailed:
        status, lines = run.child.returncode or 0, list(run.lines)
        # A wrapper around it may exit with 0 whatever has happened.
        if status > 128 or (status == 0 and not any(map(_GAVE_UP.match, lines))):
            # Ended by a signal or a full disk, unless its output says more.
            reason = f"signal {status - 128} ended it" if status else lack
            ended = diagnose(outcome.CRASHED, f"perf_analyzer gave no result: {reason}.", lines)
            holds_server = self._launcher.client is None
            is_fault = status - 128 in (signal.SIGSEGV, signal.SIGABRT)
            has_died = holds_server and is_fault and ended.failure.kind == outcome.CRASHED
            return TrialFailed(replace(ended.failure, cause=outcome.Cause.DIED)) if has_died else ended
        headline = f"perf_analyzer failed with exit status {status}." if status else "perf_analyzer failed."
        error = diagnose(outcome.BAD_LOAD, headline, lines)
        if error.failure.kind == outcome.MODEL_ERROR and (match := _THREAD_ERROR.search("\n".join(lines))):
            return RequestFailed(error.failure, self._work.load.model, match[1])
        return error


def _for_reports(words: list[str]) -> str:
    """Returns the command line to show in reports, without the values of headers, which may be secrets."""
    pairs = zip(["", *words], words, strict=False)
    return shlex.join(
        ["perf_analyzer", *(f"{word.partition(':')[0]}:..." if flag == "-H" else word for flag, word in pairs)]
    )
