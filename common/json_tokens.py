"""Reads users' JSON: within a limit on its depth, or by its structure alone where it is too large to load."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tritune.common.digest import CHUNK_BYTES

MOST_DEPTH = 100
_CONTAINERS = (dict, list)
_STRUCTURE = re.compile(rb'[\[\]{}]|"[^"\\]*(?:\\.[^"\\]*)*"|"', re.DOTALL)


def tokens(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields the brackets and strings of a JSON file, with their positions.

    JSON libraries give no positions, and refuse the NaN of real data.
    """
    start, pending = 0, b""
    while chunk := file.read(max(CHUNK_BYTES, len(pending))):
        data, used = pending + chunk, len(pending) + len(chunk)
        for match in _STRUCTURE.finditer(data):
            if match[0] == b'"':  # The string goes on in the next chunk.
                used = match.start()
                break
            yield start + match.start(), match[0]
        start, pending = start + used, data[used:]


class TooDeep(ValueError):
    def __str__(self) -> str:
        return f"it nests more than {MOST_DEPTH} levels deep"


def parse(text: str | bytes) -> Any:
    """Returns the value of a user's JSON. It raises `TooDeep` where code that recurses might not get through it."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeep from None
    level = [value]
    for _ in range(MOST_DEPTH):
        contents = (one.values() if type(one) is dict else one for one in level if type(one) in _CONTAINERS)
        level = [inner for content in contents for inner in content if type(inner) in _CONTAINERS]
        if not level:
            return value
    raise TooDeep
