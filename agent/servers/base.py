"""The interface that a slot needs from a Triton, whichever way it was started."""

import abc
import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

import psutil
from msgspec import structs

from tritune.agent.failures import failed
from tritune.agent.host import process, toolchain
from tritune.agent.host.slot import Slot
from tritune.agent.host.toolchain import Program
from tritune.agent.servers import stages
from tritune.agent.servers.triton_client import TritonClient, TritonError
from tritune.common import model_config, outcome, tasks
from tritune.common.hardware import VISIBLE_GPUS, Gpu, Hardware
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import GpuReading
from tritune.common.trial import ModelSetup, Server

_ANSWER_S = 1.0


class Launcher(abc.ABC):
    # A fresh server is quicker than a reload, and its memory reading is clean. Only a remote one is kept.
    serves_many_variants = False

    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        self.server, self.slot = server, slot
        self.local_gpus = gpus  # Those that NVML sees the server use.
        self.client: TritonClient | None = None
        self.endpoint = ""
        self.metrics_url = ""
        self.notes: list[str] = []
        self._perf_analyzer = toolchain.perf_analyzer(server.perf_analyzer_path)

    @abc.abstractmethod
    async def start(self, models: Sequence[ModelSetup]) -> None:
        """Starts the server, and leaves `client` connected to it."""

    async def stop(self) -> None:
        client, self.client = self.client, None
        if client:
            await client.close()

    async def fetch(self) -> None:  # noqa: B027
        """Fetches what the server needs in order to start. This may take far longer than a start."""

    async def identify(self, host: Hardware) -> Hardware:
        """Returns the hardware class of what this launcher measures.

        It starts the server, as only a running Triton tells its version.
        """
        try:
            await self.start(())
            assert self.client is not None
            return self._with_versions(host, (await self.client.metadata())["version"])
        finally:
            await self.stop()

    async def load(self, models: Sequence[ModelSetup]) -> dict[str, ModelConfig]:
        assert self.client is not None
        members = {step for model in models for step in model_config.steps(model_config.parse(model.config))}
        for model in models:
            if model.name not in members:  # Loading an ensemble loads its members, side by side.
                await self.client.load(model.name)
        return await self._read_back(models)

    async def hand_over(self) -> None:  # noqa: B027
        """Hands the server over to perf_analyzer.

        It is called once the variant has been checked, before perf_analyzer runs.
        """

    def perf_analyzer(self) -> Program:
        # Its CUDA shared memory is always on the first GPU that it sees, which must be the server's first too.
        environment = self._perf_analyzer.environment | self.gpu_environment()
        arguments = ("-i", self.server.protocol, "-u", self.endpoint)
        return replace(self._perf_analyzer, environment=environment, arguments=arguments)

    def gpu_environment(self) -> dict[str, str]:
        return {VISIBLE_GPUS: ",".join(gpu.uuid for gpu in self.local_gpus)} if self.local_gpus else {}

    async def counters(self, models: Iterable[str]) -> stages.Counters:
        return await stages.read_counters(self.client, models) if self.client else {}

    async def endpoint_readings(self) -> tuple[GpuReading, ...]:
        return ()

    def processes(self) -> Sequence[psutil.Process]:
        return ()

    def trouble(self) -> str:
        return ""

    async def has_died(self) -> bool:
        """Returns whether the server has died, after a failure. A server that is only frozen or hung has not died."""
        try:
            if self.client:
                await tasks.wait_for(self.client.metadata(), _ANSWER_S)
        except TritonError:
            return True
        except asyncio.TimeoutError:
            return False
        return process.DEAD_STUB in self.trouble()

    async def log(self) -> list[str]:
        return []

    async def unread_log(self) -> str:
        return ""

    def _with_versions(self, host: Hardware, triton: str) -> Hardware:
        return structs.replace(host, triton=triton, perf_analyzer=self._perf_analyzer.version)

    async def _read_back(self, models: Sequence[ModelSetup]) -> dict[str, ModelConfig]:
        """Returns the served config of each model, and of every member that they turn out to have."""
        assert self.client is not None
        served: dict[str, ModelConfig] = {}
        names = [model.name for model in models]
        for name in names:
            if not await self.client.is_ready(name):
                hint = "A member whose max_batch_size is below its ensemble's unloads the ensemble."
                raise failed(outcome.LOAD_REFUSED, f"Triton does not serve '{name}' after loading it.", hint)
            served[name] = await self.client.config(name)
            names += [step for step in model_config.steps(served[name]) if step not in names]
        return served
