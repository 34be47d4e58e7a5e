"""Every option, declared once. The flags, the YAML keys, the reference page and the JSON Schema come from here."""

from dataclasses import dataclass, field, fields
from typing import Any

from tritune.coordinator.config import goals, tool_flags
from tritune.coordinator.config.config_sweep import CONFIG_SWEEP, Changes
from tritune.coordinator.config.goals import Plot
from tritune.coordinator.config.kinds import (
    COUNT,
    COUNTS,
    FILE_NAME,
    NAMES,
    PAIRS,
    PATH,
    PROGRAM,
    SWITCH,
    TEXT,
    Kind,
    choice,
    number,
)
from tritune.coordinator.config.tool_flags import Given

# Where an option applies.
PROFILE, REPORT, MODEL = "profile", "report", "model"
_P, _PR, _PM, _PRM = (PROFILE,), (PROFILE, REPORT), (PROFILE, MODEL), (PROFILE, REPORT, MODEL)
MODELS = Kind("A,B", lambda node, _: node, {})  # Their sections hold options, so the loader reads them.
_SECONDS = number(0.01, 1e7)
_FROM_ZERO = number(0, 10**9, whole=True)
_INSTANCES = number(1, 256, whole=True)
_LOAD = number(1, 10**7, whole=True)


@dataclass(frozen=True)
class Declaration:
    kind: Kind
    help: str
    places: tuple[str, ...]
    aliases: tuple[str, ...]
    modes: tuple[str, ...]  # The launch modes in which it has an effect. Empty for all.
    unused: str  # Why it never has one.
    group: str  # Set on the first option of each group.


def _option(
    kind: Kind,
    default: Any,
    help: str,
    places: tuple[str, ...] = _P,
    aliases: str = "",
    modes: str = "",
    unused: str = "",
    group: str = "",
) -> Any:
    text = f"Accepted, without effect: {unused}." if unused else help
    metadata = {"": Declaration(kind, text, places, tuple(aliases.split()), tuple(modes.split()), unused, group)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """A model's options are the global ones, with those of its section in their place."""

    config_file: str = _option(
        PATH, "", "A YAML file of options. Flags win over it.", _PR, "-f", group="Models and files"
    )
    model_repository: str = _option(PATH, "", "The Triton model repository. It is never written to.", _PR, "-m")
    profile_models: "dict[str, Options]" = _option(
        MODELS, {}, "The models. In YAML each may have a section of its own.", _PR
    )
    checkpoint_directory: str = _option(
        PATH, "checkpoints", "Where measurements are kept, and resumed from.", _PR, "-s"
    )
    export_path: str = _option(PATH, ".", "Where tables, reports and the best repository go.", _PR, "-e")
    output_model_repository_path: str = _option(
        PATH,
        "output_model_repository",
        "Where each variant's config.pbtxt goes. For `report` the default is inside the export path.",
        _PR,
    )
    override_output_model_repository: bool = _option(
        SWITCH, False, "Also replace variants' config files that tritune did not write.", _PR
    )
    mode: str = _option(
        choice("online", "offline"),
        "online",
        "Offline is about client batch sizes rather than latency. Before the subcommand it is `-m`.",
        _PR,
    )
    model_type: str = _option(
        choice("generic", "LLM"), "generic", "LLM measures by streaming, as is done for any decoupled model.", _PM
    )
    cpu_only: bool = _option(SWITCH, False, "Use CPU instances only.", _PM)
    quiet: bool = _option(SWITCH, False, "Print only errors.", _PR, "-q")
    verbose: bool = _option(SWITCH, False, "Also print each step, and the log lines of every failure.", _PR, "-v")

    objectives: tuple[tuple[str, float], ...] = _option(
        goals.OBJECTIVES,
        (),
        "Metrics to rank by: a list, or weights. Throughput if none is given.",
        _PRM,
        group="The goal",
    )
    constraints: tuple[tuple[str, float, bool], ...] = _option(
        goals.CONSTRAINTS, (), "A `min` or `max` for any metrics.", _PRM
    )
    latency_budget: float | None = _option(number(0.001), None, "The most p99 latency, in ms.", _PRM)
    min_throughput: float | None = _option(number(), None, "The least throughput, in infer/sec.", _PRM)
    weighting: float = _option(number(0.001), 1, "A model's weight among models that share a GPU.", _PRM)

    run_config_search_mode: str = _option(
        choice("quick", "brute", "optuna"), "quick", "How points are chosen.", _PM, group="The search"
    )
    run_config_search_disable: bool = _option(
        SWITCH, False, "Measure only the default and what is written; at concurrency 1 if no load is.", _PM
    )
    model_config_parameters: tuple[Changes, ...] = _option(
        CONFIG_SWEEP, (), "Fields of config.pbtxt to sweep, in place of the automatic variants.", (MODEL,)
    )
    concurrency: tuple[int, ...] = _option(COUNTS, (), "Concurrencies to measure, and no others.", _PM, "-c")
    request_rate: tuple[int, ...] = _option(COUNTS, (), "Requests per second to measure, and no others.", _PM)
    batch_sizes: tuple[int, ...] = _option(
        COUNTS, (), "Client batch sizes. 1 if none is given, but a guided offline search sweeps them.", _PM, "-b"
    )
    gpu_counts: tuple[int, ...] = _option(
        COUNTS, (), "Numbers of GPUs to serve on. All of a slot's if none is given.", _PM
    )
    request_rate_search_enable: bool = _option(SWITCH, False, "Search request rates in place of concurrencies.", _PM)
    run_config_search_min_instance_count: int = _option(_INSTANCES, 1, "The fewest instances.", _PM)
    run_config_search_max_instance_count: int = _option(_INSTANCES, 5, "The most instances.", _PM)
    run_config_search_min_model_batch_size: int = _option(_LOAD, 1, "The smallest max_batch_size.", _PM)
    run_config_search_max_model_batch_size: int = _option(_LOAD, 128, "The largest max_batch_size.", _PM)
    run_config_search_min_queue_delay_microseconds: int = _option(
        _FROM_ZERO, 0, "The shortest queue delay, in a guided search.", _PM
    )
    run_config_search_max_queue_delay_microseconds: int = _option(
        _FROM_ZERO, 4000, "The longest queue delay, in a guided search.", _PM
    )
    run_config_search_min_concurrency: int = _option(_LOAD, 1, "The lowest concurrency.", _PM)
    run_config_search_max_concurrency: int = _option(_LOAD, 1024, "The highest concurrency.", _PM)
    run_config_search_min_request_rate: int = _option(
        _LOAD, 16, "The lowest request rate. Giving it turns the rate search on.", _PM
    )
    run_config_search_max_request_rate: int = _option(
        _LOAD, 8192, "The highest request rate. Giving it turns the rate search on.", _PM
    )
    run_config_search_max_binary_search_steps: int = _option(
        number(0, 50, True),
        5,
        "After a brute search, the steps towards the load at which a constraint binds. With `--confirm 0` only "
        "if given.",
        _PM,
    )
    early_exit_enable: bool = _option(
        SWITCH, False, "Let a brute search stop within written loads, and skip larger batches that bring nothing.", _PM
    )
    concurrency_sweep_disable: bool = _option(SWITCH, False, "Measure no extra points for the finalists' curves.", _PM)
    optuna_min_trials: int = _option(COUNT, 20, "The fewest trials of the optuna mode.", _PM)
    optuna_max_trials: int = _option(COUNT, 200, "The most trials of the optuna mode.", _PM)
    min_percentage_of_search_space: float = _option(
        number(0, 100), 5, "The fewest trials, as a share of the space.", _PM
    )
    max_percentage_of_search_space: float = _option(
        number(0, 100), 10, "The most trials, as a share of the space.", _PM
    )
    optuna_early_exit_threshold: int = _option(
        COUNT, 10, "Trials without a gain after which the optuna mode stops.", _PM
    )
    use_concurrency_formula: bool = _option(
        SWITCH, False, "In the optuna mode, load each variant with twice its instances times its max batch size.", _PM
    )
    confirm: int | None = _option(
        number(0, 100, True),
        None,
        "Measure the finalists and the default this many more times; 0 turns that and the hold off. If not given: "
        "3 for the winner, 2 for the others, and up to 7 while the answer is in doubt.",
    )
    min_duration: float = _option(
        number(0, 1e6), 10, "The fewest seconds for which the winner is held under load. Its limits may need more."
    )
    time_budget: float | None = _option(
        _SECONDS, None, "Seconds after which measuring ends. The search stops early enough to confirm and hold."
    )
    retry_failed: bool = _option(SWITCH, False, "Measure points again that failed in earlier runs, and forget crashes.")
    dry_run: bool = _option(SWITCH, False, "Show the plan and its likely time. Measure and write nothing.")

    run_config_profile_models_concurrently_enable: bool = _option(
        SWITCH, False, "Serve and load all the models together.", group="Pipelines, shared GPUs and language models"
    )
    ensemble_composing_models: "dict[str, Options]" = _option(
        MODELS, {}, "Sections for an ensemble's members, which are found without being named."
    )
    bls_composing_models: "dict[str, Options]" = _option(
        MODELS, {}, "The models that a BLS model calls. Each may have a section.", _PM
    )
    cpu_only_composing_models: tuple[str, ...] = _option(NAMES, (), "Members that use CPU instances only.")
    prompts_file: str = _option(
        PATH, "", "Prompts for a streaming model: one to a line, a JSON list, or JSON lines.", _PM
    )
    input_length: tuple[int, ...] = _option(
        COUNTS, (), "Words or token ids in a made-up prompt; 128 if none is given. Ranking is at the longest.", _PM
    )
    input_length_stddev: int = _option(_FROM_ZERO, 0, "How far the lengths of made-up prompts vary.", _PM)
    output_length: tuple[int, ...] = _option(
        COUNTS, (), "Tokens to ask for; 32 if none is given. Ranking is at the longest.", _PM
    )
    prompt_count: int = _option(number(1, 100_000, True), 32, "The number of made-up prompts.", _PM)
    prompt_seed: int = _option(_FROM_ZERO, 0, "The seed of the made-up prompts.", _PM)
    token_output: str = _option(
        TEXT, "", "The output whose elements are the tokens, if its name is not a usual one.", _PM
    )
    genai_perf_flags: tuple[Given, ...] = _option(
        tool_flags.GENAI_FLAGS, (), "GenAI-Perf's flags, translated to the options above.", _PM
    )

    agent: tuple[str, ...] = _option(
        NAMES, (), "An agent's HOST:PORT; repeatable. With no agent named, a local one is started.", group="The fleet"
    )
    discover: bool = _option(SWITCH, False, "Use every agent on the local network that holds our key.")
    key: str = _option(PATH, "", "The coordinator.key from `tritune keygen`.")
    ray: str = _option(TEXT, "", "The address of a Ray cluster that places the agents.")
    ray_max_agents: int = _option(COUNT, 1000, "The most agents that Ray is asked for.")
    agent_wait: float | None = _option(
        number(0, 1e7), None, "Seconds to wait while no agent can be used. If not given: 25 at the start, and 60 later."
    )
    slow_host_tolerance: float = _option(
        number(0, 10_000),
        25,
        "The percent by which a host may be slower than its class, or than itself at its best. 0 turns the check off.",
    )
    gpus: tuple[str, ...] = _option(NAMES, ("all",), "The GPUs to use, by index or UUID.", modes="local docker c_api")
    slots: int = _option(
        COUNT,
        1,
        "Measurements at once on the local agent, each with its own GPUs and cores.",
        modes="local docker c_api",
    )

    perf_analyzer_flags: tuple[Given, ...] = _option(
        tool_flags.PERF_FLAGS,
        (),
        "Flags for perf_analyzer. Files that they name travel to the agents.",
        _PM,
        group="Measuring",
    )
    perf_analyzer_path: str = _option(
        PROGRAM, "", "On the agent's host. If not given: the one on PATH, or else the embedded one."
    )
    perf_analyzer_timeout: float = _option(_SECONDS, 600, "Seconds that one point, or one inference, may take.", _PM)
    model_load_timeout: float | None = _option(
        _SECONDS, None, "Seconds that loading may take. If not given: perf_analyzer_timeout, but at least 20.", _PM
    )
    client_max_retries: int = _option(COUNT, 50, "Seconds that Triton may take to start.", _P, "-r")
    perf_analyzer_max_auto_adjusts: int = _option(
        number(0, 100, True), 10, "How often a point may be run again with another window.", _PM
    )
    perf_analyzer_cpu_util: float = _option(
        number(), 80, "", unused="perf_analyzer is never killed for its CPU use; reports say when it is the limit"
    )
    perf_output: bool = _option(SWITCH, False, "Print perf_analyzer's output, or write it to perf_output_path.")
    perf_output_path: str = _option(PATH, "", "A file to which perf_analyzer's output is appended.")
    client_protocol: str = _option(
        choice("grpc", "http"), "grpc", "How perf_analyzer reaches Triton.", modes="local docker remote"
    )
    monitoring_interval: float = _option(
        _SECONDS,
        1,
        "The most seconds between samples of GPUs and RAM. Never more than 0.2, as windows are short.",
        _P,
        "-i",
    )
    duration_seconds: float = _option(
        number(0, 3600), 3, "Seconds for which the idle server's GPUs are sampled.", _P, "-d"
    )
    always_report_gpu_metrics: bool = _option(
        SWITCH, False, "Give GPU readings for CPU models too.", _PR, "--always_report-gpu-metrics"
    )
    collect_cpu_metrics: bool = _option(SWITCH, False, "", unused="RAM is always sampled")
    dcgm_disable: bool = _option(SWITCH, False, "", unused="GPUs are read through NVML, never DCGM")

    triton_launch_mode: str = _option(
        choice("local", "docker", "remote", "c_api"), "local", "How each agent gets its Triton.", group="Triton"
    )
    triton_server_path: str = _option(
        PROGRAM,
        "",
        "On the agent's host. If not given: the one on PATH, or else the embedded one.",
        modes="local docker c_api",
    )
    triton_server_flags: tuple[Given, ...] = _option(
        tool_flags.SERVER_FLAGS, (), "Flags for tritonserver.", _PM, modes="local docker"
    )
    triton_server_environment: dict[str, str] = _option(
        PAIRS, {}, "Environment variables for tritonserver.", _PM, modes="local docker c_api"
    )
    triton_output_path: str = _option(PATH, "", "A file to which Triton's log is appended.", modes="local docker c_api")
    triton_install_path: str = _option(
        PATH,
        "",
        "The folder that holds lib/libtritonserver.so. If not given: that of the tritonserver in use.",
        modes="c_api",
    )
    triton_grpc_endpoint: str = _option(
        TEXT, "localhost:8001", "The remote server, with the grpc protocol.", modes="remote"
    )
    triton_http_endpoint: str = _option(
        TEXT, "localhost:8000", "The remote server, with the http protocol.", modes="remote"
    )
    triton_metrics_url: str = _option(
        TEXT, "http://localhost:8002/metrics", "Where the remote server's GPU figures are.", modes="remote"
    )
    reload_model_disable: bool = _option(
        SWITCH, False, "Load nothing on the remote server: measure only what it serves.", modes="remote"
    )
    triton_docker_image: str = _option(
        TEXT, "nvcr.io/nvidia/tritonserver:26.09-py3", "The image, which is pulled if absent.", modes="docker"
    )
    triton_docker_mounts: tuple[str, ...] = _option(
        NAMES, (), "Mounts, each HOST_PATH:CONTAINER_PATH:MODE; repeatable.", modes="docker"
    )
    triton_docker_labels: dict[str, str] = _option(PAIRS, {}, "Labels for the containers.", modes="docker")
    triton_docker_shm_size: str = _option(TEXT, "", "The size of the containers' /dev/shm, such as 1g.", modes="docker")
    triton_docker_args: dict[str, Any] = _option(
        tool_flags.DOCKER_ARGUMENTS, {}, "More arguments for the Docker SDK's `containers.create`.", _PM, modes="docker"
    )

    num_configs_per_model: int = _option(
        COUNT, 3, "The number of top configs that are confirmed, charted and reported in detail.", _PR, group="Results"
    )
    num_top_model_configs: int = _option(_FROM_ZERO, 0, "The number of configs in a summary across models.", _PR)
    skip_summary_reports: bool = _option(SWITCH, False, "Write no summary PDFs.", _PR)
    skip_detailed_reports: bool = _option(SWITCH, False, "Write no detailed PDFs.", _PR)
    all_points: bool = _option(
        SWITCH, False, "Also rank points that other sweeps measured on the same files and settings.", _PR
    )
    report_model_configs: dict[str, tuple[Plot, ...]] = _option(
        goals.REPORT_CONFIGS,
        {},
        "Write only the detailed reports of these variants. In YAML each may have its own `plots`.",
        (REPORT,),
        "-n",
    )
    output_formats: str = _option(
        choice("pdf", "png"), "pdf", "With png, each page of a report is saved as a picture too.", _PR, "-o"
    )
    plots: tuple[Plot, ...] = _option(
        goals.PLOTS,
        (),
        "Charts in place of the usual ones: by name, each with `title`, `x_axis`, `y_axis` and `monotonic`.",
        _PR,
    )
    filename_model_inference: str = _option(
        FILE_NAME, "metrics-model-inference.csv", "The name of the inference table.", _PR
    )
    filename_model_gpu: str = _option(FILE_NAME, "metrics-model-gpu.csv", "The name of the GPU table.", _PR)
    filename_server_only: str = _option(
        FILE_NAME, "metrics-server-only.csv", "The name of the idle server's table.", _PR
    )
    inference_output_fields: tuple[str, ...] = _option(
        goals.OUTPUT_FIELDS, (), "The columns of the inference table.", _PR
    )
    gpu_output_fields: tuple[str, ...] = _option(goals.OUTPUT_FIELDS, (), "The columns of the GPU table.", _PR)
    server_output_fields: tuple[str, ...] = _option(
        goals.OUTPUT_FIELDS, (), "The columns of the idle server's table.", _PR
    )
    prices_per_hour: dict[str, float] = _option(
        goals.PRICES, {}, "The price of one host for an hour, by hardware class.", _PR
    )
    target_rate: float | None = _option(
        number(0.001), None, "Inferences per second to serve, for the number of hosts needed.", _PR
    )

    given: dict[str, str] = field(default_factory=dict)  # For each option that the user gave: where.
    where: str = ""  # Where a model was named.


DECLARED: dict[str, Declaration] = {one.name: one.metadata[""] for one in fields(Options) if one.metadata}
# Keys that Model Analyzer's files put under `parameters` in a model's section.
PARAMETERS = ("concurrency", "request_rate", "batch_sizes", "gpu_counts", "input_length", "output_length")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
