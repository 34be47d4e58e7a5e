"""The options that say which points are measured, and for how long."""

from dataclasses import dataclass

from tritune.coordinator.config.config_sweep import CONFIG_SWEEP, Changes
from tritune.coordinator.config.kinds import (
    COUNT,
    COUNTS,
    FACTORS,
    PATH,
    SWITCH,
    Kind,
    choice,
    number,
)
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.config.options.declaration import FROM_ZERO, IN_PROFILE_AND_MODEL, MODEL, SECONDS, option
from tritune.coordinator.config.options.goal import GoalOptions

# What its paths mean depends on the model, so the engine reads it.
TUNE = Kind("YAML", lambda node, _: node, {"type": ["object", "null"]}, is_section=True)
_INSTANCES = number(1, 256, whole=True)
_LOAD = number(1, 10**7, whole=True)


@dataclass(frozen=True)
class SearchOptions(GoalOptions):
    run_config_search_mode: str = option(
        choice("quick", "brute", "optuna"), "quick", "How points are chosen.", IN_PROFILE_AND_MODEL
    )
    run_config_search_disable: bool = option(
        SWITCH,
        False,
        "Measure only the default and what is written; at concurrency 1 if no load is.",
        IN_PROFILE_AND_MODEL,
    )
    model_config_parameters: tuple[Changes, ...] = option(
        CONFIG_SWEEP, (), "Fields of config.pbtxt to sweep, in place of the automatic variants.", (MODEL,)
    )
    tune: Node | None = option(
        TUNE,
        None,
        "More settings to search, each with its values: fields of config.pbtxt, `env:`, `flag:` and `file:` paths, "
        "and named alternatives. [Tuning](tuning.md) has the forms.",
        (MODEL,),
    )
    skip_output_check: bool = option(SWITCH, False, "Do not compare the variants' outputs with the default's.")
    concurrency: tuple[int, ...] = option(
        COUNTS, (), "Concurrencies to measure, and no others.", IN_PROFILE_AND_MODEL, "-c"
    )
    request_rate: tuple[int, ...] = option(
        COUNTS, (), "Requests per second to measure, and no others.", IN_PROFILE_AND_MODEL
    )
    arrivals: str = option(
        choice("constant", "poisson"),
        "",
        "Measure in an open loop with these arrivals, and search for the highest request rate. "
        "[Traffic](traffic.md) says more.",
        IN_PROFILE_AND_MODEL,
    )
    traffic: str = option(
        PATH, "", "A request log, in JSON Lines or CSV, to replay with its bursts and inputs.", IN_PROFILE_AND_MODEL
    )
    traffic_scale: tuple[float, ...] = option(
        FACTORS,
        (),
        "Factors by which the log is sped up. The largest is searched for if none is given.",
        IN_PROFILE_AND_MODEL,
    )
    traffic_unit: str = option(
        choice("s", "ms", "us", "ns"),
        "",
        "The unit of the log's times, where they do not tell it.",
        IN_PROFILE_AND_MODEL,
    )
    traffic_resolution: float = option(
        number(0, 3600),
        0,
        "The seconds to which the log's times were rounded. Each request is moved at random within that.",
        IN_PROFILE_AND_MODEL,
    )
    batch_sizes: tuple[int, ...] = option(
        COUNTS,
        (),
        "Client batch sizes. 1 if none is given, but a guided offline search sweeps them.",
        IN_PROFILE_AND_MODEL,
        "-b",
    )
    gpu_counts: tuple[int, ...] = option(
        COUNTS, (), "Numbers of GPUs to serve on. All of a slot's if none is given.", IN_PROFILE_AND_MODEL
    )
    request_rate_search_enable: bool = option(
        SWITCH, False, "Search request rates in place of concurrencies.", IN_PROFILE_AND_MODEL
    )
    run_config_search_min_instance_count: int = option(_INSTANCES, 1, "The fewest instances.", IN_PROFILE_AND_MODEL)
    run_config_search_max_instance_count: int = option(_INSTANCES, 5, "The most instances.", IN_PROFILE_AND_MODEL)
    run_config_search_min_model_batch_size: int = option(_LOAD, 1, "The smallest max_batch_size.", IN_PROFILE_AND_MODEL)
    run_config_search_max_model_batch_size: int = option(
        _LOAD, 128, "The largest max_batch_size.", IN_PROFILE_AND_MODEL
    )
    run_config_search_min_queue_delay_microseconds: int = option(
        FROM_ZERO, 0, "The shortest queue delay, in a guided search.", IN_PROFILE_AND_MODEL
    )
    run_config_search_max_queue_delay_microseconds: int = option(
        FROM_ZERO,
        4000,
        "The longest queue delay, in a guided search. In an open loop, 32000 if not given.",
        IN_PROFILE_AND_MODEL,
    )
    run_config_search_min_concurrency: int = option(_LOAD, 1, "The lowest concurrency.", IN_PROFILE_AND_MODEL)
    run_config_search_max_concurrency: int = option(_LOAD, 1024, "The highest concurrency.", IN_PROFILE_AND_MODEL)
    run_config_search_min_request_rate: int = option(
        _LOAD,
        16,
        "The lowest request rate. Giving it turns the rate search on. With `arrivals` it holds only if given.",
        IN_PROFILE_AND_MODEL,
    )
    run_config_search_max_request_rate: int = option(
        _LOAD,
        8192,
        "The highest request rate. Giving it turns the rate search on. With `arrivals` it holds only if given.",
        IN_PROFILE_AND_MODEL,
    )
    run_config_search_max_binary_search_steps: int = option(
        number(0, 50, True),
        5,
        "After a brute search, the steps towards the load at which a constraint binds. With `--confirm 0` only "
        "if given.",
        IN_PROFILE_AND_MODEL,
    )
    early_exit_enable: bool = option(
        SWITCH,
        False,
        "Let a brute search stop within written loads, and skip larger batches that bring nothing.",
        IN_PROFILE_AND_MODEL,
    )
    concurrency_sweep_disable: bool = option(SWITCH, False, "Measure no extra points for curves.", IN_PROFILE_AND_MODEL)
    optuna_min_trials: int = option(COUNT, 20, "The fewest trials of the optuna mode.", IN_PROFILE_AND_MODEL)
    optuna_max_trials: int = option(COUNT, 200, "The most trials of the optuna mode.", IN_PROFILE_AND_MODEL)
    min_percentage_of_search_space: float = option(
        number(0, 100), 5, "The fewest trials, as a share of the space.", IN_PROFILE_AND_MODEL
    )
    max_percentage_of_search_space: float = option(
        number(0, 100), 10, "The most trials, as a share of the space.", IN_PROFILE_AND_MODEL
    )
    optuna_early_exit_threshold: int = option(
        COUNT, 10, "Trials without a gain after which the optuna mode stops.", IN_PROFILE_AND_MODEL
    )
    use_concurrency_formula: bool = option(
        SWITCH,
        False,
        "In the optuna mode, load each variant with twice its instances times its max batch size.",
        IN_PROFILE_AND_MODEL,
    )
    confirm: int | None = option(
        number(0, 100, True),
        None,
        "Measure the finalists and the default this many more times; 0 turns that and the hold off. If not given: "
        "2 for the default and for each that may win, and up to 7 while the answer is in doubt.",
    )
    min_duration: float = option(
        number(0, 1e6), 10, "The fewest seconds for which the winner is held under load. Its limits may need more."
    )
    time_budget: float | None = option(
        SECONDS, None, "Seconds after which measuring ends. The search stops early enough to confirm and hold."
    )
    retry_failed: bool = option(SWITCH, False, "Measure points again that failed in earlier runs, and forget crashes.")
    dry_run: bool = option(SWITCH, False, "Show the plan and its likely time. Measure and write nothing.")

    @property
    def is_open_loop(self) -> bool:
        """Returns whether the sweep itself is an open loop. Beside a written concurrency, only its plan is."""
        return bool(self.arrivals or self.traffic) and not self.concurrency
