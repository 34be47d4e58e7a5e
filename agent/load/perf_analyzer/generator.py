"""perf_analyzer as a load generator: which runs suit it, and what it takes to get each request's time from it."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NoReturn

import numpy as np

from tritune.agent.failures import failed
from tritune.agent.load import pacing
from tritune.agent.load.generator import Clients, Replay, RunKind, TakeAgain
from tritune.agent.load.perf_analyzer import windows
from tritune.agent.load.perf_analyzer.runner import Runner
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.runs import Run
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.triton.generator import TritonGenerator
from tritune.agent.load.triton.work import TritonWork
from tritune.agent.load.work import Work
from tritune.common import outcome, tasks
from tritune.common.trial import Purpose

_EXPORTED_VALUES = 2e6  # perf_analyzer takes about 0.2 s and 100 MB to export this many numbers.
_VALUES_PER_REQUEST = 20  # What a request's timestamps cost, in numbers.
_DEAR_EXPORTS = 4  # Times a fair export. perf_analyzer keeps time better than our client, which is worth that much.
_WATCH_INTERVAL_S = 0.5
_WAKING_S, _LONES_TO_WAKE, _MOST_WAKINGS = 2.0, 10, 3


class PerfAnalyzer(TritonGenerator):
    def __init__(self, work: TritonWork, is_alone: bool) -> None:
        super().__init__(work, is_alone)
        self._runner = Runner(work)
        self._wakings = 0  # The tries in a row in which a thread slept.
        if work.has_empty_tensors and is_alone:
            raise failed(
                outcome.BAD_LOAD,
                "The input data has an empty tensor. perf_analyzer crashes on that, and only it can send this load.",
                "Remove the rows in which a tensor has no element.",
            )

    @staticmethod
    def supports(work: Work) -> bool:
        return isinstance(work, TritonWork)

    def suits(self, order: Clients | Replay) -> bool:
        work = self.work
        if work.traits.has_errors or work.has_empty_tensors or work.may_go_unanswered:
            return False
        if isinstance(order, Replay):
            return len(order.schedule.due_s) <= self.most_scheduled_requests
        if work.is_as_reported and order.kind is not RunKind.HOLD:
            return True
        if work.capacity.may_lock_step(work.load):
            return False
        needs_timeline = work.is_evidence and order.kind is not RunKind.WARM_UP
        exportable_s = self._exportable_seconds(order)
        return not needs_timeline or windows.plan(work, order, exportable_s).whole_s <= exportable_s

    @property
    def most_scheduled_requests(self) -> float:
        return _DEAR_EXPORTS * self._exportable_requests()

    @contextlib.asynccontextmanager
    async def in_background(self, latency_s: float) -> AsyncIterator[None]:
        rows = await self.work.sampler.for_background(latency_s)
        async with self._runner.in_background(pacing.ramp_up_s(latency_s), rows):
            yield

    async def _send_clients(self, order: Clients, may_export: bool = True) -> Run | None:
        work, is_reading = self.work, order.kind is RunKind.READING
        exportable_s = self._exportable_seconds(order) if may_export else 0.0
        plan = windows.plan(work, order, exportable_s)
        exports, rows = plan.whole_s <= exportable_s, await work.sampler.for_clients(order, plan.whole_s)
        run = await self._runner.run(plan, rows, exports, heeds_user=is_reading)
        if run is None:
            return None
        work.errors.add(round(run.trend.requests(work.load)))
        if exports and run.timeline is None:
            if not self.is_alone:
                work.traits.export_fails = True
            if is_reading and not (work.is_as_reported or plan.has_lead_in):  # Its start cannot be left out.
                if self.is_alone:
                    return await self._send_clients(order, may_export=False)
                raise TakeAgain
        return run

    async def _send_schedule(self, schedule: Schedule, rows: list[int]) -> tuple[Replayed, str]:
        # Without Triton's statistics a sleeping thread cannot be told.
        may_sleep = self._wakings < _MOST_WAKINGS and await self.work.counters()
        watches = [self._until_asleep(schedule)] if may_sleep else []
        sent = await tasks.race(self._replay(schedule, rows), *watches)
        self._wakings = 0
        return sent

    async def _replay(self, schedule: Schedule, rows: list[int]) -> tuple[Replayed, str]:
        """Replays the schedule as request intervals. The export tells when each request left."""
        due_s = schedule.due_s
        exported, command = await self._runner.send(due_s, rows)
        if exported is None or exported.requests < len(due_s):
            self.work.traits.export_fails = True
            if not self.is_alone:
                raise TakeAgain
            hint = "It cannot export FP16, NaN or a stream without a response. Measure this model at a concurrency."
            raise failed(outcome.BAD_OUTPUT, "perf_analyzer did not tell when each request was answered.", hint)
        self.work.errors.add(exported.requests)
        # Requests leave in the order of the schedule. After the last, perf_analyzer still ends its open sequences.
        places = np.argsort(np.argsort(exported.sent, kind="stable"))
        is_scheduled = places < len(due_s)
        timeline, own_due_s = exported.only(is_scheduled, 0.0, exported.ended), due_s[places[is_scheduled]]
        origin = float((timeline.sent - own_due_s).min())  # No request leaves early, and some leave on time.
        return Replayed.from_due(schedule, replace(timeline, began=origin), origin + own_due_s), command

    async def _until_asleep(self, schedule: Schedule) -> NoReturn:
        """Ends the run if a thread of perf_analyzer seems to have missed its start, as about one in a hundred does.

        It would wait for ever, and the model would be taken to hang. One that does hang is still found, a little later.
        """
        before = last = await self._runner.answered()
        patience_s, changed_at = max(_WAKING_S, _LONES_TO_WAKE * self.work.first_s), time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            since, now = self._runner.sending_since, time.monotonic()
            if since is None or (last > before and self._runner.threads == 1):
                continue
            if (count := await self._runner.answered()) != last:
                last, changed_at = count, now
            if now - max(changed_at, since + (schedule.ends_s if last > before else 0.0)) > patience_s:
                self._wakings += 1
                raise TakeAgain

    def _exportable_seconds(self, order: Clients) -> float:
        work = self.work
        if order.kind is RunKind.WARM_UP or work.purpose is Purpose.CONTROL:
            return 0.0
        return self._exportable_requests() * work.effort / work.expected_rate(order.latency_s)

    def _exportable_requests(self) -> float:
        """Returns the most requests whose times perf_analyzer can export at a fair cost."""
        work = self.work
        if work.has_tokens:  # Tokens are timed from the export, whatever it costs.
            return math.inf
        if work.traits.export_fails or work.has_half_floats:
            return 0.0
        values = 0 if work.shares_memory else work.values * work.load.batch_size
        return _EXPORTED_VALUES / (_VALUES_PER_REQUEST + values)
