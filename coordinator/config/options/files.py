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
    config_file: str = option(PATH, "", "A YAML file of options. Flags win over it.", IN_PROFILE_AND_REPORT, "-f")
    model_repository: str = option(
        PATH, "", "The Triton model repository. It is never written to.", IN_PROFILE_AND_REPORT, "-m"
    )
    profile_models: "dict[str, Options]" = option(
        MODELS, {}, "The models. In YAML each may have a section of its own.", IN_PROFILE_AND_REPORT
    )
    checkpoint_directory: str = option(
        PATH, "checkpoints", "Where measurements are kept, and resumed from.", IN_PROFILE_AND_REPORT, "-s"
    )
    export_path: str = option(
        PATH, ".", "Where tables, reports and the best repository go.", IN_PROFILE_AND_REPORT, "-e"
    )
    output_model_repository_path: str = option(
        PATH,
        "output_model_repository",
        "Where each variant's config.pbtxt goes. For `report` the default is inside the export path.",
        IN_PROFILE_AND_REPORT,
    )
    override_output_model_repository: bool = option(
        SWITCH, False, "Also replace variants' config files that tritune did not write.", IN_PROFILE_AND_REPORT
    )
    quiet: bool = option(SWITCH, False, "Print only errors.", IN_PROFILE_AND_REPORT, "-q")
    verbose: bool = option(
        SWITCH, False, "Also print each step, and the log lines of every failure.", IN_PROFILE_AND_REPORT, "-v"
    )
