"""How steady the hosts of a hardware class were through a sweep."""

from collections.abc import Sequence

from tritune.common.points import Point
from tritune.coordinator import words
from tritune.coordinator.checkpoint.records import SlowSpell
from tritune.coordinator.ranking import host_noise
from tritune.coordinator.report.analysis.ranking import Ranking

_STEADY = 0.1  # The most by which a control point varies on a host that is called steady.
_BUSY_CORES = 0.5
_NOTABLY_STOLEN = 0.05


def sentence(ranking: Ranking) -> str:
    """Says how steady the host was.

    The text is empty for readings without a control, such as those of Model Analyzer.
    """
    controls = list(ranking.history.controls.values())
    if ranking.spells:
        duration = words.duration(sum(one.ended - one.began for one in ranking.spells))
        if len(ranking.spells) == 1:
            return f"The host had a slow spell, of about {duration}."
        return f"The host had {len(ranking.spells)} slow spells, of about {duration} in all."
    if not controls:
        return ""
    if len(controls) < 2:
        return "The host's speed was tested only once, so it is not known how steady it was."
    varied = host_noise.variation(ranking.history)
    is_steady = varied <= _STEADY or not ranking.history.host_scatter
    how = "steady" if is_steady else "unsteady" if host_noise.is_unsteady(ranking.history) else "not quite steady"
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
    text = words.describe_spell(worst)
    return f"{text}, and that was the worst of {len(spells)} such spells" if len(spells) > 1 else text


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
    return host_noise.doubt(ranking.history, overlapping + recurring if len(recurring) > 1 else overlapping, starved)
