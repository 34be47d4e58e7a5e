"""How far a log's times were rounded, as the gaps between them show."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tritune.common.errors import InputError
from tritune.coordinator.traffic.log_times import Times

_SECOND = 1_000_000  # All times here are in microseconds.
_CLOCK_UNITS = (60 * _SECOND, _SECOND, _SECOND // 10, _SECOND // 100)  # Anything finer makes no burst worth spreading.
_LONGEST_GUESS_S = 61
_ROWS_JUDGED = 1_000_000
_FEWEST_GAPS = 5  # Fewer may well have a common step by chance.
_JITTER = 0.02  # Of a step, for a log that is written at intervals by a timer.
_NEARLY_ALL = 0.9
LONG_BUCKET_S = 10  # A series with buckets this long may leave out the empty ones.


class Spacing(NamedTuple):
    resolution_s: float  # 0 where the times are fine, or no two requests share one.
    bucket_s: float  # The even step at which the rows come, as a dashboard's do, or else 0.
    is_level: bool  # There are as many rows at each time.


def spacing_of(times: Times, began: float) -> Spacing:
    """`times` count from `began`, in any order."""
    instants, counts = np.unique((times[:_ROWS_JUDGED] * _SECOND).round(), return_counts=True)
    gaps = np.diff(instants).clip(max=2**62).astype(np.int64)
    if not len(gaps):
        return Spacing(0.0, 0.0, is_level=False)
    step, usual = int(np.gcd.reduce(gaps)), float(np.quantile(gaps, 1 - _NEARLY_ALL, method="lower"))
    is_even = _holds_for_nearly_all(abs(gaps - usual) <= _JITTER * usual)
    is_stepped = is_even and usual >= (1 - _JITTER) * _SECOND
    has_buckets = len(gaps) > 1 and (is_stepped or step >= LONG_BUCKET_S * _SECOND)
    bucket_s = usual / _SECOND if has_buckets else 0.0
    is_level = _holds_for_nearly_all(counts == np.median(counts))
    if counts.max() == 1:
        return Spacing(0.0, bucket_s, is_level)

    start = round(began % 60 * _SECOND)
    clock_unit = next((unit for unit in _CLOCK_UNITS if step % unit == 0 and start % unit == 0), 0)
    is_mostly_tied = (counts > 1).mean() >= 0.5
    multiples = gaps / usual
    if len(gaps) < _FEWEST_GAPS:
        resolution = float(clock_unit)
    elif is_mostly_tied and _holds_for_nearly_all(abs(multiples - multiples.round()) <= _JITTER):
        resolution = float(np.median(gaps / multiples.round().clip(min=1)))
    elif is_even:  # A client that keeps a pace, and now and then sends several at once.
        resolution = _SECOND if clock_unit >= _SECOND else 0
    else:
        resolution = step
    return Spacing(resolution / _SECOND if resolution >= _CLOCK_UNITS[-1] else 0.0, bucket_s, is_level)


def explain(path: Path, resolution_s: float) -> str:
    """Returns a warning that requests were spread. It raises an error where a wrong guess would hide too much."""
    if resolution_s > _LONGEST_GUESS_S:
        raise InputError(
            f"{path}: its requests come in groups {resolution_s:,.0f} s apart, which may be rounded times or true "
            "bursts. Give traffic_resolution: the seconds to which they were rounded, or 0 for true bursts."
        )
    return (
        f"Its times look rounded to {resolution_s:.3g} s, so requests with one timestamp were spread over that span. "
        "If they truly came at once, give --traffic-resolution 0."
    )


def _holds_for_nearly_all(truths: NDArray[np.bool_]) -> bool:
    return bool(truths.mean() >= _NEARLY_ALL)
