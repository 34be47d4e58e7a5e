"""Warm-up: short runs that never count, until a model has stopped speeding up."""

import math
import time

from tritune.agent.load import pacing
from tritune.agent.load.driver import Driver, Purpose
from tritune.agent.load.perf_analyzer import Pass
from tritune.agent.load.runs import Run
from tritune.agent.load.traits import ModelTraits
from tritune.agent.load.workload import Workload
from tritune.agent.servers import stages
from tritune.common.metrics import P99
from tritune.common.outcome import SETTLED_SPREAD

_FIRST_WARM_UP_S = 1.8  # A slow start can look steady, so a model's first load is watched this long.
_LONGEST_WARM_UP_S = 60.0
_SLOW_START = 1.3  # Times the settled latency.
_STALL_TAIL = 1.6  # A p99 of this many mean latencies may hold a stall.


def is_needed(work: Workload, traits: ModelTraits, latency_s: float, fresh: bool, is_evidence: bool) -> bool:
    only_lone_items = work.load.batch_size == 1 and 1 in (work.capacity.batch_limit, work.load.concurrency)
    # A lead-in meets most batch sizes, and a run that stalls on another is taken again. Evidence takes no chances.
    led_in = work.own_windows and work.capacity.needs_lead_in(work.load) and not is_evidence
    exposed = _compiling_would_matter(work, latency_s) and not only_lone_items and not led_in
    return not traits.watched or (fresh and traits.settle_s > 0) or exposed


async def warm_up(driver: Driver, work: Workload, traits: ModelTraits, latency_s: float, fresh: bool) -> Run | None:
    """Runs the load until latency has stopped falling and no new batch size can be holding it up.

    It returns the last run.
    """
    least_s = _FIRST_WARM_UP_S if not traits.watched else traits.settle_s if fresh else 0.0
    started = time.monotonic()
    seen: list[Pass] = []
    run = None
    span = max(pacing.SHORTEST_SPAN_S, 2 * latency_s)
    while time.monotonic() - started < _LONGEST_WARM_UP_S:
        run = await driver.run(span, latency_s, Purpose.WARM_UP)
        if run is None:
            span *= 3
            continue
        seen += [one for one in run.windows.passes if one.throughput]
        before, last = run.windows.counted
        latency_s = settled_latency_s(run)
        falling = max(before.latency_s, seen[-3:][0].latency_s / 1.1) > (1 + SETTLED_SPREAD) * last.latency_s
        compiling = met_new_batch_size(run) and (_has_stalled(run) or _compiling_would_matter(work, latency_s))
        if not falling and not compiling and time.monotonic() - started >= least_s:
            break
        span = max(pacing.SHORTEST_SPAN_S, 2 * latency_s)
    slow = [one.ended - started for one in seen if one.latency_s > _SLOW_START * latency_s]
    if not traits.watched and slow and seen[0].latency_s > _SLOW_START * latency_s:
        traits.settle_s = slow[-1] + span
    elif fresh and not slow and span == pacing.SHORTEST_SPAN_S:  # Longer windows would hide a slow start.
        traits.settle_s = 0.0  # A busy host had faked it.
    traits.watched = True
    return run


def settled_latency_s(run: Run) -> float:
    return min(one.latency_s for one in run.windows.counted if one.throughput)


def has_compiled(work: Workload, run: Run) -> bool:
    """Returns whether this run stalled to compile for a new batch size, which is a cause that will not come back."""
    return work.may_compile and _has_stalled(run) and met_new_batch_size(run)


def _compiling_would_matter(work: Workload, latency_s: float) -> bool:
    """Returns whether compiling for a new batch size would show in the latency.

    The first inference tells roughly what a new batch size could cost.
    """
    return work.may_compile and work.first_s - work.lone_s > latency_s / 2


def met_new_batch_size(run: Run) -> bool:
    """Returns whether the run met a new batch size.

    A GPU backend compiles and tunes on the first batch of each size.
    """
    passes = run.windows.passes
    return bool(stages.batch_sizes(passes[-1].counters) - stages.batch_sizes(passes[-4].counters))


def _has_stalled(run: Run) -> bool:
    return run.reported.get(P99, math.inf) > _STALL_TAIL * 1000 * settled_latency_s(run)
