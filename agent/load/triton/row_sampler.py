"""Chooses the input rows of each run of one load. A run that gets through its rows starts them again."""

import asyncio

import numpy as np

from tritune.agent.load import pacing
from tritune.agent.load.generator import Clients, RunKind
from tritune.agent.load.runs import Run
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.triton.input_rows import InputRows
from tritune.agent.load.work import Work
from tritune.common.outcome import RowsSent
from tritune.common.trial import Purpose

_SAMPLE_BYTES = 64e6  # The most input data for one run.
_FEWEST_ROWS, _MOST_ROWS = 256, 20_000
_MOST_SHARED_ROWS = 256  # perf_analyzer makes a region of shared memory for each row.
_ROWS_TIMES_THREADS = 250_000  # perf_analyzer readies each row for each thread, and needs a second for this many.


class RowSampler:
    def __init__(self, work: Work, rows: InputRows | None, probe_row: int, shares_memory: bool) -> None:
        self._work, self._draw = work, work.trial.draw
        self._rows, self._probe_row = rows, probe_row
        self._most_rows = _MOST_SHARED_ROWS if shares_memory else _MOST_ROWS
        self._next = 0
        self.given = 0  # The rows of the last run of clients.

    async def for_clients(self, order: Clients, seconds: float) -> list[int]:
        first = 0 if order.kind is RunKind.WARM_UP else self._next
        rows = await self._choose(self._work.expected_rate(order.latency_s) * seconds, first)
        self.given = len(rows)
        return rows

    async def for_background(self, latency_s: float) -> list[int]:
        return await self._choose(self._work.expected_rate(latency_s) * pacing.LONGEST_RUN_S, 0)

    async def for_schedule(self, schedule: Schedule) -> tuple[list[int], RowsSent | None]:
        work, first = self._work, self._next
        if self._rows is None:
            return [], None
        wanted = min(len(schedule.due_s) * work.load.batch_size, self._most_rows)
        if schedule.rows is not None:
            rows = schedule.rows.repeat(work.load.batch_size)[: min(wanted, self._rows.count_within(_SAMPLE_BYTES))]
            return list(rows.tolist()), RowsSent(0, 0, len(np.unique(rows)))
        chosen = await asyncio.to_thread(self._rows.choose, self._draw, first, wanted, _SAMPLE_BYTES)
        self._next += len(chosen)
        return chosen, RowsSent(self._draw, first, len(chosen))

    def move_past(self, run: Run) -> RowsSent:
        """Returns the input rows behind a run's figures, and makes the next run go on where this one ended."""
        load = self._work.load
        sent, counted = (round(count * load.batch_size) for count in (run.trend.requests(load), run.requests(load)))
        first = self._next + (max(0, sent - counted) if sent < self.given else 0)
        self._next += min(sent, self.given)
        return RowsSent(self._draw, first, min(counted, self.given))

    async def _choose(self, requests: float, first: int) -> list[int]:
        work = self._work
        if self._rows is None:
            return []
        # Twice what is expected, so that few runs get through their rows.
        wanted = min(max(_FEWEST_ROWS, round(2 * requests * work.load.batch_size)), self._most_rows)
        if self._rows.are_fresh:  # Streams take only a few threads.
            return await asyncio.to_thread(self._rows.choose, self._draw, first, wanted, round(_SAMPLE_BYTES))
        if work.purpose is Purpose.CONTROL:  # A control must cost the same each time.
            return [self._probe_row]
        threads = work.capacity.in_flight(work.load)
        wanted = min(wanted, max(_FEWEST_ROWS // 2, round(work.effort * _ROWS_TIMES_THREADS / threads)))
        return await asyncio.to_thread(self._rows.choose, self._draw, first, wanted, round(work.effort * _SAMPLE_BYTES))
