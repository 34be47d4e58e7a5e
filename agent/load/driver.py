"""Gives each run of a load to the generator that suits it, and starts a run again that was lost."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tritune.agent.load.errors import RequestFailed
from tritune.agent.load.generator import Clients, LoadGenerator, Replay, RunKind, TakeAgain
from tritune.agent.load.runs import Run
from tritune.agent.load.work import Work


class Driver:
    def __init__(self, work: Work, generators: Sequence[LoadGenerator[Any]]) -> None:
        self.work, self._generators = work, generators
        self._last_used = generators[0]

    @property
    def most_scheduled_requests(self) -> float:
        """Returns the size of the largest schedule that suits the preferred generator."""
        return self._generators[0].most_scheduled_requests

    async def run_clients(self, order: Clients) -> Run | None:
        """Runs a closed loop. Returns None when a longer span may do better."""
        restarts = 0
        while True:
            try:
                return await self._choose(order).run_clients(order)
            except TakeAgain:
                continue
            except RequestFailed as error:
                self.work.errors.note_failure(error, restarts)
                restarts += 1
                if order.kind is RunKind.HOLD and self._last_used.is_alone:  # A shorter run may get through.
                    order = replace(order, span_s=order.span_s / 2)

    async def run_schedule(self, order: Replay) -> Run:
        restarts = 0
        while True:
            try:
                return await self._choose(order).run_schedule(order)
            except TakeAgain:
                continue
            except RequestFailed as error:
                self.work.errors.note_failure(error, restarts)
                restarts += 1

    def in_background(self, latency_s: float) -> contextlib.AbstractAsyncContextManager[None]:
        """Keeps the load on the server, from before the block starts until after it ends."""
        uncounted = Clients(RunKind.WARM_UP, 0.0, latency_s)
        return self._choose(uncounted).in_background(latency_s)

    def add_workers(self) -> bool:
        """Gives the generator of the last run more cores. Returns False if it can have no more."""
        return self._last_used.add_workers()

    def _choose(self, order: Clients | Replay) -> LoadGenerator[Any]:
        self._last_used = next((one for one in self._generators if one.suits(order)), self._generators[0])
        return self._last_used
