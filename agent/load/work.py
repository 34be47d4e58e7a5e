"""One load on one served model, and how long its runs must be. Each kind of server adds how to make its requests."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tritune.agent.load import pacing
from tritune.agent.load.errors import Errors
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.traits import ModelTraits
from tritune.common.load_shape import LoadShape
from tritune.common.trial import Arrivals, Load, Purpose, Trial

_SLOW_FIRST_S = 0.1
# Of the limits on an export and on a sample. A search has many short runs, and what each costs besides matters more.
_SEARCH_SHARE = 0.25
_SHORTEST_REPLAY_S = 1.5
# A hold is several runs, so that none piles up too many requests in the load generator's memory.
_SHORTEST_OPEN_HOLD_RUN_S = 4.0
_LEAD_IN_SHARE = 0.1  # Of a run's requests, at most.


@dataclass(frozen=True, kw_only=True)
class Work:
    trial: Trial
    load: Load
    capacity: Capacity
    traits: ModelTraits
    first_s: float  # The first inference after the model started.
    lone_s: float  # One inference on the idle, warm server.
    gpu_lag_s: Callable[[], float]  # The shortest run whose GPU samples are its own. It is learnt as they come.
    file_rows: int = 0  # 0 for made-up input.
    gets_warm_up: bool = True
    takes_runs_as_they_come: bool = False  # The first runs that give figures are the reading, whatever they are.
    is_as_reported: bool = False  # The user has set how the generator measures, so its figures stand as they are.

    @cached_property
    def errors(self) -> Errors:
        return Errors(self.traits)

    @property
    def purpose(self) -> Purpose:
        return self.trial.purpose

    @property
    def is_evidence(self) -> bool:
        return self.purpose in (Purpose.REPEAT, Purpose.HOLD)

    @property
    def runs_in_a_reading(self) -> int:
        """Returns how many runs a reading has, if it `takes_runs_as_they_come`."""
        return 1

    @property
    def effort(self) -> float:
        """Returns the share that a run gets of the limits on input data and on exports."""
        return 1.0 if self.is_evidence else _SEARCH_SHARE

    @property
    def shape(self) -> LoadShape:
        if self.load.arrivals:
            return LoadShape(self.load.arrivals.kind)
        return LoadShape.CLIENTS if self.load.concurrency else LoadShape.PACED

    @property
    def arrivals(self) -> Arrivals:
        assert self.load.arrivals is not None
        return self.load.arrivals

    @property
    def may_compile(self) -> bool:
        """Returns whether the first inference was slow, in which case the first of each new batch size may be too."""
        return self.first_s > 2 * self.lone_s + _SLOW_FIRST_S * self.capacity.members

    def guess_latency_s(self) -> float:
        return self.capacity.guess_latency(self.load, self.lone_s)

    def expected_rate(self, latency_s: float) -> float:
        return self.load.request_rate or max(1, self.load.concurrency) / latency_s

    def closed_span_s(self, latency_s: float) -> float:
        """Returns the seconds of a closed loop's run that must count."""
        span_s = pacing.span_for(latency_s, self.load, self.capacity, self.purpose is Purpose.REPEAT)
        return span_s / 2 if self.purpose is Purpose.CONTROL else span_s

    def closed_hold_span_s(self, left_s: float, latency_s: float) -> float:
        """Returns the span of the next run of a hold that has `left_s` to go."""
        return min(left_s, pacing.hold_run_s(self.trial.hold_s, latency_s, self.load, self.capacity)) + 0.1

    def open_span_s(self, latency_s: float) -> tuple[float, float]:
        """Returns the seconds of an open loop's lead-in, and those that must count."""
        if self.shape is LoadShape.LOG:
            return pacing.lead_in_for(self.lone_s), max(_SHORTEST_REPLAY_S, self.arrivals.cycle_s, self.gpu_lag_s())
        return pacing.open_loop_span(self.arrivals.rate, self.lone_s, self.purpose is Purpose.REPEAT, self.gpu_lag_s())

    def open_hold_span_s(self, left_s: float, most_requests: float) -> float:
        """Returns the span of the next run of a hold. It keeps within `most_requests` unless that is very short."""
        if self.shape is LoadShape.LOG:  # Each run replays the stretch, with its bursts.
            return 0.0
        fitting_s = (1 - _LEAD_IN_SHARE) * most_requests / self.arrivals.rate
        longest_s = min(fitting_s if fitting_s > _SHORTEST_OPEN_HOLD_RUN_S else math.inf, pacing.LONGEST_RUN_S)
        return left_s / math.ceil(left_s / longest_s)

    def needs_longer_lead_in(self, expected_s: float, seen_s: float) -> bool:
        """Returns whether an open loop's latency was so far above the expected that the server had not yet filled."""
        return False
