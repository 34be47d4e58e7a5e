"""The order in which the rows of an input file are sent. It follows from the number of rows and the draw alone."""

import math

import numpy as np
from numpy.typing import NDArray

_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2
_FIRST_BLOCK = 16


def row_order(rows: int, draw: int, first: int, count: int) -> NDArray[np.intp]:
    """Returns a stretch of an endless order, in which every row comes once before any comes again.

    Each round is shuffled anew, so that costly rows meet by chance as they do in real traffic. Draw 0 is for the
    search's short runs, and starts with rows that are spread evenly over the file.
    """
    chance = np.random.default_rng(draw)
    rounds = [chance.permutation(rows) if draw else _spread_evenly(rows, chance)]
    later = chance.random((math.ceil((first + count) / rows) - 1, rows)).argsort(axis=1)
    return np.concatenate([*rounds, later.ravel()])[first : first + count]


def _spread_evenly(rows: int, chance: np.random.Generator) -> NDArray[np.intp]:
    """Returns an order of the rows in which each block stands for the whole file.

    The blocks double in size, since a longer run needs less help.
    """
    # Steps of the golden ratio fill a range most evenly. One without a common factor reaches every row.
    step = next(step for step in range(max(1, round(rows * _GOLDEN_SHARE)), 2 * rows + 1) if math.gcd(step, rows) == 1)
    blocks = np.frexp(np.arange(rows) // _FIRST_BLOCK)[1]
    return np.asarray((rows // 2 + step * np.lexsort((chance.random(rows), blocks))) % rows)
