"""The whole GPUs that a plan may take: what each costs, and which slots it gives."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tritune.common.hardware import Hardware
from tritune.coordinator.packing import mig


class Board(NamedTuple):
    """A whole GPU in one layout. On a host without GPUs it is an agent's slot."""

    price: float
    places: tuple[tuple[int, str], ...]  # Where each slot begins on it, and the slot's hardware class.


def classes_on(boards: Iterable[Board]) -> set[str]:
    """Returns the hardware classes of which the boards have slots."""
    return {hardware for board in boards for _, hardware in board.places}


def boards_of(classes: Mapping[str, Hardware], prices: Mapping[str, float]) -> list[Board]:
    """Returns the boards of the classes. `prices` are those of their slots, and without any each board counts as 1.

    A slice is paid for by the whole GPU, which costs what its dearest slices would come to.
    """
    boards, sliced = [], defaultdict[str, dict[str, mig.Slice]](dict)
    for key, hardware in classes.items():
        if hardware.gpus and (own := mig.slice_of(hardware.gpus[0])):
            sliced[own.board][key] = own
        elif not prices or key in prices:
            boards.append(Board(prices[key] / max(1, len(hardware.gpus)) if prices else 1.0, ((0, key),)))
    for slices in sliced.values():
        whole = [prices[key] / len(classes[key].gpus) / one.share for key, one in slices.items() if key in prices]
        if whole or not prices:
            boards += [Board(max(whole, default=1.0), layout) for layout in mig.layouts(slices)]
    return boards
