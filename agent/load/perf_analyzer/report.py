"""Reads perf_analyzer's CSV report, by column name."""

import csv
import io
import math
from collections import defaultdict
from dataclasses import dataclass

from tritune.agent.servers.metrics_endpoint import gpu_reading
from tritune.common.metrics import METRICS, THROUGHPUT
from tritune.common.outcome import GpuReading


class BadReport(ValueError):
    pass


@dataclass(frozen=True)
class Row:
    metrics: dict[str, float]
    gpus: tuple[GpuReading, ...]
    responses_per_s: float | None  # Of a decoupled model.


def read_row(text: str, load: int) -> Row:
    """Returns the report's row for one concurrency or rate, or any row for a load of 0.

    It raises BadReport if the row is missing, which can happen even after exit status 0.
    """
    try:
        rows = list(csv.DictReader(io.StringIO(text, newline="")))
    except csv.Error as error:
        raise BadReport(f"its report is not CSV: {error}") from None
    for row in rows:
        if load and _number(row.get("Concurrency") or row.get("Request Rate")) != load:
            continue
        metrics: dict[str, float] = {}
        by_gpu: dict[str, dict[str, float]] = defaultdict(dict)
        for metric in METRICS.values():
            cell = next((row[column] for column in metric.columns if row.get(column)), "")
            if metric.source == "gpu":
                for uuid, _, value in (pair.rpartition(":") for pair in cell.split(";")):
                    if uuid and (number := _number(value)) is not None:
                        by_gpu[uuid][metric.tag] = number * metric.scale
            elif (number := _number(cell)) is not None:
                metrics[metric.tag] = number * metric.scale
        if not metrics.get(THROUGHPUT):
            raise BadReport("its report has no throughput")
        gpus = tuple(gpu_reading(uuid, readings) for uuid, readings in by_gpu.items())
        return Row(metrics, gpus, _number(row.get("Response Throughput")))
    raise BadReport("its report lacks the row that was asked for")


def _number(cell: str | None) -> float | None:
    try:
        value = float(cell or "")
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None
