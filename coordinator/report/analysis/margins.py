"""How much a point has to spare under each limit."""

from dataclasses import dataclass

from tritune.common.metrics import OUTPUT_TAGS
from tritune.coordinator import words
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.goal import Limit
from tritune.coordinator.ranking.pooling import Interval
from tritune.coordinator.report.analysis.result import Result


@dataclass(frozen=True)
class Margin:
    entry: int
    limit: Limit
    value: float | None
    interval: Interval | None

    @property
    def spare(self) -> float | None:
        return None if self.value is None else self.limit.spare(self.value)

    @property
    def is_close(self) -> bool:
        """Returns whether the interval reaches past the limit."""
        return self.limit.is_crossed_by(self.interval)

    @property
    def in_brief(self) -> str:
        tag = self.limit.tag
        figure = "not measured" if self.value is None else words.amount(tag, self.value)
        return f"{words.metric_name(tag)} {figure}, limit {words.bound(self.limit)}"

    def describe(self, whose: str) -> str:
        subject, bound = f"The {words.metric_name(self.limit.tag)}{whose}", words.bound(self.limit)
        if self.value is None or self.spare is None:
            return f"{subject} was not measured, so it does not keep the limit of {bound}."
        figure, share = words.amount(self.limit.tag, self.value, self.interval), f"{abs(self.spare):.1%}"
        if self.spare < 0:
            by = f" by {share}" if self.limit.bound else ""
            return f"{subject} is {figure}, which misses the limit of {bound}{by}."
        room = f" with {share} to spare" if self.limit.bound and self.limit.tag not in OUTPUT_TAGS else ""
        return f"{subject} is {figure}, which keeps the limit of {bound}{room}."


def margins_of(result: Result, row: Estimate) -> list[Margin]:
    return [
        Margin(i, limit, row.figures[i].get(limit.tag), row.intervals[i].get(limit.tag))
        for i, limit in result.goal.limits()
    ]
