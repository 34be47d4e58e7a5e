"""The titles of charts. Each says the one point that its chart makes."""

from collections.abc import Sequence

from tritune.common.metrics import METRICS
from tritune.coordinator import words
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.gains import NO_DIFFERENCE
from tritune.coordinator.ranking.totals import totals
from tritune.coordinator.report.analysis.answer import Answer

_FLAT = 1.1  # Figures within this factor of each other are called the same.


def of_trade_off(answer: Answer, tag: str) -> str:
    """Says what the best config and the default reach. `tag` names the figure that the chart shows upwards."""
    result, ranking = answer.result, answer.ranking
    row, default = ranking.featured, ranking.verdict.default
    within = "Within the limits, the" if any(result.goal.limits()) else "The"
    if ranking.verdict.winner is None:
        return "No measurement meets the goal"
    objective = next(result.goal.terms())[1]
    if objective in totals(row) and not METRICS[objective].higher_is_better:
        lowest = f"the lowest {words.metric_name(objective)}, {words.amount(objective, totals(row)[objective])}"
        return f"{within} best config has {lowest}"
    ours = words.amount(tag, totals(row)[tag])
    if default is None or ranking.is_like_default(row.point.variant):
        return f"{within} {'default' if default else 'best'} config serves {ours}"
    if not default.passes:
        return f"The best config meets the goal at {ours}, and the default does not meet it"
    both = f"{within} best config serves {ours} and the default {words.amount(tag, totals(default)[tag])}"
    is_even = all(gain.verdict == NO_DIFFERENCE for gain in answer.objective_gains)
    return f"{both}, which is within the noise" if is_even else both


def of_curves(tag: str, curves: Sequence[tuple[str, Sequence[Estimate]]]) -> str:
    """Says how a figure differs between configs, or how it changes with the load where there is only one."""
    values = {name: own for name, rows in curves if (own := [totals(row)[tag] for row in rows if tag in totals(row)])}
    metric = words.capitalised(words.metric_name(tag))
    if len(values) == 1:
        return of_range(tag, next(iter(values.values())), "with the load")
    peaks = {name: max(own) for name, own in values.items()}
    lowest, highest = min(peaks, key=peaks.__getitem__), max(peaks, key=peaks.__getitem__)
    if peaks[highest] <= _FLAT * peaks[lowest]:
        return f"{metric} peaks near {words.amount(tag, peaks[highest])} for all these configs"
    low, high = (words.amount(tag, peaks[name]) for name in (lowest, highest))
    return f"{metric} peaks at {high} for {highest}, and at {low} for {lowest}"


def of_best_loads(tag: str, curves: Sequence[tuple[str, Sequence[Estimate]]]) -> str:
    """Says how a figure differs between configs when each is at its best load."""
    values = {name: totals(rows[0])[tag] for name, rows in curves if tag in totals(rows[0])}
    if len(values) < 2:
        return of_curves(tag, curves)
    ends = dict.fromkeys([min(values, key=values.__getitem__), max(values, key=values.__getitem__)])
    figures = " and ".join(f"{words.amount(tag, values[name])} for {name}" for name in ends)
    return f"At its best load, the {words.metric_name(tag)} is {figures}"


def of_range(tag: str, values: Sequence[float], when: str) -> str:
    metric, low, high = words.capitalised(words.metric_name(tag)), min(values), max(values)
    if high <= _FLAT * low:
        return f"{metric} {'stays near' if values[1:] else 'is'} {words.amount(tag, (low + high) / 2)}"
    return f"{metric} ranges from {words.amount(tag, low)} to {words.amount(tag, high)} {when}"


def of_largest_part(parts: dict[str, float], whole: str) -> str:
    largest = max(parts, key=parts.__getitem__)
    return f"{largest} takes the largest share of {whole}: {parts[largest] / (sum(parts.values()) or 1.0):.0%}"
