"""Whether a point's readings prove that it keeps a limit, and how much longer it must be held if they do not."""

import math
from dataclasses import dataclass, replace

from tritune.common.metrics import ERROR_RATE, METRICS
from tritune.coordinator.ranking import bounds
from tritune.coordinator.ranking.goal import Limit
from tritune.coordinator.ranking.pooling import Pool
from tritune.coordinator.ranking.tails import Tail

LONGEST_HOLD_S = 300.0  # Unless --min-duration asks for more.


@dataclass(frozen=True)
class Proof:
    """How much more measuring it takes to prove one limit."""

    needs_s: float = 0.0  # 0 when it is proved, and infinite when it cannot be.
    fewest_s: float = 0.0  # What it would still need if no request were ever late.
    is_against: bool = False  # The readings are why it cannot be proved, and not a lack of time or of timings.


def prove(pool: Pool, limit: Limit, is_held: bool) -> Proof:
    """Returns how far a pool's readings are from proving that a limit is kept."""
    value, seconds = pool.figures[limit.tag], sum(load.seconds for load in pool.loads)
    if limit.is_max and (found := counted_tail(pool, limit)):
        tail, share = found
        needs_s = tail.seconds_to_prove(share, limit.bound, pool.spread(limit.tag))
        return _by_counting(needs_s, tail.fewest_seconds(share), tail.seconds)
    if limit.tag == ERROR_RATE:
        if not limit.is_max or not 0 < limit.bound < 1:  # No run can prove that errors never happen.
            return Proof()
        samples = pool.error_samples
        needed, fewest = bounds.samples_to_prove(value, limit.bound, samples), bounds.fewest_samples(limit.bound)
        return _by_counting((needed - samples) * seconds / samples, fewest * seconds / samples, seconds)
    # A few short repeats give a wide interval, which a hold will narrow.
    interval = pool.interval(limit.tag) if is_held else None
    is_against = limit.is_crossed_by(interval)
    is_uncounted = limit.is_max and METRICS[limit.tag].percentile is not None
    return Proof(math.inf if is_against or is_uncounted else 0.0, is_against=is_against)


def counted_tail(pool: Pool, limit: Limit) -> tuple[Tail, float] | None:
    """Returns the timings behind a limit's percentile and its share, with their samples counted for a proof.

    Under a request rate, a pause makes late all the requests that arrive early in it. They are one sample.
    """
    if not (found := pool.tail(limit.tag)):
        return None
    tail, share = found
    late_s = (pool.pause_ms + tail.histogram.quantile(0.5) - limit.bound) / 1000 if pool.pause_ms else 0.0
    return replace(tail, samples=min(tail.samples, tail.seconds / late_s)) if late_s > 0 else tail, share


def _by_counting(needs_s: float, fewest_s: float, had_s: float) -> Proof:
    is_against = (
        had_s + needs_s > LONGEST_HOLD_S and needs_s > 0 and (fewest_s <= LONGEST_HOLD_S or math.isinf(needs_s))
    )
    return Proof(needs_s, max(0.0, fewest_s - had_s), is_against)
