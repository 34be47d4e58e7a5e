"""Puts one load on the server: through perf_analyzer, or through our own client where perf_analyzer cannot."""

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import NoReturn

from tritune.agent.failures import failed
from tritune.agent.load import own_client, pacing
from tritune.agent.load.errors import Errors
from tritune.agent.load.own_client import OwnClient
from tritune.agent.load.perf_driver import PerfDriver, RequestFailed
from tritune.agent.load.runs import Run
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.workload import SAMPLE_BYTES, Workload
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import outcome, tasks
from tritune.common.outcome import RowsSent
from tritune.common.trial import Purpose, Trial

_STALL_S = 60.0
_SHORTEST_RUN_S = 2.0  # Of a hold.
_MOST_LEFT_OUT = 0.75  # Of a run, as its start. A run that is mostly start is taken again, with a longer span.
# Of the limits on an export and on a sample. A search has many short runs, and what each costs besides matters more.
_SEARCH_SHARE = 0.25
_FEWEST_ROWS = 256
_FAR_QUICKER = 0.7
_ROWS_TIMES_THREADS = 250_000  # perf_analyzer readies each row for each thread, and needs a second for this many.


class RunKind(enum.Enum):
    WARM_UP = enum.auto()
    READING = enum.auto()
    HOLD = enum.auto()


class Driver:
    def __init__(
        self,
        launcher: TritonLauncher,
        trial: Trial,
        work: Workload,
        traits: ModelTraits,
        keep_log: Callable[[str], None],
    ) -> None:
        self._launcher, self._trial, self._work, self._traits = launcher, trial, work, traits
        self._perf = PerfDriver(launcher, work, keep_log)
        self._own = OwnClient(launcher, work) if own_client.can_send(work, launcher) else None
        self._is_evidence = trial.purpose in (Purpose.REPEAT, Purpose.HOLD)
        self._is_control = trial.purpose is Purpose.CONTROL
        self._next_row = 0
        self.errors = Errors(traits)
        if work.has_empty_tensors and not self._own:
            raise failed(
                outcome.BAD_LOAD,
                "The input data has an empty tensor. perf_analyzer crashes on that, and only it can send this load.",
                "Remove the rows in which a tensor has no element.",
            )

    async def run(self, span_s: float, latency_s: float, kind: RunKind) -> Run | None:
        """Runs the load and measures it for about `span_s`, or for less in a hold.

        It returns None when a longer span may do better.
        """
        restarts = 0
        while True:
            try:
                hang = until_it_hangs(self._launcher, self._work, span_s)
                return await tasks.race(self._run(span_s, latency_s, kind), hang)
            except RequestFailed as error:
                self.errors.note_failure(error, restarts)
                restarts += 1
                span_s /= 2 if kind is RunKind.HOLD and self._own is None else 1

    @contextlib.asynccontextmanager
    async def in_background(self, latency_s: float) -> AsyncIterator[None]:
        """Keeps the load on the server, from before the block starts until after it ends."""
        window_s, rate = max(pacing.SHORTEST_SPAN_S / 2, 1.5 * latency_s), self._rate(latency_s)
        rows = await self._choose_rows(rate * pacing.LONGEST_RUN_S, 0)
        if self._own and self._work.avoids_perf_analyzer(self._traits):
            async with self._own.sending(rows, rate):
                await asyncio.sleep(window_s)
                yield
        else:
            async with self._perf.in_background(window_s, rows):
                yield

    async def _run(self, span_s: float, latency_s: float, kind: RunKind, may_export: bool = True) -> Run | None:
        work, rate = self._work, self._rate(latency_s)
        is_warm_up = kind is RunKind.WARM_UP
        exportable_s = self._exportable_seconds(rate) if may_export and not (is_warm_up or self._is_control) else 0.0
        seconds, lead_in = self._length(span_s, latency_s, kind, exportable_s)
        whole_s = seconds * (2 if lead_in else 1)
        exports = whole_s <= exportable_s
        rows = await self._choose_rows(rate * whole_s, 0 if is_warm_up else self._next_row)

        run: Run | None
        if self._own and self._prefers_own_client(kind, exports):
            run = await self._own.run(seconds * (1.5 if lead_in else 1), rows, rate)
            self.errors.take_reports(self._own.reports)
        else:
            run = await self._perf.run(seconds, rows, lead_in, exports, own=kind is not RunKind.READING)
            self.errors.add(round(run.windows.requests(work.load)) if run else 0)
            if run and exports and run.timeline is None:
                self._traits.export_fails |= bool(self._own)
                if kind is RunKind.READING and work.own_windows and not lead_in:  # Its start cannot be left out.
                    return await self._run(span_s, latency_s, kind, may_export=False)
        if run is None or not (all if is_warm_up else any)(one.throughput for one in run.windows.counted):
            return None
        has_run_out = work.rows and work.rows.are_fresh and run.windows.requests(work.load) > len(rows)
        if has_run_out and not is_warm_up and run.usual_latency_s < _FAR_QUICKER * latency_s:
            # It was far quicker than expected, and got through its prompts. A cache may have answered the rest.
            return await self._run(span_s, run.usual_latency_s, kind, may_export)
        most_s = run.seconds * (_MOST_LEFT_OUT if work.own_windows else 1 / 3)
        run = run.without_start(min(work.capacity.start_s(work.load, run.usual_latency_s), most_s), work.cycle_s)
        return run if is_warm_up or work.rows is None else replace(run, rows=self._note_rows(run, len(rows)))

    def _length(self, span_s: float, latency_s: float, kind: RunKind, exportable_s: float) -> tuple[float, bool]:
        """Returns the seconds of a run's three windows, and whether a lead-in as long comes before them."""
        work = self._work
        start_s = work.capacity.start_s(work.load, latency_s)
        if kind is RunKind.WARM_UP:
            return 1.5 * span_s, False
        if kind is RunKind.HOLD:
            seconds = span_s + start_s
            is_worth_exporting = exportable_s > max(_SHORTEST_RUN_S, pacing.LATENCIES_PER_RUN * latency_s)
            return min(seconds, exportable_s) if is_worth_exporting else seconds, False
        if work.fixed_seconds:
            return work.fixed_seconds, False
        for_gpus_s = 0.0 if self._is_control else work.seconds_for_gpus
        collides = work.own_windows and work.capacity.needs_lead_in(work.load)
        timed_s = max(span_s + start_s, pacing.seconds_under_full_load(for_gpus_s, lead_in=False))
        is_timed = timed_s <= exportable_s or bool(self._own and self._prefers_own_client(kind, exports=False))
        # A lead-in also meets the batch sizes that a model has yet to compile for.
        if is_timed and work.own_windows and not (work.cycle_s or (collides and work.may_compile)):
            return timed_s, False
        seconds = (
            span_s if collides else 1.5 * max(span_s, pacing.LATENCIES_PER_SPAN * latency_s / (1 + self._is_control))
        )
        return max(seconds, pacing.seconds_under_full_load(for_gpus_s, collides)), collides

    def _prefers_own_client(self, kind: RunKind, exports: bool) -> bool:
        is_evidence = self._is_evidence and kind is not RunKind.WARM_UP
        needs_timeline = is_evidence and (kind is RunKind.HOLD or self._work.own_windows)
        return self._work.avoids_perf_analyzer(self._traits) or (needs_timeline and not exports)

    def _note_rows(self, run: Run, given: int) -> RowsSent:
        """Returns the input rows behind a run's figures, and makes the next run go on where this one ended."""
        load = self._work.load
        sent, counted = (round(count * load.batch_size) for count in (run.windows.requests(load), run.requests(load)))
        first = self._next_row + (max(0, sent - counted) if sent < given else 0)
        self._next_row += min(sent, given)
        return RowsSent(self._trial.draw, first, min(counted, given))

    def _rate(self, latency_s: float) -> float:
        load = self._work.load
        return load.request_rate or max(1, load.concurrency) / latency_s

    def _exportable_seconds(self, rate: float) -> float:
        return self._work.exportable_requests(self._traits) * (1 if self._is_evidence else _SEARCH_SHARE) / rate

    async def _choose_rows(self, requests: float, first: int) -> list[int]:
        work = self._work
        if work.rows is None:
            return []
        if self._is_control and not work.rows.are_fresh:  # A control must cost the same each time.
            return [work.probe_row]
        # Twice what is expected, as a run that gets through its rows starts them again.
        wanted = min(max(_FEWEST_ROWS, round(2 * requests * work.load.batch_size)), work.most_rows)
        share = 1 if self._is_evidence else _SEARCH_SHARE
        threads = work.capacity.in_flight(work.load)
        if not work.rows.are_fresh:  # Streams take only a few threads.
            wanted = min(wanted, max(_FEWEST_ROWS // 2, round(share * _ROWS_TIMES_THREADS / threads)))
        most_bytes = round((1 if work.rows.are_fresh else share) * SAMPLE_BYTES)
        return await asyncio.to_thread(work.rows.choose, self._trial.draw, first, wanted, most_bytes)


async def until_it_hangs(launcher: TritonLauncher, work: Workload, span_s: float) -> NoReturn:
    """Raises a timeout once the model stops answering, as a load generator would wait for ever on it."""
    patience = max(_STALL_S, 10 * work.first_s, 5 * min(span_s, pacing.LONGEST_RUN_S))
    before = None
    while True:
        await asyncio.sleep(patience / 10 if before is None else patience)
        now = await launcher.counters(work.models)
        if now and now == before:
            raise failed(
                outcome.TIMEOUT,
                f"The model hangs: it answered no request for {patience:.0f} s.",
                cause=outcome.Cause.HUNG,
            )
        before = now
