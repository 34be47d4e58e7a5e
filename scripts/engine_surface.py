"""Made-up tables of an engine's settings, with a reading for each load. Some combinations do not start."""

import functools
import json
import math
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tritune.common import metrics, outcome
from tritune.common.hardware import Gpu, Hardware
from tritune.common.outcome import Failure
from tritune.common.points import Point, Proposal, Variant
from tritune.coordinator.config.load import load
from tritune.coordinator.plan.subjects import plan_for, subjects
from tritune.coordinator.ranking.goal import Goal, Limit, ModelGoal
from tritune.coordinator.ranking.reading import Reading

FIRST_TOKEN, BETWEEN_TOKENS = "time_to_first_token_p99", "inter_token_latency_p99"
Labels = dict[str, str]
_NO_MEMORY = Failure(outcome.OUT_OF_MEMORY, "It ran out of memory.", whole_variant=True)
_NO_CONTEXT = Failure(outcome.SHORT_CONTEXT, "The context is too small.", whole_variant=True)


class EngineSurface:
    section: dict[str, object]
    gpus = 0

    def __init__(self, seed: int) -> None:
        self.seed, self.chance = seed, random.Random(f"{type(self).__name__} {seed}")
        self.prompt, self.answer = self.chance.choice([(128, 128), (512, 128), (2048, 128), (1024, 512), (256, 512)])
        self.draw()
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "config.yaml")).write_text(json.dumps({"profile_models": {"m": self.section}}))
            self.options = load("profile", {"config_file": str(path)}, print)
            self.plan = plan_for(subjects(self.options, print)[0], None, print)
        self.space, self.member = self.plan.space, self.plan.space.members[0]
        self.hardware = Hardware(gpus=tuple(Gpu(f"GPU-{one}", "Made-up", 80_000) for one in range(self.gpus)), cores=2)
        fitting = (one for one in self.space.variants() if self.space.gpus_to_give(one, self.gpus) <= self.gpus)
        self.variants = list(fitting)

    def draw(self) -> None:
        """Draws the model and the hardware."""
        raise NotImplementedError

    def serve(self, flags: Labels, clients: float) -> tuple[float, float, float, float] | Failure:
        """Returns the requests that run at once, and the ms of a prefill, of a usual step and of a long step."""
        raise NotImplementedError

    @functools.cache  # noqa: B019
    def figures(self, variant: Variant, clients: float) -> dict[str, float] | Failure:
        flags = {path.removeprefix("flag:"): label for path, label in self.member.labels(variant.models[0]).items()}
        if isinstance(served := self.serve(flags, clients), Failure):
            return served
        running, prefill_ms, step_ms, long_step_ms = served
        request_ms = prefill_ms + (self.answer - 1) * step_ms
        rate, waiting_ms = 1000 * running / request_ms, request_ms * (clients / running - 1)
        return {
            metrics.THROUGHPUT: rate,
            metrics.P99: 1.1 * (request_ms + waiting_ms),
            metrics.TOKEN_THROUGHPUT: rate * self.answer,
            metrics.TOKENS_PER_GPU: rate * self.answer / (self.space.gpus_to_give(variant, self.gpus) or 1),
            FIRST_TOKEN: 1.2 * waiting_ms + prefill_ms * (1 + 0.15 * math.log2(running)),
            "time_to_first_token_avg": waiting_ms + prefill_ms,
            BETWEEN_TOKENS: long_step_ms,
            "inter_token_latency_avg": step_ms,
        }

    def read(self, proposal: Proposal, noise: float) -> Reading:
        point = proposal.point
        if isinstance(figures := self.figures(point.variant, point.load), Failure):
            return Reading(failure=figures)
        chance = random.Random(f"{self.seed} {point.variant.models[0].key} {point.load} {proposal.repeat}")
        speed = chance.gauss(1, noise)
        luck = {tag: speed if metrics.METRICS[tag].higher_is_better else chance.gauss(1, noise) for tag in figures}
        return Reading(({tag: value * luck[tag] for tag, value in figures.items()},))

    @functools.cached_property
    def rows(self) -> list[dict[str, float]]:
        found = (self.figures(one, clients) for one in self.variants for clients in self.space.entries[0].loads)
        return [row for row in found if not isinstance(row, Failure)]

    @property
    def failing(self) -> float:
        return sum(isinstance(self.figures(one, 1), Failure) for one in self.variants) / len(self.variants)

    def goals(self) -> list[Goal]:
        """The most tokens: with no limit, with one on the first token, and with a loose or tight one between tokens."""
        first, between = (min(row[tag] for row in self.rows) for tag in (FIRST_TOKEN, BETWEEN_TOKENS))
        soon = Limit(FIRST_TOKEN, 12 * first, True)
        limits = [(), (soon,), *((soon, Limit(BETWEEN_TOKENS, times * between, True)) for times in (10, 4))]
        goals = [Goal((ModelGoal(self.plan.goal.models[0].objectives, own),)) for own in limits]
        return [goal for goal in goals if any(self._safe_rows(goal))]

    def share(self, goal: Goal, pick: Point | None) -> float:
        """Returns a pick's share of the best row that passes with 5% to spare, or 0 if it breaks a limit."""
        row = self.figures(pick.variant, pick.load) if pick else None
        if not isinstance(row, dict) or not goal.passes([row]):
            return 0.0
        return min(1.0, math.exp(goal.score([row]) - max(goal.score([one]) for one in self._safe_rows(goal))))

    def _safe_rows(self, goal: Goal) -> Iterator[dict[str, float]]:
        return (row for row in self.rows if all(limit.spare(row[limit.tag]) >= 0.05 for _, limit in goal.limits()))


class Paged(EngineSurface):
    """vLLM's default space on four GPUs: continuous batching, chunked prefill, and a cache in what memory is left."""

    section = {"engine": "vllm", "model_path": "made/up"}  # noqa: RUF012
    gpus = 4

    def draw(self) -> None:
        chance = self.chance
        self.memory_gb, self.weights_gb = chance.choice([(24, 16), (48, 28), (80, 16), (80, 64), (40, 28), (80, 100)])
        self.cache_gb = chance.uniform(0.6, 2.0) * 1e-4 * (self.weights_gb / 16) ** 0.5  # Of one token.
        self.gb_per_ms, self.token_ms = chance.uniform(0.8, 3), chance.uniform(1.5, 4) * 1e-3 * self.weights_gb
        self.link, self.fp8_cost = chance.uniform(0.03, 0.3), chance.uniform(1.0, 1.12)
        self.working_gb = chance.uniform(1, 3) * 1e-4  # For each batched token.

    def serve(self, flags: Labels, clients: float) -> tuple[float, float, float, float] | Failure:
        usual = {"max-num-seqs": 256, "max-num-batched-tokens": 8192, "gpu-memory-utilization": 0.9}
        sequences, batched, share = (float(flags[x]) if flags[x][0].isdigit() else usual[x] for x in usual)
        gpus, is_fp8 = int(flags["tensor-parallel-size"]), flags["kv-cache-dtype"] == "fp8"
        cache_gb, length = self.cache_gb / (1 + is_fp8), self.prompt + self.answer
        room = ((self.memory_gb * share - batched * self.working_gb) * gpus - self.weights_gb) / cache_gb
        if room < 16384 or self.memory_gb * (1 - share) < 0.6 + sequences * 0.006:  # Its graphs lie outside its share.
            return _NO_MEMORY
        running = min(clients, sequences, room / length, batched * self.answer / length)
        token_ms = self.token_ms / gpus * (1 + self.link * math.log2(gpus)) * (self.fp8_cost if is_fp8 else 1)
        read_gb = self.weights_gb + running * cache_gb * (self.prompt + self.answer / 2)
        decode_ms = 1 + read_gb / gpus / self.gb_per_ms + running * token_ms * 0.6 + 4 * self.link * (gpus > 1)
        chunks = math.ceil(self.prompt / (batched - running))
        prefill_ms = self.prompt * token_ms * (1 + 100 / min(batched, self.prompt * max(1, running / 8)))
        step_ms = decode_ms + (running - 1) * prefill_ms / self.answer
        at_once = min(batched, self.prompt * (running - 1) / 16)
        return running, prefill_ms + chunks * decode_ms, step_ms, max(step_ms, decode_ms + at_once * token_ms)


class Slotted(EngineSurface):
    """Someone's own server, with slots that divide a context, and flags of which tritune knows nothing."""

    section = {  # noqa: RUF012
        "engine": "command",
        "command": ["server", "--port", "{port}"],
        "tune": {
            "flag:workers": [1, 2, 4, 8, 16, 32],
            "flag:window": [4096, 16384, 65536],
            "flag:block": [32, 64, 128, 256, 512],
            "flag:kernel": ["plain", "fused", "tiled"],
            "flag:lookahead": [0, 2, 4],
            "flag:log": ["quiet", "brief"],
        },
    }

    def draw(self) -> None:
        chance = self.chance
        self.step_ms, self.other_ms = chance.uniform(5, 20), chance.uniform(0.1, 1.5)
        self.best_block, self.sharpness = chance.uniform(5, 9), chance.uniform(0.01, 0.05)
        self.kernels = {
            name: (chance.uniform(0.8, 1.25), chance.uniform(0.7, 1.4)) for name in ("plain", "fused", "tiled")
        }
        self.guessed, self.memory = chance.uniform(0.1, 0.5), chance.uniform(70_000, 130_000)

    def serve(self, flags: Labels, clients: float) -> tuple[float, float, float, float] | Failure:
        usual = {"workers": 4, "window": 16384, "block": 128, "lookahead": 0}
        workers, window, block, ahead = (int(flags[x]) if flags[x].isdigit() else usual[x] for x in usual)
        if window + 6 * block * workers + 4000 * ahead > self.memory:
            return _NO_MEMORY
        if window / workers < self.prompt + self.answer:
            return _NO_CONTEXT
        running, (alone, together) = min(clients, workers), self.kernels.get(flags["kernel"], self.kernels["plain"])
        misfit = 1 + self.sharpness * (math.log2(block) - self.best_block - 0.3 * math.log2(workers / 8)) ** 2
        # Looking ahead gives more tokens a step, and makes each request's share of a step dearer.
        step_ms = (self.step_ms * alone + self.other_ms * together * running * (1 + ahead)) * misfit
        step_ms *= (1 + window / 1e6) / (1 + self.guessed * ahead**0.7)
        prefill_ms = self.step_ms + self.prompt * self.other_ms / 10 * misfit
        return running, prefill_ms, step_ms, step_ms * (1.1 + block / 1000 * (running > 1))


class Padded(EngineSurface):
    """A server at one fixed load, which pays for the sizes that it is given, whether it fills them or not."""

    section = {  # noqa: RUF012
        "engine": "command",
        "command": ["server", "--port", "{port}"],
        "concurrency": 48,
        "tune": {
            "flag:batch": [4, 8, 16, 32, 64, 128],
            "flag:chunk": [256, 512, 1024, 2048, 4096],
            "flag:memory": [0.6, 0.8, 0.95],
            "flag:cache": ["wide", "narrow"],
            "flag:graphs": [False, True],
            "flag:threads": [1, 2, 4],
        },
    }

    def draw(self) -> None:
        chance = self.chance
        self.step_ms, self.other_ms, self.padding = (
            chance.uniform(5, 20),
            chance.uniform(0.1, 0.6),
            chance.uniform(0.1, 0.8),
        )
        self.best_chunk, self.best_threads = chance.uniform(8, 12), chance.uniform(0, 2)
        self.narrow, self.graphs, self.room = (
            chance.uniform(0.85, 1.15),
            chance.uniform(0.7, 1),
            chance.uniform(50, 110),
        )

    def serve(self, flags: Labels, clients: float) -> tuple[float, float, float, float] | Failure:
        usual = {"batch": 8, "chunk": 512, "memory": 0.8, "threads": 1}
        batch, chunk, memory, threads = (float(flags[x]) if flags[x][0].isdigit() else usual[x] for x in usual)
        is_narrow, has_graphs = flags["cache"] == "narrow", flags["graphs"] == "true"
        if batch / (1 + is_narrow) + chunk / 200 + 10 * has_graphs > self.room * memory:
            return _NO_MEMORY
        running = min(clients, batch)
        step_ms = self.step_ms * self.graphs**has_graphs + self.other_ms * (running + self.padding * (batch - running))
        step_ms *= self.narrow**is_narrow * (1 + 0.03 * (math.log2(chunk) - self.best_chunk) ** 2)
        step_ms *= 1 + 0.04 * (math.log2(threads) - self.best_threads) ** 2
        return running, step_ms * (1 + self.prompt / chunk), step_ms, step_ms * (1 + chunk / 2000)
