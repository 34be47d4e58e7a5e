"""Turns the solver's counts into a plan: each replica on a whole GPU, and no model with more room than it needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tritune.coordinator.packing.boards import Board
from tritune.coordinator.packing.groups import Group
from tritune.coordinator.packing.rules import Rules, Unit

_STEPS = 1000  # A share is cut back to a whole number of these parts of itself.


@dataclass
class PlacedBoard:
    board: Board
    groups: dict[int, int] = field(default_factory=dict)  # By where a slot begins: the index of its group.


@dataclass(frozen=True)
class Placement:
    groups: list[Group]
    replicas: list[int]  # For each group.
    placed: list[PlacedBoard]
    price: float

    @property
    def boards(self) -> list[Board]:
        return [one.board for one in self.placed]

    def traffic_share(self, group: Group, model: str) -> float:
        """Returns the share of a model's traffic that one replica of a group is to get."""
        pairs = zip(self.groups, self.replicas, strict=True)
        return group.shares[model] / sum(one.shares.get(model, 0.0) * count for one, count in pairs)


def without_surplus(
    replicas: Mapping[Group, int], rules: Rules, units: Iterable[Unit], proved: Collection[Group]
) -> dict[Group, int]:
    """Takes each unit out of the groups that it does not need, as the solver may cover it twice at no cost."""
    groups, counts = list(replicas), list(replicas.values())
    for unit in units:
        for index in [index for index, one in enumerate(groups) if unit[0] in one.shares and one not in proved]:
            others = (pair for place, pair in enumerate(zip(groups, counts, strict=True)) if place != index)
            if not rules.lacking([one.shares.get(unit[0], 0.0) for one, count in others for _ in range(count)]):
                groups[index] = groups[index].with_shares(dict.fromkeys(unit, 0.0))
    lean: Counter[Group] = Counter()
    for group, count in zip(groups, counts, strict=True):
        lean[group] += count if group.members else 0
    return dict(+lean)


def place(
    replicas: Mapping[Group, int],
    chosen: Sequence[Board],
    boards: Sequence[Board],
    rules: Rules,
    fixed: Collection[Group],
) -> Placement:
    """Puts the replicas on the `chosen` boards. Groups that are not `fixed` get no more traffic than they must hold."""
    groups = sorted(replicas, key=lambda group: (-replicas[group], group))
    counts = [replicas[group] for group in groups]
    placed = _lay_out(groups, counts, chosen, boards, rules)
    movable = [index for index, group in enumerate(groups) if group not in fixed]
    for name in {name for index in movable for name in groups[index].shares}:
        factor = _least_factor(name, groups, movable, placed, rules)
        for index in (index for index in movable if name in groups[index].shares):
            groups[index] = groups[index].with_shares({name: factor * groups[index].shares[name]})
    return Placement(groups, counts, placed, sum(one.board.price for one in placed))


def _lay_out(
    groups: Sequence[Group], counts: Sequence[int], chosen: Sequence[Board], boards: Sequence[Board], rules: Rules
) -> list[PlacedBoard]:
    """Slices of one GPU are lost together, so where a loss must be survived they may need further GPUs."""
    totals: dict[str, float] = defaultdict(float)
    for group, count in zip(groups, counts, strict=True):
        for name, share in group.shares.items():
            totals[name] += count * share
    placed: list[PlacedBoard] = []
    free: dict[str, list[tuple[PlacedBoard, int]]] = defaultdict(list)

    def add(board: Board) -> None:
        placed.append(PlacedBoard(board))
        for start, hardware in board.places:
            free[hardware].append((placed[-1], start))

    def can_be_lost(board: PlacedBoard, group: Group) -> bool:
        there = [*(groups[index] for index in board.groups.values()), group]
        left = (totals[name] - sum(one.shares.get(name, 0.0) for one in there) for name in group.shares)
        return not (rules.after_a_loss and board.groups) or min(left) >= rules.after_a_loss - 1e-5

    for board in chosen:
        add(board)
    for index in (index for index, count in enumerate(counts) for _ in range(count)):
        group, slots = groups[index], free[groups[index].hardware]
        if (found := next((at for at, (board, _) in enumerate(slots) if can_be_lost(board, group)), None)) is None:
            found = len(slots)
            suitable = (board for board in boards if any(own == group.hardware for _, own in board.places))
            add(max(suitable, key=lambda board: (len({own for _, own in board.places}), len(board.places))))
        taken, start = slots.pop(found)
        taken.groups[start] = index
    return [one for one in placed if one.groups]


def _least_factor(
    name: str, groups: Sequence[Group], movable: Collection[int], placed: Sequence[PlacedBoard], rules: Rules
) -> float:
    """Returns the least factor on a model's shares in the movable groups that still leaves it enough."""
    shares = [group.shares.get(name, 0.0) for group in groups]
    parts = [
        [
            sum(shares[index] for index in one.groups.values() if (index in movable) == wanted)
            for wanted in (False, True)
        ]
        for one in placed
        if any(shares[index] for index in one.groups.values())
    ]
    low, high = 0, _STEPS
    while high - low > 1:
        middle = math.ceil((low + high) / 2)
        is_short = rules.lacking([fixed + middle / _STEPS * own for fixed, own in parts])
        low, high = (middle, high) if is_short else (low, middle)
    return high / _STEPS
