"""A load generator that sends nothing and takes no time: it works out what one queue would do, on its own clock."""

import asyncio
from dataclasses import replace

import numpy as np

from tests.support import traffic
from tritune.agent.load import runs
from tritune.agent.load.driver import Driver
from tritune.agent.load.generator import LoadGenerator
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.timeline import Timeline
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.trend import Trend
from tritune.agent.load.work import Work
from tritune.agent.measure.closed import ClosedLoop
from tritune.agent.measure.open import OpenLoop
from tritune.common.trial import Trial


def work_of(load, lone_ms=10, first_ms=10, traits=None, kind=Work, own=None, **trial):
    """The model has been warmed up before, unless `traits` say otherwise. `own` are further fields of the work."""
    return kind(
        trial=Trial((), (load,), **trial),
        load=load,
        capacity=Capacity(1, 1, False),
        traits=traits or ModelTraits(watched=True),
        first_s=first_ms / 1000,
        lone_s=lone_ms / 1000,
        gpu_lag_s=lambda: 0.0,
        **(own or {}),
    )


class FakeGenerator(LoadGenerator):
    """`service_ms` is a number, or a function of the moment at which the server takes a request up.

    `script` has one entry for each of the first runs: an error to raise, or fields to set on the run, or `lag_ms`.
    """

    def __init__(self, work, service_ms=10, script=(), spare_cores=0, suits=lambda order: True, is_alone=True):
        super().__init__(work, is_alone)
        self._service_ms = service_ms if callable(service_ms) else lambda _: service_ms
        self._script, self.spare_cores, self.suits = list(script), spare_cores, suits
        self.now, self.orders = 0.0, []

    @staticmethod
    def supports(work):
        return True

    @property
    def kinds(self):
        return [order.kind.name for order in self.orders]

    def add_workers(self):
        self.spare_cores -= 1
        return self.spare_cores >= 0

    async def run_clients(self, order):
        fields, load, began = self._take(order), self.work.load, self.now
        start_s = self.work.capacity.start_s(load, order.latency_s)
        self.now += start_s + order.span_s
        moments = [began] * load.concurrency  # Each answer sends its client's next request.
        while moments[-1] < self.now:
            moments.append(moments[-1] + self._service_ms(moments[-1]) / 1000)
        sent, answered = np.array(moments[: -load.concurrency]), np.array(moments[load.concurrency :])
        timeline = Timeline(began, self.now, sent, answered).between(began, self.now)
        trend = Trend.of(timeline, 1, holds_start=True)
        if not all(part.throughput for part in trend.steady):
            return None
        reported = {"perf_latency_p99": float(np.quantile(timeline.latencies_ms, 0.99))}
        return replace(runs.Run(trend, reported, timeline).without_start(start_s), **fields)

    async def run_schedule(self, order):
        fields, began, due_s = self._take(order), self.now, order.schedule.due_s
        answered = began + due_s + traffic.latencies_ms(due_s, self._service_ms(began)) / 1000
        self.now = answered.max()
        replayed = Replayed(order.schedule, Timeline(began, self.now, began + due_s, answered), fields.pop("lag_ms", 0))
        return replace(runs.of_replay(replayed, self.work.load, {}, {}), **fields)

    def closed_reading(self, fresh=False):
        loop = ClosedLoop(Driver(self.work, [self]), lambda _: None, clock=lambda: self.now)
        return asyncio.run(loop.measure(fresh))

    def _take(self, order):
        self.orders.append(order)
        step = self._script.pop(0) if self._script else {}
        if isinstance(step, Exception):
            raise step
        return dict(step)


def open_readings(*generators):
    return asyncio.run(OpenLoop([Driver(one.work, [one]) for one in generators], lambda _: None).measure())
