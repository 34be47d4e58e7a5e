"""Our own clients for Triton, for what perf_analyzer cannot do.

perf_analyzer ends at the first request that fails, crashes on an empty tensor, and does not count a stream that ends
without a response. It cannot stagger its clients' starts. And it tells each request's time only in an export that holds
every tensor too, which is too large for images and is lost to one NaN.
"""

import asyncio
import contextlib
import json
import math
import time
import urllib.parse
from collections.abc import AsyncIterator, Sequence

import numpy as np
from tritonclient.grpc import service_pb2

from tritune.agent.load import pacing, runs
from tritune.agent.load.client import triton_worker, workers
from tritune.agent.load.client.triton_worker import Orders, Payload, Report
from tritune.agent.load.generator import Clients
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.runs import Run
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.timeline import Timeline
from tritune.agent.load.trend import Trend
from tritune.agent.load.triton import tensors
from tritune.agent.load.triton.generator import TritonGenerator
from tritune.agent.load.triton.work import TritonWork
from tritune.agent.load.work import Work
from tritune.agent.servers import stages
from tritune.agent.servers.triton_client import Tensor
from tritune.common import tasks
from tritune.common.metrics import AVERAGE_LATENCY, P99, RESPONSE_WAIT, SEND_RECEIVE, THROUGHPUT
from tritune.common.trial import Flag, Load, flag_values

# Flags that it honours, or that say nothing about the requests. With any other it would send something else.
_UNDERSTOOD = (
    *("input-data", "shape", "string-", "model-version", "http-header", "ssl-", "request-distribution", "async"),
    *("sync", "max-threads", "measurement-", "stability-", "max-trials", "percentile", "warmup-request-count"),
    *("collect-metrics", "metrics-", "extra-verbose", "bls-composing-models", "streaming"),
)
# What one process sends without being the limit.
_REQUESTS_PER_WORKER = 1500
_BYTES_PER_WORKER = 300e6


class TritonClients(TritonGenerator):
    def __init__(self, work: TritonWork, is_alone: bool) -> None:
        super().__init__(work, is_alone)
        self._crew = workers.Crew(work.launcher.slot)
        self._reports: list[Report] = []  # Of the last run.

    @staticmethod
    def supports(work: Work) -> bool:
        if not isinstance(work, TritonWork) or work.launcher.client is None:
            return False
        is_plain = not work.has_tokens and not work.capacity.in_sequence
        return is_plain and all(flag.name.startswith(_UNDERSTOOD) for flag in work.flags)

    def add_workers(self) -> bool:
        return self._crew.grow()

    @contextlib.asynccontextmanager
    async def in_background(self, latency_s: float) -> AsyncIterator[None]:
        rows = await self.work.sampler.for_background(latency_s)
        async with self._clients(rows, latency_s) as running:
            await asyncio.sleep(pacing.ramp_up_s(latency_s))
            yield
            running.stop()

    async def _send_clients(self, order: Clients) -> Run:
        work, seconds = self.work, self.work.run_seconds(order)
        rows = await work.sampler.for_clients(order, seconds)
        async with self._clients(rows, order.latency_s) as running:
            began, at_start = time.monotonic(), await work.counters()
            await asyncio.sleep(began + seconds / 3 - time.monotonic())
            when_steady = await work.counters()  # The first third holds the start of the load.
            await asyncio.sleep(began + seconds - time.monotonic())
            ended, at_end = time.monotonic(), await work.counters()
            gpus = await work.launcher.endpoint_readings() if work.metrics_url else ()
            running.stop()
        timeline = self._timeline(began, ended).between(began, ended)
        trend, served = Trend.of(timeline, work.load.batch_size, holds_start=True), stages.changes(when_steady, at_end)
        reported = runs.server_times(served, trend.seconds, work.timed_models)
        if trend.throughput:
            reported |= {THROUGHPUT: trend.throughput, AVERAGE_LATENCY: 1000 * trend.latency_s}
            reported[P99] = float(np.quantile(timeline.latencies_ms, 0.99))  # A warm-up tells a stall by it.
            # Requests are encoded beforehand and answers are not decoded, so a request's whole time is waiting.
            reported |= {SEND_RECEIVE: 0.0, RESPONSE_WAIT: reported[AVERAGE_LATENCY]}
        is_new, busy = runs.has_new_batch_size(at_start, at_end), max(report.busy for report in self._reports)
        return Run(trend, reported, timeline, served, is_new, gpus=gpus, worker_busy=busy)

    async def _send_schedule(self, schedule: Schedule, rows: list[int]) -> tuple[Replayed, str]:
        due_s = schedule.due_s
        async with self._workers(rows, len(due_s) / max(1.0, due_s[-1]), due_s.tolist()) as running:
            origin = running.begin()
        timeline, due = self._timeline(origin, time.monotonic()), np.concatenate([one.due for one in self._reports])
        return Replayed.from_due(schedule, timeline, due), ""

    def _timeline(self, began: float, ended: float) -> Timeline:
        """Returns the last run's requests that worked, and counts those that failed."""
        reports = self._reports
        sent, answered = (
            np.concatenate([one.sent for one in reports]),
            np.concatenate([one.answered for one in reports]),
        )
        messages = [message for report in reports for message in report.messages]
        self.work.errors.note_run(len(sent), sum(one.errors for one in reports), messages)
        return Timeline(began, ended, sent, answered)

    def _clients(
        self, rows: Sequence[int], latency_s: float
    ) -> contextlib.AbstractAsyncContextManager[workers.Workers]:
        """Starts the workers of a closed loop."""
        work = self.work
        stagger_s = latency_s if work.capacity.may_lock_step(work.load) else 0.0
        return self._workers(rows, work.expected_rate(latency_s), [], stagger_s)

    @contextlib.asynccontextmanager
    async def _workers(
        self, rows: Sequence[int], rate: float, due_s: list[float], stagger_s: float = 0.0
    ) -> AsyncIterator[workers.Workers]:
        """Starts the worker processes. After the block it waits for their reports."""
        orders = await tasks.finish(asyncio.to_thread(self._orders, rows, rate, due_s, stagger_s))
        async with workers.running(triton_worker.__name__, self.work.launcher.slot, orders) as running:
            yield running
            self._reports = await running.reports(Report)

    def _orders(self, rows: Sequence[int], rate: float, due_s: list[float], stagger_s: float) -> list[Orders]:
        work, load, server = self.work, self.work.load, self.work.launcher.server
        version = "".join(flag_values(work.flags, "model-version"))
        is_grpc = server.protocol == "grpc"
        payloads = [_grpc_payload(load, version, one) if is_grpc else _http_payload(one) for one in work.batches(rows)]
        clients = work.capacity.in_flight(load)
        needed = math.ceil(rate / _REQUESTS_PER_WORKER + rate * len(payloads[0].body) / _BYTES_PER_WORKER)
        count = self._crew.size(needed, clients)
        model = urllib.parse.quote(load.model) + (f"/versions/{version}" if version else "")
        return [
            Orders(
                protocol=server.protocol,
                endpoint=self.work.launcher.endpoint,
                path=f"/v2/models/{model}/infer",
                flags=work.flags,
                payloads=payloads[number::count] or payloads,
                clients=len(range(number, clients, count)),
                rate=load.request_rate / count,
                is_poisson=Flag("request-distribution", "poisson") in work.flags,
                seed=number,
                streams=load.prompts is not None,
                due_s=due_s[number::count],
                stagger_s=stagger_s,
            )
            for number in range(count)
        ]


def _grpc_payload(load: Load, version: str, request: Sequence[Tensor]) -> Payload:
    message = service_pb2.ModelInferRequest(
        model_name=load.model,
        parameters={triton_worker.SEND_FINAL: {"bool_param": True}} if load.prompts else {},
        model_version=version,
        inputs=[{"name": name, "datatype": data_type, "shape": data.shape} for name, data_type, data in request],
        raw_input_contents=map(tensors.raw_bytes, request),
    )
    return Payload(message.SerializeToString())


def _http_payload(request: Sequence[Tensor]) -> Payload:
    contents = list(map(tensors.raw_bytes, request))
    inputs = [
        {"name": name, "datatype": data_type, "shape": data.shape, "parameters": {"binary_data_size": len(raw)}}
        for (name, data_type, data), raw in zip(request, contents, strict=True)
    ]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return Payload(b"".join([header, *contents]), len(header))
