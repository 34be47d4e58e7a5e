"""Samples GPUs, RAM and cores while a point runs, and sums up those inside the measured windows."""

import asyncio
import contextlib
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from statistics import fmean
from typing import NoReturn, TypeVar

import psutil

from tritune.agent.host.gpu_meter import GpuMeter, Value
from tritune.agent.host.nvml import Nvml
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.cpu_watch import CpuWatch, Interval
from tritune.common import tasks
from tritune.common.metrics import BYTES_PER_MB, RAM, WORST
from tritune.common.outcome import GpuReading, Sample, Trace

Result = TypeVar("Result")
Window = tuple[float, float]  # On the monotonic clock.
LONGEST_INTERVAL_S = 0.2  # So that the shortest window still holds several samples.
_TRACE_POINTS = 60
_READ_AT = attrgetter("read_at")  # Each series is in this order.
_THROTTLED_SHARE = 0.25  # Of the samples. A busy GPU touches its power limit now and then.


class Telemetry:
    def __init__(
        self,
        nvml: Nvml,
        meters: Sequence[GpuMeter],
        launcher: Launcher,
        emit: Callable[[Sample], None],
        uses_gpus: bool = True,
    ) -> None:
        self._nvml, self._meters, self._launcher, self._emit = nvml, meters, launcher, emit
        self._uses_gpus = uses_gpus
        self._cpu = CpuWatch(launcher.slot, launcher.processes)
        self._series: dict[tuple[str, str], list[Value]] = defaultdict(list)  # By device, then by tag.
        self._intervals: list[Interval] = []
        self._throttling: list[tuple[float, set[str]]] = []

    def least_load_s(self) -> float:
        """Returns how long a load must last for the GPUs' figures to be its own."""
        return max((meter.lag_s(self._uses_gpus) for meter in self._meters), default=0.0)

    async def during(self, work: Awaitable[Result], interval_s: float) -> Result:
        """Samples while `work` runs, and returns its result.

        An error in sampling ends the work too, or its figures would silently lack their readings.
        """
        interval_s = min(interval_s, LONGEST_INTERVAL_S)

        async def repeat() -> NoReturn:
            due = 0.0
            while True:
                if (now := time.monotonic()) >= due:
                    due = now + interval_s
                    await self.sample()
                else:
                    await asyncio.to_thread(self._read_gpus)
                pause_s = min([interval_s, *(meter.poll_s for meter in self._meters)])
                await asyncio.sleep(max(pause_s / 2, now + pause_s - time.monotonic()))

        return await tasks.race(work, repeat())

    async def sample(self) -> None:
        # A driver call can block for seconds, which must not silence the heartbeat.
        self._emit(await asyncio.to_thread(self._read))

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

    def summary(self, windows: Sequence[Window]) -> Sample:
        """Returns the peak of memory and the mean of the other readings, of those that cover only the windows."""
        by_device: dict[str, dict[str, float]] = defaultdict(dict)
        for (device, tag), values in self._inside(windows).items():
            by_device[device][tag] = WORST.get(tag, fmean)([one.value for one in values])
        gpus = (GpuReading(meter.uuid, by_device[meter.uuid]) for meter in self._meters if meter.uuid in by_device)
        return Sample(tuple(gpus), by_device[""])

    def traces(self, windows: Sequence[Window]) -> tuple[Trace, ...]:
        traces = []
        for (device, tag), values in self._inside(windows).items():
            if tag not in ("gpu_free_memory", "gpu_total_memory", "cpu_available_ram"):
                kept = values[:: -(-len(values) // _TRACE_POINTS)]
                seconds = tuple(one.read_at - min(windows)[0] for one in kept)
                traces.append(Trace(device, tag, seconds, tuple(one.value for one in kept)))
        return tuple(traces)

    def _read(self) -> Sample:
        sample, now = Sample(self._read_gpus(), _ram(self._launcher.processes())), time.monotonic()
        for tag, value in sample.host.items():
            self._series["", tag].append(Value(tag, value, now, now))
        reasons = {reason for meter in self._meters for reason in self._nvml.throttle_reasons(meter.uuid)}
        self._throttling.append((now, reasons))
        self._intervals += filter(None, [self._cpu.sample()])
        return sample

    def _read_gpus(self) -> tuple[GpuReading, ...]:
        readings = []
        for meter in self._meters:
            metrics, values = meter.read()
            readings.append(GpuReading(meter.uuid, metrics))
            for one in values:
                self._series[meter.uuid, one.tag].append(one)
        return tuple(readings)

    def _inside(self, windows: Sequence[Window]) -> dict[tuple[str, str], list[Value]]:
        meters, inside = {meter.uuid: meter for meter in self._meters}, {}
        for (device, tag), values in list(self._series.items()):  # A last poll may still be adding to it.
            cannot_lag = device in meters and meters[device].is_constant(tag, self._uses_gpus)
            # The windows of models that run together overlap, and a sample counts only once.
            places = {
                place
                for start, end in windows
                for place in range(bisect_left(values, start, key=_READ_AT), bisect_right(values, end, key=_READ_AT))
                if cannot_lag or start <= values[place].since
            }
            inside[device, tag] = [values[place] for place in sorted(places)]
        return {key: values for key, values in inside.items() if values}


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
