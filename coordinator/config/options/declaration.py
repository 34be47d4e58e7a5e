"""How an option is declared. The flags, the YAML keys, the reference page and the JSON Schema follow from it."""

from dataclasses import dataclass, field
from typing import Any

from tritune.coordinator.config.kinds import Kind, number

# Where an option applies: to `tritune profile`, to `tritune report`, or in a model's section.
PROFILE, REPORT, MODEL = "profile", "report", "model"
PACK = "pack"  # It takes the options of `tritune profile`.
IN_PROFILE = (PROFILE,)
IN_PROFILE_AND_REPORT = (PROFILE, REPORT)
IN_PROFILE_AND_MODEL = (PROFILE, MODEL)
EVERYWHERE = (PROFILE, REPORT, MODEL)

MODELS = Kind("A,B", lambda node, _: node, {})  # Their sections hold options, so the loader reads them.
SECONDS = number(0.01, 1e7)
FROM_ZERO = number(0, 10**9, whole=True)


@dataclass(frozen=True)
class Declaration:
    kind: Kind
    help: str
    places: tuple[str, ...]
    aliases: tuple[str, ...]
    modes: tuple[str, ...]  # The launch modes in which it has an effect. Empty for all.
    unused: str  # Why it never has one.
    group: str = ""  # Set on the first option of each group.


@dataclass(frozen=True)
class OptionGroup:
    """Holds the options that one part of tritune reads. Each of them knows where the user gave it."""

    given: dict[str, str] = field(default_factory=dict)  # For each option that the user gave: where.
    where: str = ""  # Where a model was named.


def option(
    kind: Kind,
    default: Any,
    help: str,
    places: tuple[str, ...] = IN_PROFILE,
    aliases: str = "",
    modes: str = "",
    unused: str = "",
) -> Any:
    text = f"Accepted, without effect: {unused}." if unused else help
    metadata = {"": Declaration(kind, text, places, tuple(aliases.split()), tuple(modes.split()), unused)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
