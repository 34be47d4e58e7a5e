"""The options that only `tritune pack` reads. It takes those of `tritune profile` too."""

from dataclasses import dataclass

from tritune.coordinator.config.kinds import NAME_SETS, SWITCH
from tritune.coordinator.config.options.declaration import OptionGroup, option

NAMES = ("keep_apart", "keep_together", "survive_gpu_loss")


@dataclass(frozen=True)
class PackingOptions(OptionGroup):
    keep_apart: tuple[tuple[str, ...], ...] = option(
        NAME_SETS,
        (),
        "For [`tritune pack`](packing.md): sets of models of which no two may share, as in `[[a, b], [c, d]]`.",
    )
    keep_together: tuple[tuple[str, ...], ...] = option(
        NAME_SETS, (), "For `tritune pack`: sets of models that are always served together."
    )
    survive_gpu_loss: bool = option(
        SWITCH, False, "For `tritune pack`: plan so that every model still holds its rate when any one GPU is lost."
    )
