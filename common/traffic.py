"""What is known of a request log apart from its payloads. Checkpoints store these classes."""

from msgspec import Struct

PEAK_WINDOW_S = 10.0  # A log's peak is its rate over the busiest time of this length.
SCALING_WINDOW_S = 60.0  # An autoscaler sees the rate over this time.


class Traffic(Struct, frozen=True):
    file: str  # Its name alone.
    requests: int
    began: float | None  # In seconds since 1970. None where its times count from another start.
    seconds: float
    peak_rate: float
    scaling_rate: float  # The highest that an autoscaler would see.
    has_inputs: bool
    doubts: tuple[str, ...] = ()  # What had to be taken for granted in reading it.
    has_only_lengths: bool = False  # Its inputs are lengths, for which prompts are made up.


class Stretch(Struct, frozen=True):
    """Names a part of a log that was replayed, in the log's own time."""

    offset_s: float  # From its first request.
    seconds: float
    requests: int
