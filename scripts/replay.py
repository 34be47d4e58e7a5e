"""Runs the product's own sweep on a recorded table. It sees only the rows that it asks for."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs
from table_readings import outcome_of

import machine
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.outcome import OUT_OF_MEMORY, Failure, GpuReading, Outcome
from tritune.common.points import SEARCH, Demand, ModelVariant, Point, Proposal, Variant
from tritune.coordinator.checkpoint.contents import Contents, Journal
from tritune.coordinator.checkpoint.records import Model, NamedVariant, Sweep, variant_id
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan.stages import proposer_of
from tritune.coordinator.ranking.goal import Goal, Limit, ModelGoal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.verdict import judge
from tritune.coordinator.search.proposer import Proposer
from tritune.coordinator.search.space import Entry, Space
from tritune.coordinator.sweep.events import StartTrial
from tritune.coordinator.sweep.study import Study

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
        model_variants = [variant.models[0] for variant in self.names]
        default = next(
            (model_variant for model_variant in model_variants if model_variant.is_default),
            ModelVariant(1, 1, False, 0, "default"),
        )
        demands = [point.demands[0] for point in self.rows]
        loads, sizes = (tuple(sorted({getattr(one, name) for one in demands})) for name in ("load", "batch_size"))
        member = Member(
            "model", default, tuple(model_variant for model_variant in model_variants if model_variant != default)
        )
        entry = Entry(0, loads, loads, sizes, batches_written=len(sizes) == 1)
        self.space = Space((member,), (entry,), only=frozenset(self.rows))

    def _add(self, row: dict[str, str]) -> None:
        def whole(name: str) -> int:
            return int(float(row[name]))

        key = ("default-" if whole("is_default") else "variant-") + row["variant"]
        numbers = (whole("instance_count"), whole("max_batch_size"), bool(whole("dynamic_batching")))
        preferred = whole("preferred_batch_size") if row.get("preferred_batch_size") else 0
        variant = Variant((ModelVariant(*numbers, 0, key, preferred_size=preferred),))
        self.names[variant] = row["variant"]
        point = Point(variant, (Demand(whole("client_batch_size"), whole("concurrency")),))
        self.rows[point] = {tag: float(row[column]) for column, tag in COLUMNS.items() if row.get(column)}

    def read(self, proposal: Proposal, noise: float, seed: int) -> Reading:
        figures = self.rows[proposal.point]
        if not figures.get("perf_throughput"):
            return Reading(failure=self.failure_at(proposal.point))
        point = proposal.point
        chance = random.Random(
            f"{seed} {point.variant.models[0].key} {point.load} {point.demands[0].batch_size} {proposal.repeat}"
        )
        return Reading(({tag: value * max(0.01, chance.gauss(1, noise)) for tag, value in figures.items()},))

    def failure_at(self, point: Point) -> Failure:
        return Failure(OUT_OF_MEMORY, "The table has no figures for this row.")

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
    return Goal((ModelGoal(((objective, 1.0),), tuple(limits)),))


class SpaceStudy(Study):
    """A subject that is only a space of points."""

    def __init__(self, space: Space, goal: Goal, options: Options, journal: Journal) -> None:
        super().__init__("model", options)
        self._space, self._journal = space, journal
        models = tuple(Model(member.name) for member in space.members)
        entries = tuple(space.members[entry.member].name for entry in space.entries)
        self.sweep = Sweep("scope", "context", self.name, models, entries, goal, hold_s=options.min_duration)
        journal.save([self.sweep])

    def recall_inspection(self, hardware: Hardware) -> bool:
        return True

    def take_inspection(self, result: Outcome, hardware: Hardware) -> bool:
        return True

    def proposer_on(self, hardware: Hardware) -> Proposer:
        return proposer_of(replace(self._space, gpus=len(hardware.gpus)), self.sweep.goal, self.options)

    def named(self, variant: Variant) -> NamedVariant:
        identity = variant_id(self.name, variant)
        if identity not in self._journal.contents.variants:
            name = ",".join(model_variant.key for model_variant in variant.models)
            labels, count = tuple(model.key for model in variant.models), len(variant.models)
            self._journal.save([NamedVariant(identity, self.name, name, variant, labels, ("",) * count, ({},) * count)])
        return self._journal.contents.variants[identity]


@dataclass
class Run:
    history: History
    pick: Point | None
    searched: list[tuple[float, Point]]  # Each with the time at which it ended.
    loads: int
    proposals: list[Proposal]  # All that were measured, in their order.


def replay(
    space: Space,
    goal: Goal,
    read: Callable[[Proposal], Reading],
    agents: int = 1,
    seconds: Callable[[Proposal, Variant | None], float] = lambda proposal, running: 1.0,
    options: Options | None = None,
    hardware: Hardware = machine.HARDWARE,
    load_s: float = 0.0,
) -> Run:
    """`read` answers a proposal, and `seconds` says how long that takes.

    A table has no host to watch. An engine's is watched all the same, as that may cost starts.
    """
    journal, running, options = Journal(Contents()), {}, options or Options()
    study = SpaceStudy(
        space, goal, options if space.is_one_engine else replace(options, slow_host_tolerance=0), journal
    )

    study.first_start_s, loads, servers = load_s, [space.default], {}
    running |= {"agent-0": space.default} if load_s else {}  # From the inspection.

    def answer(start: StartTrial, now: float) -> Outcome:
        before, running[start.slot] = running.get(start.slot), start.proposal.point.variant
        stays = before == running[start.slot] and not start.fresh
        if not stays:
            loads.append(running[start.slot])
            servers[start.slot] = str(len(loads))
        reading = read(start.proposal)
        result = outcome_of(reading, start.proposal, seconds(start.proposal, before), servers.get(start.slot, "0"))
        if taken := hardware.gpus[: space.gpus_to_give(running[start.slot], len(hardware.gpus))]:
            readings = tuple(GpuReading(gpu.uuid, {}) for gpu in taken)
            result = structs.replace(result, gpus=readings, placement={"model": "1:GPU"})
        return result if stays else structs.replace(result, seconds=result.seconds + load_s, load_s=load_s)

    log = machine.drive([study], journal, answer, agents, study.options.time_budget, hardware)
    history = log.state.campaigns[0].history
    winner = judge(history, goal).winner
    searched = [(moment, shown.proposal.point) for moment, shown in log.shown if shown.proposal.role == SEARCH]
    return Run(history, winner.point if winner else None, searched, len(loads), [one.proposal for _, one in log.shown])
