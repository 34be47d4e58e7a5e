"""The options that state the question. Both the search and the reports read them."""

from dataclasses import dataclass, field

from tritune.coordinator.config import goals
from tritune.coordinator.config.invocation import Invocation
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
        "The metrics to rank by, as a list or with weights. If not given: throughput, or for a language-model server, "
        "output tokens a second.",
        EVERYWHERE,
    )
    constraints: tuple[tuple[str, float, bool], ...] = option(
        goals.CONSTRAINTS,
        (),
        "The limits that the winner must keep: a `min` or `max` for any metric, as in `{gpu_used_memory: {max: "
        "4000}}`. They add to the limits that are given elsewhere, and `null` lifts one.",
        EVERYWHERE,
    )
    latency_budget: float | None = option(number(0.001), None, "The highest p99 latency to accept, in ms.", EVERYWHERE)
    min_throughput: float | None = option(
        number(), None, "The lowest throughput to accept, in inferences a second.", EVERYWHERE
    )
    weighting: float = option(
        number(0.001),
        1,
        "How much this model's objectives count, relative to those of the other models that share its GPU.",
        EVERYWHERE,
    )
    mode: str = option(
        choice("online", "offline"),
        "online",
        "`offline` is for bulk work: it also searches the client batch size, and charts throughput against it. Before "
        "the subcommand, this flag may be written `-m`.",
        IN_PROFILE_AND_REPORT,
    )
    always_report_gpu_metrics: bool = option(
        SWITCH,
        False,
        "Report GPU metrics even for models that run on the CPU.",
        IN_PROFILE_AND_REPORT,
        "--always_report-gpu-metrics",
    )
    num_configs_per_model: int = option(
        COUNT,
        3,
        "How many of the best configs may get repeats, and are charted and reported in detail. If you give it, each "
        "is also measured at more loads, for a curve of its own.",
        IN_PROFILE_AND_REPORT,
    )
    # The loader gathers all limits in `constraints`, the shorthands too. These are the ones that a null has lifted.
    lifted: tuple[tuple[str, bool], ...] = ()
    invocation: Invocation | None = field(default=None, compare=False)  # None if no command line can repeat it.

    @property
    def bounds(self) -> goals.Bounds:
        return dict.fromkeys(self.lifted) | {(tag, is_max): bound for tag, bound, is_max in self.constraints}
