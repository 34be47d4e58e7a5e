"""Versions, and where a user's cached files live."""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

# Raised only for a change that an older peer would misread. Added fields need no new number.
PROTOCOL = 1


@functools.cache
def version() -> str:
    from importlib import metadata

    return metadata.version("tritune")


def cache_dir() -> Path:
    import platformdirs

    return Path(os.environ.get("TRITUNE_CACHE_DIR") or platformdirs.user_cache_dir("tritune")).absolute()


class PrintVersion(argparse.Action):
    """Prints the version. It looks it up only when asked, as that import would slow every `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{parser.prog} {version()}")
        parser.exit()
