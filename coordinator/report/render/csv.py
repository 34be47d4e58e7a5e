"""Renders rows as CSV that is safe to print and to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tritune.common.errors import printable


def as_csv(rows: Sequence[Sequence[str | float]]) -> bytes:
    text = io.StringIO()
    cells = ([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue().encode(errors="replace")


def dicts_as_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Returns rows that have the same keys as CSV. None is an empty cell, and a boolean is 0 or 1."""

    def cell(value: Any) -> str | float:
        return "" if value is None else int(value) if isinstance(value, bool) else value

    return as_csv([list(rows[0]), *([cell(value) for value in row.values()] for row in rows)])


def _as_text(cell: str) -> str:
    """Makes a cell harmless: a terminal obeys control characters, and a spreadsheet runs what looks like a formula."""
    cell = printable(re.sub("[\t\n]", "?", cell))
    return f"'{cell}" if cell.lstrip(" ").startswith(tuple("=+-@")) else cell
