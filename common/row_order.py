"""The order in which the rows of an input file are sent. It follows from the number of rows and the draw alone."""

import math

import numpy as np
from numpy.typing import NDArray

_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2
_SHUFFLED_TOGETHER = 16


def row_order(rows: int, draw: int) -> NDArray[np.intp]:
    """Each row once.

    Draw 0 is for the search's short runs: any stretch of it is spread evenly over the file. The others are plain
    shuffles, in which costly rows meet by chance as they do in real traffic.
    """
    chance = np.random.default_rng(draw)
    if draw:
        return chance.permutation(rows)
    # Steps of the golden ratio fill a range most evenly. One without a common factor reaches every row.
    step = next(step for step in range(max(1, round(rows * _GOLDEN_SHARE)), 2 * rows + 1) if math.gcd(step, rows) == 1)
    places = np.arange(rows)
    return (rows // 2 + step * np.lexsort((chance.random(rows), places // _SHUFFLED_TOGETHER))) % rows
