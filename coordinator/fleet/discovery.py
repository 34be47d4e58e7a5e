"""Finds agents' adverts. A killed agent's advert lingers, so they are only addresses to try."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from tritune.common import tasks, wire
from tritune.common.errors import RunError

_LOOKUP_MS = 3000


@contextlib.asynccontextmanager
async def browsing(found: Callable[[str, list[str]], None]) -> AsyncIterator[None]:
    """Calls `found` with each advert's name and addresses, or with no addresses when it is withdrawn."""
    lookups: set[asyncio.Task[None]] = set()

    async def look_up(name: str) -> None:
        info = AsyncServiceInfo(wire.SERVICE_TYPE, name)
        if await info.async_request(listener.zeroconf, _LOOKUP_MS) and info.port:
            found(name, [wire.join_address(address, info.port) for address in info.parsed_addresses()])

    def changed(name: str, state_change: zeroconf.ServiceStateChange, **_: Any) -> None:
        if state_change is zeroconf.ServiceStateChange.Removed:
            found(name, [])
        else:
            lookups.add(task := asyncio.create_task(look_up(name)))
            task.add_done_callback(lookups.discard)

    try:
        listener = AsyncZeroconf()
    except (OSError, RuntimeError) as error:
        raise RunError(f"Cannot listen for adverts: {error}. Name the agents with --agent HOST:PORT.") from None
    # Multicast answers: a unicast one reaches only one of the processes that share the port on this host.
    browser = AsyncServiceBrowser(
        listener.zeroconf, wire.SERVICE_TYPE, [changed], question_type=zeroconf.DNSQuestionType.QM
    )
    try:
        yield
    finally:
        await tasks.cancel(*lookups)
        await browser.async_cancel()
        await listener.async_close()
