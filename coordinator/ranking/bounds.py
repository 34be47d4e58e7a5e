"""What a number of samples can prove. SciPy is imported on use, as loading it takes half a second."""

import math

import numpy as np

OUTSIDE = 0.025  # The chance that the truth lies beyond one end of a 95% interval.
RISK = 0.01  # The chance of confirming a limit that is only just broken. MLPerf's LoadGen takes the same.
WIDEST_HALF_WIDTH = 20.0  # Of an interval, as a logarithm. A wider one says no more, and could overflow.
_MORE_SAMPLES = np.geomspace(1, 1000, 140)


def student(degrees: float) -> float:
    """Returns half a 95% interval, in standard errors."""
    from scipy import special

    return float(special.stdtrit(degrees, 1 - OUTSIDE))


def widened(value: float, interval: tuple[float, float], error: float) -> tuple[float, float]:
    """Returns a value's interval with a further, independent error, which is given as a logarithm."""
    down, up = (math.exp(math.hypot(math.log(end / value), error)) for end in interval)
    return value / down, value * up


def share_interval(events: float, samples: float) -> tuple[float, float]:
    """Returns Clopper and Pearson's 95% interval for the share of events.

    The counts need not be whole, as they are those of independent samples.
    """
    from scipy import special

    low = float(special.betaincinv(events, samples - events + 1, OUTSIDE)) if events > 0 else 0.0
    return low, float(special.betaincinv(events + 1, samples - events, 1 - OUTSIDE)) if events < samples else 1.0


def fewest_samples(allowed: float, risk: float = RISK) -> float:
    """Returns how many samples prove a share to be below `allowed`, if none is an event: 459 for a share of 1%."""
    return math.ceil(math.log(risk) / math.log1p(-allowed)) if allowed < 1 else 0.0


def samples_to_prove(seen: float, allowed: float, samples: float) -> float:
    """Returns how many samples prove a share to be below `allowed`, if events go on at the share that was seen."""
    from scipy import special

    if seen >= allowed:
        return math.inf
    counts = max(samples, fewest_samples(allowed)) * _MORE_SAMPLES
    proves = special.betaincinv(seen * counts + 1, (1 - seen) * counts, 1 - RISK) <= allowed
    return float(counts[proves.argmax()]) if proves.any() else math.inf


def events_at(chance: float, share: float, samples: float) -> float:
    """Returns the count that the events stay at or below with the given chance.

    Each sample is an event with the probability `share`.
    """
    from scipy import special

    return float(special.bdtrik(chance, samples, share))


def chance_of_at_most(events: int, share: float, samples: int) -> float:
    """Returns the chance of no more than so many events, where each sample is one with the probability `share`."""
    from scipy import special

    return float(special.bdtr(events, samples, share))
