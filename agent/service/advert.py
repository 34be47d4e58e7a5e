"""Tells the local network that this agent is here. An advert is a hint: only the key proves anything."""

import contextlib
import ipaddress
import logging
import socket
import uuid
from collections.abc import AsyncIterator

import psutil
import zeroconf
from zeroconf.asyncio import AsyncServiceInfo, AsyncZeroconf

from tritune.common.about import PROTOCOL
from tritune.common.wire import SERVICE_TYPE

_log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def advertised(name: str, host: str, port: int) -> AsyncIterator[None]:
    # A killed agent's advert lingers for minutes, so each start has a name of its own.
    label = f"tritune-{uuid.uuid4().hex[:12]}"
    responder = None
    try:
        addresses = _addresses(host)
        properties = {"name": name[:60], "protocol": str(PROTOCOL)}
        info = AsyncServiceInfo(
            SERVICE_TYPE,
            f"{label}.{SERVICE_TYPE}",
            port,
            0,
            0,
            properties,
            f"{label}.local.",
            parsed_addresses=addresses,
        )
        responder = AsyncZeroconf(interfaces=addresses)
        await responder.async_register_service(info, cooperating_responders=True)
    except (OSError, RuntimeError, zeroconf.Error) as error:
        _log.warning("Cannot advertise (%s). Coordinators need --agent to find this agent.", error)
    try:
        yield
    finally:
        if responder:
            await responder.async_close()


def _addresses(host: str) -> list[str]:
    address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    if not address.is_unspecified:
        return [str(address)]
    found = [
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    return [one for one in found if not ipaddress.ip_address(one).is_loopback]
