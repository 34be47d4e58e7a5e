"""Turns a row of a table into an outcome as an agent gives it, so that replays meet the statistics that users get."""

import numpy as np

from tritune.common.histogram import Histogram
from tritune.common.metrics import LATENCY, METRICS, THROUGHPUT
from tritune.common.outcome import Conditions, Distribution, LoadResult, Outcome
from tritune.common.points import Demand, Proposal
from tritune.coordinator.ranking.reading import Reading

_FIRST_S, _REPEAT_S = 1.0, 2.5  # For how long a reading counts requests.
_MOST_TIMINGS = 2000
_LONE_MS = 10.0  # A table's host never slows down.


def outcome_of(reading: Reading, proposal: Proposal, seconds: float, server_id: str = "") -> Outcome:
    if reading.failure:
        return Outcome(reading.failure, seconds=seconds)
    counted_s = proposal.hold_s or (_REPEAT_S if proposal.repeat else _FIRST_S)
    pairs = zip(reading.figures, proposal.point.demands, strict=True)
    loads = tuple(
        _load_result(figures, demand, proposal, counted_s, reading.overloaded) for figures, demand in pairs if figures
    )
    return Outcome(
        None, loads, stages=reading.stages, seconds=seconds, conditions=Conditions(_LONE_MS, server_id=server_id)
    )


def _load_result(
    figures: dict[str, float], demand: Demand, proposal: Proposal, seconds: float, overloaded: bool
) -> LoadResult:
    rate = figures[THROUGHPUT] / demand.batch_size
    requests = max(1, round(rate * seconds))
    instances = max(1, *(model.instances for model in proposal.point.variant.models))
    largest = max(1, *(model.batch_limit // demand.batch_size for model in proposal.point.variant.models))
    in_flight = demand.concurrency or rate * figures.get(f"{LATENCY}_avg", 0.0) / 1000
    in_batch = min(largest, max(1.0, in_flight / (instances + 1)))
    independent = requests / max(in_batch, in_flight / instances)
    timings = {name: _timings(figures, name, min(requests, _MOST_TIMINGS)) for name in _timed(figures)}
    distributions = []
    for name, values in timings.items():
        histogram = Histogram.of(values)
        counts = np.maximum(1, np.round(histogram.counts * requests / len(values))).astype(np.int64)
        distributions.append(Distribution(name, Histogram(histogram.buckets, counts).encode(), independent))
    if LATENCY in timings:
        figures = {f"{LATENCY}_avg": timings[LATENCY].mean(), f"{LATENCY}_p50": np.median(timings[LATENCY])} | figures
    return LoadResult(
        "model",
        {tag: float(value) for tag, value in figures.items()},
        requests,
        overloaded,
        seconds=seconds,
        batches=requests / in_batch,
        distributions=tuple(distributions),
        stalled_above_ms=2 * float(timings[LATENCY][-1]) if LATENCY in timings else 0.0,
        attempts=requests,
        completed_rate=rate * bool(demand.arrivals),
    )


def _timed(figures: dict[str, float]) -> list[str]:
    """Returns the kinds of timing that have percentiles, the latency first."""
    names = {METRICS[tag].percentile[0] for tag in figures if METRICS[tag].percentile}
    return sorted(names, key=lambda name: (name != LATENCY, name))


def _timings(figures: dict[str, float], name: str, count: int) -> np.ndarray:
    """Returns ascending timings that have the table's percentiles."""
    percentiles = ((METRICS[tag].percentile, value) for tag, value in figures.items())
    known = {one[1]: value for one, value in percentiles if one and one[0] == name}
    known.setdefault(0.5, min(figures.get(f"{name}_avg", np.inf), *known.values()))
    known |= {0.0: 0.9 * known[0.5], 1.0: 1.01 * known[max(known)]}
    shares = sorted(known)
    # Noise may have put them out of order. The higher ones are kept, as limits are on those.
    values = np.minimum.accumulate([known[share] for share in reversed(shares)])[::-1]
    return np.interp(np.arange(1, count + 1) / count, shares, values)
