"""MIG: which slice a GPU's name stands for, and the ways in which slices fit on a whole GPU."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tritune.common.hardware import Gpu

_NAME = re.compile(r"(?P<board>.+?) MIG (?P<profile>(?P<compute>\d)g\.(?P<memory>\d+)gb)")
# By a part of a board's name: its parts of compute, and its GB of memory where the name does not give them.
_BOARDS = {
    **dict.fromkeys(("A100", "A800", "H100", "H800"), (7, 80)),
    "GH200": (7, 96),
    "H200": (7, 141),
    "H20": (7, 96),
    "B200": (7, 180),
    "A30": (4, 24),
    "RTX PRO 6000": (4, 96),
}


class Slice(NamedTuple):
    board: str  # The name of the whole GPU.
    profile: str  # As nvidia-smi takes it, such as 3g.40gb.
    share: float  # Of the board's compute.
    parts: int  # Of its memory, which lie side by side.
    starts: tuple[int, ...]  # The parts at which it may begin.


def is_slice(gpu: Gpu) -> bool:
    return gpu.uuid.startswith("MIG-")


def slice_of(gpu: Gpu) -> Slice | None:
    """Returns the slice that a GPU is, or None if it is none, or its board's layouts are not known."""
    found = _NAME.fullmatch(gpu.name)
    known = next((one for name, one in _BOARDS.items() if found and re.search(rf"{name}\b", found["board"])), None)
    if found is None or known is None:
        return None
    (all_compute, gigabytes), compute = known, int(found["compute"])
    if "GH200" not in found["board"] and (stated := re.search(r"(\d+)GB", found["board"])):  # That one's is its RAM.
        gigabytes = int(stated[1])
    all_parts = 2 ** math.ceil(math.log2(all_compute))
    parts = min(all_parts, 2 ** max(0, round(math.log2(all_parts * int(found["memory"]) / gigabytes))))
    starts = tuple(start for start in range(0, all_parts, parts) if start + compute <= all_compute)
    return Slice(found["board"], found["profile"], compute / all_compute, parts, starts)


def layouts(slices: Mapping[str, Slice]) -> list[tuple[tuple[int, str], ...]]:
    """Returns one way to fill a board for each mix of slices: where each begins, and its key among `slices`."""
    end = max(start + one.parts for one in slices.values() for start in one.starts)

    def from_part(start: int) -> Iterator[tuple[tuple[int, str], ...]]:
        if start >= end:
            yield ()
            return
        for key, one in slices.items():
            for rest in from_part(start + one.parts) if start in one.starts else ():
                yield ((start, key), *rest)
        yield from from_part(start + 1)

    by_mix: dict[tuple[str, ...], tuple[tuple[int, str], ...]] = {}
    for layout in from_part(0):
        by_mix.setdefault(tuple(sorted(key for _, key in layout)), layout)
    return [layout for mix, layout in by_mix.items() if not any(tuple(sorted([*mix, key])) in by_mix for key in slices)]
