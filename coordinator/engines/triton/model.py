"""A model of a Triton repository, its variants, and what serves one of those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tritune.common.model_config import ModelConfig
from tritune.common.trial import Server
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.member import Member


@dataclass(frozen=True)
class Model:
    """One model, with all that decides its variants."""

    name: str
    options: Options
    config: ModelConfig  # As the user wrote it.
    served: ModelConfig  # As the server completes it.
    server: Server  # How its default is started.
    folder: Path | None  # None where its files are not at hand.
    caller_batches: tuple[int, ...] = ()  # Ascending: the max_batch_size of each variant of a model that calls it.
    batch_limit: int = 0  # The largest batch that it takes, once a refusal has told that.
    is_guided: bool = True  # A guided search can afford settings that would make a grid too large.

    @property
    def least_batch(self) -> int:
        """Returns the max_batch_size below which no variant of its callers could be served."""
        return min(self.caller_batches, default=0)


@dataclass
class Variants:
    """A model's base variants, over which all further settings are laid."""

    member: Member
    config: Callable[[str], ModelConfig]  # From the key of a base variant.
    skipped: list[tuple[str, str]] = field(default_factory=list)  # What, and why.


@dataclass(frozen=True)
class Launch:
    """All that it takes to serve one model's variant."""

    config: ModelConfig
    server: Server
    files: Mapping[str, bytes]  # Those that take the place of the model's own.
