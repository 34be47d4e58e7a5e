"""Finds the structure of a JSON file that is too large to load."""

import re
from collections.abc import Iterator
from typing import IO

from tritune.common.digest import CHUNK_BYTES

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
