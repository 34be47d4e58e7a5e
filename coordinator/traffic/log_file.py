"""The lines of a request log, gzipped or not, within limits on their number and length."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tritune.common.errors import InputError
from tritune.common.text import encoding_of, unzipped

MOST_LINES = 40_000_000
LONGEST_LINE = 24 << 20
PIECE_BYTES = 4 << 20


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._check_size()

    def where(self, line: int) -> str:
        return f"{self.path}, line {line:,}"

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.where(line)}: {problem}")

    @contextlib.contextmanager
    def text(self) -> Iterator[IO[str]]:
        with self._bytes() as file:
            encoding = encoding_of(file.read(4)).replace("utf-8", "utf-8-sig")
            file.seek(0)
            # Columns that are never read may hold any bytes.
            yield io.TextIOWrapper(file, encoding, "surrogateescape")

    def _check_size(self) -> None:
        """Counting line ends is far quicker than reading rows, so a log that is too long is refused at once."""
        lines = line_bytes = 0
        with self._bytes() as file:
            while piece := file.read(PIECE_BYTES):
                end = b"\n" if b"\n" in piece else b"\r"
                ends = piece.count(end)
                line_bytes += piece.find(end) if ends else len(piece)
                if line_bytes > LONGEST_LINE:
                    problem = f"it is longer than the limit of {LONGEST_LINE >> 20} MB. Give each request a line."
                    raise self.error(lines + 1, problem)
                if ends:
                    lines, line_bytes = lines + ends, len(piece) - piece.rfind(end)
                if lines > MOST_LINES + 1:
                    raise InputError(
                        f"{self.path} has more than the limit of {MOST_LINES:,} lines. Keep its busiest hours."
                    )

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[Any]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise InputError(f"{self.path} is no plain file, and a log is read more than once. Save it to one.")
            with self.path.open("rb") as file:
                yield unzipped(file)
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError):
            raise InputError(f"{self.path} is cut off or damaged. Export it again.") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None
