"""One load on a model of a Triton: its input data, and the flags that it needs."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from tritune.agent.load import pacing
from tritune.agent.load.generator import Clients, RunKind
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.triton import tensors
from tritune.agent.load.triton.input_rows import InputRows
from tritune.agent.load.triton.row_sampler import RowSampler
from tritune.agent.load.work import Work
from tritune.agent.servers.stages import Counters
from tritune.agent.servers.triton_client import Tensor
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import model_config
from tritune.common.input_data import LONGEST_CYCLE_S
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Flag, Load, Purpose, flag_values

# These say when requests are sent, or how they are timed. In an open loop its schedule says that.
_PACING_FLAGS = (
    *("sync", "async", "max-threads", "max-trials", "measurement-", "stability-", "percentile"),
    *("request-distribution", "request-intervals", "warmup-request-count"),
)


@dataclass(frozen=True, kw_only=True)
class TritonWork(Work):
    launcher: TritonLauncher
    keep_log: Callable[[str], None]  # It takes a generator's output.
    flags: tuple[Flag, ...]  # The user's, and those that this kind of model or load needs.
    configs: dict[str, ModelConfig]  # Of all the models that are served.
    rows: InputRows | None  # Set where the input data has several rows.
    sample_file: Path
    request: list[Tensor]  # What is sent where there are no rows.
    probe_row: int  # One that the model is known to take.
    values: float  # The numbers that go to and fro in one request.
    metrics_url: str  # Set where NVML does not see the server.
    fixed_seconds: float = 0.0  # The length of a reading's run, where the user has set it.
    cycle_s: float = 0.0  # The time after which a file of request intervals starts again.
    has_empty_tensors: bool = False
    may_go_unanswered: bool = False  # A stream may end without a response, as when a detector hears nothing.

    @property
    def config(self) -> ModelConfig:
        return self.configs[self.load.model]

    @cached_property
    def sampler(self) -> RowSampler:
        return RowSampler(self, self.rows, self.probe_row, self.shares_memory)

    @property
    def timed_models(self) -> set[str]:
        """Returns the models whose times on the server add up to a request's."""
        names = [self.load.model]
        for name in names:
            names += model_config.steps(self.configs[name])
        return {name for name in names if not model_config.is_ensemble(self.configs[name])}

    @property
    def has_tokens(self) -> bool:
        return self.load.prompts is not None and not self.load.prompts.without_tokens

    @property
    def shares_memory(self) -> bool:
        return any(value != "none" for value in flag_values(self.flags, "shared-memory"))

    @property
    def has_half_floats(self) -> bool:
        """Returns whether an input or output is FP16 or BF16, which perf_analyzer cannot export."""
        types = (model_config.type_name(spec.data_type) for spec in (*self.config.input, *self.config.output))
        return any(name in ("FP16", "BF16") for name in types)

    def as_closed_loop(self) -> "TritonWork":
        """Returns an open loop's work under as many clients as it has requests in flight at a busy moment."""
        clients = math.ceil(min(2 * self.arrivals.rate * self.lone_s, self.capacity.in_flight(self.load) / 2))
        load = replace(self.load, concurrency=clients, arrivals=None)
        return dataclasses.replace(self, load=load, flags=needed_flags(load, self.capacity))

    async def counters(self) -> Counters:
        return await self.launcher.counters(self.configs)

    def closed_span_s(self, latency_s: float) -> float:
        span_s = super().closed_span_s(latency_s)
        if self.cycle_s and self.purpose is not Purpose.CONTROL:  # Each half holds the file a whole number of times.
            span_s = 2 * min(math.ceil(span_s / 2 / self.cycle_s) * self.cycle_s, max(span_s / 2, LONGEST_CYCLE_S))
        # Without a mean latency of our own, throughput is a plain count of whole batches.
        is_counted = self.is_as_reported or flag_values(self.flags, "percentile")
        return 3 * span_s if is_counted else span_s

    def run_seconds(self, order: Clients) -> float:
        """Returns the length of a run whose start can be left out afterwards, as each request's time is known."""
        if order.kind is RunKind.WARM_UP:
            return 1.5 * order.span_s
        seconds = order.span_s + self.capacity.start_s(self.load, order.latency_s)
        if order.kind is RunKind.HOLD:
            return seconds
        for_gpus_s = 0.0 if self.purpose is Purpose.CONTROL else self.gpu_lag_s()
        return self.fixed_seconds or max(seconds, pacing.seconds_under_full_load(for_gpus_s))

    def batches(self, rows: Sequence[int]) -> Iterator[list[Tensor]]:
        """Yields the tensors of the requests that hold those input rows, or else of the one made-up request."""
        load = self.load
        data = {number: self.rows.first_request(number) for number in set(rows)} if self.rows else {}
        by_number = {number: tensors.request_of(load, self.config, row) for number, row in data.items()}
        items = [by_number[number] for number in rows] or [self.request]
        for start in range(0, len(items), load.batch_size):
            yield tensors.batch_of([items[(start + item) % len(items)] for item in range(load.batch_size)])


def without_pacing(flags: Sequence[Flag]) -> tuple[Flag, ...]:
    return tuple(flag for flag in flags if not flag.name.startswith(_PACING_FLAGS))


def cycle_seconds(flags: Sequence[Flag]) -> float:
    paths = flag_values(flags, "request-intervals")
    return sum(int(word) for path in paths for word in Path(path).read_bytes().split() if word.isdigit()) / 1e6


def capacity_of(configs: Sequence[ModelConfig], gpu_count: int) -> Capacity:
    working = [config for config in configs if not model_config.is_ensemble(config)] or configs
    instances = [model_config.total_instances(config, gpu_count) for config in working]
    batch_limit, in_sequence = max(map(model_config.batch_limit, working)), any(map(model_config.is_sequence, working))
    pairs = zip(working, instances, strict=True)
    slots = [
        count * (config.sequence_batching.oldest.max_candidate_sequences or max(1, config.max_batch_size))
        for config, count in pairs
        if model_config.is_sequence(config)
    ]
    has_delay = any(config.dynamic_batching.max_queue_delay_microseconds for config in working)
    return Capacity(
        max(instances), batch_limit, in_sequence, min(instances), min(slots, default=0), len(working), has_delay
    )


def needed_flags(load: Load, capacity: Capacity) -> tuple[Flag, ...]:
    needed = []
    if load.prompts:
        needed += [Flag("async"), Flag("streaming")]
    elif load.arrivals or load.request_rate or flag_values(load.flags, "request-intervals"):
        if load.arrivals:
            needed.append(Flag("async"))
        if capacity.in_sequence:
            needed.append(Flag("num-of-sequences", str(min(capacity.in_flight(load), capacity.sequence_slots))))
        elif not load.arrivals:
            needed.append(Flag("max-threads", str(capacity.in_flight(load))))
    given = {flag.name for flag in load.flags}
    return (*load.flags, *(flag for flag in needed if flag.name not in given))
