"""The options that say how an agent measures one point."""

from dataclasses import dataclass

from tritune.coordinator.config import tool_flags
from tritune.coordinator.config.kinds import (
    COUNT,
    PATH,
    PROGRAM,
    SWITCH,
    choice,
    number,
)
from tritune.coordinator.config.options.declaration import (
    IN_PROFILE,
    IN_PROFILE_AND_MODEL,
    SECONDS,
    OptionGroup,
    option,
)
from tritune.coordinator.config.tool_flags import Given


@dataclass(frozen=True)
class MeasuringOptions(OptionGroup):
    perf_analyzer_flags: tuple[Given, ...] = option(
        tool_flags.PERF_FLAGS,
        (),
        "Flags for perf_analyzer, the load generator, such as `input-data` and `shape`. Files that they name are sent "
        "to the agents.",
        IN_PROFILE_AND_MODEL,
    )
    perf_analyzer_path: str = option(
        PROGRAM,
        "",
        "The perf_analyzer program on the agent's host. If not given: the one on PATH, or else the one that tritune "
        "installs.",
    )
    perf_analyzer_timeout: float = option(
        SECONDS, 600, "The most seconds that one measurement, or one inference, may take.", IN_PROFILE_AND_MODEL
    )
    model_load_timeout: float | None = option(
        SECONDS,
        None,
        "The most seconds for which loading a model may show no [progress](measuring.md#deadlines-and-failures). If "
        "not given: `perf_analyzer_timeout`, but at least 20.",
        IN_PROFILE_AND_MODEL,
    )
    client_max_retries: int = option(
        COUNT, 50, "The most seconds that Triton may take to start. The name is Model Analyzer's.", IN_PROFILE, "-r"
    )
    perf_analyzer_max_auto_adjusts: int = option(
        number(0, 100, True),
        10,
        "How many times a measurement may be run again because it was too short or unsteady.",
        IN_PROFILE_AND_MODEL,
    )
    perf_analyzer_cpu_util: float = option(
        number(), 80, "", unused="perf_analyzer is never killed for its CPU use; reports say when it is the limit"
    )
    perf_output: bool = option(
        SWITCH, False, "Print perf_analyzer's own output. With `perf_output_path`, it goes to that file instead."
    )
    perf_output_path: str = option(PATH, "", "A file to which perf_analyzer's output is appended.")
    client_protocol: str = option(
        choice("grpc", "http"),
        "grpc",
        "The protocol over which requests are sent to Triton.",
        modes="local docker remote",
    )
    monitoring_interval: float = option(
        SECONDS,
        1,
        "The most seconds between samples of GPU and RAM use. Measurements are short, so any value above 0.2 counts "
        "as 0.2.",
        IN_PROFILE,
        "-i",
    )
    duration_seconds: float = option(
        number(0, 3600), 0.3, "The seconds for which the idle server's GPUs are sampled.", IN_PROFILE, "-d"
    )
    collect_cpu_metrics: bool = option(SWITCH, False, "", unused="RAM is always sampled")
    dcgm_disable: bool = option(SWITCH, False, "", unused="GPUs are read through NVML, never DCGM")
