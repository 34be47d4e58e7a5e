"""Splits an output into parts of unlike size, so that its large values cannot hide what happens to its small ones.

A detector gives boxes in pixels and scores from 0 to 1 in one tensor. Its norm is that of the boxes alone.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tritune.common.output_sample import sampled_places

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]

_FAR_SMALLER = 16  # A row or column is a part of its own if the rest is so many times as large.
_SMALLER_AGAIN = 4  # The same within such a part, where class ids may lie beside scores.
_FEWEST_VALUES = 4  # Fewer may all be small by chance.
_NEGLIGIBLE = 1e-6  # Values below this share of the largest are not split any further.


def small_parts(shape: tuple[int, ...], answers: Sequence[Values], may_be_chance: bool = True) -> list[Mask]:
    """Returns the parts whose values are far smaller than the others' in all these answers.

    Each answer has the values of one tensor of that shape, or their sample. A part is a set of places along one axis.
    """
    squares = np.mean(np.square(answers), axis=0)
    places = np.unravel_index(sampled_places(int(np.prod(shape)), len(squares)), shape) if len(squares) > 1 else ()
    fewest = _FEWEST_VALUES / len(answers) if may_be_chance else 1
    return [part for along_axis in places for part in _split(along_axis, squares, fewest)]


def changed_part(theirs: Values, ours: Values) -> Mask | None:
    """Returns the values that differ at all, unless they are too few to judge.

    Those that stay the same may be huge and lie anywhere, as the masked ones among logits do.
    """
    changed: Mask = theirs != ours
    return changed if changed.sum() >= _FEWEST_VALUES else None


def _split(places: NDArray[np.intp], squares: Values, fewest: float) -> Iterator[Mask]:
    """Yields ever smaller parts. `places` has each value's place along one axis, which needs `fewest` values."""
    counts = np.bincount(places)[places]
    sizes = np.sqrt(np.bincount(places, squares)[places] / counts)  # Of each value's row or column.
    part, is_known = np.ones(len(places), bool), counts >= fewest
    factor = _FAR_SMALLER
    while (size := np.sqrt(squares[part].mean())) > _NEGLIGIBLE * sizes.max():
        part, factor = part & is_known & (sizes < size / factor), _SMALLER_AGAIN
        if not part.any():
            return
        yield part
