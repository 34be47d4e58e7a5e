"""Runs the product's own search on a recorded table. The search sees only the rows that it asks for."""

import csv
import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tritune.common.errors import InputError
from tritune.common.outcome import OUT_OF_MEMORY, Failure
from tritune.coordinator.config.options import Options
from tritune.coordinator.plan.course import course_of
from tritune.coordinator.search.goal import Aim, Goal, Limit
from tritune.coordinator.search.history import History, Reading
from tritune.coordinator.search.points import SEARCH, Ask, Demand, Point, Shape, Variant
from tritune.coordinator.search.space import Entry, Member, Space
from tritune.coordinator.search.verdict import judge

COLUMNS = {
    "throughput": "perf_throughput",
    **{f"latency_{name}_ms": f"perf_latency_{name}" for name in ("avg", "p90", "p95", "p99")},
    "server_queue_ms": "perf_server_queue",
    **{f"compute_{name}_ms": f"perf_server_compute_{name}" for name in ("input", "infer", "output")},
    "gpu_used_memory_mb": "gpu_used_memory",
    "gpu_utilization": "gpu_utilization",
    "gpu_power_w": "gpu_power_usage",
}


class Surface:
    def __init__(self, path: str | Path) -> None:
        self.rows, self.names = {}, {}
        try:
            with open(path, encoding="utf-8-sig", newline="") as file:
                for row in csv.DictReader(file):
                    self._add(row)
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{path} is not a surface table: {error!r}. See scripts/surfaces for examples.") from None
        if not self.rows:
            raise InputError(f"{path} has no rows.")
        shapes = [variant.shapes[0] for variant in self.names]
        default = next((shape for shape in shapes if shape.is_default), Shape(1, 1, False, 0, "default"))
        demands = [point.demands[0] for point in self.rows]
        loads, sizes = (tuple(sorted({getattr(one, name) for one in demands})) for name in ("load", "batch_size"))
        member = Member("model", default, tuple(shape for shape in shapes if shape != default))
        entry = Entry(0, loads, loads, sizes, batches_written=len(sizes) == 1)
        self.space = Space((member,), (entry,), only=frozenset(self.rows))

    def _add(self, row: dict[str, str]) -> None:
        def whole(name: str) -> int:
            return int(float(row[name]))

        key = ("default-" if whole("is_default") else "variant-") + row["variant"]
        variant = Variant(
            (Shape(whole("instance_count"), whole("max_batch_size"), bool(whole("dynamic_batching")), 0, key),)
        )
        self.names[variant] = row["variant"]
        point = Point(variant, (Demand(whole("client_batch_size"), whole("concurrency")),))
        self.rows[point] = {tag: float(row[column]) for column, tag in COLUMNS.items() if row.get(column)}

    def read(self, ask: Ask, noise: float, seed: int) -> Reading:
        figures = self.rows[ask.point]
        if not figures.get("perf_throughput"):
            return Reading(failure=Failure(OUT_OF_MEMORY, "The table has no figures for this row."))
        chance = random.Random(f"{seed} {ask.point} {ask.repeat}")
        return Reading(({tag: value * max(0.01, chance.gauss(1, noise)) for tag, value in figures.items()},))

    def best(self, goal: Goal, spare: float = 0.05) -> float | None:
        """The best score among the rows that pass with that much to spare."""
        rows = [row for row in self.rows.values() if row.get("perf_throughput")]
        safe = [row for row in rows if all(limit.spare(row[limit.tag]) >= spare for _, limit in goal.limits())]
        return max((goal.score([row]) for row in safe), default=None)


def goal_of(
    latency_budget: float | None = None, max_gpu_memory: float | None = None, min_throughput: float | None = None
) -> Goal:
    bounds = (("perf_latency_p99", latency_budget, True), ("gpu_used_memory", max_gpu_memory, True))
    limits = [Limit(*bound) for bound in (*bounds, ("perf_throughput", min_throughput, False)) if bound[1] is not None]
    objective = "perf_throughput" if min_throughput is None else "perf_latency_p99"
    return Goal((Aim(((objective, 1.0),), tuple(limits)),))


@dataclass
class Run:
    history: History
    pick: Point | None = None
    searched: list[tuple[float, Point]] = field(default_factory=list)  # Each with the time at which it ended.


def replay(
    space: Space,
    goal: Goal,
    read: Callable[[Ask], Reading],
    agents: int = 1,
    seconds: Callable[[Ask, Variant | None], float] = lambda ask, loaded: 1.0,
    options: Options | None = None,
) -> Run:
    """`read` answers an ask, and `seconds` says how long that takes. An agent asks again as soon as it is free."""
    course = course_of(space, goal, options or Options())
    run = Run(History())
    history, waiting, running, order = run.history, deque(), [], itertools.count()
    idle, now = [None] * agents, 0.0  # The variant that each idle agent has loaded.
    while True:
        while idle:
            if not waiting:
                asks = course.propose(history, idle[-1])
                if not asks:
                    break
                for ask in asks:
                    if known := history.records.get(ask.point) and history.records[ask.point].readings.get(ask.repeat):
                        history.add(ask, known)
                    else:
                        history.begin(ask)
                        waiting.append(ask)
                continue
            ask = waiting.popleft()
            heapq.heappush(running, (now + seconds(ask, idle.pop()), next(order), ask))
        if not running:
            break
        now = running[0][0]
        while running and running[0][0] == now:
            ask = heapq.heappop(running)[2]
            history.add(ask, read(ask))
            idle.append(ask.point.variant)
            if ask.role == SEARCH:
                run.searched.append((now, ask.point))
    winner = judge(history, goal).winner
    run.pick = winner.point if winner else None
    return run
