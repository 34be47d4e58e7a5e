"""A language-model server as the agent's own child, on a free loopback port. No shell ever sees its command."""

import asyncio
import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed
from tritune.agent.host import process
from tritune.agent.host.slot import Slot
from tritune.agent.servers import engine_failures
from tritune.agent.servers.local import free_ports
from tritune.agent.servers.openai_client import NO_ANSWER
from tritune.agent.servers.openai_request import Api
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.agent.servers.server_log import ServerLog
from tritune.common import engines, tasks
from tritune.common.errors import InputError
from tritune.common.hardware import Gpu, Hardware
from tritune.common.trial import ModelSetup, Server

_POLL_S = 0.05
_VERSION_S = 60.0  # vLLM imports PyTorch before it says anything.
_DYING_S = 1.0  # A server that has dropped its connections may take a moment to end.


class CommandLauncher(OpenAiLauncher):
    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        super().__init__(server, slot, gpus)
        program = os.path.expanduser(next(iter(server.command), ""))
        if not shutil.which(program, path=server.environment.get("PATH")):
            lack = "cannot be run" if os.path.exists(program) else "was not found"
            raise InputError(
                f"The program '{program}' {lack} on the agent's host. Install it there, or give its path under command."
            )
        self._command = [program, *server.command[1:]]
        self._child: process.Process | None = None
        self._processes: list[psutil.Process] = []
        self._log = ServerLog(watched=server.traits.errors.get(engines.CUT_PROMPT, ""))

    async def identify(self, host: Hardware) -> Hardware:
        return replace(host, engine=f"{self.server.traits.title} {await self._version()}".strip())

    async def start(self, models: Sequence[ModelSetup]) -> None:
        server, (port,) = self.server, free_ports(1)
        sent = [self.slot.repository / model.name / server.model_path for model in models if model.tree]
        path = str(sent[0]) if sent else server.model_path
        words = map(self.sent_or_same, self._command)
        command = [word.replace(engines.PORT, str(port)).replace(engines.MODEL_PATH, path) for word in words]
        if any(engines.SCRATCH in word for word in command):
            (scratch := self.slot.folder / "scratch").mkdir(exist_ok=True)
            command = [word.replace(engines.SCRATCH, str(scratch)) for word in command]
        # A Python server's log would otherwise wait in a buffer.
        environment = (
            {"PYTHONUNBUFFERED": "1"} | server.traits.environment | server.environment | self.gpu_environment()
        )
        folder, output = Path(server.local_folder or self.slot.folder), self._log.open()
        try:
            self._child = await process.spawn(command, environment, folder, self.slot.cores, output)
        finally:
            os.close(output)
        self.endpoint = f"http://127.0.0.1:{port}"

    async def connect(self, name: str) -> Api:
        assert self._child is not None
        while not await self._is_ready():
            if (status := self._child.returncode) is not None:
                raise engine_failures.ended_at_start(
                    self.server, status, [*await self.logged_errors(), *await self.log()]
                )
            await asyncio.sleep(_POLL_S)
        self._log.take_errors()  # It got over those.
        api = await super().connect(name)
        self._processes = self.find_processes()
        return api

    async def check_prompts_were_whole(self) -> None:
        if line := self._log.first_watched_line():
            raise TrialFailed(engine_failures.cut_prompt(self.server, line))

    async def stop(self) -> None:
        child, self._child, self._processes = self._child, None, []
        if child:
            await process.end(child)
        await self._log.close()
        await super().stop()

    def processes(self) -> Sequence[psutil.Process]:
        return self._processes

    def find_processes(self) -> list[psutil.Process]:
        return process.descendants(self._child.pid) if self._child else []

    def trouble(self) -> str:
        if self._child is None or not self._processes:  # Until it is ready, `connect` says why it ended.
            return ""
        if self._child.returncode is not None:
            return f"the server ended with status {self._child.returncode}"
        return process.ailment(self._processes)

    async def has_died(self) -> bool:
        with contextlib.suppress(asyncio.TimeoutError):
            return self._child is None or await tasks.wait_for(self._child.wait(), _DYING_S) is not None
        return False

    async def log(self) -> list[str]:
        return self._log.last_lines()

    async def logged_errors(self) -> list[str]:
        return self._log.take_errors()

    async def unread_log(self) -> str:
        return self._log.take_unread()

    async def _is_ready(self) -> bool:
        """Engines listen before their model is loaded, and until then answer 503."""
        if path := self.server.traits.ready_path:
            return (await self.client.fetch(self.endpoint + path))[0] == 200
        status, _ = await self.client.fetch(f"{self.endpoint}/health")
        if status == 404:
            status, _ = await self.client.fetch(f"{self.endpoint}/v1/models")
        return status not in (NO_ANSWER, 503)

    async def _version(self) -> str:
        traits = self.server.traits
        if not (command := list(map(os.path.expanduser, traits.version_command))):
            return ""
        child = await process.spawn(command, self.server.environment, Path(self.server.local_folder or Path.home()))
        try:
            output, _ = await tasks.wait_for(child.communicate(), _VERSION_S)
        except asyncio.TimeoutError:
            return ""
        finally:
            await process.end(child)
        match = re.search(traits.version_pattern, output.decode(errors="replace"), re.MULTILINE)
        return match[match.lastindex or 0] if match else ""
