"""Shortcuts that save a trial time without changing the answer. Pure."""

import math

from tritune.common.metrics import METRICS, THROUGHPUT
from tritune.common.points import CURVE, SEARCH, Proposal
from tritune.common.trial import Bar
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.proposer import Proposer

_OVER_A_LIMIT = 1.1
_FAR_BEHIND = 0.8  # Of the best score.


def keeps_server(proposer: Proposer, history: History, repeat: Proposal) -> bool:
    """Returns whether a repeat does without a fresh server. Where starts are slow, only the winner is seen on two."""
    is_early = proposer.confirmation is not None and repeat.repeat <= proposer.confirmation.repeats
    return history.has_slow_starts and (is_early or len(history.servers_of(repeat.point.variant)) > 1)


def bars(proposer: Proposer, history: History, proposal: Proposal) -> tuple[Bar, ...]:
    """Returns the figures at which a reading may end early. A load that the user wrote is wanted for its own sake."""
    if proposal.role not in (SEARCH, CURVE):
        return ()
    problem = proposer.problem
    if proposer.is_grid or [entry.loads_written for entry in problem.space.entries] != [False]:
        return ()
    limits = (limit for _, limit in problem.goal.limits() if METRICS[limit.tag].is_timing)
    bars = [Bar(one.tag, one.bound * _OVER_A_LIMIT ** (1 if one.is_max else -1), one.is_max) for one in limits]
    if all(tag == THROUGHPUT for _, tag, _ in problem.goal.terms()):
        passing = (one.throughput for _, one in history.firsts(SEARCH) if problem.merit(one).passes)
        bars.append(Bar(THROUGHPUT, _FAR_BEHIND * max(passing, default=0.0), is_max=False))
    return tuple(bars)


def is_beaten_default(proposer: Proposer, history: History, proposal: Proposal) -> bool:
    """Returns whether a proposal is of the default, and far behind a point that passes.

    The default is repeated even where it cannot win, since gains are stated against it.
    """
    problem, point = proposer.problem, proposal.point
    if not point.variant.is_default or point.is_open_loop or not (first := history.first(point)):
        return False
    # Each point counts with its worst reading.
    worst = (min(map(problem.merit, one.readings.values())) for one in history.records.values() if one.readings)
    best = max(worst)
    return best.passes and problem.merit(first).score < best.score + math.log(_FAR_BEHIND)
