"""One measuring place on a host. It runs one trial at a time, and keeps the variant loaded for the next."""

import asyncio
import contextlib
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn

import psutil
from msgspec.structs import replace

from tritune.agent import launchers, process, workload
from tritune.agent.failures import TrialFailed, diagnose, failed, telling_lines, within
from tritune.agent.launchers.base import Launcher, Site
from tritune.agent.measure import Habits, Measured, Measurer
from tritune.agent.nvml import Nvml
from tritune.agent.probe import Probe
from tritune.agent.store import Store
from tritune.agent.telemetry import Telemetry
from tritune.agent.triton_client import TritonError
from tritune.common import model_config, outcome, tasks
from tritune.common.digest import digest
from tritune.common.errors import RunError
from tritune.common.hardware import Gpu
from tritune.common.model_config import CONFIG_FILE, ModelConfig
from tritune.common.outcome import Event, Evidence, Log, Outcome, Phase
from tritune.common.tree import is_plain_name
from tritune.common.trial import Load, Trial

Emit = Callable[[Event], None]
_WATCH_INTERVAL_S = 2.0
_SLOW_FIRST_S = 0.1


class Slot:
    def __init__(self, site: Site, nvml: Nvml, store: Store) -> None:
        self.site, self._nvml, self._store = site, nvml, store
        self.busy = asyncio.Lock()
        self._launcher: Launcher | None = None
        self._loaded = ""
        self._served: dict[str, ModelConfig] = {}
        self._first_looks: dict[str, tuple[float, float]] = {}
        self._habits: dict[str, Habits] = defaultdict(Habits)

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
        launcher, self._launcher, self._loaded = self._launcher, None, ""
        if launcher:
            await tasks.finish(launcher.stop())
        shutil.rmtree(self.site.folder, ignore_errors=True)

    async def release(self) -> None:
        await self.unload()
        self._habits.clear()

    async def _run(self, trial: Trial, emit: Emit) -> Outcome:
        gpus = self.gpus(trial.server.gpus, trial.gpu_count)
        if len(gpus) < trial.gpu_count:
            raise failed(outcome.LOAD_REFUSED, f"The slot has {len(gpus)} GPUs, not {trial.gpu_count}.")
        identity = digest(trial.models, trial.inputs, trial.server, gpus)
        fresh = trial.repeat or not trial.loads or identity != self._loaded
        idle = Outcome()
        if fresh:
            emit(Phase("loading"))
            self._first_looks.clear()
            launcher = await self._start(trial, gpus)
            if not trial.loads:
                idle = await self._read_idle(launcher, trial, emit)
            await self._load(launcher, trial)
            self._loaded = identity
        placement = {
            name: model_config.placement(config, len(gpus))
            for name, config in self._served.items()
            if not model_config.is_ensemble(config)
        }
        if not trial.loads:
            configs = {name: model_config.render(config) for name, config in self._served.items()}
            return replace(idle, placement=placement, configs=configs)
        return replace(await self._measure(trial, outcome.uses_gpu(placement), emit), placement=placement)

    async def _start(self, trial: Trial, gpus: tuple[Gpu, ...]) -> Launcher:
        launcher = self._launcher
        same_models = bool(trial.loads) and set(self._served) == {model.name for model in trial.models}
        if (
            launcher
            and launcher.serves_many_variants
            and same_models
            and launcher.server == self._located(trial).server
        ):
            self._loaded = ""
        else:
            await self.unload()
            self._lay_out(trial)
            launcher = self._launcher = await launchers.create(self._located(trial).server, self.site, gpus)
            seconds = trial.settings.start_timeout_s
            await launcher.fetch()
            await within(seconds, launcher.start(trial.models), "Starting Triton", "client_max_retries")
        return launcher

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

    async def _load(self, launcher: Launcher, trial: Trial) -> None:
        seconds = trial.settings.load_timeout_s
        try:
            self._served = await within(seconds, launcher.load(trial.models), "Loading", "model_load_timeout")
        except TritonError as error:
            # Many refusals say only "failed to poll from model repository". The reason is in the log.
            message = f"Triton refused to load the model: {error}"
            raise diagnose(outcome.LOAD_REFUSED, message, await launcher.log()) from None

    async def _read_idle(self, launcher: Launcher, trial: Trial, emit: Emit) -> Outcome:
        telemetry = self._telemetry(launcher, emit)
        started = time.monotonic()
        await telemetry.sample()
        if launcher.local_gpus:
            async with telemetry.sampling(trial.settings.sample_interval_s):
                await asyncio.sleep(trial.settings.idle_s)
        idle = telemetry.summary([(started, time.monotonic())], at_rest=True)
        return Outcome(gpus=idle.gpus or await launcher.endpoint_readings(), host=idle.host)

    async def _measure(self, trial: Trial, on_gpu: bool, emit: Emit) -> Outcome:
        launcher = self._launcher
        assert launcher is not None
        fresh = not self._first_looks
        gpus_count = on_gpu or trial.settings.always_watch_gpus
        measurers = [await self._measurer(launcher, trial, load, gpus_count, emit) for load in trial.loads]
        await launcher.hand_over()
        telemetry = self._telemetry(launcher, emit)

        async def among_the_others(measurer: Measurer) -> Measured:
            async with contextlib.AsyncExitStack() as others:
                for other in measurers:
                    if other is not measurer:
                        await others.enter_async_context(other.in_background())
                return await measurer.measure(fresh)

        limit = (trial.settings.perf_timeout_s, "perf_analyzer_timeout")
        async with telemetry.sampling(trial.settings.sample_interval_s):
            parts = [await within(limit[0], among_the_others(one), "Measuring", limit[1]) for one in measurers]
        windows = [part.window for part in parts]
        readings = telemetry.summary(windows)
        seconds = sum(end - start for start, end in windows)
        return Outcome(
            loads=tuple(part.result for part in parts),
            gpus=readings.gpus or parts[-1].gpus,
            host=readings.host,
            stages=parts[-1].stages,
            evidence=Evidence(tuple(part.command for part in parts), telemetry.traces(windows), seconds),
        )

    async def _measurer(self, launcher: Launcher, trial: Trial, load: Load, gpus_count: bool, emit: Emit) -> Measurer:
        if load.model not in self._served:
            raise failed(outcome.BAD_LOAD, f"The trial puts a load on '{load.model}', but does not serve it.")
        config = self._served[load.model]
        others = {other.model for other in trial.loads} - {load.model}
        configs = [served for name, served in self._served.items() if name not in others]
        capacity = workload.capacity_of(configs)
        data_file = self.site.folder / f"prompts-{trial.loads.index(load)}.json"
        load = workload.with_input_data(load, config, self.site.inputs, data_file)
        habits = self._habits[digest(load.model, [model.tree for model in trial.models])]
        look = digest(load.model, load.prompts)
        if look not in self._first_looks and launcher.client:
            emit(Phase("checking"))
            probe = await asyncio.to_thread(Probe, load, config, capacity.in_sequence)
            checks = workload.first_look(probe, launcher.client, capacity.instances)
            try:
                timings = await within(trial.settings.perf_timeout_s, checks, "One inference", "perf_analyzer_timeout")
            except TritonError as error:
                hint = "If the model rejects made-up input, give `input-data` under perf_analyzer_flags."
                log = [*str(error).splitlines()[1:], *await launcher.log()]
                raise diagnose(outcome.MODEL_ERROR, f"One inference failed: {error}", log, hint) from None
            self._first_looks[look] = timings
            habits.may_compile = timings[0] > 2 * timings[1] + _SLOW_FIRST_S
        first_s, lone_s = self._first_looks.get(look) or next(iter(self._first_looks.values()))
        metrics_url = "" if launcher.local_gpus or not gpus_count else launcher.metrics_url
        flags = workload.needed_flags(load, capacity)
        watched = gpus_count and bool(launcher.local_gpus or metrics_url)
        work = workload.Workload(load, flags, tuple(self._served), capacity, first_s, lone_s, watched, metrics_url)
        return Measurer(launcher, trial, work, habits, emit)

    def _telemetry(self, launcher: Launcher, emit: Emit) -> Telemetry:
        return Telemetry(self._nvml, [gpu.uuid for gpu in launcher.local_gpus], launcher.processes, emit)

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
        if self._launcher:
            if lost := [gpu.uuid for gpu in self._launcher.local_gpus if self._nvml.is_lost(gpu.uuid)]:
                return outcome.Failure(outcome.HOST, f"The driver has lost {lost[0]}.", hint="Reset that GPU.")
            if failure.kind in (outcome.TIMEOUT, outcome.CRASHED):
                failure = replace(failure, log=(*failure.log, *telling_lines(await self._launcher.log()))[-12:])
        # Until one inference has been checked, nothing that went wrong can be the load's doing.
        return replace(failure, whole_variant=not self._first_looks and not failure.worth_retrying)
