"""What comes back from a trial, while it runs and when it ends."""

import enum

from msgspec import Struct, field

from tritune.common.answers import Answers

# The configuration's fault: a result, which teaches the search.
LOAD_REFUSED = "load_refused"
UNKNOWN_MODEL = "unknown_model"
NO_CONTROL = "no_model_control"
OUT_OF_MEMORY = "out_of_memory"
BAD_OUTPUT = "bad_output"
MODEL_ERROR = "model_error"
BAD_LOAD = "bad_load"
UNSTABLE = "unstable"
TIMEOUT = "timeout"
UNKNOWN_FLAG = "unknown_flag"
SHORT_CONTEXT = "context_too_small"
RATE_LIMITED = "rate_limited"
LESS_WORK = "less_work"  # It answered, but read or wrote fewer tokens than it should have.
# No config would fare better.
NO_PROGRAM = "missing_program"
NO_ACCESS = "no_access"
NO_QUALITY = "no_quality"  # The user's evaluation gave no number.
# Perhaps the host's fault: worth another try.
CRASHED = "crashed"
HOST = "host"
AGENT_LOST = "agent_lost"
# The load generator's fault: it says nothing about the server.
FELL_BEHIND = "generator_fell_behind"

# The ways in which a server was not sent the user's requests as they were written, or may not have read them so.
WORDS_FOR_IDS, OTHER_MODEL, UNLISTED_MODELS = "words_for_ids", "other_model", "unlisted_models"

SETTLED_SPREAD = 0.1  # Windows whose latencies differ by more than this share have not settled.


class Cause(enum.Enum):
    """What lies behind a failure, where that decides whether it is a crash or worth another try."""

    NONE = ""
    DIED = "died"  # The server, or a model's process.
    HUNG = "hung"
    STAYS_BROKEN = "stays_broken"  # It had worked, and afterwards not even a lone request did.
    SERVER_ENDED = "server_ended"  # Triton ended before it had seen a config.
    SLOW_SERVER = "slow_server"  # Triton was not ready in time, before it had seen a config.
    SLOW_START = "slow_start"  # The model was not ready in time.
    UNEXPLAINED = "unexplained"  # An engine died as it started, and named no fault of the config.


class Phase(Struct, frozen=True):
    name: str


class Log(Struct, frozen=True):
    source: str  # "triton" or "perf_analyzer"
    text: str


class GpuReading(Struct, frozen=True, gc=False):
    uuid: str
    metrics: dict[str, float]


class Sample(Struct, frozen=True):
    gpus: tuple[GpuReading, ...] = ()
    host: dict[str, float] = field(default_factory=dict)


class Failure(Struct, frozen=True):
    kind: str
    message: str
    log: tuple[str, ...] = ()
    hint: str = ""
    whole_variant: bool = False  # No other load would fare better.
    cause: Cause = Cause.NONE
    flag: str = ""  # The one that the server named as it refused to start.

    @property
    def is_crash(self) -> bool:
        """Returns whether a process died, or the model stopped serving."""
        return self.cause in (Cause.DIED, Cause.HUNG, Cause.STAYS_BROKEN)

    @property
    def worth_retrying(self) -> bool:
        return self.kind in (CRASHED, HOST, AGENT_LOST) or self.cause == Cause.SLOW_SERVER

    @property
    def may_be_chance(self) -> bool:
        """Returns whether a start that failed so is worth one more try, as once may be the host's doing."""
        return self.cause in (Cause.SLOW_START, Cause.UNEXPLAINED)

    @property
    def is_lasting(self) -> bool:
        """Returns whether a later run would fail the same way."""
        return not self.worth_retrying and self.kind not in (NO_CONTROL, FELL_BEHIND)

    def explain(self) -> str:
        return "\n".join([self.message, *(f"    {line}" for line in self.log), self.hint]).rstrip()


class Distribution(Struct, frozen=True, gc=False):
    """Holds all the timings of one kind in a reading."""

    name: str  # What the tags of its percentiles start with, such as "perf_latency".
    histogram: bytes
    independent: float  # The number of separate chances that these timings had to be late.


class Slice(Struct, frozen=True, gc=False):
    """Holds the figures for about a second of a hold."""

    age_s: float  # Since the model was loaded.
    seconds: float
    requests: int
    mean_ms: float
    median_ms: float
    ram_mb: float = 0.0
    gpu_memory_mb: float = 0.0


class RowsSent(Struct, frozen=True, gc=False):
    """Names a stretch of the order that `row_order` gives for a draw."""

    draw: int
    first: int
    count: int


class LongestPrompt(Struct, frozen=True, gc=False):
    """Says what a server made of the longest prompt of a load, which a short reading may never send."""

    words: int
    tokens: int = 0  # That the server read. 0 where it does not tell.
    is_refused: bool = False


class LoadResult(Struct, frozen=True, gc=False):
    model: str
    metrics: dict[str, float]
    requests: int = 0
    overloaded: bool = False
    spread: float = 0.0  # How far the windows' latencies differ, as a share.
    client_busy: float = 0.0  # The share of its time that perf_analyzer spent not waiting for the server.
    # Readings of 0.1.0 and of Model Analyzer have none of what follows.
    seconds: float = 0.0
    batches: float = 0.0  # The executions that the requests were gathered into.
    distributions: tuple[Distribution, ...] = ()
    stalls: int = 0  # Separate times at which requests took far longer than the rest.
    stalled_above_ms: float = 0.0
    pause_ms: float = 0.0  # Under a request rate, the longest time for which an answer was due and none came.
    slices: tuple[Slice, ...] = ()
    run_latencies_ms: tuple[float, ...] = ()  # The mean after each start of the clients, without stalls.
    attempts: int = 0  # All requests that were sent, also in warm-ups and in runs that an error ended.
    errors: int = 0  # Of those attempts.
    error_message: str = ""
    cached: float = 0.0  # The share of requests that a response cache answered.
    file_rows: int = 0  # 0 for made-up input.
    rows_sent: tuple[RowsSent, ...] = ()
    only_empty: bool = False  # It had one request to send, and every output of its answer was empty.
    lag_ms: float = 0.0  # In an open loop: 99% of the requests left within this time of being due.
    asked_tokens: float = 0.0  # The mean length of answer that a language model was asked for.
    guessed_tokens: bool = False  # The server gave no counts, so each piece of a stream was taken for a token.
    prompt_words: float = 0.0  # The mean of the prompts that were sent. No tokenizer makes fewer tokens than that.
    longest_prompt: LongestPrompt | None = None
    longest_answer: int = 0  # In tokens.
    deviations: tuple[str, ...] = ()  # Such as WORDS_FOR_IDS.
    completed_rate: float = 0.0  # In an open loop: the most requests a second that were answered for a sustained time.
    # Of our own load generators:
    worker_busy: float = 0.0  # The share of a core that the busiest worker used.
    request_delay_ms: float = 0.0  # The mean time that a request spent waiting for its worker.
    first_token_delay_ms: float = 0.0  # Likewise, up to its first token.


class Stage(Struct, frozen=True, gc=False):
    """Holds one model's part in the measured window, from Triton's statistics. Times are means per request."""

    model: str
    requests: int = 0
    queue_ms: float = 0.0
    input_ms: float = 0.0
    infer_ms: float = 0.0
    output_ms: float = 0.0
    busy_instances: float = 0.0
    batch_sizes: dict[int, int] = field(default_factory=dict)  # Size to number of executions.

    @property
    def compute_ms(self) -> float:
        return self.input_ms + self.infer_ms + self.output_ms

    @property
    def mean_batch(self) -> float:
        executions = sum(self.batch_sizes.values())
        return sum(size * count for size, count in self.batch_sizes.items()) / executions if executions else 0.0

    @property
    def batch_of_a_request(self) -> float:
        """Returns the mean size of the batch that a request is in. Lone requests do not hide full batches in it."""
        items = sum(size * count for size, count in self.batch_sizes.items())
        return sum(size**2 * count for size, count in self.batch_sizes.items()) / items if items else 0.0


class Trace(Struct, frozen=True):
    device: str  # A GPU's UUID, or empty for the host.
    tag: str
    seconds: tuple[float, ...]
    values: tuple[float, ...]


class Evidence(Struct, frozen=True):
    commands: tuple[str, ...] = ()
    traces: tuple[Trace, ...] = ()
    window_s: float = 0.0


class Conditions(Struct, frozen=True, gc=False):
    """Records how the host was during a reading, seen apart from the reading's own figures."""

    lone_ms: float = 0.0  # One fixed request on the idle server, just after the reading.
    other_cores: float = 0.0  # The slot's CPU that other programs took.
    starved: float = 0.0  # The share of its working time for which the server waited for a core because of them.
    client_starved: float = 0.0  # The share of the latency for which the load generator waited for a core.
    throttled: tuple[str, ...] = ()  # Why the driver lowered a GPU's clocks.
    gpu_neighbours: tuple[str, ...] = ()  # Other processes on the GPUs.
    server_id: str = ""  # New with each load of the model.
    stolen: float = 0.0  # The share of its time that a virtual machine lost to its hypervisor.


class Outcome(Struct, frozen=True, gc=False):
    failure: Failure | None = None
    loads: tuple[LoadResult, ...] = ()
    gpus: tuple[GpuReading, ...] = ()
    host: dict[str, float] = field(default_factory=dict)
    stages: tuple[Stage, ...] = ()
    placement: dict[str, str] = field(default_factory=dict)  # Model to its instances as served, such as "2:GPU".
    configs: dict[str, str] = field(default_factory=dict)  # Inspections only: each model's completed config.
    seconds: float = 0.0
    evidence: Evidence | None = None
    conditions: Conditions | None = None
    took_full_batch: bool = False  # The server lived through a batch of its largest size.
    answers: tuple[Answers, ...] = ()  # Only of a trial that asked for outputs.
    quality: float = 0.0  # Only of a trial that ran the user's evaluation.
    load_s: float = 0.0  # The part of `seconds` that went into starting the server and loading the models.
    warm_up_s: float = 0.0  # Likewise, into the first requests and the warm-up.
    ended_server: bool = False  # The agent ended the server afterwards, so the next trial must start one.


def uses_gpu(placement: dict[str, str]) -> bool:
    return any(":GPU" in text or ":MODEL" in text for text in placement.values())


Event = Phase | Sample | Log | Outcome
