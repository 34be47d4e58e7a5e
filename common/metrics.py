"""The metric table: every tag, with its header, unit and direction."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

Source = Literal["client", "token", "gpu", "host", "derived", "counts", "engine", "errors", "outputs"]

THROUGHPUT = "perf_throughput"
P99 = "perf_latency_p99"
AVERAGE_LATENCY = "perf_latency_avg"
QUEUE = "perf_server_queue"
SEND_RECEIVE = "perf_client_send_recv"
RESPONSE_WAIT = "perf_client_response_wait"
GPU_MEMORY = "gpu_used_memory"
GPU_UTILIZATION = "gpu_utilization"
GPU_POWER = "gpu_power_usage"
RAM = "cpu_used_ram"
TOKEN_THROUGHPUT = "output_token_throughput"
TOKENS_PER_GPU = "output_token_throughput_per_gpu"
TOKENS_PER_USER = "output_token_throughput_per_user"
INPUT_TOKENS, OUTPUT_TOKENS = "input_sequence_length", "output_sequence_length"
CACHE_HITS, IDEAL_CACHE_HITS = "prefix_cache_hit_rate", "prefix_cache_ideal_hit_rate"
TEXTS, TEXT_THROUGHPUT, INPUT_THROUGHPUT = "texts_per_request", "text_throughput", "input_token_throughput"
KV_CACHE_USE, PREEMPTIONS, DRAFTS_ACCEPTED = "kv_cache_usage", "preemptions", "draft_acceptance_rate"
WAITING, RUNNING = "waiting_requests", "running_requests"
GOODPUT = "goodput"
PER_GPU = "throughput_per_gpu"
PER_JOULE = "inferences_per_joule"
ERROR_RATE = "error_rate"
OUTPUT_COSINE = "output_cosine"
OUTPUT_ERROR = "output_error"
OUTPUT_AGREEMENT = "output_agreement"
QUALITY = "quality"
OUTPUT_TAGS = (OUTPUT_COSINE, OUTPUT_ERROR, OUTPUT_AGREEMENT, QUALITY)
LATENCY = "perf_latency"  # What the tags of the latency's percentiles start with.
FIRST_TOKEN, BETWEEN_TOKENS = "time_to_first_token", "inter_token_latency"  # Likewise.
PER_OUTPUT_TOKEN = "time_per_output_token"  # Each request's mean time between tokens, by which goodput judges it.
TOKEN_STATISTICS = ("avg", "min", "max", "p25", "p50", "p75", "p90", "p95", "p99")
OLD_TAGS = {"perf_latency": P99, "cpu_free_ram": "cpu_available_ram"}
BYTES_PER_MB = 1e6


@dataclass(frozen=True)
class Metric:
    tag: str
    name: str
    unit: str
    source: Source
    higher_is_better: bool = False
    adds: bool = False  # Across concurrent models, or across GPUs. The others average.
    columns: tuple[str, ...] = ()  # perf_analyzer's names for it.
    scale: float = 1.0  # From the unit of that column to ours.

    @property
    def header(self) -> str:
        return f"{self.name} ({self.unit})"

    @property
    def is_timing(self) -> bool:
        """Returns whether the metric is a timing, which varies from one reading to the next as memory does not."""
        return self.source in ("client", "token", "derived")

    @property
    def percentile(self) -> tuple[str, float] | None:
        """Returns the distribution that the metric is a percentile of, and the share that lies at or below it.

        It returns None if the metric is no percentile.
        """
        name, _, number = self.tag.rpartition("_p")
        return (name, int(number) / 100) if number.isdecimal() else None

    @property
    def is_tail(self) -> bool:
        """Returns whether it is a percentile above the median, which a few slow requests decide."""
        return self.percentile is not None and self.percentile[1] > 0.5


def _time(tag: str, name: str, *columns: str) -> Metric:
    return Metric(tag, name, "ms", "client", columns=columns, scale=1e-3)


def _statistic(name: str) -> str:
    return name if name.startswith("p") else name.capitalize()


_ROWS = (
    Metric(THROUGHPUT, "Throughput", "infer/sec", "client", True, True, ("Inferences/Second",)),
    *(
        _time(f"perf_latency_{x}", f"{_statistic(x)} Latency", f"{_statistic(x)} latency")
        for x in ("avg", "p50", "p90", "p95", "p99")
    ),
    _time(SEND_RECEIVE, "Client Send/Recv", "request/response", "send/recv"),
    _time(RESPONSE_WAIT, "Response Wait Time", "response wait"),
    _time(QUEUE, "Server Queue time", "Server Queue"),
    *(
        _time(f"perf_server_compute_{x.lower()}", f"Server Compute {x} time", f"Server Compute {x}")
        for x in ("Input", "Infer", "Output")
    ),
    Metric(GPU_MEMORY, "GPU Memory Usage", "MB", "gpu", False, True, ("Max GPU Memory Usage",), 1 / BYTES_PER_MB),
    Metric("gpu_free_memory", "GPU Memory Available", "MB", "gpu", True, True),
    Metric("gpu_total_memory", "GPU Memory Total", "MB", "gpu", True, True, ("Total GPU Memory",), 1 / BYTES_PER_MB),
    Metric(GPU_UTILIZATION, "GPU Utilization", "%", "gpu", True, False, ("Avg GPU Utilization",), 100),
    Metric(GPU_POWER, "GPU Power Usage", "W", "gpu", False, False, ("Avg GPU Power Usage",)),
    Metric(RAM, "RAM Usage", "MB", "host"),
    Metric("cpu_available_ram", "RAM Available", "MB", "host", True),
    *(
        Metric(f"{name.lower().replace(' ', '_')}_{x}", f"{_statistic(x)} {name}", "ms", "token")
        for name in ("Time To First Token", "Inter Token Latency")
        for x in TOKEN_STATISTICS
    ),
    Metric(TOKEN_THROUGHPUT, "Output Token Throughput", "infer/sec", "token", True, True),
    Metric(TOKENS_PER_GPU, "Output Tokens per GPU", "tokens/sec", "token", True, True),
    Metric(TOKENS_PER_USER, "Output Tokens per User", "tokens/sec", "token", True),
    Metric(INPUT_TOKENS, "Input Length", "tokens", "counts"),
    Metric(OUTPUT_TOKENS, "Output Length", "tokens", "counts"),
    Metric(CACHE_HITS, "Prefix Cache Hits", "of input tokens", "counts", True),
    Metric(IDEAL_CACHE_HITS, "Ideal Prefix Cache Hits", "of input tokens", "counts", True),
    Metric(TEXTS, "Texts per Request", "texts", "counts"),
    Metric(TEXT_THROUGHPUT, "Text Throughput", "texts/sec", "derived", True, True),
    Metric(INPUT_THROUGHPUT, "Input Token Throughput", "tokens/sec", "derived", True, True),
    Metric(KV_CACHE_USE, "KV Cache Usage", "of the cache", "engine"),
    Metric(PREEMPTIONS, "Preemptions", "per request", "engine"),
    Metric(WAITING, "Waiting Requests", "requests", "engine"),
    Metric(RUNNING, "Running Requests", "requests", "engine", True),
    Metric(DRAFTS_ACCEPTED, "Draft Acceptance", "of draft tokens", "engine", True),
    Metric(GOODPUT, "Goodput", "requests/sec", "client", True, True),
    Metric(PER_GPU, "Throughput per GPU", "infer/sec", "derived", True),
    Metric(PER_JOULE, "Energy Efficiency", "infer/J", "derived", True),
    Metric(ERROR_RATE, "Error Rate", "of requests", "errors"),
    Metric(OUTPUT_COSINE, "Output Cosine", "similarity", "outputs", True),
    Metric(OUTPUT_ERROR, "Output Error", "relative", "outputs"),
    Metric(OUTPUT_AGREEMENT, "Output Agreement", "of requests", "outputs", True),
    Metric(QUALITY, "Quality", "score", "outputs", True),
)
# These count the work that a server gets through, so each is its rate of requests in another unit.
RATES = (THROUGHPUT, TOKEN_THROUGHPUT, TOKENS_PER_GPU, TEXT_THROUGHPUT, INPUT_THROUGHPUT)
METRICS = {metric.tag: metric for metric in _ROWS}
# Over time, memory counts at its worst. All else is averaged.
WORST: dict[str, Callable[[Iterable[float]], float]] = {
    GPU_MEMORY: max,
    RAM: max,
    KV_CACHE_USE: max,
    "gpu_free_memory": min,
    "cpu_available_ram": min,
}


def combine(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Combines the figures of several GPUs or models into one set. What any part lacks stays absent."""
    parts = list(parts)
    if not parts:
        return {}
    return {
        tag: sum(part[tag] for part in parts) / (1 if METRICS[tag].adds else len(parts))
        for tag in parts[0]
        if tag in METRICS and all(tag in part for part in parts)
    }
