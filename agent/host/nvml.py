"""The host's GPUs and their readings, through NVML. What a board cannot give stays absent."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pynvml

from tritune.agent.host import cuda_order
from tritune.common.errors import InputError
from tritune.common.hardware import BY_BUS, GPU_ORDER, VISIBLE_GPUS, Gpu
from tritune.common.metrics import BYTES_PER_MB, GPU_MEMORY, GPU_POWER, GPU_UTILIZATION
from tritune.common.outcome import GpuReading
from tritune.common.trial import Server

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
        self._with_reserve: set[str] = set()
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
        """Returns the GPUs named by nvidia-smi's index or by UUID or, with no names, those that CUDA would see."""
        if list(names) in ([], ["all"]):
            return self.visible(os.environ)
        if missing := [name for name in names if not self.named(name)]:
            raise InputError(f"There is no GPU '{missing[0]}'. Mend --gpus; this host has: {self.describe()}.")
        return list(dict.fromkeys(gpu for name in names for gpu in self.named(name)))

    def visible(self, environment: Mapping[str, str]) -> list[Gpu]:
        """Returns the GPUs that a CUDA program sees in that environment, in its order."""
        is_alike = len({gpu.name for board in self._boards for gpu in board}) <= 1
        boards = self._boards if is_alike or environment.get(GPU_ORDER) == BY_BUS else self._fastest_first
        if VISIBLE_GPUS not in environment:
            return [gpu for board in boards or self._boards for gpu in board]
        found: list[Gpu] = []
        for name in map(str.strip, environment[VISIBLE_GPUS].split(",")):
            if name.isdecimal() and boards is None:
                raise InputError(
                    f"This host has GPUs of several kinds, and CUDA does not say which of them is {name} in "
                    f"{VISIBLE_GPUS}. Name them by UUID there, or set {GPU_ORDER}={BY_BUS}. It has: {self.describe()}."
                )
            gpus = (
                [gpu for board in (boards or [])[int(name) :][:1] for gpu in board]
                if name.isdecimal()
                else self.named(name)
            )
            if not gpus:  # CUDA reads no further either.
                break
            found += gpus
        return list(dict.fromkeys(found))

    def asked_for(self, server: Server) -> list[Gpu] | None:
        """Returns the GPUs that a server's own variables give it, or None if they say nothing."""
        if not server.environment.keys() & {VISIBLE_GPUS, GPU_ORDER}:
            return None
        gpus = self.visible({GPU_ORDER: os.environ.get(GPU_ORDER, "")} | server.environment)
        names = [name.strip() for name in server.environment.get(VISIBLE_GPUS, "").split(",")]
        # CUDA would pass over these in silence. -1 is the usual way to ask for no more GPUs.
        lacking = [name for name in names[len(gpus) :][:1] if name.isdecimal() or name.startswith(("GPU-", "MIG-"))]
        if lacking and self._boards and lacking[0] not in names[: len(gpus)]:
            raise InputError(f"There is no GPU '{lacking[0]}'. Mend {VISIBLE_GPUS}; this host has: {self.describe()}.")
        return gpus

    def indices(self) -> dict[str, int]:
        """Returns each GPU's index in the order of the bus, by its UUID.

        It is empty where CUDA would count otherwise, as it does with MIG instances, or once a board is lost.
        """
        if any(not board or board[0].uuid.startswith("MIG-") for board in self._boards):
            return {}
        return {board[0].uuid: index for index, board in enumerate(self._boards)}

    def describe(self) -> str:
        return ", ".join(f"{i} ({gpu.uuid})" for i, board in enumerate(self._boards) for gpu in board) or "none"

    def has_reserve(self, gpus: Sequence[Gpu]) -> bool:
        """Returns whether the driver keeps memory for itself on any of them, and tells how much."""
        return any(gpu.uuid in self._with_reserve for gpu in gpus)

    def named(self, name: str) -> list[Gpu]:
        if name.isdecimal():
            return self._boards[int(name)] if int(name) < len(self._boards) else []
        return [gpu for board in self._boards for gpu in board if name and gpu.uuid.startswith(name)][:1]

    def read(self, uuid: str) -> GpuReading:
        handle = self._handles[uuid]
        metrics = {}
        with contextlib.suppress(pynvml.NVMLError):
            memory = _memory(handle)
            reserved = getattr(memory, "reserved", 0)
            self._with_reserve |= {uuid} if reserved else set()
            metrics[GPU_MEMORY] = memory.used / BYTES_PER_MB
            metrics["gpu_free_memory"] = (memory.total - reserved - memory.used) / BYTES_PER_MB
            metrics["gpu_total_memory"] = memory.total / BYTES_PER_MB
        with contextlib.suppress(pynvml.NVMLError):
            metrics[GPU_UTILIZATION] = float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        # A MIG instance has no power of its own, and the board's would count its neighbours' work.
        if not uuid.startswith("MIG-"):
            with contextlib.suppress(pynvml.NVMLError):
                metrics[GPU_POWER] = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
        return GpuReading(uuid, metrics)

    def instant_power(self, uuid: str) -> float | None:
        """Returns the watts just now, where the driver tells them. Newer boards average the usual reading over 1 s."""
        with contextlib.suppress(pynvml.NVMLError):
            (field,) = pynvml.nvmlDeviceGetFieldValues(self._handles[uuid], [pynvml.NVML_FI_DEV_POWER_INSTANT])
            if field.nvmlReturn == pynvml.NVML_SUCCESS and not uuid.startswith("MIG-"):
                return float(field.value.uiVal / 1000)
        return None

    def utilization_samples(self, uuid: str, after_us: int) -> list[tuple[int, float]]:
        """Returns the later samples in the driver's buffer, oldest first, each as its timestamp and its percent."""
        try:
            _, samples = pynvml.nvmlDeviceGetSamples(self._handles[uuid], pynvml.NVML_GPU_UTILIZATION_SAMPLES, after_us)
        except pynvml.NVMLError:
            return []
        return sorted((one.timeStamp, float(one.sampleValue.uiVal)) for one in samples if one.timeStamp > after_us)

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

    @functools.cached_property
    def _fastest_first(self) -> list[list[Gpu]] | None:
        """Returns the boards in CUDA's usual order, or None where CUDA cannot be asked."""
        environment = {name: value for name, value in os.environ.items() if name not in (VISIBLE_GPUS, GPU_ORDER)}
        command = [sys.executable, "-I", "-S", cuda_order.__file__]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60, check=True)
        except subprocess.SubprocessError:
            return None
        boards = [board for uuid in answer.stdout.split() for board in self._boards if board and board[0].uuid == uuid]
        return boards if len(boards) == len(self._boards) else None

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


def _memory(handle: Any) -> Any:
    """Version 2 leaves the driver's reserve out of what is used, as nvidia-smi does. Old drivers lack it."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)


def _mig_instances(board: Any) -> Iterator[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(board)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(board)):
                with contextlib.suppress(pynvml.NVMLError):  # Indices without an instance answer NotFound.
                    yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(board, index)
