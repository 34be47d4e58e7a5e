"""The interface that a slot needs from a Triton, whichever way it was started."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

from msgspec import structs

from tritune.agent.failures import failed
from tritune.agent.host import process, toolchain
from tritune.agent.host.slot import Slot
from tritune.agent.host.toolchain import Program
from tritune.agent.servers import stages
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.triton_client import TritonClient, TritonError
from tritune.common import model_config, outcome, tasks
from tritune.common.hardware import Gpu, Hardware
from tritune.common.model_config import ModelConfig
from tritune.common.trial import ModelSetup, Server

_ANSWER_S = 1.0


class TritonLauncher(Launcher):
    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        super().__init__(server, slot, gpus)
        self.client: TritonClient | None = None  # Connected by `start`.
        self.metrics_url = ""
        self._perf_analyzer = toolchain.perf_analyzer(server.perf_analyzer_path)

    async def stop(self) -> None:
        client, self.client = self.client, None
        if client:
            await client.close()

    async def identify(self, host: Hardware) -> Hardware:
        """Starts the server, as only a running Triton tells its version."""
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

    async def hand_over(self) -> None:
        """Hands the server over to perf_analyzer.

        It is called once the variant has been checked, before perf_analyzer runs.
        """

    def perf_analyzer(self) -> Program:
        # Its CUDA shared memory is always on the first GPU that it sees, which must be the server's first too.
        environment = self._perf_analyzer.environment | self.gpu_environment()
        arguments = ("-i", self.server.protocol, "-u", self.endpoint)
        return replace(self._perf_analyzer, environment=environment, arguments=arguments)

    async def counters(self, models: Iterable[str]) -> stages.Counters:
        return await stages.read_counters(self.client, models) if self.client else {}

    async def has_died(self) -> bool:
        try:
            if self.client:
                await tasks.wait_for(self.client.metadata(), _ANSWER_S)
        except TritonError:
            return True
        except asyncio.TimeoutError:
            return False
        return process.DEAD_STUB in self.trouble()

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
