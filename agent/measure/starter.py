"""Gets a trial's variant served on a slot, and keeps it running for the next trial."""

import asyncio
import shutil
from collections.abc import Sequence

from msgspec.structs import replace

from tritune.agent.failures import within
from tritune.agent.host import layout
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.nvml import Nvml
from tritune.agent.host.slot import Slot
from tritune.agent.host.store import Store
from tritune.agent.load import input_files
from tritune.agent.measure.served import Served, SlotCache
from tritune.agent.measure.served_engine import ServedEngine
from tritune.agent.measure.triton import start
from tritune.agent.measure.triton.served_models import ServedModels
from tritune.agent.servers import launchers, progress
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import outcome, tasks
from tritune.common.digest import digest
from tritune.common.hardware import Gpu
from tritune.common.trial import Purpose, Trial


class Starter:
    def __init__(self, slot: Slot, nvml: Nvml, store: Store) -> None:
        self._slot, self._nvml, self._store = slot, nvml, store
        self.launcher: Launcher | None = None
        self.served: Served | None = None
        self.cache = SlotCache()
        self._identity = ""  # Of what is served.
        self._neighbours = Neighbours(nvml, ())

    def serving(self, trial: Trial, gpus: Sequence[Gpu]) -> Served | None:
        """Returns the running variant, if it is the one that the trial wants."""
        # In the c_api mode the server ends once perf_analyzer takes over, and outputs need a new one.
        is_handed_over = isinstance(self.launcher, TritonLauncher) and self.launcher.client is None
        return (
            self.served
            if not (trial.purpose is Purpose.CHECK and is_handed_over) and _identity(trial, gpus) == self._identity
            else None
        )

    async def start_server(self, trial: Trial, gpus: tuple[Gpu, ...]) -> Launcher:
        launcher, served = self.launcher, self.served
        server = replace(trial.server, client_flags=input_files.locate(trial.server.client_flags, self._slot.inputs))
        self.served, self._identity = None, ""
        same_models = served and set(served.config_texts()) == {model.name for model in trial.models}
        may_keep = same_models and trial.purpose is not Purpose.INSPECT  # That reads the server without its models.
        if launcher and launcher.serves_many_variants and may_keep and launcher.server == server:
            return launcher
        await self.stop()
        await tasks.finish(asyncio.to_thread(layout.lay_out, trial, self._slot, self._store))
        launcher = self.launcher = await launchers.create(server, self._slot, gpus)
        self._neighbours = await asyncio.to_thread(Neighbours, self._nvml, launcher.local_gpus)
        await launcher.fetch()
        seconds = trial.settings.start_timeout_s
        await within(
            seconds, launcher.start(trial.models), "Starting Triton", "client_max_retries", outcome.Cause.SLOW_SERVER
        )
        return launcher

    async def start_models(self, launcher: Launcher, trial: Trial, gpus: Sequence[Gpu]) -> Served:
        if isinstance(launcher, TritonLauncher):
            self.served = await self._start_in_triton(launcher, trial, len(gpus))
        else:
            assert isinstance(launcher, OpenAiLauncher)
            self.served = await self._wait_for_engine(launcher, trial)
        self._identity = _identity(trial, gpus)
        return self.served

    async def _wait_for_engine(self, launcher: OpenAiLauncher, trial: Trial) -> Served:
        name, seconds = trial.models[0].name, trial.settings.load_timeout_s
        api = await progress.while_it_advances(seconds, launcher.connect(name), launcher)
        served = ServedEngine(launcher, api, self._nvml, self._neighbours, self.cache)
        served.placement = {name: f"{len(launcher.local_gpus)}:GPU"} if launcher.local_gpus else {}
        return served

    async def _start_in_triton(self, launcher: TritonLauncher, trial: Trial, gpu_count: int) -> Served:
        configs = await start.start_models(launcher, trial)
        served = ServedModels(launcher, configs, self._nvml, self._neighbours, self.cache)
        served.placement = start.placements(configs, gpu_count)
        return served

    async def stop(self) -> None:
        launcher, self.launcher, self.served, self._identity = self.launcher, None, None, ""
        if launcher:
            await tasks.finish(launcher.stop())
        await tasks.finish(asyncio.to_thread(shutil.rmtree, self._slot.folder, ignore_errors=True))


def _identity(trial: Trial, gpus: Sequence[Gpu]) -> str:
    return digest(trial.models, trial.beside, trial.inputs, trial.server, gpus)
