"""Tells a regression between two runs from their noise."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, median

from tritune.common.metrics import METRICS, P99
from tritune.common.outcome import LoadResult
from tritune.coordinator.ranking import bounds
from tritune.coordinator.ranking.estimates import Estimate

_P90 = "perf_latency_p90"
_FALSE_ALARMS = 0.01  # For all pairs together.
_FEWEST_FOR_CONSENSUS = 3
_REACH_OF_STOLEN_TIME = 4  # It comes in bursts, so it can move a tail by several times its share.
_MOST_STEADILY_STOLEN = 0.1  # Beyond this share, two runs that lost as much were not slowed alike.


@dataclass(frozen=True)
class Side:
    """One run's measurements of one model at one point."""

    row: Estimate
    spread: float  # How far the windows of its steadiest reading differed, as a share.
    host_doubt: float  # The share by which an unsteady host may have slowed it.
    stolen: float  # The largest share of a reading's time that a hypervisor took.


@dataclass
class Change:
    """Holds the old and new values of one metric of one model at one point."""

    label: str
    variant: Hashable
    tag: str
    old: float
    new: float
    worse: float  # As a share of the old figure. Negative where it is better.
    noise: float
    is_repeated: bool
    body_worse: float  # For a p99: how much worse the p90 is.
    old_host_doubt: float  # The share by which an unsteady host may have slowed each side.
    new_host_doubt: float
    regressed: bool = False
    is_unclear: bool = False  # The hosts were too unsteady to tell.

    def verdict(self, threshold: float) -> str:
        """Returns the word for it in the table of changes."""
        if self.regressed:
            return "REGRESSION"
        if self.is_unclear:
            return "inconclusive"
        if self.worse > threshold:
            return "noise" if self.worse <= self.noise else "lone blip"
        return "better" if -self.worse > max(threshold, self.noise) else "ok"


def change_between(before: Side, after: Side, label: str, tag: str, entry: int) -> Change | None:
    """Returns a metric's change with its noise, or None if a side lacks that metric."""
    old, new = before.row.figures[entry], after.row.figures[entry]
    if not (old.get(tag) and new.get(tag)):
        return None
    is_repeated = all(tag in side.row.intervals[entry] for side in (before, after))
    # The end of each interval that faces the other. A lone reading's doubt is how far its own windows differed.
    ends = (1, 0) if new[tag] > old[tag] else (0, 1)
    doubts = [
        abs(side.row.intervals[entry][tag][end] / side.row.figures[entry][tag] - 1) if is_repeated else side.spread
        for side, end in zip((before, after), ends, strict=True)
    ]
    worse = (new[tag] / old[tag] - 1) * (-1 if METRICS[tag].higher_is_better else 1)
    body = new[_P90] / old[_P90] - 1 if tag == P99 and old.get(_P90) and new.get(_P90) else worse
    # Some virtual machines always lose time, so a little that both runs lost does not count.
    usual = min(before.stolen, after.stolen, _MOST_STEADILY_STOLEN)
    old_host = max(before.host_doubt, before.stolen - usual)
    new_host = max(after.host_doubt, _REACH_OF_STOLEN_TIME * (after.stolen - usual))
    variant = after.row.point.variant
    return Change(
        label, variant, tag, old[tag], new[tag], worse, math.hypot(*doubts), is_repeated, body, old_host, new_host
    )


def risen_error_rate(old: Sequence[LoadResult], new: Sequence[LoadResult]) -> tuple[float, float] | None:
    """Returns the old and the new share of failed requests, if the new is higher beyond doubt."""
    errors, attempts = sum(load.errors for load in new), sum(load.attempts for load in new)
    errors_before = sum(load.errors for load in old)
    attempts_before = sum(load.attempts or load.requests for load in old)
    if not (errors and attempts_before):
        return None
    if bounds.share_interval(errors, attempts)[0] <= bounds.share_interval(errors_before, attempts_before)[1]:
        return None
    return errors_before / attempts_before, errors / attempts


def mark_regressions(changes: list[Change], threshold: float) -> None:
    """Marks which of one metric's changes are regressions, and which the hosts leave unclear."""
    if not changes:
        return
    usual = median(change.worse for change in changes)
    if len(changes) >= 2 * _FEWEST_FOR_CONSENSUS:
        # How pairs scatter tells the noise of lone readings. A real change to some points widens one side only.
        scatter = 1.4826 * median(usual - change.worse for change in changes if change.worse <= usual)
        across = min(scatter, threshold / 2) * NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(changes))
        for change in changes:
            change.noise = change.noise if change.is_repeated else max(change.noise, across)
    beyond = [change for change in changes if change.worse > max(threshold, change.noise)]
    is_general = len(beyond) >= max(_FEWEST_FOR_CONSENSUS, 0.7 * len(changes))
    for change in beyond:
        # One pause of the host moves a short run's p99, or one point's figures. It does not move the bulk of
        # the requests at several points.
        neighbours = [other for other in changes if other.variant == change.variant and other is not change]
        is_seconded = (
            not neighbours or change.body_worse > 3 * threshold or any(x.body_worse > threshold / 2 for x in neighbours)
        )
        change.regressed = change.is_repeated or is_general or (change.body_worse > threshold and is_seconded)
    for change in changes:
        _allow_for_hosts(change, threshold)


def _allow_for_hosts(change: Change, threshold: float) -> None:
    """Marks a change as unclear if a slow host could have decided it.

    A slow new host can fake a regression, and a slow old one can hide one.
    """
    sign = -1 if METRICS[change.tag].higher_is_better else 1

    def worse_if_slowed_by(factor: float) -> float:
        return float(sign * (change.new / change.old * factor**sign - 1))

    if change.regressed and change.new_host_doubt > threshold:
        change.is_unclear = worse_if_slowed_by(1 / (1 + change.new_host_doubt)) <= max(threshold, change.noise)
        change.regressed &= not change.is_unclear
    if not change.regressed and change.old_host_doubt > threshold:
        change.is_unclear |= worse_if_slowed_by(1 + change.old_host_doubt) > threshold
