"""Which values of a large output an agent sends for the output check."""

import functools

import numpy as np
from numpy.typing import NDArray


@functools.lru_cache(maxsize=16)
def sampled_places(size: int, count: int) -> NDArray[np.intp]:
    """Returns the places of a sample in a flattened tensor. They are the same for every config."""
    return np.arange(size) if count >= size else np.random.default_rng(0).choice(size, count, replace=False)
