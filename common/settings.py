"""Settings are what a search may change about a model. Checkpoints store these classes."""

import enum
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

UNSET = "unset"  # The label of a setting that has no value.
_OF_THE_PREFIX_CACHE = re.compile(r"prefix-caching|radix-cache|cache-prompt")
_OF_SPECULATION = re.compile(r"\bspec(ulat\w+)?\b|\bdraft\b")


class Role(str, enum.Enum):
    """Names the settings that the queueing prior understands.

    Every other setting is a feature of the Gaussian process.
    """

    INSTANCES = "instances"
    BATCH = "batch"
    DELAY = "delay"


class Target(str, enum.Enum):
    """Says where a change is made."""

    CONFIG = "config"
    ENVIRONMENT = "env"
    FLAG = "flag"
    FILE = "file"
    BUILD = "build"  # Its value is a `StoredBuild`.


class Change(Struct, frozen=True):
    """Describes one edit of a model's config or files, or of its server's environment or flags."""

    target: Target
    keys: tuple[str | int, ...]  # The way into a config or a file. For a variable or a flag, it is the name.
    value: Any  # In JSON's types. None takes the value out.
    file: str = ""  # Within the model's folder.

    def overlaps(self, other: "Change") -> bool:
        same_keys = all(ours == theirs for ours, theirs in zip(self.keys, other.keys, strict=False))
        return (self.target, self.file) == (other.target, other.file) and same_keys


class StoredBuild(Struct, frozen=True):
    """Describes an engine with its weights and its command, without secrets."""

    engine: str
    command: tuple[str, ...]
    model_path: str
    precision: str = ""
    environment: dict[str, str] = {}  # Only the variables that its alternative sets.

    @staticmethod
    def among(changes: Iterable[Change]) -> "StoredBuild | None":
        return next((msgspec.convert(one.value, StoredBuild) for one in changes if one.target == Target.BUILD), None)


class Choice(Struct, frozen=True):
    """Describes one value of a setting."""

    label: str  # As the user wrote it.
    value: Any  # In JSON's types, for summary.json.
    changes: tuple[Change, ...] = ()
    files: str = ""  # The hash of the files that its changes name, if they name any.


class Setting(Struct, frozen=True):
    path: str  # Such as "max_batch_size" or "env:OMP_NUM_THREADS", or the name of a group of alternatives.
    choices: tuple[Choice, ...]
    default: Choice  # What the model has now. It need not be among the choices.
    role: Role | None = None
    is_automatic: bool = False  # The engine brought it, and not `tune`.
    builds: tuple[str, ...] = ()  # The labels of those that have it, unless all do.

    @property
    def labels(self) -> list[str]:
        return [choice.label for choice in self.choices]

    @property
    def is_ordered(self) -> bool:
        """Returns whether its choices are numbers, so that near ones are likely to behave alike."""
        return all(type(choice.value) in (int, float) for choice in self.choices)

    @property
    def chooses_build(self) -> bool:
        return any(one.target == Target.BUILD for one in self.default.changes)

    @property
    def is_speculation(self) -> bool:
        """Returns whether it turns speculative decoding on and off, or changes how that is done."""
        return any(map(is_of_speculation, self._flags))

    @property
    def is_prefix_cache(self) -> bool:
        return any(map(_OF_THE_PREFIX_CACHE.search, self._flags))

    @property
    def _flags(self) -> list[str]:
        return [str(one.keys[0]) for choice in self.choices for one in choice.changes if one.target == Target.FLAG]

    def is_for(self, build: str) -> bool:
        return not self.builds or build in self.builds

    def choice(self, label: str) -> Choice:
        return next((choice for choice in self.choices if choice.label == label), self.default)


def is_of_speculation(flag: str) -> bool:
    return bool(_OF_SPECULATION.search(flag.replace("_", "-")))
