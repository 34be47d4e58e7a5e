"""All options together. Code that needs one group alone takes that group's class."""

from dataclasses import dataclass, fields, replace

from tritune.coordinator.config.options.declaration import Declaration
from tritune.coordinator.config.options.engine import EngineOptions
from tritune.coordinator.config.options.files import FileOptions
from tritune.coordinator.config.options.fleet import FleetOptions
from tritune.coordinator.config.options.goal import GoalOptions
from tritune.coordinator.config.options.measuring import MeasuringOptions
from tritune.coordinator.config.options.models import ModelOptions
from tritune.coordinator.config.options.packing import PackingOptions
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.config.options.search import SearchOptions
from tritune.coordinator.config.options.triton import TritonOptions

_GROUPS = {
    "Models and files": FileOptions,
    "The goal": GoalOptions,
    "The search": SearchOptions,
    "Pipelines, shared GPUs and language models": ModelOptions,
    "Language-model servers": EngineOptions,
    "Packing": PackingOptions,
    "The fleet": FleetOptions,
    "Measuring": MeasuringOptions,
    "Triton": TritonOptions,
    "Results": ReportOptions,
}
# Keys that Model Analyzer's files put under `parameters` in a model's section.
PARAMETERS = (
    "concurrency",
    "request_rate",
    "traffic_scale",
    "batch_sizes",
    "gpu_counts",
    "input_length",
    "output_length",
)


@dataclass(frozen=True)
class Options(
    SearchOptions,
    ModelOptions,
    EngineOptions,
    PackingOptions,
    FleetOptions,
    MeasuringOptions,
    TritonOptions,
    ReportOptions,
):
    """Holds all the options. A model's options are the global ones, with those of its section in their place."""


def _declarations() -> dict[str, Declaration]:
    """Lists the options group by group, as the help and the reference do."""
    declared: dict[str, Declaration] = {}
    for title, group in _GROUPS.items():
        own = [one for one in fields(group) if one.metadata and one.name not in declared]
        declared |= {one.name: replace(one.metadata[""], group=title if one is own[0] else "") for one in own}
    return declared


DECLARED = _declarations()


def default_text(name: str) -> str:
    """Returns an option's default as a user would write it, or nothing for one that is off or unset."""
    value = getattr(Options(), name)
    if value is False or value in (None, "", (), {}):
        return ""
    return ",".join(value) if isinstance(value, tuple) else str(value)
