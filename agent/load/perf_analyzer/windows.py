"""perf_analyzer measures in windows, and reports on the last three. This plans them, and reads them as a trend.

The start of a load must not count. With an export, its first rounds are left out afterwards. Without one, either a
lead-in of three more windows comes before, or the first window is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tritune.agent.load import pacing, runs
from tritune.agent.load.generator import Clients, RunKind
from tritune.agent.load.perf_analyzer.program import Pass
from tritune.agent.load.runs import Run
from tritune.agent.load.trend import Part, Trend
from tritune.agent.load.triton.work import TritonWork
from tritune.agent.servers import stages
from tritune.common.trial import Flag, Purpose, flag_values

_WINDOW_PER_INTERVAL = 1.2  # A window is this much longer than --measurement-interval.
_COUNT_WINDOW_MS = "1000"  # perf_analyzer looks at a window of counted requests once a second.
_SHORTEST_HOLD_RUN_S = 2.0


@dataclass(frozen=True)
class Plan:
    seconds: float  # Of the three windows.
    has_lead_in: bool = False  # As long again comes before them, with one client fewer.

    @property
    def whole_s(self) -> float:
        return 2 * self.seconds if self.has_lead_in else self.seconds


def plan(work: TritonWork, order: Clients, exportable_s: float) -> Plan:
    """Returns the windows for a run, of which perf_analyzer can export `exportable_s` at a fair cost."""
    timed_s = work.run_seconds(order)
    # For a load that only perf_analyzer can send. A last client that joins after a lead-in puts some runs out of step.
    needs_latecomer = work.capacity.may_lock_step(work.load)
    if order.kind is RunKind.HOLD:
        exportable_s /= 2 if needs_latecomer else 1
        is_worth_exporting = exportable_s > max(_SHORTEST_HOLD_RUN_S, pacing.LATENCIES_PER_RUN * order.latency_s)
        return Plan(min(timed_s, exportable_s) if is_worth_exporting else timed_s, needs_latecomer)
    if order.kind is RunKind.WARM_UP or work.fixed_seconds:
        return Plan(timed_s)
    collides = not work.is_as_reported and work.capacity.starts_collide(work.load)
    # A lead-in also meets the batch sizes that a model has yet to compile for.
    needs_lead_in = needs_latecomer or (collides and work.may_compile)
    if timed_s <= exportable_s and not (work.is_as_reported or work.cycle_s or needs_lead_in):
        return Plan(timed_s)
    is_control = work.purpose is Purpose.CONTROL
    for_gpus_s = 0.0 if is_control else work.gpu_lag_s()
    if collides:
        return Plan(max(order.span_s, for_gpus_s), has_lead_in=True)
    latencies = pacing.LATENCIES_PER_SPAN / 2 if is_control else pacing.LATENCIES_PER_SPAN
    return Plan(max(1.5 * max(order.span_s, latencies * order.latency_s), pacing.seconds_under_full_load(for_gpus_s)))


def run_of(passes: Sequence[Pass], had_lead_in: bool, reported: dict[str, float]) -> Run:
    """Returns the run that the start of a load and three or more windows stand for."""
    parts = tuple(Part(before.ended, one.ended, one.throughput, one.latency_s) for before, one in pairwise(passes))
    trend = Trend(parts, holds_start=not had_lead_in, is_mean=passes[-1].is_mean)
    last = passes[-1].counters
    served = stages.changes(passes[-len(trend.steady) - 1].counters, last)
    return Run(trend, reported, served=served, met_new_batch_size=runs.has_new_batch_size(passes[-4].counters, last))


def interval_flag(window_s: float) -> Flag:
    return Flag("measurement-interval", str(round(window_s / _WINDOW_PER_INTERVAL * 1000)))


def fixed_seconds(flags: Sequence[Flag]) -> float:
    """Returns the length of three windows if the user has set it, and otherwise 0."""
    counts = [_COUNT_WINDOW_MS] if Flag("measurement-mode", "count_windows") in flags else []
    interval = next(iter([*counts, *flag_values(flags, "measurement-interval")]), 0)
    return 3 * _WINDOW_PER_INTERVAL * int(interval) / 1000


def are_set_by_user(flags: Sequence[Flag]) -> bool:
    return bool(fixed_seconds(flags) or flag_values(flags, "stability-percentage"))
