"""Puts one open-loop load on the server: a schedule of requests, each sent when it is due.

perf_analyzer replays the schedule as request intervals, and its export tells when each request left. Our own client
takes over where there can be no such export.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tritune.agent.failures import failed
from tritune.agent.load import open_runs, own_client
from tritune.agent.load.driver import until_it_hangs
from tritune.agent.load.errors import Errors
from tritune.agent.load.open_runs import Replayed
from tritune.agent.load.own_client import OwnClient
from tritune.agent.load.perf_driver import PerfDriver, RequestFailed
from tritune.agent.load.runs import Run
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.timeline import Timeline, Values
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.workload import SAMPLE_BYTES, Workload
from tritune.agent.servers import stages
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import outcome, tasks
from tritune.common.outcome import GpuReading, RowsSent
from tritune.common.trial import Trial

_DEAR_EXPORTS = 4  # Times a fair export. perf_analyzer keeps time better than our client, which is worth that much.
_WATCH_INTERVAL_S = 0.5
# A run is given up if its queue would take this long to work off after the last request was due, or holds this much.
_LONGEST_DRAIN_S, _MOST_WAITING_BYTES = 6.0, 1e9
_WAKING_S, _LONES_TO_WAKE, _MOST_WAKINGS = 2.0, 10, 3
_FEWEST_ANSWERS = 8  # To tell a server's rate by.
_BYTES_PER_VALUE = 4


class ScheduleDriver:
    def __init__(
        self,
        launcher: TritonLauncher,
        trial: Trial,
        work: Workload,
        traits: ModelTraits,
        keep_log: Callable[[str], None],
    ) -> None:
        self._launcher, self._trial, self.work, self._traits = launcher, trial, work, traits
        self._perf = PerfDriver(launcher, work, keep_log)
        self._own = OwnClient(launcher, work) if own_client.can_send(work, launcher) else None
        self._next_row = 0
        self._command = ""
        self._gpus: tuple[GpuReading, ...] = ()
        self.errors = Errors(traits)

    @property
    def exportable_requests(self) -> float:
        return _DEAR_EXPORTS * self.work.exportable_requests(self._traits)

    async def run(self, schedule: Schedule) -> tuple[Replayed, Run]:
        launcher, work = self._launcher, self.work
        rows, rows_sent = await self._choose_rows(schedule)
        for restarts in itertools.count():
            before, hang = await launcher.counters(work.models), until_it_hangs(launcher, work, schedule.ends_s)
            may_sleep = bool(before) and restarts < _MOST_WAKINGS  # Without Triton's statistics it cannot be told.
            watches = [self._give_up(schedule), *([self._never_woke(schedule)] if may_sleep else [])]
            try:
                if replayed := await tasks.race(self._send(schedule, rows), *watches, hang):
                    break
            except RequestFailed as error:
                self.errors.note_failure(error, restarts)
        assert replayed is not None
        counters = (before, await launcher.counters(work.models))
        run = open_runs.as_run(replayed, work.load, counters, work.timed_models)
        return replayed, replace(run, command=self._command, gpus=self._gpus, rows=rows_sent)

    async def _send(self, schedule: Schedule, rows: list[int]) -> Replayed | None:
        """Returns None if perf_analyzer's export failed, after which our own client sends."""
        work, due_s = self.work, schedule.due_s
        if self._own and (work.avoids_perf_analyzer(self._traits) or len(due_s) > self.exportable_requests):
            self._command = ""
            timeline, due = await self._own.send(due_s, rows)
            self.errors.take_reports(self._own.reports)
            return _from_due(schedule, timeline, due)
        exported, self._command = await self._perf.send(due_s, rows)
        if exported is None or exported.requests < len(due_s):
            self._traits.export_fails = True
            if self._own:
                return None
            hint = "It cannot export FP16, NaN or a stream without a response. Measure this model at a concurrency."
            raise failed(outcome.BAD_OUTPUT, "perf_analyzer did not tell when each request was answered.", hint)
        self.errors.add(exported.requests)
        # Requests leave in the order of the schedule. After the last, perf_analyzer still ends its open sequences.
        places = np.argsort(np.argsort(exported.sent, kind="stable"))
        timeline, own_due_s = (
            exported.only(places < len(due_s), 0.0, exported.ended),
            due_s[places[places < len(due_s)]],
        )
        origin = float((timeline.sent - own_due_s).min())  # No request leaves early, and some leave on time.
        return _from_due(schedule, replace(timeline, began=origin), origin + own_due_s)

    async def _never_woke(self, schedule: Schedule) -> None:
        """Returns if a thread of perf_analyzer seems to have missed its start, as about one in a hundred does.

        It would wait for ever, and the model would be taken to hang. One that does hang is still found, a little later.
        """
        before = last = await self._perf.answered()
        patience_s, changed_at = max(_WAKING_S, _LONES_TO_WAKE * self.work.first_s), time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            since, now = self._perf.sending_since, time.monotonic()
            if since is None or (last > before and self._perf.threads == 1):
                continue
            if (count := await self._perf.answered()) != last:
                last, changed_at = count, now
            if now - max(changed_at, since + (schedule.ends_s if last > before else 0.0)) > patience_s:
                return

    async def _give_up(self, schedule: Schedule) -> Replayed:
        """Returns once the server is so far behind that waiting would tell no more. Its counts give the figures."""
        launcher, work, due_s = self._launcher, self.work, schedule.due_s
        counters = await launcher.counters(work.models)
        moments, counts = [time.monotonic()], [_answered_by(work, counters)]
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            earlier, counters, now = counters, await launcher.counters(work.models), time.monotonic()
            count = _answered_by(work, counters)
            if count == counts[0]:  # The generator is still starting.
                moments[0] = now
                continue
            moments.append(now)
            counts.append(count)
            done, elapsed_s = count - counts[0], now - moments[0]
            if work.metrics_url and elapsed_s < schedule.ends_s:
                self._gpus = await launcher.endpoint_readings()
            if done < _FEWEST_ANSWERS or count == counts[-2] or len(counts) < 4:
                continue
            rate = (count - counts[1]) / (now - moments[1])
            waiting = int(np.searchsorted(due_s, elapsed_s - _WATCH_INTERVAL_S)) - done
            is_late = elapsed_s > schedule.ends_s + _WATCH_INTERVAL_S and waiting > rate * _LONGEST_DRAIN_S
            is_large = waiting * work.values * work.load.batch_size * _BYTES_PER_VALUE > _MOST_WAITING_BYTES
            # Requests that did not wait in Triton may have left late. Only the end of the run tells that.
            recent = stages.stages_of(stages.changes(earlier, counters), now - moments[-2])
            in_triton_s = sum(stage.queue_ms + stage.compute_ms for stage in recent) / 1000
            is_queued = in_triton_s > (elapsed_s - due_s[min(done, len(due_s)) - 1]) / 2
            if is_queued and (is_late or (is_large and waiting > done)):
                self.errors.add(done)
                due = moments[0] + due_s[:done]  # First come, first served.
                answered = np.interp(counts[0] + 1 + np.arange(done), counts, moments)
                return Replayed(schedule, Timeline(moments[0], now, due, np.maximum(answered, due)), served_rate=rate)

    async def _choose_rows(self, schedule: Schedule) -> tuple[list[int], RowsSent | None]:
        """Returns the input rows to send. A run that gets through them starts them again."""
        work, draw, first = self.work, self._trial.draw, self._next_row
        if work.rows is None:
            return [], None
        wanted = min(len(schedule.due_s) * work.load.batch_size, work.most_rows)
        if schedule.rows is not None:
            rows = schedule.rows.repeat(work.load.batch_size)[: min(wanted, work.rows.count_within(SAMPLE_BYTES))]
            return list(rows.tolist()), RowsSent(0, 0, len(np.unique(rows)))
        chosen = await asyncio.to_thread(work.rows.choose, draw, first, wanted, SAMPLE_BYTES)
        self._next_row += len(chosen)
        return chosen, RowsSent(draw, first, len(chosen))


def _answered_by(work: Workload, counters: stages.Counters) -> int:
    return counters[work.load.model]["requests"] if counters else 0


def _from_due(schedule: Schedule, timeline: Timeline, due: Values) -> Replayed:
    return Replayed(schedule, timeline.from_due(due), 1000 * float(np.quantile(timeline.sent - due, 0.99)))
