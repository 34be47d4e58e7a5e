"""The formats of a request log: JSON Lines, CSV, and a web server's access log. Each is read in pieces."""

import collections
import csv
import heapq
import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tritune.common import json_tokens
from tritune.common.errors import InputError
from tritune.coordinator.traffic.log_file import LONGEST_LINE, PIECE_BYTES, LogFile
from tritune.coordinator.traffic.row_fields import Key, fields_of, plain_key

AN_EXAMPLE = '{"timestamp": 1700000000.25, "inputs": {"IN": [1, 2]}}'
EXTRA_CELLS = "cells beyond the header"  # The key under which a CSV row has them.
_PIECE_ROWS = 50_000
_LINES_ABOVE_THE_ROWS = 30  # Exports put titles there.
_LONGEST_HEADER, _LONGEST_TIME = 1 << 16, 100
_FIRST_ROWS = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For a file of one column, in which a comma can only be a part of the time.
_DIGITS_OF_SECONDS = 10
# The first brackets hold the time, and a request in quotes follows. nginx, Apache, Envoy and HAProxy all write that.
_ACCESS_LINE = re.compile(r'[^\["]{0,300}\[(\d[^\]]{15,40})\][^"]{0,500}"')
_REQUEST_LINE = re.compile(r'"[A-Z]+ \S+ HTTP/')
# What load balancers, monitors and clients ask of a server besides inferences.
_PROBE = r"/(?:health\w*(?:/(?:live|read)\w*)?|(?:ready|live)z?|ping|metrics|v1/models)/?(?=[?\s\"]|$)"
_PROBE_HINT = re.compile(_PROBE)
_PROBE_TARGET = re.compile(rf"(?:(?:GET|HEAD) )?(?:https?:/)?(?:/[\w.:-]+)*{_PROBE}")
_TARGET_NAME = "(?:path|ur[il]|request|endpoint|route|target)"
_PROBE_IN_JSON = re.compile(rf'{_TARGET_NAME}"\s*:\s*"{_PROBE_TARGET.pattern}', re.IGNORECASE)

Record = dict[str, Any]
Piece = tuple[Sequence[int], list[Any]]  # The numbers of some lines, and what each has for its time.


@dataclass(frozen=True)
class Format:
    file: LogFile
    skipped: int  # The lines before the first row.
    probes: list[int] = field(default_factory=list, kw_only=True)  # The rows that `times` left out, piece by piece.

    def times(self, key: Key) -> Iterator[Piece]:
        raise NotImplementedError

    def record(self, lines: list[str], number: int) -> Record:
        """Returns the keys and values of the row that starts at line `number`."""
        raise NotImplementedError

    def row_lines(self, first: str, following: Iterator[str]) -> list[str]:
        """Returns all the lines of the row that starts with `first`."""
        return [first]

    def is_row(self, line: str) -> bool:
        return not _is_empty(line)

    def first_records(self) -> dict[int, Record]:
        records, number, size = {}, self.skipped + 1, 0
        with self.file.text() as text:
            _skip(text, self.skipped)
            for line in text:
                lines = self.row_lines(line, text)
                if self.is_row(line):
                    records[number] = self.record(lines, number)
                number, size = number + len(lines), size + sum(map(len, lines))
                if len(records) == _FIRST_ROWS or (records and size > PIECE_BYTES):
                    break
        return records

    def is_probe(self, line: str) -> bool:
        """Returns whether a line is that of a health check or the like."""
        raise NotImplementedError

    def _pieces(self) -> Iterator[tuple[Sequence[int], list[str]]]:
        number = self.skipped + 1
        with self.file.text() as text:
            _skip(text, self.skipped)
            while lines := text.readlines(PIECE_BYTES):
                numbers: Sequence[int] = range(number, number + len(lines))
                number += len(lines)
                if _PROBE_HINT.search("".join(lines)):  # Far quicker than a look at each line.
                    keeps = [not (_PROBE_HINT.search(line) and self.is_probe(line)) for line in lines]
                    numbers, lines = list(itertools.compress(numbers, keeps)), list(itertools.compress(lines, keeps))
                    self._leave_out(keeps.count(False))
                yield numbers, lines

    def _leave_out(self, rows: int) -> None:
        if rows:
            self.probes.append(rows)

    def value(self, record: Record, key: Key, number: int) -> Any:
        if len(key) == 1:
            return record.get(key[0])
        return next((one.value for one in fields_of(record, self.file.where(number)) if one.key == key), None)


class JsonLines(Format):
    def is_probe(self, line: str) -> bool:
        return bool(_PROBE_IN_JSON.search(line))

    def times(self, key: Key) -> Iterator[Piece]:
        shape: Any = Any
        for step in reversed(key):  # A decoder that skips all other keys is many times as quick.
            shape = msgspec.defstruct("Row", [("inner", shape, None)], rename={"inner": step}, gc=False)
        decode = msgspec.json.Decoder(shape).decode
        time_of = operator.attrgetter(".".join(["inner"] * len(key)))
        for numbers, lines in self._pieces():
            try:
                yield numbers, list(map(time_of, map(decode, lines)))
            except (ValueError, AttributeError, RecursionError):  # Python's own reader takes more, and says why.
                kept = {number: line for number, line in zip(numbers, lines, strict=True) if not _is_empty(line)}
                yield list(kept), [self.value(self.record([line], n), key, n) for n, line in kept.items()]

    def record(self, lines: list[str], number: int) -> Record:
        try:
            lines[0].encode()
            record = json_tokens.parse(lines[0].strip().lstrip("\ufeff").removesuffix(","))
        except UnicodeError:
            raise self.file.error(number, "this is not UTF-8 text. Save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            reason = error.msg.removesuffix(" starting at").removesuffix(" at")
            raise self.file.error(number, f"broken JSON: {reason}. Mend or remove that line.") from None
        except ValueError as error:
            reason = str(error) if isinstance(error, json_tokens.TooDeep) else "it has too long a number"
            raise self.file.error(number, f"{reason}. Mend or remove that line.") from None
        if not isinstance(record, dict):
            raise self.file.error(number, f"this is no JSON object. Write each request as {AN_EXAMPLE}.")
        return record


class AccessLog(Format):
    def is_probe(self, line: str) -> bool:
        return bool(_PROBE_TARGET.match(line.partition('"')[2]))

    def times(self, key: Key) -> Iterator[Piece]:
        for numbers, lines in self._pieces():
            kept = {number: line for number, line in zip(numbers, lines, strict=True) if not _is_empty(line)}
            if key == ("time",):
                yield list(kept), [match and match[1] for match in map(_ACCESS_LINE.match, kept.values())]
            else:
                yield list(kept), [self.value(self.record([line], n), key, n) for n, line in kept.items()]

    def record(self, lines: list[str], number: int) -> Record:
        if not (match := _ACCESS_LINE.match(lines[0])):
            return {}
        request, _, rest = lines[0][match.end() :].partition('"')
        # nginx writes the quotes of a logged body so.
        return {"time": match[1], "request": request, "message": rest.strip().replace("\\x22", '"')}


@dataclass(frozen=True)
class Csv(Format):
    separator: str
    names: list[str]

    def times(self, key: Key) -> Iterator[Piece]:
        column, width = self.names.index(key[0]), len(self.names)
        rows = self._rows(column)
        while True:
            numbers, cells = [], []
            for number, row in itertools.islice(rows, _PIECE_ROWS):
                if len(row) > width and any(row[width:]) and _may_be_split(row, column, width):
                    raise self.file.error(
                        number, f"it has {len(row)} cells, and the header {width}. Put quotes around such cells."
                    )
                cell = row[column] if column < len(row) else ""
                numbers.append(number)
                cells.append(self.value({key[0]: cell}, key, number) if key[1:] else cell[:_LONGEST_TIME])
            if not numbers:
                return
            yield numbers, cells

    def record(self, lines: list[str], number: int) -> Record:
        cells: list[str] = next(self._reader(lines), [])
        record = dict.fromkeys(self.names, "") | dict(reversed(list(zip(self.names, cells, strict=False))))
        if extra := "".join(cells[len(self.names) :]).strip():
            record[EXTRA_CELLS] = extra
        return record

    def row_lines(self, first: str, following: Iterator[str]) -> list[str]:
        ahead, behind = itertools.tee(itertools.chain([first], following))
        reader = self._reader(ahead)
        try:
            next(reader)
        except csv.Error as error:
            raise InputError(f"{self.file.path} is not CSV: {error}. Mend its quotes.") from None
        return list(itertools.islice(behind, reader.line_num))

    def is_row(self, line: str) -> bool:
        """A row may start as a comment does, as with an id such as #7."""
        cells = line.split(self.separator, maxsplit=len(self.names))
        return not _is_empty("".join(cells)) or any(cell.strip(' "')[:1].isdigit() for cell in cells[1:])

    def _reader(self, lines: Iterable[str]) -> Any:
        csv.field_size_limit(LONGEST_LINE)
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True)

    def _rows(self, column: int) -> Iterator[tuple[int, list[str]]]:
        with self.file.text() as text:
            _skip(text, self.skipped)
            reader, row, line, probes = self._reader(text), [""], self.skipped, 0
            targets = [place for place, name in enumerate(self.names) if re.search(f"{_TARGET_NAME}$", plain_key(name))]
            try:
                for row in reader:
                    begins, line = line + 1, self.skipped + reader.line_num
                    cell = row[column] if column < len(row) else ""
                    # Logs that were joined have their header more than once.
                    is_header = cell.lstrip("\ufeff") == self.names[column]
                    may_probe = targets and _PROBE_HINT.search(" ".join(row))  # Quicker than the match.
                    if may_probe and any(_PROBE_TARGET.match(row[place]) for place in targets if place < len(row)):
                        probes += 1
                    elif cell[:1].isdigit() or not (is_header or _is_empty("".join(row))):
                        yield begins, row
                self._leave_out(probes)
                if row and row[-1].endswith("\n") and begins < line:
                    problem = "a quote is never closed, which swallows the rows after it. Close it."
                    raise self.file.error(begins, problem)
            except csv.Error as error:
                problem = f"this is not CSV: {error}. Mend its quotes."
                raise self.file.error(self.skipped + reader.line_num, problem) from None


def possible_formats(file: LogFile) -> Iterator[Format]:
    """Yields the ways in which a log might be read, the likeliest first. Any of its first lines may be a header."""
    with file.text() as text:
        head = [line.strip()[:_LONGEST_HEADER] for line in itertools.islice(text, _LINES_ABOVE_THE_ROWS)]
    for number, line in enumerate(head):
        if line == "{" or re.match(r"\[\s*(\{|$)", line):
            raise file.error(number + 1, "a log has one JSON object on each line. `jq -c '.[]'` writes that.")
        if line.startswith("{"):
            yield JsonLines(file, number)
            return
        if _ACCESS_LINE.match(line) and _REQUEST_LINE.search(line):
            yield AccessLog(file, number)
            return
        splits = {one: next(csv.reader([line], delimiter=one, skipinitialspace=True), []) for one in _SEPARATORS}
        widest_first = sorted(splits.items(), key=lambda pair: -len(pair[1]))
        choices = {one: names for one, names in widest_first if len(names) > 1} or {_NO_SEPARATOR: splits[","]}
        # A title may have the word too, so spaces separate only where the next line has as many cells.
        if len(words := line.split()) == len("".join(head[number + 1 : number + 2]).split()):
            choices[" "] = words
        yield from (Csv(file, number + 1, separator, names) for separator, names in choices.items() if names)


def read_rows(form: Format, numbers: Iterable[int], most_bytes: int) -> dict[int, Record]:
    """Returns the rows that start at those lines. Where they are too large together, those named first win."""
    ranks = {number: rank for rank, number in enumerate(numbers)}
    kept: list[tuple[int, int, list[str]]] = []  # A heap, with the least wanted on top.
    size = passed = 0
    with form.file.text() as text:
        for number in sorted(ranks):
            _skip(text, number - 1 - passed)
            lines = form.row_lines(next(text, ""), text)
            passed, size = number - 1 + len(lines), size + sum(map(len, lines))
            heapq.heappush(kept, (-ranks[number], number, lines))
            while size > most_bytes and len(kept) > 1:
                size -= sum(map(len, heapq.heappop(kept)[2]))
    return {number: form.record(lines, number) for _, number, lines in kept}


def _skip(lines: Iterator[str], count: int) -> None:
    collections.deque(itertools.islice(lines, count), maxlen=0)


def _may_be_split(row: list[str], column: int, width: int) -> bool:
    """Returns whether a separator within the time, such as a decimal comma, may be why a row has too many cells."""
    return column == width - 1 or (
        row[column].isdigit() and row[column + 1].isdigit() and len(row[column]) <= _DIGITS_OF_SECONDS
    )


def _is_empty(line: str) -> bool:
    return not (text := line.strip(" \t\r\n\x1a\xa0\ufeff")) or text.startswith(("#", "//", "```"))
