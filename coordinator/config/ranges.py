"""The ranges that a search covers, and the steps that it takes through them."""

import math

from tritune.coordinator.config.options.search import SearchOptions

RATES_PER_DOUBLING = 16


def search_range(options: SearchOptions, name: str) -> tuple[int, int]:
    """Returns the low and high ends of a searched range.

    A bound that the user did not give yields to the one that they did.
    """
    low_name = f"run_config_search_min_{name}"
    low, high = getattr(options, low_name), getattr(options, f"run_config_search_max_{name}")
    return (low, max(low, high)) if low_name in options.given else (min(low, high), high)


def doubling(low: int, high: int) -> tuple[int, ...]:
    return tuple(low << step for step in range(high.bit_length()) if low << step <= high)


def fine_steps(low: int, high: int) -> tuple[int, ...]:
    """Returns the steps from `low` to `high`, with eight to each doubling."""
    steps = (part << octave for octave in range(high.bit_length()) for part in range(1, 17))
    return tuple(sorted({high, *doubling(low, high), *(step for step in steps if low <= step <= high)}))


def rate_steps(low: float, high: float) -> tuple[float, ...]:
    """Returns request rates from `low` to `high`, about 4% apart. From 20 up they are whole numbers."""
    first, last = (RATES_PER_DOUBLING * math.log2(end) for end in (low, high))
    steps = (2 ** (step / RATES_PER_DOUBLING) for step in range(math.floor(first), math.ceil(last)))
    rounded = (round(step) if step >= 20 else float(f"{step:.3g}") for step in steps)
    kept = {low, high, *(step for step in rounded if low < step < high)}
    return tuple(int(step) if step == int(step) else step for step in sorted(kept))
