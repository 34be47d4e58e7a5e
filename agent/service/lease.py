"""One coordinator at a time holds an agent. When its lease ends, so does all its work."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tritune.common import tasks


@dataclass(eq=False)
class Lease:
    session: str
    holder: str
    ending: "asyncio.Task[None] | None" = None
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    calls: set["asyncio.Task[Any]"] = field(default_factory=set)

    @contextlib.contextmanager
    def covering(self) -> Iterator[None]:
        call = asyncio.current_task()
        assert call is not None
        self.calls.add(call)
        try:
            yield
        finally:
            self.calls.discard(call)


class Leases:
    def __init__(self, release: Callable[[], Awaitable[None]]) -> None:
        self.current: Lease | None = None
        self._release = release

    async def take(self, session: str, holder: str) -> Lease | None:
        """Returns a new lease, or None while another coordinator holds the agent.

        A coordinator that comes back over a new connection replaces its own lease.
        """
        while (old := self.current) is not None:
            if old.session != session and old.ending is None:
                return None
            await self.end(old)
        self.current = Lease(session, holder)
        return self.current

    def held_by(self, session: str) -> Lease | None:
        lease = self.current
        return lease if lease and lease.session == session and lease.ending is None else None

    async def end(self, lease: Lease) -> None:
        async def clear() -> None:
            try:
                await tasks.cancel(*lease.calls)
                await self._release()
            finally:
                self.current = None

        lease.is_over.set()
        lease.ending = lease.ending or asyncio.create_task(clear())
        await asyncio.shield(lease.ending)
