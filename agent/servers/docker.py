"""Triton in a container, with its ports published on loopback only."""

import asyncio
import contextlib
import json
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from tritune.agent.failures import diagnose
from tritune.agent.host import process
from tritune.agent.host.plain_path import is_plain
from tritune.agent.host.slot import Slot
from tritune.agent.servers import command_line
from tritune.agent.servers.local import free_ports
from tritune.agent.servers.server_log import errors_in
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import outcome, tasks
from tritune.common.digest import digest
from tritune.common.errors import InputError, RunError
from tritune.common.hardware import Gpu
from tritune.common.trial import Docker, ModelSetup, Server

_INNER_PORTS = (8000, 8001, 8002)
_LOG_LINES = 200
_LOG_LIMITS = {"max-size": "4m", "max-file": "2"}
_LOG_MARK = 500  # Characters by which the end of the last reading is found again, after the log has been rotated.
# Docker's own are too small for pinned memory and for the Python backend.
_SHM_SIZE = "1g"
_ULIMITS = ("memlock=-1", "stack=67108864")
_CACHES = Path("/root/.cache")  # Where engines keep what they have downloaded and compiled.


class DockerLauncher(TritonLauncher):
    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        super().__init__(server, slot, gpus)
        try:
            import docker
        except ImportError:
            raise InputError(
                "The docker mode needs the 'docker' extra on the agent: pip install '.[docker]'."
            ) from None
        self._sdk, self._options = docker, server.docker or Docker()
        with self._translated():
            self._engine = docker.from_env()
        self._container: Any = None
        self._janitor: process.Process | None = None
        self._processes: list[psutil.Process] = []
        self._log_read = ""

    async def fetch(self) -> None:
        def pull_if_absent() -> None:
            try:
                self._engine.images.get(self._options.image)
            except self._sdk.errors.ImageNotFound:
                self._engine.images.pull(self._options.image)

        with self._translated():
            await asyncio.to_thread(pull_if_absent)

    async def start(self, models: Sequence[ModelSetup]) -> None:
        self.slot.repository.mkdir(parents=True, exist_ok=True)
        name, ports = f"tritune-{uuid.uuid4().hex[:12]}", free_ports(3)
        # The janitor comes first, so that no moment has a container without one.
        self._janitor = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tritune.agent.servers.docker_janitor", name),
            stdin=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        with self._translated():
            self._container = await tasks.finish(asyncio.to_thread(self._create, name, ports))
            await asyncio.to_thread(self._container.start)
        self.endpoint = command_line.endpoint(self.server, ports)
        self.metrics_url = f"http://127.0.0.1:{ports[2]}/metrics"
        self.client = await tasks.race(
            command_line.connect(self.server, self.endpoint, name, lambda: False), self._until_it_ends()
        )
        if self.client is None:
            hint = "Check triton_docker_image, triton_docker_args and triton_server_flags."
            raise diagnose(
                outcome.HOST,
                "Triton's container ended as it started.",
                await self.log(),
                hint,
                outcome.Cause.SERVER_ENDED,
            )

    async def hand_over(self) -> None:
        self.find_processes()

    def find_processes(self) -> Sequence[psutil.Process]:
        with contextlib.suppress(psutil.Error, KeyError, ValueError):  # Visible only where the daemon is local.
            root = psutil.Process(self._container.attrs["State"]["Pid"])
            family = [root, *root.children(recursive=True)]
            self._processes = family if any("triton" in member.name() for member in family) else []
        return self._processes

    async def stop(self) -> None:
        await super().stop()
        janitor, self._janitor, self._container = self._janitor, None, None
        if janitor:
            await janitor.communicate(b"")

    def processes(self) -> Sequence[psutil.Process]:
        return self._processes

    async def log(self) -> list[str]:
        return (await self._logs(_LOG_LINES)).splitlines()

    async def logged_errors(self) -> list[str]:
        return errors_in(await self._logs("all"))

    async def unread_log(self) -> str:
        text = await self._logs("all")
        unread = text.rpartition(self._log_read)[2] if self._log_read else text
        self._log_read = text[-_LOG_MARK:]
        return unread

    def _create(self, name: str, ports: Sequence[int]) -> Any:
        options, given = self._options, json.loads(self._options.arguments_json)
        top = self.slot.levels[-1]
        inner_top = top.resolve() if is_plain(top.resolve()) else Path("/tritune")
        repository = inner_top / self.slot.repository.relative_to(top)
        on_host_network = "host" in (given.get("network_mode"), given.get("network"))
        address, inner = ("127.0.0.1", ports) if on_host_network else ("0.0.0.0", _INNER_PORTS)
        program = self.server.triton_path or "tritonserver"
        gpus = self.gpu_environment(is_isolated=not given.get("privileged"))  # A privileged container has them all.
        mounts = [*options.mounts, *given.get("volumes", [])]
        settings = {
            "shm_size": options.shm_size or (None if given.get("ipc_mode") == "host" else _SHM_SIZE),
            "log_config": self._sdk.types.LogConfig(type="json-file", config=_LOG_LIMITS),
            "cpuset_cpus": ",".join(map(str, self.slot.cores)) or None,
            **given,
            "name": name,
            "command": [program, *command_line.arguments(self.server, name, repository, address, inner)],
            "environment": _pairs(given.get("environment")) | self.server.environment | gpus,
            "ulimits": [self._ulimit(text) for text in given.get("ulimits", _ULIMITS)],
            "labels": _pairs(given.get("labels")) | options.labels | {"tritune": name},
            "volumes": [f"{top.resolve()}:{inner_top}:ro", *mounts, *self._cache_mount(mounts)],
        }
        if not on_host_network:
            settings["ports"] = {f"{a}/tcp": ("127.0.0.1", b) for a, b in zip(_INNER_PORTS, ports, strict=True)}
        if self.local_gpus:
            uuids = [gpu.uuid for gpu in self.local_gpus]
            settings["device_requests"] = [self._sdk.types.DeviceRequest(device_ids=uuids, capabilities=[["gpu"]])]
        return self._engine.containers.create(options.image, **settings)

    def _cache_mount(self, mounts: Sequence[str]) -> list[str]:
        """Returns a volume that keeps the caches from one start to the next, unless the user's `mounts` hold them.

        Each image has its own, as Docker fills a new volume with what the image has in that folder.
        """
        if any(_CACHES.is_relative_to(mount.split(":")[:2][-1]) for mount in mounts):
            return []
        return [f"tritune-cache-{digest(self._engine.images.get(self._options.image).id)}:{_CACHES}"]

    def _ulimit(self, text: str) -> Any:
        name, _, limits = text.partition("=")
        return self._sdk.types.Ulimit(name=name, soft=int(limits.split(":")[0]), hard=int(limits.split(":")[-1]))

    async def _until_it_ends(self) -> None:
        while True:
            with self._translated():
                await asyncio.to_thread(self._container.reload)
            if self._container.status in ("exited", "dead"):
                return
            await asyncio.sleep(0.2)

    async def _logs(self, tail: int | str) -> str:
        if self._container is None:
            return ""
        with contextlib.suppress(RunError), self._translated():
            return bytes(await asyncio.to_thread(self._container.logs, tail=tail)).decode(errors="replace")
        return ""

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except TypeError as error:
            raise InputError(f"Docker's SDK refuses triton_docker_args: {error}") from None
        except (self._sdk.errors.DockerException, OSError) as error:
            mend = "Check that the daemon runs, that this user may use it, and the triton_docker_* options."
            raise RunError(f"Docker failed: {str(error)[:300]}. {mend}") from None


def _pairs(items: list[str] | None) -> dict[str, str]:
    return {name: value for name, _, value in (item.partition("=") for item in items or [])}
