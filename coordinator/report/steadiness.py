"""How steady the hosts of a hardware class were through a sweep."""

from collections.abc import Sequence

from tritune.common.points import Point
from tritune.coordinator import words
from tritune.coordinator.checkpoint.records import SlowSpell
from tritune.coordinator.report.results import Ranking

_STEADY = 0.1  # The most by which a control point varies on a host that is called steady.
_UNSTEADY = 0.3
_BUSY_CORES = 0.5
_NOTABLY_STOLEN = 0.05


def sentence(ranking: Ranking) -> str:
    """Says how steady the host was.

    The text is empty for readings without a control, such as those of Model Analyzer.
    """
    controls = list(ranking.history.controls.values())
    if ranking.spells:
        count = f"{len(ranking.spells)} slow spells" if ranking.spells[1:] else "a slow spell"
        seconds = sum(one.ended - one.began for one in ranking.spells)
        return f"The host had {count}, of about {words.duration(seconds)}{' in all' * bool(ranking.spells[1:])}."
    if not controls:
        return ""
    if len(controls) < 2:
        return "The host's speed was tested only once, so it is not known how steady it was."
    varied = variation(ranking)
    is_steady = varied <= _STEADY or not ranking.history.host_scatter
    how = "steady" if is_steady else "unsteady" if is_unsteady(ranking) else "not quite steady"
    amount = (
        f"only {words.number(max(controls) - min(controls))} ms" if is_steady and varied > _STEADY else f"{varied:.1%}"
    )
    text = f"The host was {how}: one fixed test, run {words.times(len(controls))} along the way, varied by {amount}."
    conditions = [one.outcome.conditions for one in ranking.measurements.values() if one.outcome.conditions]
    if (cores := max((one.other_cores for one in conditions), default=0.0)) >= _BUSY_CORES:
        text += f" Other programs used up to {cores:.1f} of its cores at times."
    if (share := max((one.stolen for one in conditions), default=0.0)) >= _NOTABLY_STOLEN:
        text += f" It is a virtual machine, and lost up to {share:.0%} of a measurement's time to its hypervisor."
    return text


def describe_spells(spells: Sequence[SlowSpell]) -> str:
    worst = max(spells, key=lambda one: (one.ended - one.began) * (one.slowdown - 1))
    return words.describe_spell(worst) + f", and that was the worst of {len(spells)} such spells" * bool(spells[1:])


def variation(ranking: Ranking) -> float:
    """Returns by how much the slowest control exceeded the fastest, as a share."""
    controls = ranking.history.controls.values() or [1.0]
    return max(controls) / min(controls) - 1


def is_unsteady(ranking: Ranking) -> bool:
    """Returns whether the controls varied enough for timings to need an allowance.

    A control that takes a millisecond varies by a large share on any host, and that needs none.
    """
    return variation(ranking) > _UNSTEADY and ranking.history.host_allowance > 1


def stolen(ranking: Ranking, point: Point) -> float:
    """Returns the largest share of its time that one of a point's readings lost to a hypervisor."""
    return max((one.outcome.conditions.stolen for one in ranking.behind(point) if one.outcome.conditions), default=0.0)


def doubt(ranking: Ranking, point: Point) -> float:
    """Returns the share by which a point's timings may be too slow through no fault of the model."""
    measurements = ranking.behind(point)
    # Where spells come again and again, some will have gone unseen.
    recurring = [spell.slowdown for spell in ranking.spells if not spell.other_cores]
    overlapping = [
        spell.slowdown
        for spell in ranking.spells
        for one in measurements
        if spell.kept and not spell.other_cores and one.agent == spell.agent and spell.began <= one.time <= spell.ended
    ]
    starved = max((one.outcome.conditions.starved for one in measurements if one.outcome.conditions), default=0.0)
    slowdown = max([*overlapping, *(recurring if recurring[1:] else ()), 1 / max(0.1, 1 - starved)])
    return max(slowdown - 1, 2 * ranking.history.host_scatter)
