"""The agent's side of the gRPC contract."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc

from tritune.agent.measure.trial_runner import TrialRunner
from tritune.agent.service import lease as leasing
from tritune.agent.service.host import GpuBusy, Host
from tritune.common import keys, outcome, tasks, wire
from tritune.common.about import PROTOCOL, version
from tritune.common.errors import InputError, RunError
from tritune.common.hardware import Hardware
from tritune.common.outcome import Event, Failure, Outcome
from tritune.common.trial import Server, Trial
from tritune.proto import agent_pb2 as pb

Context = Any  # grpc.aio.ServicerContext, whose stubs disagree with its behaviour.
Code = grpc.StatusCode
_log = logging.getLogger(__name__)


class AgentService:
    def __init__(self, host: Host, needs_key: bool) -> None:
        self._host, self._needs_key = host, needs_key
        self._instance, self._version = uuid.uuid4().hex, version()
        self._leases = leasing.Leases(host.release)
        self._hardware = {index: host.hardware(slot, slot.gpus) for index, slot in enumerate(host.slots)}
        self._problem = ""
        self._draining = False

    async def look_at_host(self) -> None:
        """Finds the default tools ahead of the first sweep. Without them, other launch modes may still work."""
        try:
            self._hardware, notes = await self._host.prepare(Server())
        except RunError as error:
            self._problem = str(error)
            notes = [self._problem]
        for note in notes:
            _log.info("%s", note)

    async def drain(self) -> None:
        self._draining = True
        for runner in self._host.runners:
            async with runner.busy:
                pass

    async def close(self) -> None:
        self._draining = True
        if self._leases.current:
            await self._leases.end(self._leases.current)
        await self._host.release()

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        await self._admit(context)
        return pb.Description(
            protocol=PROTOCOL,
            version=self._version,
            name=self._host.name,
            instance=self._instance,
            slots=_slots(self._hardware),
            holder=self._leases.current.holder if self._leases.current else "",
            draining=self._draining,
            problem=self._problem,
            sends_arrivals=True,
        )

    async def Lease(self, request_iterator: AsyncIterator[pb.Ping], context: Context) -> None:
        await self._admit(context)
        ping = await _next_ping(request_iterator)
        if ping is None:
            return
        if ping.protocol != PROTOCOL:
            message = f"speaks protocol {PROTOCOL}, not {ping.protocol}: install the same tritune on both sides"
            await context.abort(Code.UNIMPLEMENTED, message)
        await self._refuse_while_draining(context)
        lease = await self._leases.take(ping.session, ping.holder)
        if lease is None:
            assert self._leases.current is not None
            await context.abort(Code.ALREADY_EXISTS, f"busy, held by {self._leases.current.holder}")
            return
        _log.info("Held by %s.", lease.holder)

        async def answer_pings() -> bool:
            while True:
                await context.write(pb.Pong(draining=self._draining))
                if await _next_ping(request_iterator) is None:
                    return True

        try:
            await tasks.race(answer_pings(), lease.is_over.wait())
        finally:
            _log.info("Released by %s.", lease.holder)
            await self._leases.end(lease)

    async def Prepare(self, request: pb.PrepareRequest, context: Context) -> pb.Prepared:
        async with self._working(request.session, context) as lease:
            server = wire.from_wire(request.server, Server)
            self._host.lock_gpus(server, lease.holder)
            hardware, notes = await self._host.prepare(server, request.inputs)
        return pb.Prepared(slots=_slots(hardware), notes=notes)

    async def Offer(self, request: pb.OfferRequest, context: Context) -> pb.Wanted:
        async with self._working(request.session, context), self._claim(request.slot) as runner:
            await runner.unload()  # Or its links would keep evicted files on the disk.
            sizes = {blob.sha256: blob.size for blob in request.blobs}
            offsets = self._host.store.reserve(request.slot, sizes)
        return pb.Wanted(blobs=[pb.Blob(sha256=name, size=sizes[name], offset=at) for name, at in offsets.items()])

    async def Upload(self, request_iterator: AsyncIterator[pb.Chunk], context: Context) -> pb.Uploaded:
        async for chunk in request_iterator:
            async with self._working(chunk.session, context):
                blob = chunk.blob
                await tasks.finish(asyncio.to_thread(self._host.store.write, blob.sha256, blob.offset, chunk.data))
        return pb.Uploaded()

    async def Measure(self, request: pb.MeasureRequest, context: Context) -> None:
        await self._refuse_while_draining(context)
        async with self._working(request.session, context), self._claim(request.slot) as runner:
            events: asyncio.Queue[Event] = asyncio.Queue()
            running = asyncio.create_task(_run(runner, wire.from_wire(request.trial, Trial), events))
            try:
                while True:
                    event = await events.get()
                    await context.write(wire.event_to_wire(event))
                    if isinstance(event, Outcome):
                        return
            finally:
                await tasks.finish(tasks.cancel(running))

    async def _admit(self, context: Context) -> None:
        names = context.auth_context().get("x509_common_name", [])
        if self._needs_key and list(names) != [keys.common_name(keys.COORDINATOR).encode()]:
            await context.abort(Code.PERMISSION_DENIED, "an agent's key cannot act as a coordinator")

    async def _refuse_while_draining(self, context: Context) -> None:
        if self._draining:
            await context.abort(Code.ABORTED, "draining")

    @contextlib.asynccontextmanager
    async def _working(self, session: str, context: Context) -> AsyncIterator[leasing.Lease]:
        await self._admit(context)
        lease = self._leases.held_by(session)
        if lease is None:
            await context.abort(Code.ABORTED, "the lease has ended")
        assert lease is not None
        try:
            with lease.covering():
                yield lease
        except GpuBusy as error:
            await context.abort(Code.ALREADY_EXISTS, str(error))
        except InputError as error:
            await context.abort(Code.INVALID_ARGUMENT, str(error)[:2000])
        except (RunError, OSError) as error:
            await context.abort(Code.FAILED_PRECONDITION, str(error)[:2000])

    @contextlib.asynccontextmanager
    async def _claim(self, index: int) -> AsyncIterator[TrialRunner]:
        if index >= len(self._host.slots):
            raise InputError(f"There is no slot {index}.")
        async with self._host.runners[index].busy:
            yield self._host.runners[index]


async def _run(runner: TrialRunner, trial: Trial, events: "asyncio.Queue[Event]") -> None:
    try:
        result = await runner.run(trial, events.put_nowait)
    except Exception as error:  # A fault of ours must fail one point, not leave the sweep waiting.
        _log.exception("The trial raised an error.")
        result = Outcome(Failure(outcome.HOST, f"The agent failed: {error!r}", hint="Its log has the traceback."))
    events.put_nowait(result)


async def _next_ping(pings: AsyncIterator[pb.Ping]) -> pb.Ping | None:
    try:
        return await tasks.wait_for(pings.__anext__(), wire.COORDINATOR_SILENCE_S)
    except (asyncio.TimeoutError, StopAsyncIteration):
        return None


def _slots(hardware: dict[int, Hardware]) -> list[pb.Slot]:
    return [pb.Slot(index=index, hardware=wire.to_wire(one, pb.Hardware)) for index, one in hardware.items()]
