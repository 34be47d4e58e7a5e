"""All that a command says. Results go to standard output, and the rest to standard error."""

import contextlib
import errno
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tritune.common import signals
from tritune.common.errors import printable

_CODE_INDENT = 4  # What is indented this far may be copied, so it is never broken.


@contextlib.contextmanager
def despite_hang_up() -> Iterator[None]:
    """A terminal that has gone refuses what is written, and may do so before its signal arrives."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        signals.mute_lost_output()


class Terminal:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._warned: set[str] = set()

    @classmethod
    def of(cls, quiet: bool, warnings: Iterable[str]) -> "Terminal":
        """Returns a terminal that has shown the warnings which came up before it was known to be quiet or not."""
        terminal = cls(quiet)
        for warning in warnings:
            terminal.warn(warning)
        return terminal

    def json(self, document: object) -> None:
        self.say(json.dumps(document, indent=2, allow_nan=False))

    def say(self, text: str) -> None:
        if not self.quiet:
            with despite_hang_up():
                print(printable(text), flush=True)

    def paragraph(self, text: str) -> None:
        """On a terminal it breaks long lines between words. A pipe gets each line whole, for grep."""
        indent = text[: len(text) - len(text.lstrip(" "))]
        if sys.stdout.isatty() and len(indent) < _CODE_INDENT:
            width = shutil.get_terminal_size().columns - 1
            text = textwrap.fill(
                text, width, subsequent_indent=f"{indent} ", break_long_words=False, break_on_hyphens=False
            )
        self.say(text)

    def note(self, text: str) -> None:
        if not self.quiet:
            # Losing the reader of the progress lines must not end a sweep.
            with contextlib.suppress(OSError), despite_hang_up():
                print(printable(text), file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.note(f"warning: {text}")

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.say(
                "  ".join(
                    cell.replace("\n", " ").ljust(width) for cell, width in zip(row, widths, strict=True)
                ).rstrip()
            )

    @contextlib.contextmanager
    def live(self) -> Iterator[Any]:
        """Yields Rich's live display, or None in a pipe, on a dumb terminal or when quiet."""
        if self.quiet or not (sys.stderr.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
            yield None
            return
        from rich.console import Console
        from rich.live import Live

        live = Live(console=Console(stderr=True, highlight=False), auto_refresh=False, transient=True)
        live.start()
        try:
            yield live
        finally:
            with despite_hang_up():
                live.stop()
