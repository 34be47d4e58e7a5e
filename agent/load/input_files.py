"""The paths of the input files that were sent to the agent."""

from collections.abc import Sequence
from pathlib import Path

from tritune.agent.failures import failed
from tritune.common import outcome
from tritune.common.tree import is_plain_path
from tritune.common.trial import Flag


def locate(flags: Sequence[Flag], inputs: Path) -> tuple[Flag, ...]:
    """Turns the names of the files that were sent to the agent into paths."""
    for flag in flags:
        if flag.is_file:
            check_file_name(flag.value)
    return tuple(Flag(flag.name, str(inputs / flag.value)) if flag.is_file else flag for flag in flags)


def check_file_name(name: str) -> None:
    if not is_plain_path(name):
        raise failed(outcome.BAD_LOAD, f"The file name '{name}' would leave its folder.")
