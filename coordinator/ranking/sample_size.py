"""How many requests stand behind a point's figures, and the most that so many can show."""

from dataclasses import dataclass

import numpy as np

from tritune.common.metrics import ERROR_RATE, P99
from tritune.common.outcome import LoadResult
from tritune.common.row_order import row_order
from tritune.coordinator.ranking import bounds
from tritune.coordinator.ranking.estimates import Estimate, pools_of
from tritune.coordinator.ranking.goal import Limit
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.pooling import Pool
from tritune.coordinator.ranking.proof import counted_tail
from tritune.coordinator.ranking.stalls import Stalls

_RARE_ROWS = 0.01  # A sample should be large enough to meet rows that are this rare, nineteen times in twenty.


@dataclass(frozen=True)
class SampleSize:
    """The amount of measuring behind one point's figures."""

    requests: int
    seconds: float
    input_rows: int | None  # Different ones. None where 0.1.0 measured, which did not count them.
    file_rows: int | None
    independent_batches: int | None
    held_seconds: float

    @property
    def may_miss_rare_rows(self) -> bool:
        """Returns whether too few of the input file's rows were sent to be sure of meeting its rare ones."""
        if not (self.input_rows and self.file_rows):
            return False
        return self.input_rows < min(bounds.fewest_samples(_RARE_ROWS, 0.05), 0.95 * self.file_rows)


@dataclass(frozen=True)
class Unproved:
    """What is known of a limit on a percentile that the samples do not prove yet."""

    samples: float  # Independent ones.
    most_late: float  # The largest share of requests that may be over the limit.
    allowed_late: float
    fewest_samples: float  # That could prove it.


def sample_size(history: History, row: Estimate, stalls: Stalls) -> SampleSize:
    pools = pools_of(history, row.point, stalls)
    tails = [found[0] for pool in pools if (found := pool.tail(P99))]
    return SampleSize(
        requests=sum(load.requests for pool in pools for load in pool.loads),
        seconds=min(sum(load.seconds for load in pool.loads) for pool in pools),
        input_rows=None if pools[0].is_averaged else sum(_different_rows(pool.loads) for pool in pools),
        file_rows=sum(max(load.file_rows for load in pool.loads) for pool in pools) or None,
        independent_batches=round(min(tail.samples for tail in tails)) if tails else None,
        held_seconds=row.held_s,
    )


def most_errors(pool: Pool) -> float:
    """Returns the highest error rate that fits a pool's requests."""
    return bounds.share_interval(pool.figures[ERROR_RATE] * pool.error_samples, pool.error_samples)[1]


def has_request_times(pool: Pool, limit: Limit) -> bool:
    """Returns whether the times of single requests were kept, without which a percentile cannot be proved."""
    return bool(counted_tail(pool, limit))


def unproved(pool: Pool, limit: Limit) -> Unproved | None:
    """Returns how far the samples are from proving a limit on a percentile. None if they do, or were not kept."""
    if not (found := counted_tail(pool, limit)):
        return None
    tail, share = found
    if not tail.seconds_to_prove(share, limit.bound, pool.spread(limit.tag)):
        return None
    late = tail.histogram.split(limit.bound)[1].total / tail.histogram.total
    most = bounds.share_interval(late * tail.samples, tail.samples)[1]
    return Unproved(tail.samples, most, 1 - share, bounds.fewest_samples(1 - share))


def _different_rows(loads: list[LoadResult]) -> int:
    """Counts the different input rows that were sent. Made-up input is one row."""
    total = max(load.file_rows for load in loads)
    if not total:
        return 1
    rows = [row_order(total, sent.draw, sent.first, sent.count) for load in loads for sent in load.rows_sent]
    return len(np.unique(np.concatenate(rows)))
