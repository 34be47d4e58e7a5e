"""The time that a trial can do without, as it would not change the answer. Pure."""

import math
from dataclasses import dataclass

from tritune.common.metrics import METRICS, THROUGHPUT
from tritune.common.points import CONFIRM, CURVE, SEARCH, Proposal
from tritune.common.trial import Bar
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.proposer import Proposer

_OVER_A_LIMIT = 1.1
_FAR_BEHIND = 0.8  # Of the best score.


@dataclass(frozen=True)
class Savings:
    keeps_server: bool = False
    brief: bool = False
    bars: tuple[Bar, ...] = ()


def savings_for(proposer: Proposer, history: History, proposal: Proposal) -> Savings:
    if proposal.role in (SEARCH, CURVE) and not proposal.repeat:
        return Savings(bars=_bars(proposer, history))
    if proposal.role != CONFIRM or not proposal.repeat or proposer.confirmation is None:
        return Savings()
    # Where loads are slow, a repeat gets a fresh one only so that the winner is seen on two.
    is_early = proposal.repeat <= proposer.confirmation.repeats.rival
    keeps_server = history.has_slow_loads and (is_early or len(history.servers_of(proposal.point.variant)) > 1)
    return Savings(keeps_server, brief=_is_beaten_default(proposer, history, proposal))


def _bars(proposer: Proposer, history: History) -> tuple[Bar, ...]:
    """A load that the user wrote is wanted for its own figures, so only those that the search chose get bars."""
    strategy = proposer.strategy
    if strategy.is_exhaustive or [entry.loads_written for entry in strategy.space.entries] != [False]:
        return ()
    limits = (limit for _, limit in strategy.goal.limits() if METRICS[limit.tag].is_timing)
    bars = [Bar(one.tag, one.bound * _OVER_A_LIMIT ** (1 if one.is_max else -1), one.is_max) for one in limits]
    if all(tag == THROUGHPUT for _, tag, _ in strategy.goal.terms()):
        passing = (one.throughput for _, one in history.firsts(SEARCH) if strategy.merit(one)[0] == 0)
        bars.append(Bar(THROUGHPUT, _FAR_BEHIND * max(passing, default=0.0), is_max=False))
    return tuple(bars)


def _is_beaten_default(proposer: Proposer, history: History, proposal: Proposal) -> bool:
    """The default is repeated even where it cannot win, since gains are stated against it."""
    strategy, point = proposer.strategy, proposal.point
    if not point.variant.is_default or point.is_open_loop or not (first := history.first(point)):
        return False
    # Each point counts with its worst reading.
    worst = (min(map(strategy.merit, one.readings.values())) for one in history.records.values() if one.readings)
    excess, score = max(worst)
    return excess == 0 and strategy.merit(first)[1] < score + math.log(_FAR_BEHIND)
