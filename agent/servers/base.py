"""The interface that a slot needs from a server, whatever it is and whichever way it was started."""

import abc
from collections.abc import Sequence

import psutil

from tritune.agent.host.slot import Slot
from tritune.common.hardware import BY_BUS, GPU_ORDER, VISIBLE_GPUS, Gpu, Hardware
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

    def gpu_environment(self, is_isolated: bool = False) -> dict[str, str]:
        """Returns the variables that give a program its GPUs, by index where it can: engines take UUIDs badly.

        A program that `is_isolated`, as in a container, has no other GPUs, so that these are numbered from 0.
        """
        if not self.local_gpus:
            return {}
        if not self.slot.gpu_indices:
            return {VISIBLE_GPUS: ",".join(gpu.uuid for gpu in self.local_gpus)}
        indices = [self.slot.gpu_indices[gpu.uuid] for gpu in self.local_gpus]
        if is_isolated:
            indices = [sorted(indices).index(index) for index in indices]
        return {VISIBLE_GPUS: ",".join(map(str, indices)), GPU_ORDER: BY_BUS}

    async def endpoint_readings(self) -> tuple[GpuReading, ...]:
        return ()

    def processes(self) -> Sequence[psutil.Process]:
        return ()

    def find_processes(self) -> Sequence[psutil.Process]:
        """Looks the server's processes up afresh, as they come and go while it loads."""
        return ()

    def trouble(self) -> str:
        return ""

    async def log(self) -> list[str]:
        return []

    async def logged_errors(self) -> list[str]:
        """Returns the first errors that the server has logged since it was ready, or since the last call."""
        return []

    async def unread_log(self) -> str:
        return ""
