"""A Triton that someone else runs. Variants are loaded as overrides, and the server ends as it began."""

import asyncio
import logging
from collections.abc import Sequence

from tritune.agent.failures import failed
from tritune.agent.host.slot import Slot
from tritune.agent.servers import metrics_endpoint
from tritune.agent.servers.remote_journal import Journal
from tritune.agent.servers.triton_client import TritonClient, TritonError
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import completion, model_config, outcome, tasks
from tritune.common.errors import RunError, suggest
from tritune.common.hardware import Gpu, Hardware
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import GpuReading
from tritune.common.trial import ModelSetup, Server

_log = logging.getLogger(__name__)
_RESTORE_TIMEOUT_S = 300
_ANSWER_TIMEOUT_S = 10


class RemoteLauncher(TritonLauncher):
    serves_many_variants = True

    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        super().__init__(server, slot, ())
        self.endpoint, self.metrics_url = server.endpoint, server.metrics_url
        self._journal = Journal(server.endpoint)

    async def start(self, models: Sequence[ModelSetup]) -> None:
        self._journal.acquire()
        client = TritonClient(self.endpoint, self.server.protocol, self.server.client_flags)
        try:
            await tasks.wait_for(client.metadata(), _ANSWER_TIMEOUT_S)
        except (TritonError, asyncio.TimeoutError) as error:
            await client.close()
            raise RunError(
                f"No Triton answers at {self.endpoint} over {self.server.protocol}: {str(error)[:200] or 'timed out'}. "
                f"Check --triton-{self.server.protocol}-endpoint, --client-protocol and the ssl flags."
            ) from None
        self.client = client
        if self._journal.originals:
            self.notes.append(f"An earlier run left {self.endpoint} changed. It has been restored.")
            await self._restore(client)
        if not await self.endpoint_readings():
            self.metrics_url = ""

    async def identify(self, host: Hardware) -> Hardware:
        readings = await self.endpoint_readings()
        totals = {reading.uuid: reading.metrics.get("gpu_total_memory", 0) for reading in readings}
        gpus = tuple(Gpu(uuid, "remote GPU", round(total)) for uuid, total in totals.items())
        return await super().identify(Hardware(gpus, f"remote server {self.endpoint}"))

    async def load(self, models: Sequence[ModelSetup]) -> dict[str, ModelConfig]:
        client = self.client
        assert client is not None
        ready = await client.ready_models()
        for model in models:
            if model.name not in ready:
                raise failed(
                    outcome.UNKNOWN_MODEL,
                    f"{self.endpoint} has no model '{model.name}'.",
                    suggest(model.name, ready),
                )
        # Callers first: loading an ensemble can revert its members.
        for model in reversed(models):
            wanted = model_config.parse(model.config) if model.config else None
            if not await client.is_ready(model.name):
                await self._change(client, model.name, None)
            if wanted is not None and wanted != completion.as_written(await client.config(model.name), wanted):
                await self._change(client, model.name, wanted)
        return await self._read_back(models)

    async def stop(self) -> None:
        try:
            if self.client and self._journal.originals:
                await tasks.wait_for(self._restore(self.client), _RESTORE_TIMEOUT_S)
        except (TritonError, asyncio.TimeoutError) as error:
            _log.warning("Could not restore %s (%s). The next run will.", self.endpoint, error)
        finally:
            self._journal.release()
            await super().stop()

    async def endpoint_readings(self) -> tuple[GpuReading, ...]:
        return await asyncio.to_thread(metrics_endpoint.read, self.server.metrics_url)

    async def _change(self, client: TritonClient, name: str, config: ModelConfig | None) -> None:
        refusal = "Start it with --model-control-mode=explicit, or measure it as it is with --reload-model-disable."
        if self.server.keep_loaded:
            raise failed(outcome.LOAD_REFUSED, f"'{name}' is not loaded, and reload_model_disable is set.", "Load it.")
        first_change = not self._journal.originals
        if first_change:
            ready = await client.ready_models()
            self._journal.begin({model: await client.config(model) if up else None for model, up in ready.items()})
        self._journal.touch(name)
        try:
            await client.load(name, config)
        except TritonError as error:
            if "not allowed" not in str(error) and "restricted" not in str(error):
                raise
            if first_change:
                self._journal.clear()
            raise failed(outcome.NO_CONTROL, f"{self.endpoint} does not allow model control.", refusal) from None

    async def _restore(self, client: TritonClient) -> None:
        originals, touched = self._journal.originals, self._journal.touched
        members = {step for name in touched if await client.is_ready(name) for step in await _members(client, name)}
        # Only an unload makes Triton forget an override. Members that an ensemble brought in go too.
        for name in [*touched, *(member for member in members if originals.get(member) is None)]:
            await client.unload(name)
        serving = {name: config for name, config in originals.items() if config is not None}
        for name in serving:
            if name in touched or not await client.is_ready(name):
                await client.load(name)
        for name, config in serving.items():
            if await client.config(name) != config and (name in touched or name in members):
                await client.load(name, config)  # It was serving an override of its owner's.
        self._journal.clear()


async def _members(client: TritonClient, name: str) -> list[str]:
    steps = model_config.steps(await client.config(name))
    return [*steps, *[deeper for step in steps for deeper in await _members(client, step)]]
