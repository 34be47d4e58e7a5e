"""The interface that a slot needs from a server, whatever it is and whichever way it was started."""

import abc
from collections.abc import Sequence

import psutil

from tritune.agent.host.slot import Slot
from tritune.common.hardware import VISIBLE_GPUS, Gpu, Hardware
from tritune.common.outcome import GpuReading
from tritune.common.trial import ModelSetup, Server


class Launcher(abc.ABC):
    # A fresh server is quicker than a reload, and its memory reading is clean. Only a remote Triton is kept.
    serves_many_variants = False

    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        self.server, self.slot = server, slot
        self.local_gpus = gpus  # Those that NVML sees the server use.
        self.endpoint = ""
        self.notes: list[str] = []

    @abc.abstractmethod
    async def start(self, models: Sequence[ModelSetup]) -> None: ...

    @abc.abstractmethod
    async def stop(self) -> None: ...

    @abc.abstractmethod
    async def identify(self, host: Hardware) -> Hardware:
        """Returns the hardware class of what this launcher measures."""

    @abc.abstractmethod
    async def has_died(self) -> bool:
        """Returns whether the server has died, after a failure. A server that is only frozen or hung has not died."""

    async def fetch(self) -> None:  # noqa: B027
        """Fetches what the server needs in order to start. This may take far longer than a start."""

    def gpu_environment(self) -> dict[str, str]:
        return {VISIBLE_GPUS: ",".join(gpu.uuid for gpu in self.local_gpus)} if self.local_gpus else {}

    async def endpoint_readings(self) -> tuple[GpuReading, ...]:
        return ()

    def processes(self) -> Sequence[psutil.Process]:
        return ()

    def trouble(self) -> str:
        return ""

    async def log(self) -> list[str]:
        return []

    async def unread_log(self) -> str:
        return ""
