"""One set of figures from several: of models that share a GPU, and of a GPU's repeated readings."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from tritune.common.metrics import METRICS, combine
from tritune.common.outcome import GpuReading
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.goal import unmarked


def totals(row: Estimate) -> dict[str, float]:
    """Returns one set of figures for all of a point's models.

    Across models that share a GPU, throughput adds and latency averages. The host's readings are common to all.
    """
    active = [figures for figures in unmarked(row.figures) if figures]
    if len(active) == 1:
        return active[0]
    common = {tag: value for tag, value in active[0].items() if METRICS[tag].source in ("gpu", "host")}
    derived = {tag: sum(one.get(tag, 0.0) for one in active) for tag in active[0] if METRICS[tag].source == "derived"}
    return combine(active) | common | derived


def relative_change(row: Estimate, base: Estimate, tag: str) -> float | None:
    """Returns how far a point's total lies above another's, as a share of the other's. None if either lacks it."""
    ours, theirs = totals(row).get(tag), totals(base).get(tag)
    return ours / theirs - 1 if ours is not None and theirs else None


def mean_by_gpu(readings: Sequence[Sequence[GpuReading]]) -> list[GpuReading]:
    """Returns each GPU's mean figures over repeated readings.

    Repeats on other hosts have other GPUs, so those of the last reading stand for all.
    """
    by_uuid = defaultdict(list)
    for gpu in (gpu for gpus in readings for gpu in gpus):
        by_uuid[gpu.uuid].append(gpu.metrics)
    return [
        GpuReading(gpu.uuid, {tag: fmean(one[tag] for one in by_uuid[gpu.uuid] if tag in one) for tag in gpu.metrics})
        for gpu in readings[-1]
    ]
