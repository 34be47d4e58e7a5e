"""Fits a load to the served model: its input data, and the flags that it needs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tritune.agent.failures import failed
from tritune.agent.load.input_rows import InputRows
from tritune.agent.load.pacing import WINDOW_PER_INTERVAL, Capacity
from tritune.agent.load.traits import ModelTraits
from tritune.agent.servers.triton_client import Tensor
from tritune.common import model_config, outcome
from tritune.common.model_config import ModelConfig
from tritune.common.tree import is_plain_path
from tritune.common.trial import Flag, Load, flag_values

SAMPLE_BYTES = 64e6  # The most input data for one run.
_MOST_ROWS = 20_000
_MOST_SHARED_ROWS = 256  # perf_analyzer makes a region of shared memory for each row.
_EXPORTED_VALUES = 2e6  # perf_analyzer takes about 0.2 s and 100 MB to export this many numbers.
_VALUES_PER_REQUEST = 20  # What a request's timestamps cost, in numbers.
# These say when requests are sent, or how they are timed. In an open loop its schedule says that.
_PACING_FLAGS = (
    *("sync", "async", "max-threads", "max-trials", "measurement-", "stability-", "percentile"),
    *("request-distribution", "request-intervals", "warmup-request-count"),
)
_SLOW_FIRST_S = 0.1
_ENDPOINT_LAG_S = 3.6  # A server's metrics endpoint does not say how old its GPU figures are.
_COUNT_WINDOW_MS = "1000"  # perf_analyzer looks at a window of counted requests once a second.


@dataclass(frozen=True)
class Workload:
    load: Load
    flags: tuple[Flag, ...]  # The user's, and those that this kind of model or load needs.
    configs: dict[str, ModelConfig]  # Of all the models that are served.
    capacity: Capacity
    rows: InputRows | None  # Set where the input data has several rows.
    sample_file: Path
    first_s: float  # The first inference after loading.
    lone_s: float  # One inference on the idle, warm server.
    request: list[Tensor]  # What is sent where there are no rows.
    probe_row: int  # One that the model is known to take.
    values: float  # The numbers that go to and fro in one request.
    gpu_lag_s: Callable[[], float]  # NVML's, as far as it has been learnt. 0 where its readings are not reported.
    metrics_url: str  # Set where NVML does not see the server.
    cycle_s: float = 0.0  # The time after which a file of request intervals starts again.
    has_empty_tensors: bool = False
    may_go_unanswered: bool = False  # A stream may end without a response, as when a detector hears nothing.

    @property
    def config(self) -> ModelConfig:
        return self.configs[self.load.model]

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(self.configs)

    @property
    def timed_models(self) -> set[str]:
        """Returns the models whose times on the server add up to a request's."""
        names = [self.load.model]
        for name in names:
            names += model_config.steps(self.configs[name])
        return {name for name in names if not model_config.is_ensemble(self.configs[name])}

    @property
    def may_compile(self) -> bool:
        """Returns whether the first inference was slow, in which case the first of each new batch size may be too."""
        return self.first_s > 2 * self.lone_s + _SLOW_FIRST_S * self.capacity.members

    @property
    def seconds_for_gpus(self) -> float:
        """Returns how long the load must last for the GPUs' figures to be its own."""
        return _ENDPOINT_LAG_S if self.metrics_url else self.gpu_lag_s()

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

    @property
    def most_rows(self) -> int:
        """Returns the most input rows that one run is given."""
        return _MOST_SHARED_ROWS if self.shares_memory else _MOST_ROWS

    def as_closed_loop(self) -> "Workload":
        """Returns an open loop's workload under as many clients as it has requests in flight at a busy moment."""
        assert self.load.arrivals is not None
        clients = math.ceil(min(2 * self.load.arrivals.rate * self.lone_s, self.capacity.in_flight(self.load) / 2))
        load = replace(self.load, concurrency=clients, arrivals=None)
        return dataclasses.replace(self, load=load, flags=needed_flags(load, self.capacity))

    def avoids_perf_analyzer(self, traits: ModelTraits) -> bool:
        return traits.has_errors or self.has_empty_tensors or self.may_go_unanswered

    def exportable_requests(self, traits: ModelTraits) -> float:
        """Returns the most requests whose times perf_analyzer can export at a fair cost."""
        if self.has_tokens:  # Tokens are timed from the export, whatever it costs.
            return math.inf
        if traits.export_fails or self.has_half_floats:
            return 0.0
        return _EXPORTED_VALUES / (
            _VALUES_PER_REQUEST + (0 if self.shares_memory else self.values * self.load.batch_size)
        )

    @property
    def fixed_seconds(self) -> float:
        """Returns the length of three windows if the user has set it, and otherwise 0."""
        counts = [_COUNT_WINDOW_MS] if Flag("measurement-mode", "count_windows") in self.flags else []
        interval = next(iter([*counts, *flag_values(self.flags, "measurement-interval")]), 0)
        return 3 * WINDOW_PER_INTERVAL * int(interval) / 1000

    @property
    def own_windows(self) -> bool:
        """Returns whether tritune chooses the windows.

        It does not where the user has set how perf_analyzer measures, and perf_analyzer's figures are then taken as
        they are.
        """
        return not self.fixed_seconds and not any(flag.name == "stability-percentage" for flag in self.flags)


def locate(flags: Sequence[Flag], inputs: Path) -> tuple[Flag, ...]:
    """Turns the names of the files that were sent to the agent into paths."""
    for flag in flags:
        if flag.is_file:
            check_file_name(flag.value)
    return tuple(Flag(flag.name, str(inputs / flag.value)) if flag.is_file else flag for flag in flags)


def check_file_name(name: str) -> None:
    if not is_plain_path(name):
        raise failed(outcome.BAD_LOAD, f"The file name '{name}' would leave its folder.")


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
    return Capacity(max(instances), batch_limit, in_sequence, min(instances), min(slots, default=0), len(working))


def needed_flags(load: Load, capacity: Capacity) -> tuple[Flag, ...]:
    needed = []
    if load.prompts:
        needed += [Flag("async"), Flag("streaming")]
    elif load.arrivals or load.request_rate or flag_values(load.flags, "request-intervals"):
        needed += [Flag("async")] * bool(load.arrivals)
        if capacity.in_sequence:
            needed.append(Flag("num-of-sequences", str(min(capacity.in_flight(load), capacity.sequence_slots))))
        elif not load.arrivals:
            needed.append(Flag("max-threads", str(capacity.in_flight(load))))
    given = {flag.name for flag in load.flags}
    return (*load.flags, *(flag for flag in needed if flag.name not in given))
