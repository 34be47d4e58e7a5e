"""Other processes on the GPUs of a slot."""

from collections.abc import Sequence

import psutil

from tritune.agent.host.nvml import Nvml
from tritune.common.hardware import Gpu


class Neighbours:
    """Watches for other processes on a slot's GPUs.

    It is created before the server starts, because in a container NVML gives the host's process ids, which match none
    of ours.
    """

    def __init__(self, nvml: Nvml, gpus: Sequence[Gpu]) -> None:
        self._nvml, self._gpus = nvml, gpus
        self._before = set(self._look())
        self._came_with_server: set[int] | None = None

    def find(self, server: Sequence[psutil.Process]) -> tuple[str, ...]:
        found = self._look()
        if self._came_with_server is None:
            self._came_with_server = found.keys() - self._before
        ours = found.keys() & {one.pid for one in server} or self._came_with_server
        return tuple(text for pid, text in found.items() if pid not in ours)

    def _look(self) -> dict[int, str]:
        return {
            pid: f"process {pid} on {gpu.uuid}" + (f", with {megabytes:,.0f} MB" if megabytes else "")
            for gpu in self._gpus
            for pid, megabytes in self._nvml.processes(gpu.uuid).items()
        }
