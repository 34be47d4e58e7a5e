"""Tells a table of counts or rates, as a dashboard exports it, from a log with a row for each request."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from tritune.common.errors import InputError
from tritune.coordinator.traffic.log_formats import EXTRA_CELLS
from tritune.coordinator.traffic.row_fields import Field, Key, Row, to_ignore, words_of

# A column of this name is a count wherever it stands.
_COUNT_NAME = re.compile(
    r"(?:n|num|numberof|total|http)?(?:requests|reqs|hits|calls|queries|invocations|inferences)(?:total|count)?"
    r"|(?:request|req|sample|doc|event|hit|call|inference)?(?:count|cnt)|(?:request|req|arrival)?rate"
    r"|(?:request|req|querie|call|inference)s?(?:per)?(?:s|sec|second|min|minute|hour)|[qr]p[sm]|value|sum"
)
_COUNT_WORDS = {"requests", "hits", "calls", "rate", "qps", "rps", "sum", "avg", "average", "mean", "increase"}
# What a log says of one request.
_REQUEST_WORDS = {
    *("status", "code", "duration", "latency", "elapsed", "time", "timestamp", "ms", "ttft", "bytes", "size"),
    *("length", "len", "tokens", "token", "isl", "osl", "id", "ids", "user", "session", "tenant", "port", "pid"),
    *("version", "level", "priority", "retry", "retries", "attempt", "temperature", "top", "seed", "cost"),
    *("inputs", "body", "usage"),
}
_NUMBER = re.compile(r"\s*(\d[\d,' ]*(?:\.\d+)?(?:e[+-]?\d+)?) ?[a-z/% ]{0,12}", re.IGNORECASE)  # Also `1.2K req/s`.
_FEWEST_TO_NUMBER_ROWS = 3


def refuse_counts(path: Path, rows: list[Row], is_series: bool) -> None:
    """Raises an error if the rows stand for many requests each. In a series, they come at even steps of time."""
    columns: dict[Key, list[Field]] = defaultdict(list)
    for row in rows:
        for field in row:
            if not field.has_parts and field.value not in (None, "") and field.path != EXTRA_CELLS:
                columns[field.key].append(field)
    for fields in columns.values():
        first = fields[0]
        is_named = len(first.key) == 1 and _COUNT_NAME.fullmatch(first.name)
        words = words_of(first.path)
        may_count = is_series and (words & _COUNT_WORDS or not words & _REQUEST_WORDS)
        if (is_named or may_count) and _are_counts([one.value for one in fields]):
            spacing = "its rows are evenly spaced, and " if is_series else ""
            raise InputError(
                f"{path}: {spacing}'{first.path}' looks like a count or a rate of requests, but a log needs a row for "
                "each request. Give such a log, or give the busiest rate as --target-rate. If each row is one "
                f"request, add {to_ignore(first.path)}."
            )


def _are_counts(values: list[object]) -> bool:
    """Returns whether most of the values are numbers, and they neither are all 1 nor only number the rows."""
    matches = (_NUMBER.fullmatch(str(value)[:40]) for value in values if isinstance(value, str | int | float))
    numbers = [float(re.sub("[,' ]", "", match[1])) for match in matches if match]
    if 2 * len(numbers) < len(values) or set(numbers) == {1}:
        return False
    is_index = len(numbers) >= _FEWEST_TO_NUMBER_ROWS and min(numbers) <= 1 and (np.diff(sorted(numbers)) == 1).all()
    return not is_index
