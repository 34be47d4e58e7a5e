"""A variant that is loaded, and the points that are measured on it."""

import asyncio
import contextlib
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from tritune.agent.failures import diagnose, failed, within
from tritune.agent.host.gpu_meter import GpuMeter
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.nvml import Nvml
from tritune.agent.load import runs, tensors, workload
from tritune.agent.load.input_rows import InputRows
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.perf_driver import RequestFailed
from tritune.agent.load.schedule_driver import ScheduleDriver
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.workload import Workload
from tritune.agent.measure.check_requests import CheckRequests
from tritune.agent.measure.measurer import Measured, Measurer, log_keeper
from tritune.agent.measure.open_loop import OpenLoopMeasurer
from tritune.agent.measure.outputs import OutputCollector
from tritune.agent.measure.probe import Probe
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.telemetry import Telemetry, Window
from tritune.agent.servers.triton_client import TritonError
from tritune.common import outcome, tasks
from tritune.common.digest import digest
from tritune.common.metrics import AVERAGE_LATENCY, GPU_MEMORY, RAM
from tritune.common.model_config import ModelConfig, batch_limit
from tritune.common.outcome import Conditions, Event, Evidence, LoadResult, Outcome, Phase, Slice
from tritune.common.trial import Load, Trial, flag_values

Emit = Callable[[Event], None]
Result = TypeVar("Result")
_MOST_BACKGROUND_ERRORS = 4
_FLAT_OUT = 0.85  # Of a core.
_LONE_REQUEST_PATIENCE_S = 30.0


@dataclass
class SlotCache:
    """Holds what a slot keeps from one variant to the next."""

    traits: dict[str, ModelTraits] = field(default_factory=lambda: defaultdict(ModelTraits))
    rows: dict[str, InputRows] = field(default_factory=dict)
    meters: dict[str, GpuMeter] = field(default_factory=dict)
    loaded_until: float = -math.inf  # When its GPUs last had a load on them.

    def meters_of(self, nvml: Nvml, launcher: Launcher) -> list[GpuMeter]:
        return [self.meters.setdefault(gpu.uuid, GpuMeter(nvml, gpu.uuid)) for gpu in launcher.local_gpus]


@dataclass(frozen=True)
class _Entry:
    """Describes a model that takes requests, with its input data in place."""

    load: Load
    rows: InputRows | None
    probe: Probe


class Served:
    def __init__(
        self, launcher: Launcher, configs: dict[str, ModelConfig], nvml: Nvml, neighbours: Neighbours, cache: SlotCache
    ) -> None:
        self._launcher, self._nvml, self._neighbours, self._cache = launcher, nvml, neighbours, cache
        self.configs = configs
        self._loaded_at, self._id = time.monotonic(), uuid.uuid4().hex[:12]
        self._entries: dict[str, _Entry] = {}
        self._took_full_batch = self._has_had_load = False
        self.is_buried = False  # It has a queue that would take longer to work off than a new server takes to start.

    @property
    def has_worked(self) -> bool:
        """Returns whether at least one inference has worked."""
        return bool(self._entries)

    async def measure(self, trial: Trial, on_gpu: bool, emit: Emit) -> Outcome:
        launcher, fresh = self._launcher, not self._has_had_load
        gpus_count = on_gpu or trial.settings.always_watch_gpus
        entries = [await self._entry(trial, load, emit) for load in trial.loads]
        telemetry = Telemetry(self._nvml, self._cache.meters_of(self._nvml, launcher), launcher, emit, on_gpu)
        pairs = zip(trial.loads, entries, strict=True)
        works = [self._workload(trial, *pair, telemetry if gpus_count else None) for pair in pairs]
        self._has_had_load = True
        await launcher.hand_over()

        measuring = (self._open_loops if trial.loads[0].arrivals else self._closed_loops)(trial, works, fresh, emit)
        parts = await telemetry.during(measuring, trial.settings.sample_interval_s)
        self._cache.loaded_until = time.monotonic()
        windows = [run.windows.under_full_load for part in parts for run in part.runs]
        results = tuple(
            self._with_slices(part, load, telemetry) if trial.hold_s else part.result
            for part, load in zip(parts, trial.loads, strict=True)
        )
        results = tuple(
            replace(result, only_empty=entry.probe.is_answer_empty and not result.file_rows)
            for result, entry in zip(results, entries, strict=True)
        )
        conditions = await self._conditions(telemetry, windows, parts, gpus_count)
        if launcher.client and not self.is_buried:
            lone = [await self._time_lone(trial, *pair, fresh) for pair in zip(entries, works, strict=True)]
            conditions = replace(conditions, lone_ms=1000 * sum(lone))
        if trial.fill_batch and not (self._took_full_batch or self.is_buried):
            self._took_full_batch = all([await self._send_full_batches(trial, entry) for entry in entries])
        readings = telemetry.summary(windows)
        commands = tuple(filter(None, (part.runs[-1].command for part in parts)))
        return Outcome(
            loads=results,
            gpus=readings.gpus or parts[-1].runs[-1].gpus,
            host=readings.host,
            stages=runs.stages_of(parts[-1].runs),
            evidence=Evidence(commands, telemetry.traces(windows), sum(end - start for start, end in windows)),
            conditions=conditions,
            took_full_batch=self._took_full_batch,
        )

    async def _closed_loops(self, trial: Trial, works: list[Workload], fresh: bool, emit: Emit) -> list[Measured]:
        measurers = [Measurer(self._launcher, trial, work, self._traits(trial, work), emit) for work in works]
        return [await _in_time(trial, _among(one, measurers, fresh), holds=2) for one in measurers]

    async def _open_loops(self, trial: Trial, works: list[Workload], fresh: bool, emit: Emit) -> list[Measured]:
        launcher, drivers = self._launcher, []
        for work in works:
            traits = self._traits(trial, work)
            warming = Measurer(launcher, trial, work.as_closed_loop(), traits, emit).warm_up_for_open_loop(fresh)
            await _in_time(trial, warming, holds=3)
            drivers.append(ScheduleDriver(launcher, trial, work, traits, log_keeper(trial, emit)))
        measurer = OpenLoopMeasurer(drivers, trial, emit)
        parts = await _in_time(trial, measurer.measure(), holds=3)
        # Someone else's server cannot be started anew. There the next lone request waits for the queue to end.
        self.is_buried = measurer.left_a_queue and trial.server.launch_mode != "remote"
        return parts

    async def collect_outputs(self, trial: Trial, emit: Emit) -> Outcome:
        client, answers = self._launcher.client, []
        assert client is not None
        for load, wanted in zip(trial.loads, trial.outputs, strict=True):
            entry = await self._entry(trial, load, emit)
            emit(Phase("checking outputs"))
            requests = CheckRequests(
                entry.load, self.configs[load.model], entry.rows, entry.probe.request, wanted.may_vary
            )
            others = {other.model for other in trial.loads} - {load.model}
            batching = [name for name, one in self.configs.items() if batch_limit(one) > 1 and name not in others]
            collector = OutputCollector(client, entry.load, requests, self._capacity(trial, load).in_sequence, batching)
            answers.append(await self._ask(trial, collector.collect(wanted)))
        return Outcome(answers=tuple(answers))

    async def has_stopped_working(self) -> bool:
        """Returns whether a lone request fails too after a load has failed, so that the load alone is not to blame."""
        if (client := self._launcher.client) is None:
            return False
        for entry in self._entries.values():
            try:
                seconds = max(_LONE_REQUEST_PATIENCE_S, 10 * entry.probe.first_s)
                if not await tasks.wait_for(entry.probe.still_works(client), seconds):
                    return True
            except asyncio.TimeoutError:
                return True
        return False

    async def _entry(self, trial: Trial, load: Load, emit: Emit) -> _Entry:
        if load.model not in self.configs:
            raise failed(outcome.BAD_LOAD, f"The trial puts a load on '{load.model}', but does not serve it.")
        look = digest(load.model, load.flags, load.prompts)
        if look not in self._entries:
            emit(Phase("checking"))
            entry = await tasks.finish(asyncio.to_thread(self._prepare, trial, load, look))
            if client := self._launcher.client:
                first_look = entry.probe.take_first_look(client, self._capacity(trial, load).instances)
                await self._ask(trial, first_look, _hint_for_rejected_input(entry.load))
            else:  # The server has been handed over to perf_analyzer, so an earlier look must do.
                earlier = next(iter(self._entries.values())).probe
                entry.probe.first_s, entry.probe.lone_s = earlier.first_s, earlier.lone_s
            self._entries[look] = entry
        return self._entries[look]

    def _prepare(self, trial: Trial, load: Load, look: str) -> _Entry:
        """Prepares a model's input data and probe. It reads and writes files, which may be large."""
        slot, config = self._launcher.slot, self.configs[load.model]
        in_sequence = self._capacity(trial, load).in_sequence
        located = workload.with_input_data(load, config, slot.inputs, slot.folder / f"prompts-{look}.json")
        sources = [Path(one) for one in flag_values(located.flags, "input-data") if one not in tensors.MADE_UP]
        rows = None
        if sources and not sources[0].is_dir():
            key = digest(trial.inputs, look, in_sequence, config.SerializeToString() if load.prompts else "")
            rows = self._cache.rows[key] = self._cache.rows.get(key) or InputRows(sources, in_sequence)
        probe = Probe(located, config, rows, in_sequence)
        return _Entry(located, rows, probe)

    def _capacity(self, trial: Trial, load: Load) -> Capacity:
        others = {other.model for other in trial.loads} - {load.model}
        configs = [served for name, served in self.configs.items() if name not in others]
        return workload.capacity_of(configs, len(self._launcher.local_gpus))

    def _traits(self, trial: Trial, work: Workload) -> ModelTraits:
        return self._cache.traits[digest(work.load.model, [model.tree for model in trial.models])]

    def _workload(self, trial: Trial, asked: Load, entry: _Entry, telemetry: Telemetry | None) -> Workload:
        """Has `telemetry` only where the GPUs' readings will be reported."""
        flags = workload.without_pacing(entry.load.flags) if asked.arrivals else entry.load.flags
        launcher, load = self._launcher, replace(asked, flags=flags)
        capacity = self._capacity(trial, load)
        metrics_url = "" if launcher.local_gpus or not telemetry else launcher.metrics_url
        return Workload(
            load=load,
            flags=workload.needed_flags(load, capacity),
            configs=self.configs,
            capacity=capacity,
            rows=entry.rows if entry.rows and entry.rows.count > 1 else None,
            sample_file=launcher.slot.folder / f"sample-{trial.loads.index(asked)}.json",
            first_s=entry.probe.first_s,
            lone_s=entry.probe.lone_s,
            request=entry.probe.request,
            probe_row=entry.probe.row,
            values=entry.probe.values,
            gpu_lag_s=telemetry.least_load_s if telemetry else lambda: 0.0,
            metrics_url=metrics_url,
            cycle_s=workload.cycle_seconds(load.flags),
            has_empty_tensors=bool(entry.rows and entry.rows.has_empty_tensors),
            may_go_unanswered=entry.probe.may_go_unanswered,
        )

    async def _ask(self, trial: Trial, requests: Awaitable[Result], hint: str = "") -> Result:
        try:
            return await within(trial.settings.perf_timeout_s, requests, "One inference", "perf_analyzer_timeout")
        except TritonError as error:
            log = [*str(error).splitlines()[1:], *await self._launcher.log()]
            message = f"One inference failed: {error}"
            raise diagnose(outcome.MODEL_ERROR, message, log, hint) from None

    async def _time_lone(self, trial: Trial, entry: _Entry, work: Workload, fresh: bool) -> float:
        """Controls and repeats are compared closely, so they get several lone requests whatever the first took."""
        assert self._launcher.client is not None
        traits = self._traits(trial, work)
        usual_s = min(entry.probe.lone_s, traits.lone_s) if fresh else entry.probe.lone_s
        timing = entry.probe.time_lone_request(self._launcher.client, 0.0 if trial.rough or trial.repeat else usual_s)
        seconds = await self._ask(trial, timing)
        traits.lone_s = min(seconds, traits.lone_s or seconds)
        return seconds

    async def _send_full_batches(self, trial: Trial, entry: _Entry) -> bool:
        if self._launcher.client is None:
            return False
        instances = self._capacity(trial, entry.load).instances
        sending = entry.probe.send_full_batches(self._launcher.client, instances)
        try:
            return await within(trial.settings.perf_timeout_s, sending, "A full batch", "perf_analyzer_timeout")
        except TritonError as error:
            size = self.configs[entry.load.model].max_batch_size
            log = [f"error: {error}", *await self._launcher.log()]
            found = diagnose(outcome.CRASHED, f"The model failed on a full batch of {size}.", log)
            hint = "A burst of requests would fill such a batch. Lower max_batch_size."
            found.failure = replace(found.failure, hint=hint, whole_variant=not found.failure.worth_retrying)
            raise found from None

    def _with_slices(self, part: Measured, load: Load, telemetry: Telemetry) -> LoadResult:
        slices = []
        for one in (one for run in part.runs if run.timeline for one in runs.slices_of(run.timeline, load)):
            readings, latencies = telemetry.summary([(one.began, one.ended)]), one.latencies_ms
            slices.append(
                Slice(
                    age_s=one.ended - self._loaded_at,
                    seconds=one.seconds,
                    requests=one.requests,
                    mean_ms=float(latencies.mean()),
                    median_ms=float(np.median(latencies)),
                    ram_mb=readings.host.get(RAM, 0.0),
                    gpu_memory_mb=sum(gpu.metrics.get(GPU_MEMORY, 0.0) for gpu in readings.gpus),
                )
            )
        return replace(part.result, slices=tuple(slices))

    async def _conditions(
        self, telemetry: Telemetry, windows: Sequence[Window], parts: Sequence[Measured], gpus_count: bool
    ) -> Conditions:
        cores = telemetry.cores(windows)
        in_flight = sum(
            part.result.requests / part.result.seconds * part.result.metrics.get(AVERAGE_LATENCY, 0.0) / 1000
            for part in parts
        )
        # Our own client is one thread for all its requests, so it is short of a core when it uses the whole of one.
        is_flat_out = any(run.own_client_busy > _FLAT_OUT for part in parts for run in part.runs)
        neighbours = await asyncio.to_thread(self._neighbours.find, self._launcher.processes()) if gpus_count else ()
        return Conditions(
            other_cores=cores.other_cores,
            starved=cores.starved,
            client_starved=1.0 if is_flat_out else min(1.0, cores.clients_waiting / max(1.0, in_flight)),
            throttled=telemetry.throttling(windows) if gpus_count else (),
            gpu_neighbours=neighbours,
            server_id=self._id,
            stolen=cores.stolen,
        )


async def _in_time(trial: Trial, measuring: Awaitable[Result], holds: int) -> Result:
    """Allows the time of one point, and that many times the trial's hold. An open loop may take a run again."""
    seconds = trial.settings.perf_timeout_s + holds * trial.hold_s
    return await within(seconds, measuring, "Measuring", "perf_analyzer_timeout")


def _hint_for_rejected_input(load: Load) -> str:
    if load.prompts or tensors.is_made_up(load.flags):
        return "If the model rejects made-up input, give `input-data` under perf_analyzer_flags."
    return "The model rejected each row of input-data that was tried. Check the rows against its message."


async def _among(measurer: Measurer, measurers: Sequence[Measurer], fresh: bool) -> Measured:
    """Measures one model while the loads of the others run."""
    others = {other.model: other for other in measurers if other is not measurer}
    for tries_left in reversed(range(_MOST_BACKGROUND_ERRORS + 1)):
        try:
            async with contextlib.AsyncExitStack() as running:
                for other in others.values():
                    await running.enter_async_context(other.in_background())
                measured = await measurer.measure(fresh)
            break
        except RequestFailed as error:
            if not tries_left:
                raise
            others[error.model].driver.errors.note_failure(error)
    return measured
