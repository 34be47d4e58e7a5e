"""One reading of a Triton's GPUs from its Prometheus endpoint, for when perf_analyzer is not running."""

import http.client
import math
import urllib.request
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from tritune.common.metrics import GPU_MEMORY, GPU_POWER, GPU_UTILIZATION, METRICS
from tritune.common.outcome import GpuReading

_TAGS = {
    "nv_gpu_utilization": GPU_UTILIZATION,
    "nv_gpu_power_usage": GPU_POWER,
    "nv_gpu_memory_used_bytes": GPU_MEMORY,
    "nv_gpu_memory_total_bytes": "gpu_total_memory",
}


def read(url: str) -> tuple[GpuReading, ...]:
    """Returns a reading for each GPU, or none if the endpoint is down or has no GPUs."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url if url.startswith(("http://", "https://")) else f"http://{url}", timeout=3) as answer:
            text = answer.read(16 << 20).decode(errors="replace")
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    except (OSError, ValueError, http.client.HTTPException):
        return ()
    by_gpu: dict[str, dict[str, float]] = defaultdict(dict)
    for sample in samples:
        if (tag := _TAGS.get(sample.name)) and "gpu_uuid" in sample.labels and 0 <= sample.value < math.inf:
            by_gpu[sample.labels["gpu_uuid"]][tag] = sample.value * METRICS[tag].scale
    return tuple(gpu_reading(uuid, metrics) for uuid, metrics in by_gpu.items())


def gpu_reading(uuid: str, metrics: dict[str, float]) -> GpuReading:
    if "gpu_total_memory" in metrics and GPU_MEMORY in metrics:
        metrics["gpu_free_memory"] = metrics["gpu_total_memory"] - metrics[GPU_MEMORY]
    return GpuReading(uuid, metrics)
