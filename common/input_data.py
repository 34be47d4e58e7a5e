"""perf_analyzer's ways to describe a model's inputs: `--shape` and `--input-data`."""

from collections.abc import Iterable
from typing import Any

from tritune.common.trial import Flag, flag_values


def given_shapes(flags: Iterable[Flag]) -> dict[str, list[int]]:
    pairs = (value.rpartition(":") for value in flag_values(flags, "shape"))
    return {name: [int(size) for size in sizes.split(",")] for name, _, sizes in pairs}


def first_request(document: Any) -> dict[str, Any]:
    """Returns the tensors of the first request in an input-data file, or an empty dict if it has none."""
    step = document.get("data") if isinstance(document, dict) else None
    while isinstance(step, list) and step:  # Streams of steps nest one level deeper.
        step = step[0]
    return step if isinstance(step, dict) else {}
