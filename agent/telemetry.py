"""Samples GPUs and RAM while a point runs, and sums up those inside the measured windows."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from statistics import fmean

import psutil

from tritune.agent.nvml import Nvml
from tritune.common import tasks
from tritune.common.metrics import BYTES_PER_MB, GPU_MEMORY, GPU_UTILIZATION, RAM
from tritune.common.outcome import GpuReading, Sample, Trace

Window = tuple[float, float]  # On the monotonic clock.
LONGEST_INTERVAL_S = 0.2  # So that the shortest window still holds several samples.
UTILIZATION_PERIOD_S = 1.0  # NVML averages over up to this long.
_TRACE_POINTS = 60
_WORST: dict[str, Callable[[list[float]], float]] = {
    GPU_MEMORY: max,
    RAM: max,
    "gpu_free_memory": min,
    "cpu_available_ram": min,
}


class Telemetry:
    def __init__(
        self,
        nvml: Nvml,
        uuids: Sequence[str],
        processes: Callable[[], Sequence[psutil.Process]],
        emit: Callable[[Sample], None],
    ) -> None:
        self._nvml, self._uuids, self._processes, self._emit = nvml, uuids, processes, emit
        self._series: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)

    @contextlib.asynccontextmanager
    async def sampling(self, interval_s: float) -> AsyncIterator[None]:
        async def repeat() -> None:
            while True:
                await self.sample()
                await asyncio.sleep(min(interval_s, LONGEST_INTERVAL_S))

        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            await tasks.cancel(task)

    async def sample(self) -> None:
        # A driver call can block for seconds, which must not silence the heartbeat.
        gpus = await asyncio.to_thread(self._read_gpus) if self._uuids else ()
        sample = Sample(gpus, _ram(self._processes()))
        now = time.monotonic()
        for device, metrics in [("", sample.host), *((gpu.uuid, gpu.metrics) for gpu in gpus)]:
            for tag, value in metrics.items():
                self._series[device, tag].append((now, value))
        self._emit(sample)

    def summary(self, windows: Sequence[Window], at_rest: bool = False) -> Sample:
        """The peak of memory and the mean of the rest. A short window's utilisation is that of what came before."""
        long_enough = at_rest or all(end - start >= 2 * UTILIZATION_PERIOD_S for start, end in windows)
        by_device: dict[str, dict[str, float]] = defaultdict(dict)
        for (device, tag), points in self._inside(windows).items():
            if tag != GPU_UTILIZATION or long_enough:
                by_device[device][tag] = _WORST.get(tag, fmean)([value for _, value in points])
        host = by_device.pop("", {})
        return Sample(tuple(GpuReading(uuid, metrics) for uuid, metrics in by_device.items()), host)

    def traces(self, windows: Sequence[Window]) -> tuple[Trace, ...]:
        traces = []
        for (device, tag), points in self._inside(windows).items():
            if tag not in ("gpu_free_memory", "gpu_total_memory", "cpu_available_ram"):
                kept = points[:: -(-len(points) // _TRACE_POINTS)]
                seconds = tuple(moment - windows[0][0] for moment, _ in kept)
                traces.append(Trace(device, tag, seconds, tuple(value for _, value in kept)))
        return tuple(traces)

    def _read_gpus(self) -> tuple[GpuReading, ...]:
        return tuple(map(self._nvml.read, self._uuids))

    def _inside(self, windows: Sequence[Window]) -> dict[tuple[str, str], list[tuple[float, float]]]:
        inside = {
            key: [point for point in points if any(start <= point[0] <= end for start, end in windows)]
            for key, points in self._series.items()
        }
        return {key: points for key, points in inside.items() if points}


def _ram(processes: Sequence[psutil.Process]) -> dict[str, float]:
    """The server's processes share their libraries, so shared pages count once."""
    private, shared = 0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            private, shared = private + memory.rss - memory.shared, max(shared, memory.shared)
    if not private:
        return {}
    return {
        RAM: (private + shared) / BYTES_PER_MB,
        "cpu_available_ram": psutil.virtual_memory().available / BYTES_PER_MB,
    }
