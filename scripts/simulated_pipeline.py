"""Several sleeping models, simulated request by request: an ensemble's members, or models that share one device."""

import heapq
import itertools
import json
import random
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import harness
from replay import Run, replay
from tritune.common.outcome import Stage
from tritune.common.points import Demand, ModelVariant, Point, Proposal
from tritune.coordinator.config.load import PROFILE, load
from tritune.coordinator.plan.subjects import plan_for, subjects
from tritune.coordinator.ranking.reading import Reading

Timing = tuple[float, float, float, float]  # own_ms, own_ms_per_item, device_ms and device_ms_per_item.

_ROUND_TRIP_S, _BETWEEN_ANSWERS_S, _JITTER = 4e-4, 2e-5, 0.02
_START_S, _LONGEST_S = 2.0, 8.0


class Pipeline:
    """A chain of models with a device each. With `shared`, each takes its own requests, and all have one device."""

    def __init__(self, timings: Sequence[Timing], shared: bool = False, seed: int = 0, **given: Any) -> None:
        self.timings, self.shared, self._seed = dict(zip("abcde", timings, strict=False)), shared, seed
        with tempfile.TemporaryDirectory() as folder:
            for name in self.timings:
                harness.models.sleeper(f"{folder}/models", name)
            harness.models.ensemble(f"{folder}/models", "chain", list(self.timings))
            config = {
                "model_repository": f"{folder}/models",
                "profile_models": list(self.timings) if shared else "chain",
            }
            config |= {"run_config_profile_models_concurrently_enable": shared} | given
            Path(folder, "config.yaml").write_text(json.dumps(config))
            (subject,) = subjects(load(PROFILE, {"config_file": f"{folder}/config.yaml"}, print), print)
            self.plan, self._options = plan_for(subject, None, print), subject.lead
        self.seconds = 0.0  # That its sweep took.

    def sweep(self, agents: int = 1) -> Run:
        durations: dict[Proposal, float] = {}

        def read(proposal: Proposal) -> Reading:
            reading = self.serve(proposal.point, min(proposal.hold_s, _LONGEST_S) or 1.5 + proposal.repeat, proposal)
            waits_s = 3 * max(one.get("perf_latency_avg", 0.0) for one in reading.figures) / 1000
            durations[proposal] = _START_S + max(proposal.hold_s, 1.5, min(waits_s, 30))
            return reading

        def seconds(proposal: Proposal, _: object) -> float:
            self.seconds += durations[proposal]
            return durations[proposal]

        return replay(self.plan.space, self.plan.goal, read, agents, seconds, self._options)

    def serve(self, point: Point, seconds: float, draw: object = None) -> Reading:
        """Returns what a point gives in that many seconds, or in three of its latencies."""
        names = (member.name for member in self.plan.space.members)
        configs = dict(zip(names, point.variant.models, strict=True))
        chance = random.Random(f"{self._seed} {getattr(draw, 'repeat', -1)}")
        return _Simulation(self, configs, point.demands, chance).run(seconds)


@dataclass
class _Model:
    config: ModelVariant
    timing: Timing
    device: list[float]  # When it is free again.
    idle: int
    next: "_Model | None" = None
    queue: deque = field(default_factory=deque)  # Of (arrived, sent, entry).
    counts: Counter = field(default_factory=Counter)


class _Simulation:
    def __init__(
        self, pipeline: Pipeline, configs: dict[str, ModelVariant], demands: Sequence[Demand], chance: random.Random
    ) -> None:
        self._demands, self._chance, shared_device = demands, chance, [0.0]
        self._models = {
            name: _Model(configs[name], timing, shared_device if pipeline.shared else [0.0], configs[name].instances)
            for name, timing in pipeline.timings.items()
        }
        self._entries = list(self._models.values())[: len(demands)]
        for model, following in () if pipeline.shared else itertools.pairwise(self._models.values()):
            model.next = following
        self._events: list[tuple[float, int, Callable, tuple]] = []
        self._order, self._now = itertools.count(), 0.0
        self._latencies: list[list[float]] = [[] for _ in demands]
        self._sent = Counter[int]()

    def run(self, seconds: float) -> Reading:
        active = [entry for entry, demand in enumerate(self._demands) if demand.batch_size]
        for entry in active:
            for client in range(self._demands[entry].concurrency or 1):
                self._at(client * _BETWEEN_ANSWERS_S, self._send, entry)
        clients = [2 * self._demands[entry].concurrency or 1 for entry in active]
        while self._now < 0.3 or any(len(self._latencies[e]) < n for e, n in zip(active, clients, strict=True)):
            self._step()
        latency_s = max(self._latencies[entry][-1] for entry in active)
        began, self._latencies, self._sent = self._now, [[] for _ in self._demands], Counter()
        for model in self._models.values():
            model.counts.clear()
        while self._now < began + max(seconds, 3 * latency_s) or not all(self._latencies[entry] for entry in active):
            self._step()
        return self._reading(self._now - began)

    def _reading(self, seconds: float) -> Reading:
        figures, overloaded = [], False
        for entry, demand in enumerate(self._demands):
            if not len(ms := 1000 * np.array(self._latencies[entry])):
                figures.append({})
                continue
            is_behind = not demand.concurrency and len(ms) < 0.97 * self._sent[entry] - 8 - demand.load * ms.min() / 250
            rate = len(ms) / seconds if is_behind else demand.request_rate or 1000 * demand.concurrency / ms.mean()
            percentiles = {f"perf_latency_p{share}": np.percentile(ms, share) for share in (50, 90, 95, 99)}
            queue_s = sum(one.counts["queue"] / max(1, one.counts["requests"]) for one in self._route(entry))
            figures.append(
                {"perf_throughput": rate, "perf_latency_avg": ms.mean(), "perf_server_queue": 1000 * queue_s}
                | percentiles
            )
            overloaded |= is_behind
        stages = tuple(
            Stage(
                name,
                counts["requests"],
                1000 * counts["queue"] / counts["requests"],
                infer_ms=1000 * counts["compute"] / counts["requests"],
                busy_instances=counts["busy"] / seconds,
                batch_sizes={size: count for size, count in counts.items() if isinstance(size, int)},
            )
            for name, model in self._models.items()
            if (counts := model.counts)["requests"]
        )
        return Reading(
            tuple({tag: float(value) for tag, value in own.items()} for own in figures), overloaded, None, stages
        )

    def _route(self, entry: int) -> list[_Model]:
        route = [self._entries[entry]]
        while route[-1].next:
            route.append(route[-1].next)
        return route

    def _at(self, moment: float, action: Callable, *arguments: object) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action, arguments))

    def _step(self) -> None:
        self._now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def _send(self, entry: int) -> None:
        demand = self._demands[entry]
        if not demand.concurrency:
            gap_s = self._chance.expovariate(demand.load) if demand.arrivals == "poisson" else 1 / demand.load
            self._at(self._now + gap_s, self._send, entry)
        self._sent[entry] += 1
        self._entries[entry].queue.append((self._now, self._now, entry))
        self._dispatch(self._entries[entry])

    def _dispatch(self, model: _Model) -> None:
        limit = model.config.batch_limit
        while model.idle and model.queue:
            leaves_at = model.queue[0][0] + model.config.delay_us / 1e6
            if len(model.queue) < limit and leaves_at > self._now:
                self._at(leaves_at, self._dispatch, model)
                return
            batch = [model.queue.popleft() for _ in range(min(limit, len(model.queue)))]
            model.idle -= 1
            self._at(
                self._now + self._batch_s(*model.timing[:2], len(batch)), self._use_device, model, batch, self._now
            )

    def _use_device(self, model: _Model, batch: list, began: float) -> None:
        if device_s := self._batch_s(*model.timing[2:], len(batch)):
            model.device[0] = max(self._now, model.device[0]) + device_s
        self._at(model.device[0] if device_s else self._now, self._finish, model, batch, began)

    def _finish(self, model: _Model, batch: list, began: float) -> None:
        took_s, size = self._now - began, len(batch)
        waited_s = sum(began - arrived for arrived, _, _ in batch)
        model.counts.update({size: 1, "requests": size, "queue": waited_s, "compute": size * took_s, "busy": took_s})
        model.idle += 1
        self._dispatch(model)
        for place, (_, sent, entry) in enumerate(batch):
            if model.next:
                model.next.queue.append((self._now, sent, entry))
                self._dispatch(model.next)
                continue
            answered = self._now + _ROUND_TRIP_S + place * _BETWEEN_ANSWERS_S
            self._latencies[entry].append(answered - sent)
            if self._demands[entry].concurrency:
                self._at(answered, self._send, entry)

    def _batch_s(self, ms: float, ms_per_item: float, items: int) -> float:
        return (ms + items * ms_per_item) / 1000 * self._chance.lognormvariate(0, _JITTER)
