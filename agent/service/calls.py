"""The agent's side of the gRPC contract."""

import asyncio
import contextlib
import logging
import os
import re
import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc

from tritune.agent.measure.trial_runner import TrialRunner
from tritune.agent.service import lease as leasing
from tritune.agent.service import peer_user
from tritune.agent.service.host import GpuBusy, Host
from tritune.common import keys, outcome, tasks, wire
from tritune.common.about import PROTOCOL, UNNAMED_VERSION, mismatch, version
from tritune.common.errors import InputError, RunError
from tritune.common.hardware import Hardware
from tritune.common.outcome import Event, Failure, Log, Outcome
from tritune.common.outcome_text import rewritten
from tritune.common.secrets import Secrets
from tritune.common.trial import Server, Trial
from tritune.proto import agent_pb2 as pb

Context = Any  # grpc.aio.ServicerContext, whose stubs disagree with its behaviour.
Code = grpc.StatusCode
_log = logging.getLogger(__name__)


class AgentService:
    def __init__(self, host: Host, needs_key: bool, port: int | None) -> None:
        """`port` is None on a Unix socket, which only our own user can open."""
        self._host, self._needs_key, self._port = host, needs_key, port
        self._secrets = Secrets.around(Server(), os.environ)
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
            self._problem = self._secrets.scrub(str(error))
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
        # A coordinator that does not name its version only quotes ours in its error, so the advice goes with that.
        advice = "" if _callers_version(context) else f" (upgrade to it from {UNNAMED_VERSION})"
        return pb.Description(
            protocol=PROTOCOL,
            version=self._version + advice,
            name=self._host.name,
            instance=self._instance,
            slots=_slots(self._hardware),
            holder=self._leases.current.holder if self._leases.current else "",
            draining=self._draining,
            problem=self._problem,
        )

    async def Lease(self, request_iterator: AsyncIterator[pb.Ping], context: Context) -> None:
        await self._admit(context)
        ping = await _next_ping(request_iterator)
        if ping is None:
            return
        if ping.protocol != PROTOCOL:
            theirs = _callers_version(context) or UNNAMED_VERSION
            await context.abort(Code.UNIMPLEMENTED, mismatch(self._version, theirs, ping.protocol > PROTOCOL))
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
        await self._admit(context)
        async with self._working(request.session, context) as lease:
            server = wire.from_wire(request.server, Server)
            self._secrets = Secrets.around(server, os.environ)
            self._host.lock_gpus(server, lease.holder)
            others = [wire.from_wire(one, Server) for one in request.others]
            hardware, notes = await self._host.prepare(server, request.inputs, others)
        return pb.Prepared(slots=_slots(hardware), notes=map(self._secrets.scrub, notes))

    async def Offer(self, request: pb.OfferRequest, context: Context) -> pb.Wanted:
        await self._admit(context)
        async with self._working(request.session, context), self._claim(request.slot) as runner:
            await runner.stop_server()  # Or its links would keep evicted files on the disk.
            sizes = {blob.sha256: blob.size for blob in request.blobs}
            offsets = self._host.store.reserve(request.slot, sizes)
        return pb.Wanted(blobs=[pb.Blob(sha256=name, size=sizes[name], offset=at) for name, at in offsets.items()])

    async def Upload(self, request_iterator: AsyncIterator[pb.Chunk], context: Context) -> pb.Uploaded:
        await self._admit(context)
        async for chunk in request_iterator:
            async with self._working(chunk.session, context):
                blob = chunk.blob
                await tasks.finish(asyncio.to_thread(self._host.store.write, blob.sha256, blob.offset, chunk.data))
        return pb.Uploaded()

    async def Measure(self, request: pb.MeasureRequest, context: Context) -> None:
        await self._admit(context)
        await self._refuse_while_draining(context)
        async with self._working(request.session, context), self._claim(request.slot) as runner:
            events: asyncio.Queue[Event] = asyncio.Queue()
            trial = wire.from_wire(request.trial, Trial)
            secrets = Secrets.around(trial.server, os.environ)
            for load in trial.loads:
                secrets.hide_flags(load.flags)
            running = asyncio.create_task(_run(runner, trial, events))
            try:
                while True:
                    event = await events.get()
                    if isinstance(event, Log | Outcome):  # In a thread, as a log may be long and pings must go on.
                        event = await asyncio.to_thread(rewritten, event, secrets.scrub)
                    await context.write(wire.event_to_wire(event))
                    if isinstance(event, Outcome):
                        return
            finally:
                await tasks.finish(tasks.cancel(running))

    async def _admit(self, context: Context) -> None:
        """Refuses all but the holder of the coordinator's key or, where there is no key, our own user."""
        if self._needs_key:
            names = context.auth_context().get("x509_common_name", [])
            if list(names) != [keys.common_name(keys.COORDINATOR).encode()]:
                await context.abort(Code.PERMISSION_DENIED, "an agent's key cannot act as a coordinator")
        elif self._port is not None:
            caller = await asyncio.to_thread(peer_user.owner_of, context.peer(), self._port)
            if caller != os.geteuid():
                yours = "an unknown user" if caller is None else f"uid {caller}"
                await context.abort(
                    Code.PERMISSION_DENIED,
                    f"without a key it serves only its own user (uid {os.geteuid()}), and not {yours}. Start an agent "
                    "of your own, or share this one with keys from `tritune keygen`",
                )

    async def _refuse_while_draining(self, context: Context) -> None:
        if self._draining:
            await context.abort(Code.ABORTED, "draining")

    @contextlib.asynccontextmanager
    async def _working(self, session: str, context: Context) -> AsyncIterator[leasing.Lease]:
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
            await context.abort(Code.INVALID_ARGUMENT, self._secrets.scrub(str(error))[:2000])
        except (RunError, OSError) as error:
            await context.abort(Code.FAILED_PRECONDITION, self._secrets.scrub(str(error))[:2000])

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


def _callers_version(context: Context) -> str:
    named = re.match(r"tritune/(\S+)", dict(context.invocation_metadata()).get("user-agent", ""))
    return named[1] if named else ""


async def _next_ping(pings: AsyncIterator[pb.Ping]) -> pb.Ping | None:
    try:
        return await tasks.wait_for(pings.__anext__(), wire.COORDINATOR_SILENCE_S)
    except (asyncio.TimeoutError, StopAsyncIteration):
        return None


def _slots(hardware: dict[int, Hardware]) -> list[pb.Slot]:
    return [pb.Slot(index=index, hardware=wire.to_wire(one, pb.Hardware)) for index, one in hardware.items()]
