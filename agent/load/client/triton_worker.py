"""One process of our own load generator for Triton: triton_worker.py FOLDER.

It sends the folder's ready-made requests until a file named `stop` appears, or once each on a schedule that begins at
the time in a file named `start`. Then it writes down when each was sent and answered. It imports little, as it starts
for every run.
"""

import asyncio
import contextlib
import gc
import itertools
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import msgspec

from tritune.agent.load.client.worker_files import ORDERS, POLL_S, REPORT, STARTED, STOP, until_there, wait_for_start
from tritune.agent.servers import tls
from tritune.common.trial import Flag

SEND_FINAL = "triton_enable_empty_final_response"
_MOST_MESSAGES = 5


class Payload(msgspec.Struct):
    body: bytes
    header_length: int = 0  # Of the JSON that an HTTP body starts with.


class Orders(msgspec.Struct):
    protocol: str
    endpoint: str
    path: str  # Of the HTTP request.
    flags: tuple[Flag, ...]
    payloads: list[Payload]
    clients: int
    rate: float  # 0 for clients that each send again as soon as they are answered.
    is_poisson: bool
    seed: int
    streams: bool = False
    stagger_s: float = 0.0  # The clients' starts are spread evenly over this time, which comes before the run.
    due_s: list[float] = []  # In an open loop: when each request leaves, whatever became of the others.


class Report(msgspec.Struct):
    sent: list[float] = []
    answered: list[float] = []
    errors: int = 0
    messages: list[str] = []
    busy: float = 0.0  # The share of a core that this process used.
    due: list[float] = []

    def add(self, message: str, due: float, sent: float) -> None:
        """Notes a request that has just been answered, or has failed with a message."""
        if message:
            self.errors += 1
            self.messages = list(dict.fromkeys([*self.messages, message]))[-_MOST_MESSAGES:]
        else:
            self.answered.append(time.monotonic())
            self.sent.append(sent)
            self.due.append(due)


Send = Callable[[Payload], Awaitable[str]]  # Gives the server's message for a request that failed.


@contextlib.asynccontextmanager
async def _over_grpc(orders: Orders) -> AsyncIterator[Send]:
    credentials, metadata = tls.grpc_credentials(orders.flags), tuple(tls.headers(orders.flags).items())
    async with (
        grpc.aio.secure_channel(orders.endpoint, credentials, tls.CHANNEL_OPTIONS)
        if credentials
        else grpc.aio.insecure_channel(orders.endpoint, tls.CHANNEL_OPTIONS)
    ) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        channel.get_state(try_to_connect=True)  # Or the first request would wait for the connection.
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

        async def send(payload: Payload) -> str:
            try:
                await call(payload.body, metadata=metadata)
            except grpc.aio.AioRpcError as error:
                return error.details() or error.code().name
            return ""

        yield _streaming(channel, metadata) if orders.streams else send


def _streaming(channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]) -> Send:
    from tritonclient.grpc.service_pb2 import ModelStreamInferResponse

    method = "/inference.GRPCInferenceService/ModelStreamInfer"
    start: grpc.aio.StreamStreamMultiCallable[bytes, Any]
    start = channel.stream_stream(method, response_deserializer=ModelStreamInferResponse.FromString)

    async def send(payload: Payload) -> str:
        call = start(iter([payload.body]), metadata=metadata)
        try:
            async for one in call:
                if one.error_message or one.infer_response.parameters["triton_final_response"].bool_param:
                    return str(one.error_message)
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        finally:
            call.cancel()
        return "the stream ended before its last response"

    return send


@contextlib.asynccontextmanager
async def _over_http(orders: Orders) -> AsyncIterator[Send]:
    import aiohttp

    is_secure = orders.endpoint.startswith("https://")
    url = f"{'https' if is_secure else 'http'}://{orders.endpoint.split('://')[-1]}{orders.path}"
    connector = aiohttp.TCPConnector(limit=0, ssl=tls.https_context(orders.flags) if is_secure else True)
    async with aiohttp.ClientSession(
        connector=connector, headers=tls.headers(orders.flags), timeout=aiohttp.ClientTimeout()
    ) as session:

        async def send(payload: Payload) -> str:
            length = {"Inference-Header-Content-Length": str(payload.header_length)}
            try:
                async with session.post(url, data=payload.body, headers=length) as response:
                    body = await response.read()
            except aiohttp.ClientError as error:
                return f"failed to connect: {error}"
            return "" if response.ok else body.decode(errors="replace") or f"HTTP {response.status}"

        yield send


_TRANSPORTS = {"grpc": _over_grpc, "http": _over_http}


def _schedule(orders: Orders, start: float) -> Iterator[float]:
    chance = random.Random(orders.seed)
    gaps = (chance.expovariate(orders.rate) if orders.is_poisson else 1 / orders.rate for _ in itertools.count())
    return itertools.accumulate(gaps, initial=start + chance.random() / orders.rate)


async def _generate(orders: Orders, stop: Path) -> Report:
    report, payloads, is_over = Report(), itertools.cycle(orders.payloads), False
    started, used_before = time.monotonic(), time.process_time()
    schedule = _schedule(orders, started) if orders.rate else None

    async def client(send: Send, starts_in_s: float) -> None:
        await asyncio.sleep(starts_in_s)
        while not is_over:
            due = next(schedule) if schedule else 0.0
            while (wait := due - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, 5 * POLL_S))
                if is_over:
                    return
            sent = time.monotonic()
            report.add(await send(next(payloads)), due, sent)

    async with _TRANSPORTS[orders.protocol](orders) as send:
        clients = asyncio.gather(
            *(client(send, orders.stagger_s * number / orders.clients) for number in range(orders.clients))
        )
        await asyncio.sleep(orders.stagger_s)
        print(STARTED, flush=True)
        await until_there(stop)
        is_over = True
        report.busy = (time.process_time() - used_before) / (time.monotonic() - started)
        await clients  # Or their requests would be in the way of the next run.
    return report


async def _follow_schedule(orders: Orders, folder: Path) -> Report:
    report, waiting = Report(), set[asyncio.Task[None]]()

    async def request(send: Send, payload: Payload, due: float) -> None:
        sent = time.monotonic()
        report.add(await send(payload), due, sent)

    async with _TRANSPORTS[orders.protocol](orders) as send:
        gc.disable()  # A collection would hold up the requests that are due meanwhile.
        origin = await wait_for_start(folder)
        for due_s, payload in zip(orders.due_s, itertools.cycle(orders.payloads)):
            await asyncio.sleep(max(0.0, origin + due_s - time.monotonic()))
            waiting.add(task := asyncio.create_task(request(send, payload, origin + due_s)))
            task.add_done_callback(waiting.discard)
        await asyncio.gather(*waiting)
    return report


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    given = msgspec.msgpack.decode((folder / ORDERS).read_bytes(), type=Orders)
    work = _follow_schedule(given, folder) if given.due_s else _generate(given, folder / STOP)
    (folder / REPORT).write_bytes(msgspec.msgpack.encode(asyncio.run(work)))
