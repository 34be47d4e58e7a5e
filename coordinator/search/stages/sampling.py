"""The stages that open a sweep: the control point, and then whatever the sampler asks for."""

from dataclasses import dataclass

from tritune.common.points import LONE, SEARCH, Proposal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.samplers.sampler import Sampler
from tritune.coordinator.search.stages.stage import Context, Stage


class ControlPoint(Stage):
    """Measures the default at its lightest load. In an open loop, that tells a search at which rate to begin."""

    def propose(self, context: Context) -> list[Proposal]:
        point = context.problem.space.control_point()
        return context.unasked([point], LONE if context.problem.shape.is_open_loop else SEARCH) if point else []

    def is_waiting(self, context: Context) -> bool:
        return bool(context.history.waiting(LONE))


@dataclass
class Sampling(Stage):
    sampler: Sampler

    def propose(self, context: Context) -> list[Proposal]:
        if context.clock.is_search_over:
            return []
        return context.unasked(self.sampler.propose(context.history, context.running), SEARCH)

    def is_waiting(self, context: Context) -> bool:
        return bool(context.history.waiting(SEARCH))

    def expected(self, history: History) -> int:
        return self.sampler.expected(history)
