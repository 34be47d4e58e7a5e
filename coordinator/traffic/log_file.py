"""The rows of a request log in JSON Lines or CSV, gzipped or not. It is read in pieces, as it may be huge."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import operator
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec

from tritune.common.errors import InputError
from tritune.common.language import plain_key
from tritune.common.text import encoding_of

MOST_LINES = 15_000_000
_LONGEST_LINE = 64 << 20
_PIECE_BYTES, _PIECE_ROWS = 4 << 20, 50_000
_LINES_ABOVE_THE_ROWS = 30  # Exports put titles there.
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For a file of one column, in which a comma can only be a part of the time.
_TIME_NAME = re.compile(r"\W*time[ _-]?stamp(?:[ _-]*[(\[]?(?P<unit>s|ms|us|µs|ns|utc)[)\]]?)?\W*", re.IGNORECASE)
_DIGITS_OF_SECONDS = 10
_INPUTS = "inputs"
_AN_EXAMPLE = '{"timestamp": 1700000000.25, "inputs": {"IN": [1, 2]}}'

Piece = tuple[Sequence[int], list[Any]]  # The numbers of some lines, and what each has for its time.


class LogFile:
    def __init__(self, path: Path, loose_keys: Collection[str] = ()) -> None:
        """Where a row has no `inputs`, its columns or keys among the `loose_keys` are taken for them."""
        self.path, self._loose_keys = path, loose_keys
        self.unit = ""  # Set where the name of the time's column tells it.
        self._check_size()
        with self._text() as text:
            head = list(itertools.islice(text, _LINES_ABOVE_THE_ROWS))
        self._skipped, self._separator = 0, ""  # JSON Lines have no separator.
        names = self._find_names(head)
        self._time = min((name for name in names if _TIME_NAME.fullmatch(name)), key=len)
        self._inputs = next((name for name in names if name.strip().lower() == _INPUTS), _INPUTS)
        self._columns = names

    def times(self) -> Iterator[Piece]:
        return self._csv_times() if self._separator else self._json_times()

    def inputs(self, lines: Iterable[int], most_bytes: int) -> dict[int, Any]:
        """Returns the inputs of those of the lines that have any. Where they are too large, the first lines win."""
        ranks = {line: rank for rank, line in enumerate(lines)}
        found: dict[int, str] = {}
        size = 0
        for line, text in self._cells_of_inputs(ranks):
            found[line], size = text, size + len(text)
            while size > most_bytes and len(found) > 1:
                size -= len(found.pop(max(found, key=ranks.__getitem__)))
        parsed = {line: self._json(text, line) for line, text in found.items()}
        rows = (
            parsed if self._separator else {n: row.get(self._inputs) or self._loose(row) for n, row in parsed.items()}
        )
        return {line: row for line, row in rows.items() if row}

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line:,}: {problem}")

    def _loose(self, row: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in row.items() if plain_key(key) in self._loose_keys}

    def _check_size(self) -> None:
        """Counting line ends is far quicker than reading rows, so a log that is too long is refused at once."""
        lines = since_last = 0
        with self._bytes() as file:
            while piece := file.read(_PIECE_BYTES):
                ends = piece.count(b"\n") or piece.count(b"\r")
                lines, since_last = lines + ends, 0 if ends else since_last + len(piece)
                if lines > MOST_LINES + 1:
                    raise InputError(
                        f"{self.path} has more than the limit of {MOST_LINES:,} lines. Keep its busiest hours."
                    )
                if since_last > _LONGEST_LINE:
                    raise self.error(
                        lines + 1, f"it is longer than {_LONGEST_LINE >> 20} MB. Give each request a line."
                    )

    def _find_names(self, head: list[str]) -> list[str]:
        """Returns the names of the columns or keys, and notes the format and the lines that come before the rows."""
        for number, line in enumerate(head):
            line = line.strip()
            if line.startswith("{") or re.match(r"\[\s*(\{|$)", line):
                if not line.endswith(("}", "},")) and (line.startswith("[") or line == "{"):
                    raise self.error(number + 1, "a log has one JSON object on each line. `jq -c '.[]'` writes that.")
                self._skipped, choices = number, {"": list(self._json(line.removesuffix(","), number + 1))}
            else:
                self._skipped = number + 1
                choices = {
                    one: next(csv.reader([line], delimiter=one, skipinitialspace=True), []) for one in _SEPARATORS
                }
                choices = dict(sorted(choices.items(), key=lambda pair: -len(pair[1])))
                choices = {one: names for one, names in choices.items() if len(names) > 1} or {
                    _NO_SEPARATOR: choices[","]
                }
                # A title may have the word too, so spaces separate only where the next line has as many cells.
                if len(words := line.split()) == len("".join(head[number + 1 : number + 2]).split()):
                    choices[" "] = words
            for separator, names in choices.items():
                if match := next(filter(None, map(_TIME_NAME.fullmatch, sorted(names, key=len))), None):
                    self._separator = separator
                    self.unit = (match["unit"] or "").lower().replace("µ", "u").replace("utc", "")
                    return names
            if "" in choices:
                raise self.error(number + 1, f"it has no timestamp. Write each request as {_AN_EXAMPLE}.")
        if not any(line.strip() for line in head):
            raise InputError(f"{self.path} is empty. A log has a line for each request, as in {_AN_EXAMPLE}.")
        raise InputError(
            f"{self.path} has no column named timestamp. Give that name to the time at which requests came."
        )

    def _json_times(self) -> Iterator[Piece]:
        row = msgspec.defstruct("Row", [("time", Any, None)], rename={"time": self._time}, gc=False)
        decode, line = msgspec.json.Decoder(row).decode, self._skipped + 1
        with self._text() as text:
            list(itertools.islice(text, self._skipped))
            while lines := text.readlines(_PIECE_BYTES):
                numbers: Sequence[int] = range(line, line + len(lines))
                line += len(lines)
                try:
                    yield numbers, list(map(operator.attrgetter("time"), map(decode, lines)))
                except (
                    msgspec.DecodeError,
                    UnicodeError,
                    RecursionError,
                ):  # Python's own reader takes more, and says why.
                    kept = [(number, one) for number, one in zip(numbers, lines, strict=True) if not _is_empty(one)]
                    yield [number for number, _ in kept], [self._json(one, n).get(self._time) for n, one in kept]

    def _csv_times(self) -> Iterator[Piece]:
        column, width = self._columns.index(self._time), len(self._columns)
        rows = self._csv_rows()
        while True:
            numbers, cells = [], []
            for number, row in itertools.islice(rows, _PIECE_ROWS):
                if len(row) > width and any(row[width:]) and _may_be_split(row, column, width):
                    raise self.error(
                        number, f"it has {len(row)} cells, and the header {width}. Put quotes around such cells."
                    )
                numbers.append(number)
                cells.append(row[column] if column < len(row) else "")
            if not numbers:
                return
            yield numbers, cells

    def _csv_rows(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(_LONGEST_LINE)
        with self._text() as text:
            list(itertools.islice(text, self._skipped))
            reader = csv.reader(text, delimiter=self._separator, skipinitialspace=True)
            column, row, line = self._columns.index(self._time), [""], self._skipped
            try:
                for row in reader:
                    begins, line = line + 1, self._skipped + reader.line_num
                    cell = row[column] if column < len(row) else ""
                    # Logs that were joined have their header more than once.
                    if cell[:1].isdigit() or not (_is_empty("".join(row)) or cell.lstrip("\ufeff") == self._time):
                        yield line, row
                if row and row[-1].endswith("\n") and begins < line:
                    raise self.error(begins, "a quote is never closed, which swallows the rows after it. Close it.")
            except csv.Error as error:
                raise self.error(
                    self._skipped + reader.line_num, f"this is not CSV: {error}. Mend its quotes."
                ) from None

    def _cells_of_inputs(self, lines: dict[int, int]) -> Iterator[tuple[int, str]]:
        """Yields the JSON that holds the inputs of those lines: a cell, or the whole line."""
        last = max(lines)
        if not self._separator:
            with self._text() as text:
                numbered = enumerate(itertools.islice(text, last), 1)
                yield from ((number, line) for number, line in numbered if number in lines)
        elif self._inputs in self._columns:
            column = self._columns.index(self._inputs)
            rows = itertools.takewhile(lambda pair: pair[0] <= last, self._csv_rows())
            yield from ((n, row[column]) for n, row in rows if n in lines and "".join(row[column : column + 1]).strip())
        elif self._loose(dict.fromkeys(self._columns)):
            rows = itertools.takewhile(lambda pair: pair[0] <= last, self._csv_rows())
            named = ((n, dict(zip(self._columns, row, strict=False))) for n, row in rows if n in lines)
            yield from ((n, json.dumps(self._loose(row))) for n, row in named)

    def _json(self, text: str, line: int) -> dict[str, Any]:
        try:
            text.encode()
            row = json.loads(text.strip().lstrip("\ufeff").removesuffix(","))
        except UnicodeError:
            raise self.error(line, "this is not UTF-8 text. Save the file as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            reason = (
                error.msg.removesuffix(" starting at").removesuffix(" at")
                if isinstance(error, json.JSONDecodeError)
                else "it nests too deeply"
            )
            raise self.error(line, f"broken JSON: {reason}. Mend or remove that line.") from None
        if not isinstance(row, dict):
            raise self.error(line, f"this is no JSON object. Write each request as {_AN_EXAMPLE}.")
        return row

    @contextlib.contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with self._bytes() as file:
            encoding = encoding_of(file.read(4)).replace("utf-8", "utf-8-sig")
            file.seek(0)
            # Other columns may hold any bytes, as they are never read.
            yield io.TextIOWrapper(file, encoding, "surrogateescape")

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[Any]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise InputError(f"{self.path} is no plain file, and a log is read more than once. Save it to one.")
            with self.path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError):
            raise InputError(f"{self.path} is cut off or damaged. Export it again.") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None


def _may_be_split(row: list[str], column: int, width: int) -> bool:
    """Returns whether a separator within the time, such as a decimal comma, may be why a row has too many cells."""
    return column == width - 1 or (
        row[column].isdigit() and row[column + 1].isdigit() and len(row[column]) <= _DIGITS_OF_SECONDS
    )


def _is_empty(line: str) -> bool:
    return not (text := line.strip(" \t\r\n\x1a\xa0\ufeff")) or text.startswith(("#", "//", "```"))
