"""Gets a trial's variant served on a slot, and keeps it loaded for the next trial."""

import asyncio
import shutil
from collections.abc import Sequence

from msgspec.structs import replace

from tritune.agent.failures import diagnose, failed, within
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.nvml import Nvml
from tritune.agent.host.slot import Slot
from tritune.agent.host.store import Store
from tritune.agent.load import workload
from tritune.agent.measure.served import Served, SlotCache
from tritune.agent.servers import launchers
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.triton_client import TritonError
from tritune.common import outcome, tasks
from tritune.common.digest import digest
from tritune.common.hardware import Gpu
from tritune.common.model_config import CONFIG_FILE
from tritune.common.tree import is_plain_name
from tritune.common.trial import Trial


class Loader:
    def __init__(self, slot: Slot, nvml: Nvml, store: Store) -> None:
        self._slot, self._nvml, self._store = slot, nvml, store
        self.launcher: Launcher | None = None
        self.served: Served | None = None
        self.cache = SlotCache()
        self._identity = ""  # Of what is served.
        self._neighbours = Neighbours(nvml, ())

    def serving(self, trial: Trial, gpus: Sequence[Gpu]) -> Served | None:
        """Returns the loaded variant, if it is the one that the trial wants."""
        # In the c_api mode the server ends once perf_analyzer takes over, and outputs need a new one.
        can_answer = not trial.outputs or (self.launcher and self.launcher.client)
        return self.served if can_answer and _identity(trial, gpus) == self._identity else None

    async def start_server(self, trial: Trial, gpus: tuple[Gpu, ...]) -> Launcher:
        launcher, served = self.launcher, self.served
        server = replace(trial.server, client_flags=workload.locate(trial.server.client_flags, self._slot.inputs))
        self.served, self._identity = None, ""
        same_models = trial.loads and served and set(served.configs) == {model.name for model in trial.models}
        if launcher and launcher.serves_many_variants and same_models and launcher.server == server:
            return launcher
        await self.unload()
        await tasks.finish(asyncio.to_thread(self._lay_out, trial))
        launcher = self.launcher = await launchers.create(server, self._slot, gpus)
        self._neighbours = await asyncio.to_thread(Neighbours, self._nvml, launcher.local_gpus)
        await launcher.fetch()
        seconds = trial.settings.start_timeout_s
        await within(seconds, launcher.start(trial.models), outcome.STARTING_TRITON, "client_max_retries")
        return launcher

    async def load_models(self, launcher: Launcher, trial: Trial, gpus: Sequence[Gpu]) -> Served:
        seconds = trial.settings.load_timeout_s
        try:
            configs = await within(seconds, launcher.load(trial.models), outcome.LOADING, "model_load_timeout")
        except TritonError as error:
            # Many refusals say only "failed to poll from model repository". The reason is in the log.
            message = f"Triton refused to load the model: {error}"
            raise diagnose(outcome.LOAD_REFUSED, message, await launcher.log()) from None
        self.served = Served(launcher, configs, self._nvml, self._neighbours, self.cache)
        self._identity = _identity(trial, gpus)
        return self.served

    async def unload(self) -> None:
        launcher, self.launcher, self.served, self._identity = self.launcher, None, None, ""
        if launcher:
            await tasks.finish(launcher.stop())
        await tasks.finish(asyncio.to_thread(shutil.rmtree, self._slot.folder, ignore_errors=True))

    def _lay_out(self, trial: Trial) -> None:
        """Puts the trial's input files and model repository on disk.

        Configs go on disk, not in the load call, because an ensemble silently reverts a member's override.
        """
        self._slot.repository.mkdir(parents=True)
        if trial.inputs:
            self._store.lay_out(trial.inputs, self._slot.inputs)
        for model in trial.models:
            if not is_plain_name(model.name):
                raise failed(outcome.LOAD_REFUSED, f"The model name '{model.name}' would leave its folder.")
            if model.tree:
                folder = self._slot.repository / model.name
                self._store.lay_out(model.tree, folder)
                if model.config:
                    (folder / CONFIG_FILE).unlink(missing_ok=True)
                    (folder / CONFIG_FILE).write_text(model.config, encoding="utf-8")


def _identity(trial: Trial, gpus: Sequence[Gpu]) -> str:
    return digest(trial.models, trial.inputs, trial.server, gpus)
