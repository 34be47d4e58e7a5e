"""A reading: the figures of one measurement, as they are ranked."""

from msgspec import Struct

from tritune.common.metrics import THROUGHPUT
from tritune.common.outcome import Conditions, Failure, LoadResult, Stage

RARE_ERRORS = 0.01  # Without a limit on the error rate, this share of requests may fail.


class Reading(Struct, frozen=True, gc=False):
    """The figures of one measurement, or its failure."""

    figures: tuple[dict[str, float], ...] = ()  # For each entry: its own metrics, and those of the host and GPUs.
    overloaded: bool = False
    failure: Failure | None = None
    stages: tuple[Stage, ...] = ()
    loads: tuple[LoadResult, ...] = ()  # For each entry: what stands behind its figures.
    conditions: Conditions | None = None
    took_full_batch: bool = False
    failed_after_s: float = 0.0
    start_s: float = 0.0  # What it took to start the variant for this reading; 0 if it was running already.
    measuring_s: float = 0.0
    kept_up: float = 1.0  # The share of a request rate that the server kept up with.
    sustained: tuple[float, ...] = ()  # For each entry: the share of its claimed rate that the audit let stand.
    tolerated_errors: tuple[float, ...] = ()  # For each entry: the share of its requests that may fail.

    @property
    def throughput(self) -> float:
        return sum(figures.get(THROUGHPUT, 0.0) for figures in self.figures)

    @property
    def is_averaged(self) -> bool:
        """Returns whether the reading is only a few averages, as those of 0.1.0 and of Model Analyzer are."""
        return self.conditions is None
