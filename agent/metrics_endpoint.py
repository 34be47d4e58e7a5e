"""One reading of a Triton's GPUs from its Prometheus endpoint, for when perf_analyzer is not running."""

import http.client
import re
import urllib.request
from collections import defaultdict

from tritune.agent.perf_csv import gpu_reading
from tritune.common.metrics import GPU_MEMORY, GPU_POWER, GPU_UTILIZATION, METRICS
from tritune.common.outcome import GpuReading

_TAGS = {
    "utilization": GPU_UTILIZATION,
    "power_usage": GPU_POWER,
    "memory_used_bytes": GPU_MEMORY,
    "memory_total_bytes": "gpu_total_memory",
}
_LINE = re.compile(
    rf'^nv_gpu_({"|".join(_TAGS)})\{{.*?gpu_uuid="([^"]+)".*?\}} (\d+\.?\d*(?:e[+-]?\d+)?)', re.MULTILINE
)


def read(url: str) -> tuple[GpuReading, ...]:
    """Nothing, where the endpoint is down or has no GPUs."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url if url.startswith(("http://", "https://")) else f"http://{url}", timeout=3) as answer:
            text = answer.read(16 << 20).decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException):
        return ()
    by_gpu: dict[str, dict[str, float]] = defaultdict(dict)
    for name, uuid, value in _LINE.findall(text):
        by_gpu[uuid][_TAGS[name]] = float(value) * METRICS[_TAGS[name]].scale
    return tuple(gpu_reading(uuid, metrics) for uuid, metrics in by_gpu.items())
