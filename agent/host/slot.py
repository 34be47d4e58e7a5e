"""A slot is a share of a host on which one trial runs at a time."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tritune.agent.host.nvml import Nvml
from tritune.common.hardware import Gpu
from tritune.common.tree import LEVELS_ABOVE
from tritune.common.trial import Server


@dataclass(frozen=True)
class Slot:
    folder: Path
    gpus: tuple[Gpu, ...] = ()
    cores: tuple[int, ...] = ()  # Empty where the slot has all of the host's.
    clients: set[int] = field(default_factory=set)  # The process ids of the load generators that run now.
    gpu_indices: dict[str, int] = field(default_factory=dict)  # By UUID. Empty where only a UUID names a GPU.

    @property
    def usable_cores(self) -> set[int]:
        return set(self.cores or os.sched_getaffinity(0))

    @property
    def repository(self) -> Path:
        return self.folder.joinpath(*["_above"] * LEVELS_ABOVE, "_repository")

    @property
    def levels(self) -> list[Path]:
        """Returns the repository, and then the folders that stand in for those above the user's."""
        return [self.repository, *self.repository.parents[:LEVELS_ABOVE]]

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs"

    def chosen_gpus(self, nvml: Nvml, server: Server, count: int = 0) -> tuple[Gpu, ...]:
        """Returns the slot's GPUs that a sweep has asked for, in the order in which the server is to see them."""
        visible, named = nvml.asked_for(server), {gpu for name in server.gpus for gpu in nvml.named(name)}
        gpus = self.gpus if visible is None else [gpu for gpu in visible if gpu in self.gpus]
        return tuple(gpu for gpu in gpus if not server.gpus or gpu in named)[: count or None]
