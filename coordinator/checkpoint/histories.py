"""Builds the history that is ranked from stored measurements. Sweeps and reports both use it, so they see the same."""

from msgspec.structs import replace

from tritune.common.points import CRASH, REFERENCE, Point, Proposal
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.checkpoint.readings import reading_of
from tritune.coordinator.checkpoint.records import Measurement
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.outputs import OutputFindings
from tritune.coordinator.ranking.reading import Reading


class HistoryBuilder:
    """Collects one subject's measurements on one hardware class."""

    def __init__(self, contents: Contents, goal: Goal, outputs: OutputFindings, always_gpus: bool) -> None:
        self.history = History(outputs)
        self._contents, self._goal, self._always_gpus = contents, goal, always_gpus
        self._ranked: dict[tuple[Point, int], Measurement] = {}

    def add(self, proposal: Proposal, measurement: Measurement) -> Reading:
        """Adds a measurement, and returns its reading as the audit has left it."""
        point, history = proposal.point, self.history
        history.outputs.name(point.variant, self._contents.variants[measurement.variant].output_key)
        reading = reading_of(measurement.outcome, point, self._always_gpus, self._goal)
        history.add(proposal, reading, measurement.key)
        if proposal.role in (REFERENCE, CRASH):
            return reading
        self._ranked[point, proposal.repeat] = measurement
        return history.records[point].readings[proposal.repeat]

    def measurements(self) -> dict[tuple[Point, int], Measurement]:
        """Returns those behind the readings, by point and repeat. One that the audit rejects has that failure."""
        audited = dict(self._ranked)
        for (point, repeat), one in self._ranked.items():
            if (failure := self.history.records[point].readings[repeat].failure) and not one.outcome.failure:
                audited[point, repeat] = replace(one, outcome=replace(one.outcome, failure=failure))
        return audited
