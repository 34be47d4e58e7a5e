"""The options that state the question. Both the search and the reports read them."""

from dataclasses import dataclass

from tritune.coordinator.config import goals
from tritune.coordinator.config.kinds import (
    COUNT,
    SWITCH,
    choice,
    number,
)
from tritune.coordinator.config.options.declaration import EVERYWHERE, IN_PROFILE_AND_REPORT, OptionGroup, option


@dataclass(frozen=True)
class GoalOptions(OptionGroup):
    objectives: tuple[tuple[str, float], ...] = option(
        goals.OBJECTIVES,
        (),
        "Metrics to rank by: a list, or weights. If none is given: throughput, or an engine's tokens a second.",
        EVERYWHERE,
    )
    constraints: tuple[tuple[str, float, bool], ...] = option(
        goals.CONSTRAINTS, (), "A `min` or `max` for any metrics.", EVERYWHERE
    )
    latency_budget: float | None = option(number(0.001), None, "The most p99 latency, in ms.", EVERYWHERE)
    min_throughput: float | None = option(number(), None, "The least throughput, in inferences a second.", EVERYWHERE)
    weighting: float = option(number(0.001), 1, "A model's weight among models that share a GPU.", EVERYWHERE)
    mode: str = option(
        choice("online", "offline"),
        "online",
        "Offline is about client batch sizes rather than latency. Before the subcommand it is `-m`.",
        IN_PROFILE_AND_REPORT,
    )
    always_report_gpu_metrics: bool = option(
        SWITCH, False, "Give GPU readings for CPU models too.", IN_PROFILE_AND_REPORT, "--always_report-gpu-metrics"
    )
    num_configs_per_model: int = option(
        COUNT,
        3,
        "The number of top configs that may be repeated, and that are charted and reported in detail. "
        "If given, each also gets a curve of its own.",
        IN_PROFILE_AND_REPORT,
    )
