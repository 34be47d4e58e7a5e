"""A trial: the model configs to serve, and the loads to put on them."""

import enum
from collections.abc import Iterable, Mapping

from msgspec import Struct, field

from tritune.common.answers import OutputRequest
from tritune.common.engines import CHAT, OPENAI


class Flag(Struct, frozen=True):
    name: str
    value: str = ""  # Empty for a switch.
    is_file: bool = False  # The value is a path within the trial's input files.


class Docker(Struct, frozen=True):
    image: str = ""
    mounts: tuple[str, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    shm_size: str = ""
    arguments_json: str = "{}"


class EngineTraits(Struct, frozen=True):
    """Holds all that an agent must know of an engine with OpenAI's API. None of it goes into a measurement's key."""

    title: str = ""  # Empty where the engine is unknown.
    environment: dict[str, str] = field(default_factory=dict)  # Variables that it gets unless the user sets them.
    version_command: tuple[str, ...] = ()
    version_pattern: str = ""  # Its last group that matches is the version.
    ready_path: str = ""  # It answers 200 here once it is ready. If empty: anything but 503, at /health or /v1/models.
    model_name: str = ""  # The model to ask for, where the server may have others too.
    ends_answers_freely: bool = False  # No field of a request holds an answer to its length.
    errors: dict[str, str] = field(default_factory=dict)  # By cause: a pattern of the engine's own words for it.
    hints: dict[str, str] = field(default_factory=dict)  # By cause: advice in place of the usual.
    metrics: dict[str, str] = field(default_factory=dict)  # By the name of each of its own: what that tells.


class Server(Struct, frozen=True):
    """Says how to get a server, and how to speak to it. Paths are the agent's."""

    launch_mode: str = "local"
    protocol: str = "grpc"
    flags: tuple[Flag, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    triton_path: str = ""
    perf_analyzer_path: str = ""
    install_path: str = ""
    endpoint: str = ""
    metrics_url: str = ""
    keep_loaded: bool = False
    client_flags: tuple[Flag, ...] = ()  # TLS settings and headers, which our own client needs too.
    docker: Docker | None = None
    gpus: tuple[str, ...] = ()  # Empty for all of the slot's.
    # These two are set only for the coordinator's own agent, which shares its disk.
    local_folder: str = ""  # Where the sweep was started.
    local_repository: str = ""
    # These are set for a server with OpenAI's API, whose launch mode is `command` or `openai`.
    engine: str = ""
    command: tuple[str, ...] = ()
    model_path: str = ""  # Within the model's files, where those were sent.
    api_endpoint: str = CHAT  # What it is asked for.
    key_variable: str = ""  # The agent's environment variable that holds an API key.
    traits: EngineTraits = field(default_factory=EngineTraits)

    @property
    def is_remote(self) -> bool:
        """Returns whether someone else runs the server, so that the agent's GPUs are not its own."""
        return self.launch_mode in ("remote", OPENAI)


class ModelSetup(Struct, frozen=True):
    name: str
    config: str = ""  # config.pbtxt. Empty to serve the model as it stands.
    tree: str = ""  # The hash of the list of its files. Empty on a remote server.


class Prompts(Struct, frozen=True):
    file: str = ""  # Within the trial's input files.
    input_length: int = 0
    input_stddev: int = 0
    output_length: int = 0
    count: int = 0
    seed: int = 0
    token_output: str = ""
    without_tokens: bool = False  # The responses are something else, such as audio.
    output_stddev: int = 0
    shared_prefix: int = 0  # The tokens with which all prompts begin.
    think_s: float = 0.0  # Between an answer and its conversation's next turn.


class Arrivals(Struct, frozen=True):
    """Says when the requests of an open loop are due. Only a request log has more than a kind and a rate."""

    kind: str
    rate: float
    times_s: tuple[float, ...] = ()  # Ascending. Those after `cycle_s` are short bursts from elsewhere in the log.
    cycle_s: float = 0.0  # The stretch before this time is taken as if it came again and again.
    rows: tuple[int, ...] = ()  # The input row of each request, if the log has inputs.
    is_whole: bool = False  # The stretch is the whole log, which is then sent from its top.


class Load(Struct, frozen=True):
    model: str
    batch_size: int = 1
    concurrency: int = 0
    request_rate: int = 0
    flags: tuple[Flag, ...] = ()
    prompts: Prompts | None = None  # Set for a model that is measured by streaming.
    arrivals: Arrivals | None = None  # Set for an open loop, which then has no concurrency and no request_rate.


class Settings(Struct, frozen=True):
    start_timeout_s: float = 50
    load_timeout_s: float = 300
    perf_timeout_s: float = 600
    max_adjusts: int = 10
    sample_interval_s: float = 1
    idle_s: float = 3
    always_watch_gpus: bool = False
    send_perf_log: bool = False
    send_triton_log: bool = False


class Bar(Struct, frozen=True):
    """Says which figures are too poor for a point to win."""

    tag: str
    bound: float
    is_max: bool

    def is_missed(self, figures: Mapping[str, float]) -> bool:
        value = figures.get(self.tag, self.bound)
        return value > self.bound if self.is_max else value < self.bound


class Purpose(enum.Enum):
    """Why a trial is run, which decides how long and how carefully the agent measures."""

    INSPECT = "inspect"  # Read the idle server, and the configs as Triton completes them.
    SEARCH = "search"  # A short reading, good enough to choose the next point by.
    REPEAT = "repeat"  # A longer one, which keeps each request's time.
    HOLD = "hold"  # Keep the load on for `hold_s`, and watch for what changes over time.
    CONTROL = "control"  # Only the mean latency is wanted, to within a tenth or so.
    CHECK = "check"  # Collect `outputs`, or run the `evaluation`. The loads only say what to send.


class Trial(Struct, frozen=True):
    """Describes one piece of work for an agent."""

    models: tuple[ModelSetup, ...]  # Members before the models that call them.
    loads: tuple[Load, ...] = ()
    inputs: str = ""  # The hash of the list of input files.
    server: Server = field(default_factory=Server)
    settings: Settings = field(default_factory=Settings)
    gpu_count: int = 0  # 0 for all of the slot's.
    purpose: Purpose = Purpose.SEARCH
    fresh: bool = False  # Start the server anew, even if it runs this variant.
    hold_s: float = 0.0
    draw: int = 0  # Chooses the order of the input rows. Points that are compared get the same.
    fill_batch: bool = False  # Afterwards, see whether the server lives through a batch of its largest size.
    outputs: tuple[OutputRequest, ...] = ()
    evaluation: tuple[str, ...] = ()  # The user's command.
    beside: tuple[str, ...] = ()  # The trees of what the models use in the repository, and in each folder above it.
    bars: tuple[Bar, ...] = ()  # A reading whose first run misses one of these gets no second.


def flag_values(flags: Iterable[Flag], name: str) -> list[str]:
    return [flag.value for flag in flags if flag.name == name]
