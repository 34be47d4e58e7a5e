"""The link to one agent: connect, take the lease, keep the heartbeat, and come back after a loss."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import grpc

from tritune.common import keys, outcome, tasks, wire
from tritune.common.about import PROTOCOL
from tritune.common.channel import open_channel
from tritune.common.hardware import Hardware
from tritune.common.outcome import Event, Failure, Outcome
from tritune.common.trial import Server, Trial
from tritune.coordinator.fleet import contact, transfer
from tritune.coordinator.fleet.contact import Unusable
from tritune.coordinator.plan.files import Bundle
from tritune.proto import agent_pb2 as pb
from tritune.proto import agent_pb2_grpc

_RETRY_S = 1.0
_LASTING_RETRY_S = 10.0
_RELEASE_TIMEOUT_S = 15.0


@dataclass(frozen=True)
class Terms:
    """Holds what every agent of a sweep is told."""

    session: str
    holder: str
    key: keys.Key | None
    server: Server
    inputs: str  # The files that `server` names.
    bundle: Bundle
    others: Sequence[Server] = ()  # Those of the other engines that the sweep compares.


class Watcher(Protocol):
    def claim(self, link: "Link", description: pb.Description) -> str | None:
        """Returns the name under which the agent is known, or None if another link already reaches it."""

    def joined(self, link: "Link", slots: dict[int, Hardware], notes: list[str]) -> None: ...

    def lost(self, link: "Link", reason: Unusable) -> None: ...


class SlotGone(Exception):
    """The agent has gone, or takes no more work."""

    def __init__(self, blame: bool) -> None:
        self.blame = blame


class Link:
    def __init__(self, address: str, terms: Terms, watcher: Watcher) -> None:
        self.address, self.name = address, ""
        self.is_up = False
        self.trouble: Unusable | None = None
        self._terms, self._watcher = terms, watcher
        self._stub: Any = None
        self._preparing_since = math.inf
        self._broken = asyncio.Event()
        self._sending = asyncio.Lock()
        self._offered: dict[int, set[str]] = {}  # The hashes of the files that each slot has.

    @property
    def is_preparing(self) -> bool:
        """Returns whether the agent has been preparing for more than a moment.

        A refusal comes at once, so it does not count.
        """
        return time.monotonic() - self._preparing_since > _RETRY_S / 2

    async def run(self) -> NoReturn:
        while True:
            try:
                async with open_channel(self.address, self._terms.key) as channel:
                    await self._hold(channel)
            except Unusable as error:
                self.trouble = error
            except grpc.aio.AioRpcError as error:
                self.trouble = contact.refusal(error)
            assert self.trouble is not None
            self._watcher.lost(self, self.trouble)
            self.is_up = False
            await asyncio.sleep(_LASTING_RETRY_S if self.trouble.lasting else _RETRY_S)

    async def measure(self, slot: int, trial: Trial, bundle: Bundle, show: Callable[[Event], None]) -> Outcome:
        stub, session, broken = self._stub, self._terms.session, self._broken
        call = None
        try:
            if bundle.blobs and self._offered.get(slot) != bundle.blobs.keys():
                async with self._sending:  # Two slots must not send one file twice.
                    await transfer.send(stub, session, slot, bundle, lambda text: show(outcome.Phase(text)))
                self._offered[slot] = set(bundle.blobs)
            call = stub.Measure(pb.MeasureRequest(session=session, slot=slot, trial=wire.to_wire(trial, pb.Trial)))
            async for message in call:
                event = wire.event_from_wire(message)
                if isinstance(event, Outcome):
                    if event.failure and event.failure.worth_retrying:
                        self._offered.pop(slot, None)  # The store may be what is wrong.
                    return event
                show(event)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                return Outcome(Failure(outcome.HOST, f"{self.name} cannot take the files: {error.details()}"))
            if error.code() == grpc.StatusCode.ABORTED:
                raise SlotGone(blame=False) from None
        except grpc.aio.UsageError:  # The channel was closed under us.
            pass
        finally:
            if call is not None:
                call.cancel()
        broken.set()
        raise SlotGone(blame=call is not None)

    async def _hold(self, channel: grpc.aio.Channel) -> None:
        description = await contact.describe(channel, self.address, self._terms.key, 2 * contact.CONTACT_TIMEOUT_S)
        name = self._watcher.claim(self, description)
        if name is None:
            raise Unusable("the same agent as at another address", silent=True)
        self.name, self._broken, self._offered = name, asyncio.Event(), {}
        self._stub = agent_pb2_grpc.AgentStub(channel)
        lease = self._stub.Lease()
        try:
            await self._ping(lease)
            beating = asyncio.create_task(self._beat(lease))
            try:
                await tasks.race(asyncio.shield(beating), self._work())
            finally:
                await tasks.cancel(beating)
        except asyncio.CancelledError:
            # Wait until the agent has let go, so that the next command finds it free.
            with contextlib.suppress(Exception):
                await tasks.wait_for(self._release(lease), _RELEASE_TIMEOUT_S if self.is_up else 1)
            raise
        finally:
            lease.cancel()

    async def _work(self) -> NoReturn:
        terms = self._terms
        if terms.inputs:
            await transfer.send(self._stub, terms.session, 0, terms.bundle, lambda _: None)
        server, *others = (wire.to_wire(one, pb.Server) for one in (terms.server, *terms.others))
        request = pb.PrepareRequest(session=terms.session, server=server, inputs=terms.inputs, others=others)
        self._preparing_since = time.monotonic()
        try:
            prepared = await self._stub.Prepare(request)
        finally:
            self._preparing_since = math.inf
        self.is_up, self.trouble = True, None
        slots = {slot.index: wire.from_wire(slot.hardware, Hardware) for slot in prepared.slots}
        self._watcher.joined(self, slots, list(prepared.notes))
        await self._broken.wait()
        raise Unusable("the connection broke")

    async def _beat(self, lease: Any) -> NoReturn:
        while True:
            await asyncio.sleep(wire.PING_INTERVAL_S)
            await self._ping(lease)

    async def _ping(self, lease: Any) -> None:
        async def exchange() -> Any:
            with contextlib.suppress(asyncio.InvalidStateError):  # The call has ended, and reading says why.
                await lease.write(pb.Ping(session=self._terms.session, holder=self._terms.holder, protocol=PROTOCOL))
            return await lease.read()

        try:
            pong = await tasks.wait_for(exchange(), wire.AGENT_SILENCE_S)
        except asyncio.TimeoutError:
            raise Unusable(f"silent for {wire.AGENT_SILENCE_S:g} s", silent=True) from None
        if pong is grpc.aio.EOF:
            raise Unusable("it ended the lease")

    @staticmethod
    async def _release(lease: Any) -> None:
        await lease.done_writing()
        while await lease.read() is not grpc.aio.EOF:
            pass
