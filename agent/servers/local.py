"""Triton as the agent's own child, on free loopback ports."""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tritune.agent.failures import diagnose
from tritune.agent.host import process, toolchain
from tritune.agent.host.slot import Slot
from tritune.agent.servers import command_line
from tritune.agent.servers.server_log import ServerLog
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import outcome, tasks
from tritune.common.hardware import Gpu, Hardware
from tritune.common.model_config import ModelConfig
from tritune.common.trial import ModelSetup, Server

_PORT_TRIES = 5
_UNPACKED = re.compile(r"(?:^|:)(/tmp/python_env_\w{6})/\d+/lib")  # The Python backend's own choice of a place.


class LocalLauncher(TritonLauncher):
    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        super().__init__(server, slot, gpus)
        self._triton = self._find_triton()
        self.notes += filter(None, [self._triton.note])
        self._child: process.Process | None = None
        self._processes: list[psutil.Process] = []
        self._log = ServerLog()
        self._is_loaded = False

    async def identify(self, host: Hardware) -> Hardware:
        return self._with_versions(host, self._triton.version) if self._triton.version else await super().identify(host)

    async def start(self, models: Sequence[ModelSetup]) -> None:
        self.slot.repository.mkdir(parents=True, exist_ok=True)
        for _ in range(_PORT_TRIES):
            await self._spawn(models)
            if self.client:
                return
            taken = self._child is not None and self._child.returncode is None
            await self.stop()
            log = await self.log()
            if not taken and not any("already in use" in line for line in log):
                break
        hint = (
            "Check triton_server_flags and triton_server_environment: Triton reports a bad TLS file as a port in use. "
            "`tritune-agent check` tests this host."
        )
        raise diagnose(outcome.HOST, "Triton ended as it started.", log, hint, outcome.Cause.SERVER_ENDED)

    async def load(self, models: Sequence[ModelSetup]) -> dict[str, ModelConfig]:
        served = await super().load(models)
        self._is_loaded = True
        self._log.take_errors()  # It got over those.
        self.find_processes()
        return served

    async def stop(self) -> None:
        child, self._child, self._processes = self._child, None, []
        if child:
            unpacked = _unpacked_environments(child.pid, os.environ | self.environment())
            await process.end(child)
            for folder in unpacked:
                await tasks.finish(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))
        await self._log.close()
        await super().stop()

    def processes(self) -> Sequence[psutil.Process]:
        return self._processes

    def find_processes(self) -> Sequence[psutil.Process]:
        self._processes = process.descendants(self._child.pid) if self._child else []
        return self._processes

    def trouble(self) -> str:
        if self._child is None:
            return ""
        if self._child.returncode is not None:
            return f"Triton ended with status {self._child.returncode}"
        # Finding them reads the whole process table, so it is done only while they may have changed.
        if not self._is_loaded or not all(one.is_running() for one in self._processes):
            self.find_processes()
        return process.ailment(self._processes)

    async def log(self) -> list[str]:
        return self._log.last_lines()

    async def logged_errors(self) -> list[str]:
        return self._log.take_errors()

    async def unread_log(self) -> str:
        return self._log.take_unread()

    def environment(self) -> dict[str, str]:
        environment = toolchain.with_user_environment(self._triton, self.server.environment)
        return environment | self.gpu_environment()

    def _find_triton(self) -> toolchain.Program:
        return toolchain.tritonserver(self.server.triton_path)

    async def _spawn(self, models: Sequence[ModelSetup]) -> None:
        name, ports = f"tritune-{uuid.uuid4().hex[:12]}", free_ports(3)
        words = [*self._triton.arguments, f"--backend-config=python,shm-region-prefix-name={name}-"]
        given = {flag.name for flag in self.server.flags}
        if self.local_gpus and "allow-gpu-metrics" not in given:
            words.append("--allow-gpu-metrics=false")  # NVML gives us the readings, and DCGM can block a start.
        if "strict-model-config" not in given and not command_line.needs_completion(models, self.slot.repository):
            words.append("--disable-auto-complete-config")
        words += command_line.arguments(self.server, name, self.slot.repository, "127.0.0.1", ports)
        command, folder = [self._triton.path, *words], self._working_folder()
        output = self._log.open()
        try:
            child = self._child = await process.spawn(
                command, self.environment(), folder, self.slot.cores, output, name
            )
        finally:
            os.close(output)
        self.endpoint = command_line.endpoint(self.server, ports)
        self.metrics_url = f"http://127.0.0.1:{ports[2]}/metrics"
        self.client = await command_line.connect(self.server, self.endpoint, name, lambda: child.returncode is not None)
        self.find_processes()

    def _working_folder(self) -> Path:
        """The Python backend imports `1.model`, and looks here first. So a model's own folder would hide all others."""
        folder = Path(self.server.local_folder or self.slot.folder)
        hides = (path for pattern in ("*/model.py", "*.py") for path in folder.glob(f"[0-9]{pattern}"))
        return (
            self.slot.folder
            if any(path.relative_to(folder).parts[0].removesuffix(".py").isdecimal() for path in hides)
            else folder
        )


def _unpacked_environments(pid: int, given: Mapping[str, str]) -> set[str]:
    """Returns the folders into which a server has unpacked its models' environments. A killed one leaves them."""
    folders = set()
    for one in process.descendants(pid):
        with contextlib.suppress(psutil.Error):
            folders |= set(_UNPACKED.findall(one.environ().get("LD_LIBRARY_PATH", "")))
    return folders - set(_UNPACKED.findall(given.get("LD_LIBRARY_PATH", "")))


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for held in sockets:
            held.bind(("127.0.0.1", 0))
        return [held.getsockname()[1] for held in sockets]
