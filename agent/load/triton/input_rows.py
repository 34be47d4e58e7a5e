"""The rows of the user's input files. perf_analyzer sends a file from its top, so each run gets a sample of its own."""

import functools
import json
import mmap
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritune.agent.failures import failed
from tritune.common import outcome
from tritune.common.json_tokens import tokens
from tritune.common.row_order import row_order

_DATA, _EXPECTED = b'"data"', b'"validation_data"'
_ROW_DEPTH = 2  # Within the document, and within its list.


@dataclass(frozen=True, eq=False)
class _Spans:
    """Records where each entry of a list starts and ends in its file."""

    path: Path
    bounds: "array[int]"

    def __len__(self) -> int:
        return len(self.bounds) // 2

    def read(self, number: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.bounds[2 * number])
            return file.read(self.bounds[2 * number + 1] - self.bounds[2 * number])


class InputRows:
    """Indexes the rows of the input files, and holds only their positions in memory.

    A row is one request, or a whole sequence for a model that takes sequences.
    """

    are_fresh = False  # Whether each run gets rows that were never sent before.

    def __init__(self, paths: Sequence[Path], in_sequence: bool) -> None:
        found = [_find_rows(path, in_sequence) for path in paths]
        self._data, self._expected = (tuple(one[key] for one in found) for key in (_DATA, _EXPECTED))
        self.count = sum(map(len, self._data))
        self.has_empty_tensors = any(map(_has_empty_tensor, paths))

    def first_request(self, number: int) -> dict[str, Any]:
        try:
            row = json.loads(_read(self._data, number))
        except (ValueError, RecursionError) as error:
            message = f"Row {number + 1} of the input data is broken JSON: {str(error)[:100]}."
            raise failed(outcome.BAD_LOAD, message, "Mend the file that input-data names.") from None
        row = row[0] if isinstance(row, list) and row else row
        return row if isinstance(row, dict) else {}

    def checked_row(self, place: int) -> int:
        """Returns the number of the row that the output check sends at that place."""
        return int(row_order(self.count, 0, place, 1)[0])

    def choose(self, draw: int, first: int, wanted: int, most_bytes: float) -> list[int]:
        """Returns the numbers of the rows from position `first` of a draw onwards.

        It returns fewer than `wanted` if the rows are large.
        """
        return list(row_order(self.count, draw, first, max(1, min(wanted, self.count_within(most_bytes)))).tolist())

    def count_within(self, most_bytes: float) -> int:
        """Returns how many rows of the mean size fit into that many bytes, and at least one."""
        size = sum(spans.bounds[-1] - spans.bounds[0] for spans in self._data if spans.bounds)
        return max(1, int(most_bytes * sum(map(len, self._data)) / size))

    def write(self, numbers: Sequence[int], target: Path) -> None:
        """Writes the given rows to an input file.

        They are copied byte for byte.
        """
        has_expected = sum(map(len, self._expected)) == self.count
        lists = {_DATA: self._data} | ({_EXPECTED: self._expected} if has_expected else {})
        read = functools.cache(_read)  # A small file's rows come many times.
        with target.open("wb") as file:
            for opening, (key, spans) in zip((b"{", b","), lists.items(), strict=False):
                file.write(opening + key + b":[")
                file.writelines(b"," * bool(place) + read(spans, number) for place, number in enumerate(numbers))
                file.write(b"]")
            file.write(b"}")


def _read(files: Iterable[_Spans], number: int) -> bytes:
    for spans in files:
        if number < len(spans):
            return spans.read(number)
        number -= len(spans)
    raise IndexError(number)


def _has_empty_tensor(path: Path) -> bool:
    """The coordinator writes every tensor as raw bytes, so an empty one has just this form."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b'"b64":""') >= 0


def _find_rows(path: Path, in_sequence: bool) -> dict[bytes, _Spans]:
    lists = {key: _Spans(path, array("q")) for key in (_DATA, _EXPECTED)}
    # Steps that stand in one flat list are a single sequence, whose order matters. Lists of lists are sequences,
    # or else requests that are only grouped.
    opener = b"[" if in_sequence else b"{"
    key, depth, row_depth, is_flat = b"", 0, 0, False
    with path.open("rb") as file:
        for position, token in tokens(file):
            if token in b"[{":
                if key in lists and depth >= _ROW_DEPTH and not row_depth:
                    is_flat |= in_sequence and token != opener
                    if token == opener or is_flat:
                        lists[key].bounds.append(position)
                        row_depth = depth
                depth += 1
            elif token in b"]}":
                depth -= 1
                if row_depth and depth == row_depth:
                    lists[key].bounds.append(position + 1)
                    row_depth = 0
            elif depth == 1:
                key = token
    if depth or not lists[_DATA].bounds:
        message = "The input data is cut off." if depth else "The input data holds no request."
        raise failed(outcome.BAD_LOAD, message, 'Write it in UTF-8, as {"data": [{"INPUT": [1, 2]}]}.')
    for spans in lists.values() if is_flat else ():
        del spans.bounds[2:]  # The file then has one row, and goes to perf_analyzer as it is.
    return lists
