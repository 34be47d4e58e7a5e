"""Points that show what each tuned setting is worth: the winner at its own load, with that one setting changed."""

from collections.abc import Iterator

from tritune.common.points import ABLATION, ASIDE, Point, Proposal
from tritune.common.settings import Setting
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.strategy import Strategy

_MOST_ROUNDS = 2  # An ablation may beat the winner, and then the new winner wants its own.


def ablations(strategy: Strategy, history: History, winner: Point, most_rounds: int = _MOST_ROUNDS) -> list[Proposal]:
    space = strategy.space
    count = sum(len(member.settings) for member in space.members)
    if sum(ABLATION in record.roles for record in history.records.values()) >= most_rounds * count:
        return []
    proposals = []
    for index, member in enumerate(space.members):
        own = winner.variant.models[index]
        for setting in member.settings:
            for label in _rivals(strategy, history, index, setting, member.labels(own)[setting.path]):
                if (other := member.with_labels(own, {setting.path: label})) is None:
                    continue
                point = Point(winner.variant.with_model(index, other), winner.demands)
                if space.allows(point):
                    # A value that the user did not list is shown, but must not win.
                    role = ABLATION if label in setting.labels else ASIDE
                    proposals += [] if history.knows(point) else [Proposal(point, role)]
                    break
    return proposals


def _rivals(strategy: Strategy, history: History, index: int, setting: Setting, own: str) -> Iterator[str]:
    """Yields the default's value first, and then the others by their best readings."""
    member, best = strategy.space.members[index], dict[str, float]()
    for point, record in history.records.items():
        if record.first and not record.first.failure:
            label, score = member.labels(point.variant.models[index])[setting.path], strategy.merit(record.first)[1]
            best[label] = max(score, best.get(label, score))
    ranked = sorted((label for label in setting.labels if label in best), key=lambda label: -best[label])
    return (label for label in dict.fromkeys([setting.default.label, *ranked]) if label != own)
