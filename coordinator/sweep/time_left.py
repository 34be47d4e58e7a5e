"""How many measurements and seconds a sweep is likely to need still. Pure.

A guided search stops when it stops gaining, so this is a forecast. scripts/bench_time_left.py shows how far it is off.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from tritune.common.points import FIRST_HOLD
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.verdict import Verdict
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.capacity import CapacityCampaign

USUAL_POINT_S = 2.5
POINTS_FOR_CAPACITY = 14  # With its repeats.
_RECENT_POINTS = 30  # Costs change as the search moves on, so only the latest tell the time that is left.
_LONGER_WINDOWS = 1.7  # A repeat's measuring, against a first reading's.
_WITH_CHECKS = 1.1  # Output checks and control points come on top.
_POINTS_AFTER_HOLD = 2  # The winner's curve.
_POINTS_ON_A_SLOW_START = 4
_MOST_CONFIRMING_SLOTS = 2  # Few repeats are open at once.


@dataclass(frozen=True)
class Forecast:
    """The measurements done and expected in all, and the seconds left."""

    done: int
    total: int
    seconds: float


def forecast(campaigns: Sequence[Campaign], verdicts: Mapping[Campaign, Verdict], slots: Mapping[str, int]) -> Forecast:
    """Returns how much of a sweep is done, and how much is likely to be left.

    `verdicts` are those of the campaigns that go on, and `slots` counts each hardware class's.
    """
    done = sum(len(record.readings) for campaign in campaigns for record in campaign.history.records.values())
    followed = {campaign.main for campaign in campaigns if isinstance(campaign, CapacityCampaign)}
    left, seconds = 0, defaultdict[str, float](float)
    for campaign, verdict in verdicts.items():
        history, class_id = campaign.history, campaign.hardware.class_id
        points, repeats = _measurements_left(campaign, verdict)
        point_s, repeat_s = _costs_s(history)
        hold_s = _hold_left_s(campaign, verdict)
        if campaign.study.wants_capacity and campaign not in followed and not isinstance(campaign, CapacityCampaign):
            points += POINTS_FOR_CAPACITY
            hold_s += campaign.proposer.confirmation.hold.least_s if campaign.proposer.confirmation else 0.0
        at_once = max(1, slots.get(class_id, 0))
        searching_s = points * point_s / min(at_once, max(1, points))
        confirming_s = repeats * repeat_s / min(at_once, _MOST_CONFIRMING_SLOTS * len(verdicts))
        left += points + repeats + (1 if hold_s else 0)
        seconds[class_id] += _WITH_CHECKS * (searching_s + confirming_s) + hold_s / min(at_once, len(verdicts))
    return Forecast(done, done + left, max(seconds.values(), default=0.0))  # The classes work side by side.


def _measurements_left(campaign: Campaign, verdict: Verdict) -> tuple[int, int]:
    """Returns the first readings and the repeats. Once the finalists are being repeated, the search is over."""
    history = campaign.history
    taken = [(point, repeat) for point, record in history.records.items() for repeat in record.readings]
    begun = [*taken, *history.pending]
    points, repeats = campaign.proposer.expected(history)
    points -= sum(not repeat for _, repeat in taken)
    repeats -= sum(0 < repeat < FIRST_HOLD for _, repeat in taken)
    held = {point for point, repeat in begun if repeat >= FIRST_HOLD}
    is_holding = verdict.winner is not None and verdict.winner.point in held
    is_confirming = any(repeat for _, repeat in begun) and not history.has_slow_starts  # Those repeat as they go.
    if is_holding or is_confirming or campaign.budget.is_search_over:
        points = min(points, _POINTS_AFTER_HOLD)
    if is_holding:
        repeats = 0
    if repeats <= 0 and campaign.proposer.confirmation and not (is_holding or campaign.budget.is_search_over):
        # Finalists have failed their repeats. The longer that has gone on, the longer it is likely to go on.
        points, repeats = max(points, -repeats // 2), 2 - repeats // 2
    queued = [repeat for _, repeat in history.pending if repeat < FIRST_HOLD]
    return max(points, queued.count(0)), max(repeats, len(queued) - queued.count(0))


def _costs_s(history: History) -> tuple[float, float]:
    """Returns what a first reading and a repeat take, each with its share of starting the model."""
    readings = [pair for record in history.records.values() for pair in record.readings.items()]
    firsts = [one for repeat, one in readings if not repeat][-_RECENT_POINTS:]
    measuring_s = fmean([one.measuring_s for one in firsts if one.measuring_s] or [USUAL_POINT_S])
    # Until there are readings to tell, a start is taken to serve a few of them.
    starts_s = [
        *(one.start_s for one in firsts),
        *[history.start_s / _POINTS_ON_A_SLOW_START] * _POINTS_ON_A_SLOW_START,
    ]
    repeats_s = [one.measuring_s for repeat, one in readings if 0 < repeat < FIRST_HOLD and one.measuring_s]
    starting_s = history.start_s / _POINTS_ON_A_SLOW_START if history.has_slow_starts else history.start_s
    return measuring_s + fmean(starts_s), fmean(repeats_s or [_LONGER_WINDOWS * measuring_s]) + starting_s


def _hold_left_s(campaign: Campaign, verdict: Verdict) -> float:
    if (confirmation := campaign.proposer.confirmation) is None:
        return 0.0
    return confirmation.hold.seconds_left(verdict.winner) if verdict.winner else confirmation.hold.least_s
