"""The formats in which each report is written."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.report.document import Document

# To add a format, write a module with such a function and name it here. The terminal gives the first one's paths.
# They are named and not imported, so that a command which writes no report does not wait for their libraries.
RENDERERS = ["tritune.coordinator.report.render.pdf:render"]


@dataclass(frozen=True)
class Rendering:
    """A document in one format."""

    suffix: str  # Of its file's name, such as ".pdf".
    content: bytes
    charts: Mapping[str, bytes] = field(default_factory=dict)  # A PNG of each, by name, to be saved under plots/.
    pages: Sequence[bytes] = ()  # A PNG of each, to be saved beside the file.


Renderer = Callable[[Document, ReportOptions], Rendering]


def load_renderers() -> list[Renderer]:
    return [pkgutil.resolve_name(name) for name in RENDERERS]
