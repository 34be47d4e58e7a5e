"""The host's GPUs and their readings, through NVML. What a board cannot give stays absent."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pynvml

from tritune.common.errors import InputError
from tritune.common.hardware import Gpu
from tritune.common.metrics import BYTES_PER_MB, GPU_MEMORY, GPU_POWER, GPU_UTILIZATION
from tritune.common.outcome import GpuReading

# The driver's reasons for lowering a clock. Idling and the owner's own settings are left out.
_THROTTLE_REASONS = {
    0x04: "its power limit",
    0x08: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power supply's brake",
}
# Newer drivers know these calls under other names.
_THROTTLE_CALLS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
_PROCESS_CALLS = ("nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetComputeRunningProcesses_v2")


class Nvml:
    def __init__(self) -> None:
        self.driver = ""
        self.absence = ""  # Why there is no GPU.
        self._handles: dict[str, Any] = {}
        self._boards: list[list[Gpu]] = []  # By NVML index: the board itself, or its MIG instances.
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self.absence = f"NVML: {error}"
            return
        with contextlib.suppress(pynvml.NVMLError):
            self.driver = pynvml.nvmlSystemGetDriverVersion()
        for index in range(count):
            self._boards.append([])
            with contextlib.suppress(pynvml.NVMLError):  # One lost board must not hide the others.
                board = pynvml.nvmlDeviceGetHandleByIndex(index)
                self._boards[index] = [self._adopt(handle) for handle in list(_mig_instances(board)) or [board]]

    def select(self, names: Sequence[str]) -> list[Gpu]:
        """Returns the GPUs named by index or UUID or, with no names, those that CUDA_VISIBLE_DEVICES allows."""
        if list(names) not in ([], ["all"]):
            if missing := [name for name in names if not self.named(name)]:
                known = ", ".join(f"{i} ({gpu.uuid})" for i, board in enumerate(self._boards) for gpu in board)
                raise InputError(f"There is no GPU '{missing[0]}'. Mend --gpus; this host has: {known or 'none'}.")
        elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            names = visible.split(",")
        else:
            return [gpu for board in self._boards for gpu in board]
        return list(dict.fromkeys(gpu for name in names for gpu in self.named(name.strip())))

    def named(self, name: str) -> list[Gpu]:
        if name.isdecimal():
            return self._boards[int(name)] if int(name) < len(self._boards) else []
        return [gpu for board in self._boards for gpu in board if name and gpu.uuid.startswith(name)][:1]

    def read(self, uuid: str) -> GpuReading:
        handle = self._handles[uuid]
        metrics = {}
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            metrics[GPU_MEMORY] = memory.used / BYTES_PER_MB
            metrics["gpu_free_memory"] = (memory.total - memory.used) / BYTES_PER_MB
            metrics["gpu_total_memory"] = memory.total / BYTES_PER_MB
        with contextlib.suppress(pynvml.NVMLError):
            metrics[GPU_UTILIZATION] = float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        # A MIG instance has no power of its own, and the board's would count its neighbours' work.
        if not uuid.startswith("MIG-"):
            with contextlib.suppress(pynvml.NVMLError):
                metrics[GPU_POWER] = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
        return GpuReading(uuid, metrics)

    def throttle_reasons(self, uuid: str) -> set[str]:
        bits = self._ask(_THROTTLE_CALLS, uuid) or 0
        return {reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit}

    def processes(self, uuid: str) -> dict[int, float]:
        """Returns the MB that each computing process has on a GPU."""
        return {one.pid: (one.usedGpuMemory or 0) / BYTES_PER_MB for one in self._ask(_PROCESS_CALLS, uuid) or ()}

    def is_lost(self, uuid: str) -> bool:
        try:
            pynvml.nvmlDeviceGetMemoryInfo(self._handles[uuid])
        except pynvml.NVMLError as error:
            return bool(error.value == pynvml.NVML_ERROR_GPU_IS_LOST)
        return False

    def _ask(self, calls: Sequence[str], uuid: str) -> Any:
        """Returns the answer of the first call that the driver has."""
        for call in calls:
            with contextlib.suppress(pynvml.NVMLError):
                return getattr(pynvml, call)(self._handles[uuid])
        return None

    def _adopt(self, handle: Any) -> Gpu:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        self._handles[uuid] = handle
        return Gpu(uuid, pynvml.nvmlDeviceGetName(handle), round(self.read(uuid).metrics.get("gpu_total_memory", 0)))


def _mig_instances(board: Any) -> Iterator[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(board)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(board)):
                with contextlib.suppress(pynvml.NVMLError):  # Indices without an instance answer NotFound.
                    yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(board, index)
