"""Commands that print an engine's version, behind any wrapper such as `env` or `uv run`.

Only a program that is known to tell is asked. Someone's script might start a server instead.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path


def of_program(words: Sequence[str], program: str, question: str, verb: str = "serve") -> list[str]:
    """Returns the words up to the program, and then the question. A program without a `verb` may stand anywhere."""
    for place, (word, following) in enumerate(pairwise([*words, ""])):
        if Path(word).name == program and (place == 0 or not verb or following == verb):
            return [*words[: place + 1], question]
    return []


def of_module(words: Sequence[str], package: str) -> list[str]:
    """Returns a command for the same Python, where the words run a module of the package with `-m`."""
    for place, (word, following) in enumerate(pairwise(words)):
        if word == "-m" and following.partition(".")[0] == package:
            return [*words[:place], "-c", f"import importlib.metadata as m; print(m.version('{package}'))"]
    return []
