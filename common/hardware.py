"""Hardware classes. Results are ranked only against others from the same class."""

import functools
import re
from collections import Counter

from msgspec import Struct

from tritune.common.digest import digest

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
GPU_ORDER, BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"  # By their bus, CUDA numbers GPUs as nvidia-smi does.


class Gpu(Struct, frozen=True):
    uuid: str
    name: str = ""
    memory_mb: int = 0


class Hardware(Struct, frozen=True, dict=True):
    gpus: tuple[Gpu, ...] = ()
    cpu: str = ""
    cores: int = 0
    triton: str = ""
    perf_analyzer: str = ""
    driver: str = ""  # Recorded, but splits no class.
    without_reserve: bool = False  # Its used memory leaves out the driver's reserve, which 0.1.0 counted.
    engine: str = ""  # The name and version of a server other than Triton.

    @functools.cached_property
    def class_id(self) -> str:
        # Drivers reserve slightly different amounts of one board's memory.
        gpus = sorted((gpu.name, round(gpu.memory_mb / 2**10 / 1.048576)) for gpu in self.gpus)
        later = filter(None, (self.without_reserve, self.engine))  # Classes without them keep their stored names.
        return digest(gpus, self.cpu, self.cores, self.triton, self.perf_analyzer, *later)

    @property
    def short_name(self) -> str:
        """Returns a name such as `cpu-2` or `2x-a100-sxm4-80gb`. The checkpoint tells apart classes that share one."""
        if not self.gpus:
            return f"cpu-{self.cores}" if self.cores else "unknown"
        model = re.sub(r"[^a-z0-9.]+", "-", self.gpus[0].name.lower().removeprefix("nvidia")).strip("-")
        return f"{len(self.gpus)}x-{model or 'gpu'}"

    def describe_gpus(self) -> str:
        kinds = Counter((gpu.name or "GPU", gpu.memory_mb) for gpu in self.gpus)
        parts = [
            f"{count} x {name}" + (f" ({memory / 1000:.1f} GB)" if memory else "")
            for (name, memory), count in kinds.items()
        ]
        return ", ".join(parts) or "no GPU"
