"""Samples GPUs, RAM and cores while a point runs, and sums up those inside the measured windows."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from statistics import fmean
from typing import NoReturn, TypeVar

import psutil

from tritune.agent.host.nvml import Nvml
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.cpu_watch import CpuWatch, Interval
from tritune.common import tasks
from tritune.common.metrics import BYTES_PER_MB, GPU_UTILIZATION, RAM, WORST
from tritune.common.outcome import GpuReading, Sample, Trace

Result = TypeVar("Result")
Window = tuple[float, float]  # On the monotonic clock.
LONGEST_INTERVAL_S = 0.2  # So that the shortest window still holds several samples.
UTILIZATION_PERIOD_S = 1.0  # NVML averages over up to this long.
_TRACE_POINTS = 60
_THROTTLED_SHARE = 0.25  # Of the samples. A busy GPU touches its power limit now and then.


class Telemetry:
    def __init__(self, nvml: Nvml, launcher: Launcher, emit: Callable[[Sample], None]) -> None:
        self._nvml, self._launcher, self._emit = nvml, launcher, emit
        self._cpu = CpuWatch(launcher.slot, launcher.processes)
        self._series: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        self._intervals: list[Interval] = []
        self._throttling: list[tuple[float, set[str]]] = []

    async def during(self, work: Awaitable[Result], interval_s: float) -> Result:
        """Samples while `work` runs, and returns its result.

        An error in sampling ends the work too, or its figures would silently lack their readings.
        """

        async def repeat() -> NoReturn:
            while True:
                await self.sample()
                await asyncio.sleep(min(interval_s, LONGEST_INTERVAL_S))

        return await tasks.race(work, repeat())

    async def sample(self) -> None:
        # A driver call can block for seconds, which must not silence the heartbeat.
        sample, reasons, interval = await asyncio.to_thread(self._read)
        now = time.monotonic()
        for device, metrics in [("", sample.host), *((gpu.uuid, gpu.metrics) for gpu in sample.gpus)]:
            for tag, value in metrics.items():
                self._series[device, tag].append((now, value))
        self._throttling.append((now, reasons))
        self._intervals += filter(None, [interval])
        self._emit(sample)

    def cores(self, windows: Sequence[Window]) -> Interval:
        """Returns the mean use of the cores over the windows."""
        inside = [one for one in self._intervals if _is_inside((one.began + one.ended) / 2, windows)]
        names = ("other_cores", "starved", "clients_waiting", "stolen")
        means = (fmean([getattr(one, name) for one in inside] or [0.0]) for name in names)
        return Interval(windows[0][0], windows[-1][1], *means)

    def throttling(self, windows: Sequence[Window]) -> tuple[str, ...]:
        inside = [reasons for moment, reasons in self._throttling if _is_inside(moment, windows)]
        counts = Counter(reason for reasons in inside for reason in reasons)
        return tuple(sorted(reason for reason, count in counts.items() if count >= _THROTTLED_SHARE * len(inside)))

    def summary(self, windows: Sequence[Window], at_rest: bool = False) -> Sample:
        """Returns the peak of memory and the mean of the other readings, over the windows.

        GPU utilisation is left out for short windows, where it reflects what came before.
        """
        long_enough = at_rest or any(end - start >= 2 * UTILIZATION_PERIOD_S for start, end in windows)
        by_device: dict[str, dict[str, float]] = defaultdict(dict)
        for (device, tag), points in self._inside(windows).items():
            if tag != GPU_UTILIZATION or long_enough:
                by_device[device][tag] = WORST.get(tag, fmean)([value for _, value in points])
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

    def _read(self) -> tuple[Sample, set[str], Interval | None]:
        uuids = [gpu.uuid for gpu in self._launcher.local_gpus]
        sample = Sample(tuple(map(self._nvml.read, uuids)), _ram(self._launcher.processes()))
        return sample, {reason for uuid in uuids for reason in self._nvml.throttle_reasons(uuid)}, self._cpu.sample()

    def _inside(self, windows: Sequence[Window]) -> dict[tuple[str, str], list[tuple[float, float]]]:
        inside = {
            key: [point for point in points if _is_inside(point[0], windows)] for key, points in self._series.items()
        }
        return {key: points for key, points in inside.items() if points}


def _is_inside(moment: float, windows: Sequence[Window]) -> bool:
    return any(start <= moment <= end for start, end in windows)


def _ram(processes: Sequence[psutil.Process]) -> dict[str, float]:
    """Returns the server's RAM and the host's available RAM.

    The server's processes share their libraries, so shared pages count once.
    """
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
