"""The shapes that perf_analyzer's `--shape` gives to a model's inputs."""

from collections.abc import Iterable

from tritune.common.trial import Flag, flag_values


def given_shapes(flags: Iterable[Flag]) -> dict[str, list[int]]:
    pairs = (value.rpartition(":") for value in flag_values(flags, "shape"))
    return {name: [int(size) for size in sizes.split(",")] for name, _, sizes in pairs}
