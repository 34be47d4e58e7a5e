"""Puts one load on the server: through perf_analyzer, or through our own client where perf_analyzer cannot."""

import asyncio
import contextlib
import enum
import math
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from msgspec import structs

from tritune.agent.failures import SOME_FAILED, TrialFailed, diagnose, failed
from tritune.agent.load import own_client, pacing
from tritune.agent.load.own_client import OwnClient
from tritune.agent.load.perf_driver import PerfDriver, RequestFailed
from tritune.agent.load.runs import Run
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.workload import Workload
from tritune.agent.servers.base import Launcher
from tritune.common import outcome, tasks
from tritune.common.outcome import RowsSent
from tritune.common.trial import Trial

_STALL_S = 60.0
_MOST_FAILING = 0.1  # Where more of the requests fail, the point fails.
_FEWEST_TO_FAIL = 3
_MOST_RESTARTS = 8
# A hold is several runs, so that none piles up too many requests in the load generator's memory.
_SHORTEST_RUN_S, _LONGEST_RUN_S = 2.0, 30.0
_LATENCIES_PER_RUN = 20
# perf_analyzer takes about 0.2 s and 100 MB to export this many numbers.
_EXPORTED_VALUES = 2e6
_VALUES_PER_REQUEST = 20  # What a request's timestamps cost, in numbers.
_SEARCH_SHARE = 0.25  # Of those limits. A search has many short runs, and what each costs besides matters more.
_SAMPLE_BYTES = 64e6
_FEWEST_ROWS = 256
_MOST_ROWS = 20_000
_ROWS_TIMES_THREADS = 250_000  # perf_analyzer readies each row for each thread, and needs a second for this many.
_MOST_SHARED_ROWS = 256  # perf_analyzer makes a region of shared memory for each row.


class Purpose(enum.Enum):
    WARM_UP = enum.auto()
    READING = enum.auto()
    HOLD = enum.auto()


@dataclass
class Errors:
    attempts: int = 0
    count: int = 0
    message: str = ""


class Driver:
    def __init__(
        self, launcher: Launcher, trial: Trial, work: Workload, traits: ModelTraits, keep_log: Callable[[str], None]
    ) -> None:
        self._launcher, self._trial, self._work, self._traits = launcher, trial, work, traits
        self._perf = PerfDriver(launcher, work, keep_log)
        self._own = OwnClient(launcher, work) if own_client.can_send(work, launcher) else None
        self._is_evidence = (trial.repeat or trial.hold_s > 0) and not trial.rough
        self._next_row = 0
        self.errors = Errors()
        if work.has_empty_tensors and not self._own:
            raise failed(
                outcome.BAD_LOAD,
                "The input data has an empty tensor. perf_analyzer crashes on that, and only it can send this load.",
                "Remove the rows in which a tensor has no element.",
            )

    @property
    def _avoids_perf_analyzer(self) -> bool:
        return self._traits.has_errors or self._work.has_empty_tensors or self._work.may_go_unanswered

    async def run(self, span_s: float, latency_s: float, purpose: Purpose) -> Run | None:
        """Runs the load and measures it for about `span_s`, or for less in a hold.

        It returns None when a longer span may do better.
        """
        restarts = 0
        while True:
            try:
                return await tasks.race(self._run(span_s, latency_s, purpose), self._stall(span_s))
            except RequestFailed as error:
                self.note_failure(error)
                restarts += 1
                span_s /= 2 if purpose is Purpose.HOLD and self._own is None else 1
                if restarts > _MOST_RESTARTS:
                    hint = (
                        "perf_analyzer ends at the first error, and no run got through. Only it can send sequences, "
                        "tokens and some of its flags, so mend the cause of these errors first."
                    )
                    raise TrialFailed(structs.replace(error.failure, hint=hint)) from None

    def note_failure(self, error: RequestFailed) -> None:
        """Counts the error that ended a run, or fails the trial if errors are not to be counted.

        The run is lost, and the next runs expect more errors.
        """
        if not self._trial.settings.count_errors:
            raise TrialFailed(error.failure) from None
        self._count(error.answered + 1, 1, error.message)
        self._traits.has_errors = True

    @contextlib.asynccontextmanager
    async def in_background(self, latency_s: float) -> AsyncIterator[None]:
        """Keeps the load on the server, from before the block starts until after it ends."""
        window_s, rate = max(pacing.SHORTEST_SPAN_S / 2, 1.5 * latency_s), self._rate(latency_s)
        rows = await self._choose_rows(rate * _LONGEST_RUN_S, 0)
        if self._own and self._avoids_perf_analyzer:
            async with self._own.sending(rows, rate):
                await asyncio.sleep(window_s)
                yield
        else:
            async with self._perf.in_background(window_s, rows):
                yield

    async def _run(self, span_s: float, latency_s: float, purpose: Purpose) -> Run | None:
        work, rate = self._work, self._rate(latency_s)
        is_warm_up, is_hold = purpose is Purpose.WARM_UP, purpose is Purpose.HOLD
        lead_in = work.own_windows and purpose is Purpose.READING and work.capacity.needs_lead_in(work.load)
        exportable_s = 0.0 if is_warm_up or self._trial.rough else self._exportable_seconds(rate)
        if is_hold:
            seconds = min(span_s, max(_LONGEST_RUN_S, _LATENCIES_PER_RUN * latency_s)) + pacing.start_of(latency_s)
            if exportable_s > max(_SHORTEST_RUN_S, _LATENCIES_PER_RUN * latency_s):
                seconds = min(seconds, exportable_s)
        else:  # Three windows, of which the first does not count unless a lead-in comes before.
            seconds = (0.0 if is_warm_up else work.fixed_seconds) or span_s * (1 if lead_in else 1.5)
        whole_s = seconds * (2 if lead_in else 1)
        exports = whole_s <= exportable_s
        rows = await self._choose_rows(rate * whole_s, 0 if is_warm_up else self._next_row)
        needs_timeline = self._is_evidence and not is_warm_up and (is_hold or work.own_windows)
        run: Run | None
        if self._own and (self._avoids_perf_analyzer or (needs_timeline and not exports)):
            run = await self._own.run(seconds * (1.5 if lead_in else 1), rows, rate)
            self._take_reports(self._own)
        else:
            run = await self._perf.run(seconds, rows, lead_in, exports, own=purpose is not Purpose.READING)
            self._traits.export_fails |= bool(run and exports and run.timeline is None and self._own)
            self._count(round(run.windows.requests(work.load)) if run else 0, 0, "")
        if run is None or not (all if is_warm_up else any)(one.throughput for one in run.windows.counted):
            return None
        run = run.without_start(work.cycle_s)
        return run if is_warm_up or work.rows is None else replace(run, rows=self._note_rows(run, len(rows)))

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
        work = self._work
        if work.has_tokens:  # Tokens are timed from the export, whatever it costs.
            return math.inf
        if self._traits.export_fails or work.has_half_floats:
            return 0.0
        values = _VALUES_PER_REQUEST + (0 if work.shares_memory else work.values * work.load.batch_size)
        return _EXPORTED_VALUES * (1 if self._is_evidence else _SEARCH_SHARE) / (values * rate)

    async def _choose_rows(self, requests: float, first: int) -> list[int]:
        work = self._work
        if work.rows is None:
            return []
        if self._trial.rough:  # A control must cost the same each time.
            return [work.probe_row]
        # Twice what is expected, as a run that gets through its rows starts them again.
        wanted = min(max(_FEWEST_ROWS, round(2 * requests * work.load.batch_size)), _MOST_ROWS)
        wanted = min(wanted, _MOST_SHARED_ROWS) if work.shares_memory else wanted
        share = 1 if self._is_evidence else _SEARCH_SHARE
        threads = work.capacity.in_flight(work.load)
        wanted = min(wanted, max(_FEWEST_ROWS // 2, round(share * _ROWS_TIMES_THREADS / threads)))
        most_bytes = round(share * _SAMPLE_BYTES)
        return await asyncio.to_thread(work.rows.choose, self._trial.draw, first, wanted, most_bytes)

    def _take_reports(self, client: OwnClient) -> None:
        errors, answered = sum(one.errors for one in client.reports), sum(len(one.sent) for one in client.reports)
        messages = [message for report in client.reports for message in report.messages]
        self._count(errors + answered, errors, messages[0] if messages else "")
        if not errors:
            return
        headline = f"{errors:,} of {errors + answered:,} requests failed."
        error = diagnose(outcome.MODEL_ERROR, headline, [f"error: {text}" for text in messages], SOME_FAILED)
        is_common = errors >= _FEWEST_TO_FAIL and errors > _MOST_FAILING * (errors + answered)
        if is_common or error.failure.kind != outcome.MODEL_ERROR or not self._trial.settings.count_errors:
            self._traits.has_errors = False  # It is this config that is broken, not the model that is unreliable.
            raise error

    def _count(self, attempts: int, errors: int, message: str) -> None:
        self.errors.attempts += attempts
        self.errors.count += errors
        self.errors.message = self.errors.message or message.strip().split("\n")[0][:300]

    async def _stall(self, span_s: float) -> NoReturn:
        """Raises a timeout once the model stops answering, as a load generator would wait for ever on it."""
        patience = max(_STALL_S, 10 * self._work.first_s, 5 * min(span_s, _LONGEST_RUN_S))
        before = None
        while True:
            await asyncio.sleep(patience / 10 if before is None else patience)
            now = await self._launcher.counters(self._work.models)
            if now and now == before:
                raise failed(outcome.TIMEOUT, f"{outcome.HANGS}: it answered no request for {patience:.0f} s.")
            before = now
