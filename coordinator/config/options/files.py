"""The options that say which models to take, and where results go."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritune.coordinator.config.kinds import (
    PATH,
    SWITCH,
)
from tritune.coordinator.config.options.declaration import IN_PROFILE_AND_REPORT, MODELS, OptionGroup, option

if TYPE_CHECKING:
    from tritune.coordinator.config.options import Options


@dataclass(frozen=True)
class FileOptions(OptionGroup):
    config_file: str = option(
        PATH,
        "",
        "A YAML file of options, such as the one that `tritune init` writes. Flags override its top level.",
        IN_PROFILE_AND_REPORT,
        "-f",
    )
    model_repository: str = option(
        PATH,
        "",
        "The Triton model repository that holds the models. tritune never changes the models in it.",
        IN_PROFILE_AND_REPORT,
        "-m",
    )
    profile_models: "dict[str, Options]" = option(
        MODELS,
        {},
        "The names of the models to tune. In a config file, each may have a section of its own options.",
        IN_PROFILE_AND_REPORT,
    )
    checkpoint_directory: str = option(
        PATH,
        "checkpoints",
        "The folder in which measurements are saved. A stopped sweep resumes from it.",
        IN_PROFILE_AND_REPORT,
        "-s",
    )
    export_path: str = option(
        PATH,
        ".",
        "The folder for the reports, the tables and the model repository that serves the winner.",
        IN_PROFILE_AND_REPORT,
        "-e",
    )
    output_model_repository_path: str = option(
        PATH,
        "output_model_repository",
        "The folder that gets the config.pbtxt of every measured config. For `tritune report`, the default is inside "
        "the export path.",
        IN_PROFILE_AND_REPORT,
    )
    override_output_model_repository: bool = option(
        SWITCH,
        False,
        "Allow replacing config.pbtxt files in the output model repository that tritune did not write.",
        IN_PROFILE_AND_REPORT,
    )
    quiet: bool = option(SWITCH, False, "Print only errors.", IN_PROFILE_AND_REPORT, "-q")
    verbose: bool = option(
        SWITCH, False, "Also print each step, and the log lines of every failure.", IN_PROFILE_AND_REPORT, "-v"
    )
