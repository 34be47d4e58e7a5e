"""Watches Triton's statistics during a run, and ends a run that is not worth waiting for."""

import asyncio
import time
from typing import NoReturn

import numpy as np

from tritune.agent.failures import failed
from tritune.agent.load import pacing
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.timeline import Timeline
from tritune.agent.load.triton.work import TritonWork
from tritune.agent.servers import stages
from tritune.common import outcome
from tritune.common.outcome import GpuReading

_STALL_S = 60.0
_WATCH_INTERVAL_S = 0.5
# A run is given up if its queue would take this long to work off after the last request was due, or holds this much.
_LONGEST_DRAIN_S, _MOST_WAITING_BYTES = 6.0, 1e9
_FEWEST_ANSWERS = 8  # To tell a server's rate by.
_BYTES_PER_VALUE = 4


async def until_it_hangs(work: TritonWork, span_s: float) -> NoReturn:
    """Raises a timeout once the model stops answering, as a load generator would wait for ever on it."""
    patience = max(_STALL_S, 10 * work.first_s, 5 * min(span_s, pacing.LONGEST_RUN_S))
    before = None
    while True:
        await asyncio.sleep(patience / 10 if before is None else patience)
        now = await work.counters()
        if now and now == before:
            raise failed(
                outcome.TIMEOUT,
                f"The model hangs: it answered no request for {patience:.0f} s.",
                cause=outcome.Cause.HUNG,
            )
        before = now


class QueueWatch:
    """Follows the server's queue during an open loop."""

    def __init__(self, work: TritonWork, schedule: Schedule) -> None:
        self._work, self._schedule = work, schedule
        self.gpus: tuple[GpuReading, ...] = ()  # The metrics endpoint's last readings while requests were still due.

    async def until_hopeless(self) -> Replayed:
        """Returns once the server is so far behind that waiting would tell no more. Its counts give the figures."""
        work, schedule, due_s = self._work, self._schedule, self._schedule.due_s
        counters = await work.counters()
        moments, counts = [time.monotonic()], [_answered_by(work, counters)]
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            earlier, counters, now = counters, await work.counters(), time.monotonic()
            count = _answered_by(work, counters)
            if count == counts[0]:  # The generator is still starting.
                moments[0] = now
                continue
            moments.append(now)
            counts.append(count)
            done, elapsed_s = count - counts[0], now - moments[0]
            if work.metrics_url and elapsed_s < schedule.ends_s:
                self.gpus = await work.launcher.endpoint_readings()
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
                work.errors.add(done)
                due = moments[0] + due_s[:done]  # First come, first served.
                answered = np.interp(counts[0] + 1 + np.arange(done), counts, moments)
                return Replayed(schedule, Timeline(moments[0], now, due, np.maximum(answered, due)), served_rate=rate)


def _answered_by(work: TritonWork, counters: stages.Counters) -> int:
    return counters[work.load.model]["requests"] if counters else 0
