"""The stages that find a variant's best load where the sampler has not."""

from dataclasses import dataclass

from tritune.common.points import CURVE, SEARCH, Point, Proposal, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search import first_loads
from tritune.coordinator.search.load_finder import LoadFinder, Sighting
from tritune.coordinator.search.stages.stage import Context, Stage

_USUAL_READINGS = 3
_CLOSELY, _FOR_A_BASELINE = 0.02, 0.08  # How near to the best load to come.
_HOPELESS = 1.5  # The strain of a lone request at which no rate is low enough. One reading may be unlucky.


class Baseline(Stage):
    """Finds the default's best load, so that gains are stated against the most that it can do."""

    def propose(self, context: Context) -> list[Proposal]:
        problem, default = context.problem, context.problem.space.default
        if context.clock.is_search_over:
            return []
        lone = first_loads.lone_reading(problem, context.history)
        if lone.figures and problem.strain(lone.figures) > _HOPELESS:
            return []
        if best := context.leaders.get(default):
            return _next_load(context, best, _FOR_A_BASELINE)
        first = first_loads.first_point(problem, default, lone) if problem.shape.is_open_loop else None
        return context.unasked([first], CURVE) if first else []

    def is_waiting(self, context: Context) -> bool:
        return bool(context.history.waiting(CURVE))

    def before_stop(self, context: Context, running: Variant) -> list[Proposal]:
        return self.propose(context) if running.is_default else []

    def expected(self, history: History) -> int:
        return _USUAL_READINGS


@dataclass
class BestLoads(Stage):
    """Finds the best load of each of the leading variants, in at most `most_readings` more."""

    variants: int
    most_readings: int

    def propose(self, context: Context) -> list[Proposal]:
        history, proposals = context.history, []
        for variant, best in () if context.clock.is_search_over else list(context.leaders.items())[: self.variants]:
            taken = sum(history.asked(point, CURVE) for point in history.by_variant[variant])
            if taken < self.most_readings:
                proposals += _next_load(context, best, _CLOSELY)
        return proposals

    def is_waiting(self, context: Context) -> bool:
        return bool(context.history.waiting(CURVE))

    def expected(self, history: History) -> int:
        return self.variants * min(self.most_readings, _USUAL_READINGS)


def _next_load(context: Context, best: Point, closely: float) -> list[Proposal]:
    """Returns the finder's next point on the line of a variant's best point, unless one is on its way."""
    problem, history = context.problem, context.expected
    line = [point for point in history.by_variant[best.variant] if point.line == best.line]
    asked = [point for point in line if history.asked(point, SEARCH) or history.asked(point, CURVE)]
    sightings = [Sighting.of(problem, point, reading) for point in asked if (reading := history.first(point))]
    if len(sightings) < len(asked):
        return []
    lightest = first_loads.lightest(problem, first_loads.lone_reading(problem, history))
    point = LoadFinder(problem, sightings, lightest).next_point(closely)
    return context.unasked([point], CURVE) if point else []
