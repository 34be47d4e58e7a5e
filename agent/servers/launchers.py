"""The ways to get a server that serves a variant."""

import asyncio

from tritune.agent.host.slot import Slot
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.c_api import CApiLauncher
from tritune.agent.servers.command import CommandLauncher
from tritune.agent.servers.docker import DockerLauncher
from tritune.agent.servers.local import LocalLauncher
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.agent.servers.remote import RemoteLauncher
from tritune.common.engines import COMMAND, OPENAI
from tritune.common.errors import InputError
from tritune.common.hardware import Gpu
from tritune.common.trial import Server

_BY_MODE: dict[str, type[Launcher]] = {
    "local": LocalLauncher,
    "c_api": CApiLauncher,
    "docker": DockerLauncher,
    "remote": RemoteLauncher,
    COMMAND: CommandLauncher,
    OPENAI: OpenAiLauncher,
}


async def create(server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> Launcher:
    if server.launch_mode not in _BY_MODE:
        raise InputError(f"This agent has no launch mode '{server.launch_mode}'. Upgrade it.")
    # Finding the programs may mean installing them.
    return await asyncio.to_thread(_BY_MODE[server.launch_mode], server, slot, gpus)
