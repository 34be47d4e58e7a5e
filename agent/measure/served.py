"""A variant that is being served, and what every reading on it tells of the host."""

import abc
import asyncio
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from tritune.agent.failures import within
from tritune.agent.host.gpu_meter import GpuMeter
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.nvml import Nvml
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.triton.input_rows import InputRows
from tritune.agent.measure import pooling
from tritune.agent.measure.reading import Reading
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.telemetry import Telemetry, Window
from tritune.common import outcome
from tritune.common.metrics import AVERAGE_LATENCY, GPU_MEMORY, RAM
from tritune.common.outcome import Conditions, Event, Evidence, LoadResult, Outcome, Slice
from tritune.common.trial import Load, Purpose, Trial

Emit = Callable[[Event], None]
Result = TypeVar("Result")


@dataclass
class SlotCache:
    """Holds what a slot keeps from one variant to the next."""

    traits: dict[str, ModelTraits] = field(default_factory=lambda: defaultdict(ModelTraits))
    rows: dict[str, InputRows] = field(default_factory=dict)
    meters: dict[str, GpuMeter] = field(default_factory=dict)
    loaded_until: float = -math.inf  # When its GPUs last had a load on them.

    def meters_of(self, nvml: Nvml, launcher: Launcher) -> list[GpuMeter]:
        return [self.meters.setdefault(gpu.uuid, GpuMeter(nvml, gpu.uuid)) for gpu in launcher.local_gpus]


class Served(abc.ABC):
    outlives_errors = False  # Whether it is kept after requests have failed, as long as a lone one works.

    def __init__(self, launcher: Launcher, nvml: Nvml, neighbours: Neighbours, cache: SlotCache) -> None:
        self._server, self._nvml, self._neighbours, self._cache = launcher, nvml, neighbours, cache
        self.placement: dict[str, str] = {}
        self._started_at, self._id = time.monotonic(), uuid.uuid4().hex[:12]
        self.is_buried = False  # It has a queue that would take longer to work off than a new server takes to start.

    @property
    @abc.abstractmethod
    def has_worked(self) -> bool:
        """Returns whether at least one inference has worked."""

    def config_texts(self) -> dict[str, str]:
        """Returns each model's config as it is served, where the server tells."""
        return {}

    @abc.abstractmethod
    async def measure(self, trial: Trial, emit: Emit) -> Outcome: ...

    @abc.abstractmethod
    async def collect_outputs(self, trial: Trial, emit: Emit) -> Outcome: ...

    @abc.abstractmethod
    async def has_stopped_working(self) -> bool:
        """Returns whether a lone request fails too after a load has failed, so that the load alone is not to blame."""

    def _telemetry(self, emit: Emit) -> Telemetry:
        meters = self._cache.meters_of(self._nvml, self._server)
        return Telemetry(self._nvml, meters, self._server, emit, outcome.uses_gpu(self.placement))

    def _gpus_count(self, trial: Trial) -> bool:
        return outcome.uses_gpu(self.placement) or trial.settings.always_watch_gpus

    async def _watched(self, trial: Trial, telemetry: Telemetry, measuring: Awaitable[list[Reading]]) -> Outcome:
        """Samples the host while the loads are measured, and returns both."""
        parts = await telemetry.during(measuring, trial.settings.sample_interval_s)
        self._cache.loaded_until = time.monotonic()
        windows = [run.trend.under_full_load for part in parts for run in part.runs]
        pairs, readings = zip(parts, trial.loads, strict=True), telemetry.summary(windows)
        commands = tuple(filter(None, (part.runs[-1].command for part in parts)))
        return Outcome(
            loads=tuple(
                self._with_slices(*pair, telemetry) if trial.purpose is Purpose.HOLD else pair[0].result
                for pair in pairs
            ),
            gpus=readings.gpus or parts[-1].runs[-1].gpus,
            host=readings.host,
            stages=pooling.stages_of(parts[-1].runs),
            evidence=Evidence(commands, telemetry.traces(windows), sum(end - start for start, end in windows)),
            conditions=await self._conditions(telemetry, windows, parts, self._gpus_count(trial)),
        )

    def _with_slices(self, part: Reading, load: Load, telemetry: Telemetry) -> LoadResult:
        slices = []
        for one in (one for run in part.runs if run.timeline for one in pooling.slices_of(run.timeline, load)):
            readings, latencies = telemetry.summary([(one.began, one.ended)]), one.latencies_ms
            slices.append(
                Slice(
                    age_s=one.ended - self._started_at,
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
        self, telemetry: Telemetry, windows: Sequence[Window], parts: Sequence[Reading], gpus_count: bool
    ) -> Conditions:
        cores = telemetry.cores(windows)
        in_flight = sum(
            part.result.requests / part.result.seconds * part.result.metrics.get(AVERAGE_LATENCY, 0.0) / 1000
            for part in parts
        )
        neighbours = await asyncio.to_thread(self._neighbours.find, self._server.processes()) if gpus_count else ()
        return Conditions(
            other_cores=cores.other_cores,
            starved=cores.starved,
            client_starved=min(1.0, cores.clients_waiting / max(1.0, in_flight)),
            throttled=telemetry.throttling(windows) if gpus_count else (),
            gpu_neighbours=neighbours,
            server_id=self._id,
            stolen=cores.stolen,
        )


async def in_time(trial: Trial, measuring: Awaitable[Result], holds: int, further_s: float = 0.0) -> Result:
    """Allows the time of one point, and that many times the trial's hold. An open loop may take a run again."""
    seconds = trial.settings.perf_timeout_s + holds * trial.hold_s + further_s
    return await within(seconds, measuring, "Measuring", "perf_analyzer_timeout")
