"""A sweep's results on one hardware class, with the best first."""

import functools
from dataclasses import dataclass

from tritune.common.hardware import Hardware
from tritune.common.outcome import Failure, GpuReading, Outcome
from tritune.common.points import ASIDE, Point, Variant
from tritune.coordinator.checkpoint.readings import shown_gpus
from tritune.coordinator.checkpoint.records import Measurement, SlowSpell
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.forgone import best_forgone
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.sample_size import SampleSize, sample_size
from tritune.coordinator.ranking.stalls import Stalls, find_stalls
from tritune.coordinator.ranking.totals import mean_by_gpu
from tritune.coordinator.ranking.verdict import Verdict


@dataclass
class Ranking:
    """Holds the results on one hardware class."""

    name: str
    hardware: Hardware
    history: History
    verdict: Verdict
    measurements: dict[tuple[Point, int], Measurement]
    idle: Outcome
    always_gpus: bool
    spells: list[SlowSpell]
    first_crash: str  # What the first one showed.
    goal: Goal
    twins: frozenset[Variant] = frozenset()  # The variants that only spell the default out.
    capacity: "Ranking | None" = None  # The winner's further readings, in an open loop at other rates.

    @functools.cached_property
    def rows(self) -> list[Estimate]:
        return self.verdict.rows

    @functools.cached_property
    def stalls(self) -> Stalls:
        return find_stalls(self.history)

    @functools.cached_property
    def forgone(self) -> Estimate | None:
        """Returns the best point that fails only because its outputs differ."""
        return best_forgone(self.history, self.goal)

    @property
    def featured(self) -> Estimate:
        """Returns the winner, or else what came nearest."""
        return self.rows[0]

    def variant_of(self, row: Estimate) -> Variant:
        """Returns the config that a point stands for. A winner that only spells out the default is the default."""
        default = self.verdict.default
        if default and row is self.verdict.winner and row.point.variant in self.twins:
            return default.point.variant
        return row.point.variant

    @property
    def to_serve(self) -> Variant | None:
        """Returns the config that is named and exported as the answer, if there is one."""
        return self.variant_of(self.verdict.winner) if self.verdict.winner else None

    @functools.cached_property
    def asides(self) -> list[Estimate]:
        """Returns the points that are shown but not ranked."""
        readings = ((point, record.first) for point, record in self.history.records.items() if record.roles == (ASIDE,))
        return [
            Estimate(point, one.figures, ({},) * len(one.figures), overloaded=one.overloaded)
            for point, one in sorted(readings, key=lambda pair: pair[0])
            if one and not one.failure
        ]

    @property
    def failures(self) -> list[tuple[Point, Failure]]:
        return [(point, one.outcome.failure) for (point, _), one in self.measurements.items() if one.outcome.failure]

    @property
    def has_repeats(self) -> bool:
        """Returns whether confirmation began at all."""
        return any(row.repeats for row in self.rows)

    @property
    def tied(self) -> list[Estimate]:
        """Returns the rivals that tie with the winner."""
        return [row for row in self.verdict.tied if row.point.variant not in self.twins]

    def is_like_default(self, variant: Variant) -> bool:
        return variant.is_default or variant in self.twins

    @functools.cached_property
    def rivals(self) -> list[list[Estimate]]:
        """Returns each config's rows, the best first. A twin of the default is left out, unless it is the answer."""
        groups = self.verdict.by_variant
        return [rows for variant, rows in groups.items() if variant not in self.twins or rows[0] is self.featured]

    def behind(self, point: Point) -> list[Measurement]:
        """Returns the measurements that a point's figures come from."""
        return [self.measurements[point, repeat] for repeat in self.history.records[point].counted]

    def gpus_taken(self, point: Point) -> int:
        """Returns the number of GPUs that the server was given."""
        return len(self.behind(point)[-1].outcome.gpus)

    def gpus(self, point: Point) -> list[GpuReading]:
        """Returns each GPU's mean readings at a point."""
        return mean_by_gpu([shown_gpus(one.outcome, self.always_gpus) for one in self.behind(point)])

    def sample_size(self, row: Estimate) -> SampleSize:
        return sample_size(self.history, row, self.stalls)
