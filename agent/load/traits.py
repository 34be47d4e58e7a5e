"""What a slot has learnt about a model, kept across its variants."""

from dataclasses import dataclass, field


@dataclass
class ModelTraits:
    watched: bool = False
    settle_s: float = 0.0  # How long a model stays slow after it has started.
    lone_s: float = 0.0  # The quickest lone request on any variant.
    guess_factor: float = 1.0
    last_clients: int = 0
    last_latency_s: float = 0.0
    latencies: dict[str, float] = field(default_factory=dict)  # By point, so that a repeat starts with the right span.
    has_errors: bool = False  # A request fails now and then, which would end a run of perf_analyzer.
    export_fails: bool = False  # perf_analyzer cannot export its tensors, as when one holds a NaN.
