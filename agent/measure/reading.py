"""A reading: the runs of one load that count, and the figures that they give together."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tritune.agent.load.runs import Run
from tritune.agent.load.work import Work
from tritune.agent.measure import pooling
from tritune.common.outcome import LoadResult
from tritune.common.trial import Purpose


@dataclass(frozen=True)
class Reading:
    result: LoadResult
    runs: Sequence[Run]

    @staticmethod
    def of(work: Work, runs: Sequence[Run]) -> "Reading":
        as_reported = work.is_as_reported and work.purpose is not Purpose.HOLD
        result = work.errors.written_into(pooling.pool(runs, work.load, work.capacity, as_reported))
        return Reading(replace(result, file_rows=work.file_rows), runs)
