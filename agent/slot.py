"""One measuring place on a host. It runs one trial at a time, and keeps the variant loaded for the next."""

import asyncio
import shutil
import time
from typing import NoReturn

import psutil
from msgspec.structs import replace

from tritune.agent import launchers, process, workload
from tritune.agent.failures import TrialFailed, diagnose, failed, telling_lines, within
from tritune.agent.launchers.base import Launcher, Site
from tritune.agent.neighbours import Neighbours
from tritune.agent.nvml import Nvml
from tritune.agent.served import Emit, Memory, Served
from tritune.agent.store import Store
from tritune.agent.telemetry import Telemetry
from tritune.agent.triton_client import TritonError
from tritune.common import model_config, outcome, tasks
from tritune.common.digest import digest
from tritune.common.errors import RunError
from tritune.common.hardware import Gpu
from tritune.common.model_config import CONFIG_FILE, ModelConfig
from tritune.common.outcome import Log, Outcome, Phase
from tritune.common.tree import is_plain_name
from tritune.common.trial import Trial

_WATCH_INTERVAL_S = 2.0


class Slot:
    def __init__(self, site: Site, nvml: Nvml, store: Store) -> None:
        self.site, self._nvml, self._store = site, nvml, store
        self.busy = asyncio.Lock()
        self._launcher: Launcher | None = None
        self._loaded = ""
        self._served: Served | None = None
        self._memory = Memory()

    def gpus(self, names: tuple[str, ...], count: int = 0) -> tuple[Gpu, ...]:
        """Those of the slot's GPUs that a sweep has asked for."""
        asked = {gpu for name in names for gpu in self._nvml.named(name)}
        return tuple(gpu for gpu in self.site.gpus if not names or gpu in asked)[: count or None]

    async def run(self, trial: Trial, emit: Emit) -> Outcome:
        """Failures are values: this raises only when it is cancelled."""
        started = time.monotonic()
        try:
            result = await tasks.race(self._run(trial, emit), self._watch())
        except (TrialFailed, TritonError, RunError, OSError) as error:
            result = Outcome(failure=await self._explain(error))
        except BaseException:
            await tasks.finish(self.unload())
            raise
        if trial.settings.send_triton_log and self._launcher:
            emit(Log("triton", await self._launcher.unread_log()))
        if result.failure and (result.failure.kind not in (outcome.BAD_LOAD, outcome.UNSTABLE) or not self._loaded):
            await self.unload()  # A server that has failed once may be hung, or hold a dead stub.
        return replace(result, seconds=time.monotonic() - started)

    async def unload(self) -> None:
        launcher, self._launcher, self._served, self._loaded = self._launcher, None, None, ""
        if launcher:
            await tasks.finish(launcher.stop())
        await tasks.finish(asyncio.to_thread(shutil.rmtree, self.site.folder, ignore_errors=True))

    async def release(self) -> None:
        await self.unload()
        self._memory = Memory()

    async def _run(self, trial: Trial, emit: Emit) -> Outcome:
        gpus = self.gpus(trial.server.gpus, trial.gpu_count)
        if len(gpus) < trial.gpu_count:
            raise failed(outcome.LOAD_REFUSED, f"The slot has {len(gpus)} GPUs, not {trial.gpu_count}.")
        identity = digest(trial.models, trial.inputs, trial.server, gpus)
        idle = Outcome()
        if self._served is None or trial.repeat or not trial.loads or identity != self._loaded:
            emit(Phase("loading"))
            launcher, neighbours = await self._start(trial, gpus)
            if not trial.loads:
                idle = await self._read_idle(launcher, trial, emit)
            self._served = Served(launcher, await self._load(launcher, trial), self._nvml, neighbours, self._memory)
            self._loaded = identity
        served = self._served
        placement = {
            name: model_config.placement(config, len(gpus))
            for name, config in served.configs.items()
            if not model_config.is_ensemble(config)
        }
        if not trial.loads:
            configs = {name: model_config.render(config) for name, config in served.configs.items()}
            return replace(idle, placement=placement, configs=configs)
        return replace(await served.measure(trial, outcome.uses_gpu(placement), emit), placement=placement)

    async def _start(self, trial: Trial, gpus: tuple[Gpu, ...]) -> tuple[Launcher, Neighbours]:
        launcher, served, server = self._launcher, self._served, self._located(trial).server
        self._served, self._loaded = None, ""
        same_models = trial.loads and served and set(served.configs) == {model.name for model in trial.models}
        if launcher and launcher.serves_many_variants and same_models and launcher.server == server:
            return launcher, Neighbours(self._nvml, ())
        await self.unload()
        await tasks.finish(asyncio.to_thread(self._lay_out, trial))
        launcher = self._launcher = await launchers.create(server, self.site, gpus)
        neighbours = await asyncio.to_thread(Neighbours, self._nvml, launcher.local_gpus)
        await launcher.fetch()
        seconds = trial.settings.start_timeout_s
        await within(seconds, launcher.start(trial.models), outcome.STARTING_TRITON, "client_max_retries")
        return launcher, neighbours

    def _located(self, trial: Trial) -> Trial:
        flags = workload.locate(trial.server.client_flags, self.site.inputs)
        return replace(trial, server=replace(trial.server, client_flags=flags))

    def _lay_out(self, trial: Trial) -> None:
        """Configs go on disk, not in the load call: an ensemble silently reverts a member's override."""
        self.site.repository.mkdir(parents=True)
        if trial.inputs:
            self._store.lay_out(trial.inputs, self.site.inputs)
        for model in trial.models:
            if not is_plain_name(model.name):
                raise failed(outcome.LOAD_REFUSED, f"The model name '{model.name}' would leave its folder.")
            if model.tree:
                folder = self.site.repository / model.name
                self._store.lay_out(model.tree, folder)
                if model.config:
                    (folder / CONFIG_FILE).unlink(missing_ok=True)
                    (folder / CONFIG_FILE).write_text(model.config, encoding="utf-8")

    async def _load(self, launcher: Launcher, trial: Trial) -> dict[str, ModelConfig]:
        seconds = trial.settings.load_timeout_s
        try:
            return await within(seconds, launcher.load(trial.models), outcome.LOADING, "model_load_timeout")
        except TritonError as error:
            # Many refusals say only "failed to poll from model repository". The reason is in the log.
            message = f"Triton refused to load the model: {error}"
            raise diagnose(outcome.LOAD_REFUSED, message, await launcher.log()) from None

    async def _read_idle(self, launcher: Launcher, trial: Trial, emit: Emit) -> Outcome:
        telemetry = Telemetry(self._nvml, launcher, emit)
        started = time.monotonic()
        await telemetry.sample()
        if launcher.local_gpus:
            await telemetry.during(asyncio.sleep(trial.settings.idle_s), trial.settings.sample_interval_s)
        idle = telemetry.summary([(started, time.monotonic())], at_rest=True)
        return Outcome(gpus=idle.gpus or await launcher.endpoint_readings(), host=idle.host)

    async def _watch(self) -> NoReturn:
        """Ends the trial when a process dies or is frozen, which would otherwise cost a whole deadline."""
        before = ""
        while True:
            clients = set(self.site.clients)
            await asyncio.sleep(_WATCH_INTERVAL_S)
            # Seen twice, as a stub that Triton has finished with is a zombie for a moment.
            if (trouble := self._trouble(lasting_clients=clients & self.site.clients)) and trouble == before:
                raise failed(outcome.CRASHED, f"The trial was cut short: {trouble}.")
            before = trouble

    def _trouble(self, lasting_clients: set[int]) -> str:
        if self._launcher is None:
            return ""
        watched: list[psutil.Process] = [child for pid in lasting_clients for child in process.descendants(pid)]
        return self._launcher.trouble() or process.ailment(watched)

    async def _explain(self, error: Exception) -> outcome.Failure:
        if not isinstance(error, TrialFailed):
            kind = outcome.CRASHED if isinstance(error, TritonError) else outcome.HOST
            error = diagnose(kind, str(error), [])
        failure = error.failure
        is_checked = bool(self._served and self._served.is_checked)
        if self._launcher:
            if lost := [gpu.uuid for gpu in self._launcher.local_gpus if self._nvml.is_lost(gpu.uuid)]:
                return outcome.Failure(outcome.HOST, f"The driver has lost {lost[0]}.", hint="Reset that GPU.")
            if failure.kind in (outcome.TIMEOUT, outcome.CRASHED):
                # Once the model has worked, the log's last lines are only those of its start.
                lines = telling_lines(await self._launcher.log(), or_last=not is_checked)
                failure = replace(failure, log=(*failure.log, *lines)[-12:])
            if failure.kind == outcome.CRASHED and self._served:
                failure = replace(failure, server_died=failure.server_died or await self._launcher.has_died())
            is_answer = failure.kind in (outcome.MODEL_ERROR, outcome.OUT_OF_MEMORY)
            if is_answer and self._served and await self._served.has_stopped_working():
                hint = "The model had worked, and now fails even a lone request. Look for a resource that runs out."
                failure = replace(failure, stays_broken=True, hint=hint)
        # Until one inference has been checked, nothing that went wrong can be the load's doing.
        return replace(failure, whole_variant=(failure.whole_variant or not is_checked) and not failure.worth_retrying)
