"""The options that say what is written out."""

from dataclasses import dataclass

from tritune.coordinator.config import goals
from tritune.coordinator.config.goals import Plot
from tritune.coordinator.config.kinds import (
    FILE_NAME,
    SWITCH,
    choice,
    number,
)
from tritune.coordinator.config.options.declaration import FROM_ZERO, IN_PROFILE_AND_REPORT, REPORT, option
from tritune.coordinator.config.options.files import FileOptions
from tritune.coordinator.config.options.goal import GoalOptions


@dataclass(frozen=True)
class ReportOptions(FileOptions, GoalOptions):
    num_top_model_configs: int = option(
        FROM_ZERO, 0, "The number of configs in a summary across models.", IN_PROFILE_AND_REPORT
    )
    require_winner: bool = option(
        SWITCH,
        False,
        "Exit with status 1 if nothing meets the constraints, or only configs that crashed. Results are still written.",
        IN_PROFILE_AND_REPORT,
    )
    skip_summary_reports: bool = option(SWITCH, False, "Write no summary PDFs.", IN_PROFILE_AND_REPORT)
    skip_detailed_reports: bool = option(SWITCH, False, "Write no detailed PDFs.", IN_PROFILE_AND_REPORT)
    all_points: bool = option(
        SWITCH,
        False,
        "Also rank points that other sweeps measured on the same files and settings.",
        IN_PROFILE_AND_REPORT,
    )
    report_model_configs: dict[str, tuple[Plot, ...]] = option(
        goals.REPORT_CONFIGS,
        {},
        "Write only the detailed reports of these variants. In YAML each may have its own `plots`.",
        (REPORT,),
        "-n",
    )
    output_formats: str = option(
        choice("pdf", "png"),
        "pdf",
        "With png, each page of a report is saved as a picture too.",
        IN_PROFILE_AND_REPORT,
        "-o",
    )
    plots: tuple[Plot, ...] = option(
        goals.PLOTS,
        (),
        "Charts in place of the usual ones: by name, each with `title`, `x_axis`, `y_axis` and `monotonic`.",
        IN_PROFILE_AND_REPORT,
    )
    filename_model_inference: str = option(
        FILE_NAME, "metrics-model-inference.csv", "The name of the inference table.", IN_PROFILE_AND_REPORT
    )
    filename_model_gpu: str = option(
        FILE_NAME, "metrics-model-gpu.csv", "The name of the GPU table.", IN_PROFILE_AND_REPORT
    )
    filename_server_only: str = option(
        FILE_NAME, "metrics-server-only.csv", "The name of the idle server's table.", IN_PROFILE_AND_REPORT
    )
    inference_output_fields: tuple[str, ...] = option(
        goals.OUTPUT_FIELDS, (), "The columns of the inference table.", IN_PROFILE_AND_REPORT
    )
    gpu_output_fields: tuple[str, ...] = option(
        goals.OUTPUT_FIELDS, (), "The columns of the GPU table.", IN_PROFILE_AND_REPORT
    )
    server_output_fields: tuple[str, ...] = option(
        goals.OUTPUT_FIELDS, (), "The columns of the idle server's table.", IN_PROFILE_AND_REPORT
    )
    prices_per_hour: dict[str, float] = option(
        goals.PRICES, {}, "The price of one host for an hour, by hardware class.", IN_PROFILE_AND_REPORT
    )
    target_rate: float | None = option(
        number(0.001),
        None,
        "Inferences per second to serve. It asks for a [capacity plan](traffic.md#the-plan).",
        IN_PROFILE_AND_REPORT,
    )
    headroom: float = option(
        number(0, 1000), 20, "The percent of capacity that the plan has beyond its target.", IN_PROFILE_AND_REPORT
    )
