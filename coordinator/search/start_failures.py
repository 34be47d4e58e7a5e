"""What an engine's failures to start say about the settings that have not been tried."""

from collections.abc import Sequence

from tritune.common import outcome
from tritune.common.outcome import Failure
from tritune.common.settings import Choice, Setting


def blame_for_outputs(setting: Setting) -> float:
    """Sizes seldom change what a model says, and precisions do."""
    return 0.1 if setting.is_ordered else 3.0


def refused(settings: Sequence[Setting], labels: dict[str, str], failure: Failure) -> set[tuple[str, str]]:
    """Returns the path and the label of each value that a server has ruled out by naming its flag.

    `labels` are those of the variant that it refused. An unknown flag takes all its values with it.
    """
    name = _plain(failure.flag)

    def sets_it(choice: Choice) -> bool:
        return any(_plain(str(one.keys[0])) == name and one.value is not None for one in choice.changes)

    return {
        (setting.path, choice.label)
        for setting in settings
        for choice in setting.choices
        if name and sets_it(choice) and choice.label != setting.default.label
        if failure.kind == outcome.UNKNOWN_FLAG or choice.label == labels[setting.path]
    }


def _plain(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-").removeprefix("no-")
