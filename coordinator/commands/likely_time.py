"""What a dry run expects a point, and a start of an engine, to take."""

from dataclasses import dataclass
from statistics import median

from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.config.options.models import USUAL_OUTPUT_LENGTH
from tritune.coordinator.plan.plan import Plan
from tritune.coordinator.sweep.time_left import USUAL_POINT_S

_LATEST_POINTS = 500  # They tell what a point takes. A large checkpoint's others stay on disk.
# Guesses for an engine that has not run yet. A point takes a few answers in a row, from a server that is busy.
_START_S, _TOKEN_S, _ANSWERS_IN_A_POINT = 120.0, 0.08, 4


@dataclass(frozen=True)
class Pace:
    point_s: float
    start_s: float  # 0 where starts are not counted apart from the points.
    is_measured: bool

    def describe(self) -> str:
        start = f" and {self.start_s:.0f} s a start" if self.start_s else ""
        if self.is_measured:
            basis = "as in the checkpoint"
        elif self.start_s:
            basis = "guesses, which the model and the hardware may change severalfold"
        else:
            basis = "a guess; for Triton on a GPU expect about 6 s"
        return f"{self.point_s:.1f} s a point{start} ({basis})"


def pace_of(plan: Plan, contents: Contents) -> Pace:
    """Returns the pace of the subject's stored measurements, or else a guess."""
    latest = (contents.measurements[key] for key in list(contents.measurements)[-_LATEST_POINTS:])
    own = {named.id for named in contents.variants.values() if named.subject == plan.subject.name}
    timed = [one.outcome for one in latest if one.variant in own and one.outcome.seconds and not one.repeat]
    if not plan.space.is_one_engine:
        return Pace(median([one.seconds for one in timed] or [USUAL_POINT_S]), 0.0, bool(timed))
    tokens = plan.space.entries[0].lengths[-1][1] or USUAL_OUTPUT_LENGTH
    point_s = median([one.seconds - one.load_s for one in timed] or [_ANSWERS_IN_A_POINT * tokens * _TOKEN_S])
    start_s = median([one.load_s for one in timed if one.load_s] or [_START_S])
    return Pace(point_s, start_s if plan.subject.engine.is_started else 0.0, bool(timed))


def starts_left(plan: Plan, started: int) -> float:
    """Returns the starts that a run is likely to make: one for each new config, and two to confirm the winner."""
    return min(plan.proposer.max_starts, max(0, plan.space.count_variants() - started) + 2)
