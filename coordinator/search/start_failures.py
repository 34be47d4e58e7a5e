"""What an engine's failures to start say about the settings that have not been tried."""

from collections.abc import Iterable

from tritune.common import outcome
from tritune.common.outcome import Failure
from tritune.common.points import Variant
from tritune.common.settings import Choice, Setting
from tritune.coordinator.engines.member import Member


def blame_for_outputs(setting: Setting) -> float:
    """Returns how likely a setting is to have changed the outputs. Sizes seldom do, and precisions often."""
    return 0.1 if setting.is_ordered else 3.0


def refused(member: Member, starts: Iterable[tuple[Variant, Failure | None]]) -> set[tuple[str, str]]:
    """Returns the path and the label of each value that a server has ruled out by naming its flag.

    An unknown flag takes all its values with it. A bad value rules out only itself.
    """
    return {
        (setting.path, choice.label)
        for variant, failure in starts
        if failure and failure.flag
        for setting in member.overlays
        for choice in setting.choices
        if _sets(choice, failure.flag) and choice.label != setting.default.label
        if failure.kind == outcome.UNKNOWN_FLAG or choice.label == member.labels(variant.models[0])[setting.path]
    }


def _sets(choice: Choice, flag: str) -> bool:
    return any(_plain(str(one.keys[0])) == _plain(flag) and one.value is not None for one in choice.changes)


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-").removeprefix("no-")
