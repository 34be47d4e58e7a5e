"""Versions, and where a user's cached files live."""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

# An agent and a coordinator work together only if this is equal. Raise it whenever one would misread the other.
PROTOCOL = 2
UNNAMED_VERSION = "0.2.0 or older"  # Those releases do not tell an agent theirs.


@functools.cache
def version() -> str:
    from importlib import metadata

    return metadata.version("tritune")


def mismatch(agent: str, coordinator: str, agent_is_older: bool) -> str:
    """Returns the error for an agent and a coordinator of those versions, whose protocols differ."""
    older, newer = ("agent", coordinator) if agent_is_older else ("coordinator", agent)
    return f"the agent has tritune {agent}, and the coordinator {coordinator}. Please upgrade the {older} to {newer}"


def cache_dir() -> Path:
    import platformdirs

    return Path(os.environ.get("TRITUNE_CACHE_DIR") or platformdirs.user_cache_dir("tritune")).absolute()


class PrintVersion(argparse.Action):
    """Prints the version. It looks it up only when asked, as that import would slow every `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{parser.prog} {version()}")
        parser.exit()
