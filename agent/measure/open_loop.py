"""Measures the open-loop loads of one point. Those of models that share a GPU run at once."""

import asyncio
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tritune.agent.load import open_runs, pacing, schedule
from tritune.agent.load.open_runs import Replayed
from tritune.agent.load.runs import Run
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.schedule_driver import ScheduleDriver
from tritune.agent.load.workload import Workload
from tritune.agent.measure.measurer import Measured
from tritune.agent.measure.warm_up import met_new_batch_size
from tritune.common import tasks
from tritune.common.outcome import Event, Phase
from tritune.common.trial import Arrivals, Purpose, Trial

TRIES_TO_KEEP_TIME = 3  # One pause of the host is no reason to give a point up.
_MOST_COMPILING_RUNS = 3
_SHORTEST_REPLAY_S = 1.5
# A hold is several runs, so that none piles up too many requests in the load generator's memory.
_SHORTEST_HOLD_RUN_S, _LONGEST_HOLD_RUN_S = 4.0, 30.0
_LEAD_IN_SHARE = 0.1  # Of a run's requests, at most.

Taken = list[tuple[Replayed, Run]]


class OpenLoopMeasurer:
    def __init__(self, drivers: Sequence[ScheduleDriver], trial: Trial, emit: Callable[[Event], None]) -> None:
        self._drivers, self._trial, self._emit = drivers, trial, emit
        self._compiling_runs = 0
        self.left_a_queue = False  # A run was given up, and the server still has its requests.

    async def measure(self) -> list[Measured]:
        trial = self._trial
        self._emit(Phase("holding" if trial.hold_s else "measuring"))
        rounds = [await self._run(0, trial.hold_s)]
        while (left_s := trial.hold_s - min(map(_seconds, zip(*rounds, strict=True)))) > 0:
            if any(replayed.served_share < 1 or replayed.fell_behind for replayed, _ in rounds[-1]):
                break
            rounds.append(await self._run(len(rounds), left_s))
        measured = []
        for driver, taken in zip(self._drivers, zip(*rounds, strict=True), strict=True):
            work = driver.work
            result = driver.errors.written_into(open_runs.pool(taken, work.load, work.capacity))
            result = replace(result, file_rows=work.rows.count if work.rows else 0)
            measured.append(Measured(result, [run for _, run in taken]))
        return measured

    async def _run(self, number: int, hold_s: float) -> Taken:
        """Returns one run of each load. It tries again while the generators do not keep time."""
        schedules, tries = await asyncio.to_thread(self._schedules, number, hold_s), 0
        while True:
            running = [asyncio.create_task(one.run(own)) for one, own in zip(self._drivers, schedules, strict=True)]
            try:
                taken = await asyncio.gather(*running)
            finally:
                await tasks.finish(tasks.cancel(*running))
            self.left_a_queue = any(replayed.served_rate is not None for replayed, _ in taken)
            if self.left_a_queue:
                return taken
            if behind := [replayed for replayed, _ in taken if replayed.fell_behind]:
                is_hopeless = behind[0].lag_ms / 1000 > behind[0].schedule.ends_s  # No pause explains that.
                if (tries := tries + 1) == TRIES_TO_KEEP_TIME or is_hopeless:
                    return taken  # The audit rejects it.
            elif not self._was_compiling(taken):
                return taken

    def _schedules(self, number: int, hold_s: float) -> list[Schedule]:
        trial, works = self._trial, [driver.work for driver in self._drivers]
        paced = [(one, _arrivals(one.work)) for one in self._drivers if not _arrivals(one.work).times_s]
        spans = [
            pacing.open_loop_span(own.rate, one.work.lone_s, trial.purpose is Purpose.REPEAT, one.work.seconds_for_gpus)
            for one, own in paced
        ]
        lead_in_s, seconds = max((lead for lead, _ in spans), default=0.0), max((s for _, s in spans), default=0.0)
        if hold_s and paced:
            exportable_s = min((1 - _LEAD_IN_SHARE) * one.exportable_requests / own.rate for one, own in paced)
            longest_s = min(exportable_s if exportable_s > _SHORTEST_HOLD_RUN_S else math.inf, _LONGEST_HOLD_RUN_S)
            seconds = max(seconds, hold_s / math.ceil(hold_s / longest_s))
        seconds = max(seconds or _SHORTEST_REPLAY_S, *(max(_arrivals(w).cycle_s, w.seconds_for_gpus) for w in works))
        return [
            schedule.from_log(arrivals, seconds, pacing.lead_in_for(works[index].lone_s))
            if arrivals.times_s
            else schedule.at_rate(arrivals, seconds, lead_in_s, (trial.draw, number, index))
            for index, arrivals in enumerate(map(_arrivals, works))
        ]

    def _was_compiling(self, taken: Taken) -> bool:
        """Returns whether a run paused to compile for a new batch size, which is a cause that will not come back."""
        for driver, (replayed, run) in zip(self._drivers, taken, strict=True):
            work, is_new = driver.work, met_new_batch_size(run)
            has_paused = replayed.timeline.latencies_ms.max() > 1000 * (work.first_s - work.lone_s) / 2
            if work.may_compile and is_new and has_paused and self._compiling_runs < _MOST_COMPILING_RUNS:
                self._compiling_runs += 1
                return True
        return False


def _arrivals(work: Workload) -> Arrivals:
    assert work.load.arrivals is not None
    return work.load.arrivals


def _seconds(taken: Sequence[tuple[Replayed, Run]]) -> float:
    return sum(run.seconds for _, run in taken)
