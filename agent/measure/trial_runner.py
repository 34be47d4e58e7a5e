"""Runs a slot's trials, one at a time."""

import asyncio
import time
from itertools import pairwise

from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, failed
from tritune.agent.host.gpu_meter import LONGEST_PERIOD_S
from tritune.agent.host.nvml import Nvml
from tritune.agent.host.slot import Slot
from tritune.agent.host.store import Store
from tritune.agent.measure import watchdog
from tritune.agent.measure.served import Emit, SlotCache
from tritune.agent.measure.starter import Starter
from tritune.agent.measure.triton import start
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.telemetry import Telemetry
from tritune.agent.servers.triton_client import TritonError
from tritune.common import outcome, tasks
from tritune.common.errors import RunError
from tritune.common.outcome import Log, Outcome, Phase
from tritune.common.trial import Purpose, Trial

# These leave the server as it was.
_HARMLESS = (outcome.BAD_LOAD, outcome.UNSTABLE, outcome.FELL_BEHIND, outcome.RATE_LIMITED, outcome.NO_QUALITY)


class _PhaseClock:
    """Passes a trial's events on, and times its phases."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._begun = emit, list[tuple[str, float]]()

    def __call__(self, event: outcome.Event) -> None:
        if isinstance(event, Phase):
            self._begun.append((event.name, time.monotonic()))
        self._emit(event)

    def seconds(self, phase: str) -> float:
        pairs = pairwise([*self._begun, ("", time.monotonic())])
        return sum(ended - began for (name, began), (_, ended) in pairs if name == phase)


class TrialRunner:
    def __init__(self, slot: Slot, nvml: Nvml, store: Store) -> None:
        self._slot, self._nvml = slot, nvml
        self._starter = Starter(slot, nvml, store)
        self.busy = asyncio.Lock()

    async def run(self, trial: Trial, emit: Emit) -> Outcome:
        """Runs a trial and returns its outcome.

        A failure is part of the outcome: this raises only when it is cancelled.
        """
        starter, started = self._starter, time.monotonic()
        emit = clock = _PhaseClock(emit)
        try:
            result = await tasks.race(self._run(trial, emit), watchdog.watch(self._slot, starter))
        except (TrialFailed, TritonError, RunError, OSError) as error:
            result = Outcome(failure=await watchdog.explain(error, starter, self._nvml))
        except BaseException:
            await tasks.finish(self.stop_server())
            raise
        if failure := result.failure:  # The slot's copy of the repository means nothing to the user.
            message, *lines = (
                line.replace(f"{self._slot.repository}/", "") for line in (failure.message, *failure.log)
            )
            result = replace(result, failure=replace(failure, message=message, log=tuple(lines)))
        if trial.settings.send_triton_log and starter.launcher:
            emit(Log("triton", await starter.launcher.unread_log()))
        if not self._is_still_of_use(result.failure):
            await self.stop_server()
            result = replace(result, ended_server=True)
        start_s = clock.seconds("loading") if result.failure else result.load_s
        warm_up_s = clock.seconds("checking") + clock.seconds("warming up")
        return replace(result, seconds=time.monotonic() - started, load_s=start_s, warm_up_s=warm_up_s)

    async def stop_server(self) -> None:
        await self._starter.stop()

    async def release(self) -> None:
        """Stops the server, and forgets what the slot has learnt about the sweep's models."""
        await self.stop_server()
        self._starter.cache = SlotCache()

    def _is_still_of_use(self, failure: outcome.Failure | None) -> bool:
        """Returns whether the server can serve the next trial. One that has failed may be hung, or hold a dead stub."""
        if (served := self._starter.served) is None or served.is_buried:
            return False
        if failure is None or failure.kind in _HARMLESS:
            return True
        return served.outlives_errors and failure.kind == outcome.MODEL_ERROR and not failure.is_crash

    async def _run(self, trial: Trial, emit: Emit) -> Outcome:
        gpus = self._slot.chosen_gpus(self._nvml, trial.server, trial.gpu_count)
        if len(gpus) < trial.gpu_count:
            raise failed(outcome.LOAD_REFUSED, f"The slot has {len(gpus)} GPUs, not {trial.gpu_count}.")
        if gpus and not trial.server.is_remote:
            start.check_named_gpus(trial, gpus)
        idle, served = Outcome(), self._starter.serving(trial, gpus)
        started, start_s = time.monotonic(), 0.0
        if served is None or trial.fresh:
            emit(Phase("loading"))
            launcher = await self._starter.start_server(trial, gpus)
            if trial.purpose is Purpose.INSPECT:
                idle = await self._read_idle(launcher, trial, emit)
            served = await self._starter.start_models(launcher, trial, gpus)
            start_s = time.monotonic() - started - idle.seconds
        placement = served.placement
        if trial.purpose is Purpose.INSPECT:
            return replace(idle, placement=placement, configs=served.config_texts(), load_s=start_s)
        if trial.purpose is Purpose.CHECK:
            return replace(await served.collect_outputs(trial, emit), load_s=start_s)
        result = await served.measure(trial, emit)
        return replace(result, placement=placement, load_s=start_s)

    async def _read_idle(self, launcher: Launcher, trial: Trial, emit: Emit) -> Outcome:
        cache, started = self._starter.cache, time.monotonic()
        telemetry = Telemetry(self._nvml, cache.meters_of(self._nvml, launcher), launcher, emit)
        if launcher.local_gpus:  # Their figures may still show the last model's load.
            await asyncio.sleep(max(0.0, cache.loaded_until + 2 * LONGEST_PERIOD_S - time.monotonic()))
        await telemetry.sample()
        if launcher.local_gpus:
            await telemetry.during(asyncio.sleep(trial.settings.idle_s), trial.settings.sample_interval_s)
        idle = telemetry.summary([(cache.loaded_until, time.monotonic())])
        gpus = idle.gpus or await launcher.endpoint_readings()
        return Outcome(gpus=gpus, host=idle.host, seconds=time.monotonic() - started)
