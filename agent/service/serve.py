"""An agent's life: listen, advertise, and stop without leaving anything behind."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import socket
from pathlib import Path
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tritune.agent.service.calls import AgentService
from tritune.agent.service.host import Host
from tritune.common import keys, parent, signals, tasks, wire
from tritune.common.errors import InputError
from tritune.proto import agent_pb2_grpc

_log = logging.getLogger(__name__)
_SERVICES = ("", "tritune.v1.Agent")


def is_private(listen: str) -> bool:
    return listen.startswith("unix:") or wire.is_loopback(wire.split_address(listen)[0])


async def serve(host: Host, listen: str, key: keys.Key | None, child: bool) -> None:
    """Serves the agent until it is told to stop.

    A child is the coordinator's own agent, or Ray's: it ends with its parent, and does not advertise.
    """
    stopping, now = asyncio.Event(), asyncio.Event()

    def at_once() -> None:
        stopping.set()
        now.set()

    def hang_up() -> None:
        signals.mute_lost_output()
        at_once()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: (now if stopping.is_set() else stopping).set())
    loop.add_signal_handler(signal.SIGINT, at_once)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        loop.add_signal_handler(signal.SIGHUP, hang_up)
    if child:
        parent.on_parent_exit(at_once)

    server = grpc.aio.server(options=wire.GRPC_OPTIONS)
    address = _bind(server, listen, key)
    port = None if address.startswith("unix:") else wire.split_address(address)[1]
    service = AgentService(host, key is not None, port)
    agent_pb2_grpc.add_AgentServicer_to_server(cast(Any, service), server)
    health_check = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_check, server)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.stop, 1.0)
        stack.push_async_callback(service.close)
        if not child:
            await tasks.race(service.look_at_host(), _wait(stopping))
        elif listen.startswith("unix:"):
            stack.callback(shutil.rmtree, Path(listen.removeprefix("unix:")).parent, ignore_errors=True)
        await server.start()
        for name in _SERVICES:
            await health_check.set(name, health_pb2.HealthCheckResponse.SERVING)
        print(f"Agent {host.name} is listening on {address}", flush=True)
        async with contextlib.AsyncExitStack() as advert:
            if not child and not is_private(listen):
                from tritune.agent.service.advert import advertised

                await advert.enter_async_context(advertised(host.name, *wire.split_address(address)))
            await stopping.wait()
        await health_check.enter_graceful_shutdown()
        if not now.is_set():
            _log.info("Draining: running points will finish. A second SIGTERM stops at once.")
            await tasks.race(service.drain(), _wait(now))


async def _wait(event: asyncio.Event) -> None:
    await event.wait()


def _bind(server: grpc.aio.Server, listen: str, key: keys.Key | None) -> str:
    """Binds the server, and returns its address with the port that was taken."""
    if listen.startswith("unix:"):
        usual = os.umask(0o177)  # Only our own user may open the socket.
        try:
            server.add_insecure_port(listen)
        finally:
            os.umask(usual)
        return listen
    host, port = wire.split_address(listen)
    try:  # gRPC would only log the reason.
        family, *_, target = socket.getaddrinfo(host, port)[0]
        socket.create_server(target, family=family).close()
        listen = wire.join_address(host, port)
        port = server.add_secure_port(listen, key.server_credentials()) if key else server.add_insecure_port(listen)
    except (OSError, RuntimeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (while")[0]
        raise InputError(f"Cannot listen on {listen}: {reason}. Give another address or port with --listen.") from None
    return wire.join_address(host, port)
