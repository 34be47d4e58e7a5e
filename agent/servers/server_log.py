"""A server's output, of which only the end is kept, so that a model that logs without end fills nothing."""

import asyncio
import contextlib
import fcntl
import os
import re
from collections import deque

from tritune.common import tasks

MOST_UNREAD_BYTES = 8 << 20
_TAIL_BYTES = 1 << 16
_PIPE_BYTES = 1 << 20
_POLL_S = 0.02  # Waking for every line would take a core from a server that logs each request.
_MOST_ERRORS = 50
_ERROR = re.compile(r"(?:Error|Exception|error|what\(\)): ")
_LONGEST_ERROR = 2000


def errors_in(text: str) -> list[str]:
    """Returns the lines of a log that state an error, such as the last of a traceback."""
    if not _ERROR.search(text):
        return []
    return [line[:_LONGEST_ERROR] for line in text.splitlines() if _ERROR.search(line)]


class ServerLog:
    def __init__(self, watched: str = "") -> None:
        """`watched` is a pattern of lines that must not be missed, however much follows them."""
        self._watched, self._watched_line = watched, ""
        self._pipe: int | None = None
        self._reader: asyncio.Task[None] | None = None
        self._tail = b""
        self._errors: list[str] = []
        self._unread: deque[bytes] = deque()
        self._unread_bytes = self._dropped_bytes = 0

    def open(self) -> int:
        """Returns the end that a server writes to. The caller closes it once the server has it."""
        self._pipe, servers_end = os.pipe()
        self._tail = b""
        os.set_blocking(self._pipe, False)
        with contextlib.suppress(OSError):  # A host may allow less.
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._reader = asyncio.create_task(self._keep_reading())
        return servers_end

    async def close(self) -> None:
        if self._reader and self._pipe is not None:
            await tasks.cancel(self._reader)
            self._read()
            os.close(self._pipe)
            self._pipe = None

    def last_lines(self) -> list[str]:
        self._read()
        return self._tail.decode(errors="replace").splitlines()

    def take_errors(self) -> list[str]:
        """Returns the first errors since the last call. The cause is among those, and what follows may be endless."""
        self._read()
        errors, self._errors = self._errors, []
        return errors

    def first_watched_line(self) -> str:
        self._read()
        return self._watched_line

    def take_unread(self) -> str:
        self._read()
        gap = f"[tritune left out {self._dropped_bytes:,} bytes of this log]\n" if self._dropped_bytes else ""
        text = gap + b"".join(self._unread).decode(errors="replace")
        self._unread.clear()
        self._unread_bytes = self._dropped_bytes = 0
        return text

    async def _keep_reading(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S if self._read() < _TAIL_BYTES else 0)

    def _read(self) -> int:
        try:
            data = b"" if self._pipe is None else os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return 0
        if data:
            begun_line = self._tail.rpartition(b"\n")[2][-_LONGEST_ERROR:]
            text = (begun_line + data).decode(errors="replace")
            if len(self._errors) < _MOST_ERRORS:
                self._errors += errors_in(text)[:_MOST_ERRORS]
            if self._watched and not self._watched_line and (match := re.search(f"(?:{self._watched}).*", text)):
                self._watched_line = match[0]
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            self._unread.append(data)
            self._unread_bytes += len(data)
        while self._unread_bytes > MOST_UNREAD_BYTES:
            size = len(self._unread.popleft())
            self._unread_bytes, self._dropped_bytes = self._unread_bytes - size, self._dropped_bytes + size
        return len(data)
