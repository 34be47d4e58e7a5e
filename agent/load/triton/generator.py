"""What every generator for Triton does around a run: watch the server, and leave out the start of the load."""

import abc
from dataclasses import replace

from tritune.agent.load import runs
from tritune.agent.load.generator import Clients, LoadGenerator, Replay, RunKind
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.runs import Run
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.triton.watches import QueueWatch, until_it_hangs
from tritune.agent.load.triton.work import TritonWork
from tritune.common import tasks

_MOST_LEFT_OUT = 0.75  # Of a run, as its start. A run that is mostly start is taken again, with a longer span.
_FAR_QUICKER = 0.7


class TritonGenerator(LoadGenerator[TritonWork]):
    @abc.abstractmethod
    async def _send_clients(self, order: Clients) -> Run | None:
        """Runs the clients on rows from `work.sampler`. The run may still hold their start."""

    @abc.abstractmethod
    async def _send_schedule(self, schedule: Schedule, rows: list[int]) -> tuple[Replayed, str]:
        """Returns what came of the schedule, and the command with which a user can repeat it, if there is one."""

    async def run_clients(self, order: Clients) -> Run | None:
        work, is_warm_up = self.work, order.kind is RunKind.WARM_UP
        run = await tasks.race(self._send_clients(order), until_it_hangs(work, order.span_s))
        if run is None or not (all if is_warm_up else any)(one.throughput for one in run.trend.steady):
            return None
        has_run_out = work.rows and work.rows.are_fresh and run.trend.requests(work.load) > work.sampler.given
        if has_run_out and not is_warm_up and run.usual_latency_s < _FAR_QUICKER * order.latency_s:
            # It was far quicker than expected, and got through its prompts. A cache may have answered the rest.
            return await self.run_clients(replace(order, latency_s=run.usual_latency_s))
        most_s = run.seconds * (1 / 3 if work.is_as_reported else _MOST_LEFT_OUT)
        run = run.without_start(min(work.capacity.start_s(work.load, run.usual_latency_s), most_s), work.cycle_s)
        return run if is_warm_up or work.rows is None else replace(run, rows=work.sampler.move_past(run))

    async def run_schedule(self, order: Replay) -> Run:
        work, schedule = self.work, order.schedule
        rows, rows_sent = await work.sampler.for_schedule(schedule)
        before, queue = await work.counters(), QueueWatch(work, schedule)

        async def give_up() -> tuple[Replayed, str]:
            return await queue.until_hopeless(), ""

        sending = self._send_schedule(schedule, rows)
        replayed, command = await tasks.race(sending, give_up(), until_it_hangs(work, schedule.ends_s))
        run = runs.of_replay(replayed, work.load, before, await work.counters(), work.timed_models)
        left_a_queue = replayed.served_rate is not None
        return replace(run, command=command, gpus=queue.gpus, rows=rows_sent, left_a_queue=left_a_queue)
