"""Our own load generator, for what perf_analyzer cannot do.

perf_analyzer ends at the first request that fails, crashes on an empty tensor, and does not count a stream that ends
without a response. And it tells each request's time only in an export that holds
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

from tritune.agent.load import client_worker, runs, tensors, workers
from tritune.agent.load.client_worker import Orders, Payload, Report
from tritune.agent.load.perf_analyzer import Pass
from tritune.agent.load.runs import Run
from tritune.agent.load.timeline import Timeline, Values
from tritune.agent.load.workload import Workload
from tritune.agent.servers.triton_client import Tensor
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import tasks
from tritune.common.client_limit import FLAT_OUT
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
_WINDOWS = 3


def can_send(work: Workload, launcher: TritonLauncher) -> bool:
    is_plain = not work.has_tokens and not work.capacity.in_sequence
    return is_plain and launcher.client is not None and all(flag.name.startswith(_UNDERSTOOD) for flag in work.flags)


class OwnClient:
    def __init__(self, launcher: TritonLauncher, work: Workload) -> None:
        self._launcher, self._work = launcher, work
        self._crew = workers.Crew(launcher.slot)
        self.reports: list[Report] = []  # Of the last run.

    async def run(self, seconds: float, rows: Sequence[int], rate: float) -> Run:
        """Sends the load for `seconds` and returns the run. `rate` is the number of requests a second to expect."""
        launcher, work = self._launcher, self._work
        async with self.sending(rows, rate):
            passes = [Pass(time.monotonic(), counters=await launcher.counters(work.models))]
            for window in range(1, _WINDOWS + 1):
                await asyncio.sleep(passes[0].ended + window * seconds / _WINDOWS - time.monotonic())
                passes.append(Pass(time.monotonic(), counters=await launcher.counters(work.models)))
            gpus = await launcher.endpoint_readings() if work.metrics_url else ()
        if self._has_added_workers():
            return await self.run(seconds, rows, rate)
        sent = np.concatenate([report.sent for report in self.reports])
        answered = np.concatenate([report.answered for report in self.reports])
        timeline = Timeline(0.0, 0.0, sent, answered).between(passes[0].ended, passes[-1].ended)
        windows = runs.windows_of(passes, timeline, work.load, had_lead_in=False)
        busy = max(report.busy for report in self.reports)
        return Run(windows, runs.means_of(windows, work.timed_models), "", timeline, gpus, own_client_busy=busy)

    async def send(self, due_s: Values, rows: Sequence[int]) -> tuple[Timeline, Values]:
        """Sends a request at each of those times. Returns the timeline of those that worked, and when each was due."""
        async with self._workers(rows, len(due_s) / max(1.0, due_s[-1]), due_s.tolist()) as running:
            origin = running.begin()
        self._has_added_workers()  # For the next try, if this one left late.
        due, sent, answered = (
            np.concatenate([getattr(report, name) for report in self.reports]) for name in ("due", "sent", "answered")
        )
        return Timeline(origin, time.monotonic(), sent, answered), due

    @contextlib.asynccontextmanager
    async def sending(self, rows: Sequence[int], rate: float) -> AsyncIterator[None]:
        """Keeps the load on the server, from before the block starts until after it ends."""
        async with self._workers(rows, rate, []) as running:
            yield
            running.stop()

    def _has_added_workers(self) -> bool:
        """Adds workers if those of the last run were flat out, and the slot has cores for more."""
        return any(report.busy > FLAT_OUT for report in self.reports) and self._crew.grow()

    @contextlib.asynccontextmanager
    async def _workers(self, rows: Sequence[int], rate: float, due_s: list[float]) -> AsyncIterator[workers.Workers]:
        """Starts the worker processes. After the block it waits for their reports."""
        orders = await tasks.finish(asyncio.to_thread(self._orders, rows, rate, due_s))
        async with workers.running(client_worker.__name__, self._launcher.slot, orders) as running:
            yield running
            self.reports = await running.reports(Report)

    def _orders(self, rows: Sequence[int], rate: float, due_s: list[float]) -> list[Orders]:
        work, load, server = self._work, self._work.load, self._launcher.server
        data = {number: work.rows.first_request(number) for number in set(rows)} if work.rows else {}
        by_number = {number: tensors.request_of(load, work.config, row) for number, row in data.items()}
        requests = [by_number[number] for number in rows] or [work.request]
        version = "".join(flag_values(work.flags, "model-version"))
        payloads = []
        for start in range(0, len(requests), load.batch_size):
            batch = tensors.batch_of([requests[(start + item) % len(requests)] for item in range(load.batch_size)])
            payloads.append(_grpc_payload(load, version, batch) if server.protocol == "grpc" else _http(batch))
        clients = work.capacity.in_flight(load)
        needed = math.ceil(rate / _REQUESTS_PER_WORKER + rate * len(payloads[0].body) / _BYTES_PER_WORKER)
        count = self._crew.size(needed, clients)
        model = urllib.parse.quote(load.model) + (f"/versions/{version}" if version else "")
        return [
            Orders(
                protocol=server.protocol,
                endpoint=self._launcher.endpoint,
                path=f"/v2/models/{model}/infer",
                flags=work.flags,
                payloads=payloads[number::count] or payloads,
                clients=len(range(number, clients, count)),
                rate=load.request_rate / count,
                is_poisson=Flag("request-distribution", "poisson") in work.flags,
                seed=number,
                streams=load.prompts is not None,
                due_s=due_s[number::count],
            )
            for number in range(count)
        ]


def _grpc_payload(load: Load, version: str, request: Sequence[Tensor]) -> Payload:
    message = service_pb2.ModelInferRequest(
        model_name=load.model,
        parameters={client_worker.SEND_FINAL: {"bool_param": True}} if load.prompts else {},
        model_version=version,
        inputs=[{"name": name, "datatype": data_type, "shape": data.shape} for name, data_type, data in request],
        raw_input_contents=map(tensors.raw_bytes, request),
    )
    return Payload(message.SerializeToString())


def _http(request: Sequence[Tensor]) -> Payload:
    contents = list(map(tensors.raw_bytes, request))
    inputs = [
        {"name": name, "datatype": data_type, "shape": data.shape, "parameters": {"binary_data_size": len(raw)}}
        for (name, data_type, data), raw in zip(request, contents, strict=True)
    ]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return Payload(b"".join([header, *contents]), len(header))
