"""What both sides know of perf_analyzer's `--shape` and `--request-intervals`."""

from collections.abc import Iterable

from tritune.common.trial import Flag, flag_values

LONGEST_CYCLE_S = 20.0  # Of a file of request intervals that is replayed whole in each window.


def given_shapes(flags: Iterable[Flag]) -> dict[str, list[int]]:
    pairs = (value.rpartition(":") for value in flag_values(flags, "shape"))
    return {name: [int(size) for size in sizes.split(",")] for name, _, sizes in pairs}
