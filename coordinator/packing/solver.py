"""The integer program: how many replicas of each candidate group hold all the traffic at the lowest price."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from tritune.coordinator.packing.boards import Board

_MOST_NODES = 300  # A limit on time would give a resumed run another plan.
_TIE_BREAK = 1e-4  # Of the lowest price, for each unit of a candidate's `burden`.
_SLACK = 1e-5


class Candidate(NamedTuple):
    hardware: str
    shares: Mapping[str, float]  # Of each model's traffic, on one replica.
    burden: float = 0.0  # Of plans with one price, the one with least of this is chosen.


class Choice(NamedTuple):
    replicas: list[float]  # For each candidate.
    boards: list[Board]
    price: float


def cheapest(
    candidates: Sequence[Candidate],
    boards: Sequence[Board],
    after_a_loss: float = 0.0,
    lost_together: int = 1,
    in_fractions: bool = False,
) -> Choice | None:
    """Returns the cheapest choice that the solver finds for all the models that the candidates name.

    `lost_together` is how many replicas of one group may be on the GPU that is lost.
    With `in_fractions` a slot can be divided among candidates at will, which gives a lower bound.
    """
    program, lowest = _Program(), min((board.price for board in boards if board.price), default=1.0)
    for index, one in enumerate(candidates):
        replicas = program.variable(_TIE_BREAK * one.burden, is_whole=not in_fractions)
        assert replicas == index
        program.add(("slots", one.hardware), replicas, -1)
        for name, share in one.shares.items():
            program.add(("traffic", name), replicas, share, at_least=1 - _SLACK)
    for board in boards:
        count = program.variable(board.price / lowest + _TIE_BREAK)
        for _, hardware in board.places:
            program.add(("slots", hardware), count, 1)
    if after_a_loss:
        _survive_a_loss(program, candidates, after_a_loss, lost_together)
    if (values := program.solve()) is None:
        return None
    counts = values[len(candidates) :]
    chosen = [board for board, count in zip(boards, counts, strict=False) for _ in range(round(count))]
    return Choice(values[: len(candidates)], chosen, sum(board.price for board in chosen))


def _survive_a_loss(program: "_Program", candidates: Sequence[Candidate], after_a_loss: float, lost: int) -> None:
    """Demands that what is left of each model without its largest share on one GPU is still enough."""
    largest = {name: 0 for one in candidates for name in one.shares}
    for name in largest:
        largest[name] = program.variable(0.0, is_whole=False)
        program.add(("left", name), largest[name], -1, at_least=after_a_loss - _SLACK)
    for index, one in enumerate(candidates):
        is_used = program.variable(0.0, most=1)
        program.add(("used", index), is_used, math.ceil(1 / min(one.shares.values())) + lost)
        program.add(("used", index), index, -1)
        for name, share in one.shares.items():
            program.add(("left", name), index, share, at_least=after_a_loss - _SLACK)
            program.add(("largest", index, name), largest[name], 1)
            program.add(("largest", index, name), is_used, -share * min(lost, math.ceil(after_a_loss / share - _SLACK)))


class _Program:
    """Collects variables, and named sums of them that must each reach a bound."""

    def __init__(self) -> None:
        self._variables: list[tuple[float, bool, float]] = []
        self._terms: dict[Hashable, list[tuple[int, float]]] = defaultdict(list)
        self._least: dict[Hashable, float] = {}

    def variable(self, cost: float, is_whole: bool = True, most: float = math.inf) -> int:
        self._variables.append((cost, is_whole, most))
        return len(self._variables) - 1

    def add(self, name: Hashable, variable: int, factor: float, at_least: float = 0.0) -> None:
        self._terms[name].append((variable, factor))
        self._least[name] = at_least

    def solve(self) -> list[float] | None:
        costs, are_whole, most = map(np.array, zip(*self._variables, strict=True))
        cells = ((row, *term) for row, terms in enumerate(self._terms.values()) for term in terms)
        rows, columns, factors = zip(*cells, strict=True)
        places = np.array([rows, columns], np.int32)
        matrix = sparse.csc_array((factors, places), shape=(len(self._terms), len(costs)), dtype=float)
        found = optimize.milp(
            costs,
            constraints=optimize.LinearConstraint(matrix, [self._least[name] for name in self._terms]),
            integrality=are_whole,
            bounds=optimize.Bounds(0, most),
            options={"node_limit": _MOST_NODES, "mip_rel_gap": 1e-6},
        )
        return None if found.x is None else list(np.where(are_whole, found.x.round(), found.x).tolist())
