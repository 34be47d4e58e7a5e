"""The share of a reading's requests that met every latency limit. It follows the goal, so it is never stored."""

from collections.abc import Iterable

from tritune.common.histogram import Histogram
from tritune.common.metrics import BETWEEN_TOKENS, LATENCY, METRICS, PER_OUTPUT_TOKEN
from tritune.common.outcome import LoadResult
from tritune.coordinator.ranking.goal import Limit


def share_on_time(load: LoadResult, limits: Iterable[Limit]) -> float | None:
    """Returns that share, or None if the reading does not tell it.

    Each limit's bound is applied to each request, whichever statistic it is about. Where limits are on several kinds of
    timing, a request that broke two is counted twice, so the share errs on the low side.
    """
    bounds: dict[str, float] = {}
    for limit in limits:
        name = limit.tag.rpartition("_")[0]
        if (
            limit.is_max
            and METRICS[limit.tag].unit == "ms"
            and (name == LATENCY or METRICS[limit.tag].source == "token")
        ):
            bounds[name] = min(limit.bound, bounds.get(name, limit.bound))
    late = [_late_share(load, name, bound) for name, bound in bounds.items()]
    return None if None in late else max(0.0, 1 - sum(filter(None, late)))


def _late_share(load: LoadResult, name: str, bound_ms: float) -> float | None:
    if name == BETWEEN_TOKENS and any(one.name == PER_OUTPUT_TOKEN for one in load.distributions):
        name = PER_OUTPUT_TOKEN
    if kept := [one.histogram for one in load.distributions if one.name == name]:
        histogram = Histogram.decode(kept)
        return histogram.split(bound_ms)[1].total / histogram.total
    # Without each request's time, all that is known is the highest percentile within the bound.
    percentiles = ((METRICS[tag].percentile, value) for tag, value in load.metrics.items() if tag in METRICS)
    on_time = []
    for percentile, value in percentiles:
        if percentile:
            timing, share = percentile
            if timing == name:
                on_time.append(share if value <= bound_ms else 0.0)
    return 1 - max(on_time) if on_time else None
