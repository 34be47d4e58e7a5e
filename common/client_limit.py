"""Tells whether a reading's figures are the load generator's and not the server's.

An agent asks this to know when to add workers, and the audit to know when to reject a reading.
"""

from tritune.common.metrics import AVERAGE_LATENCY, FIRST_TOKEN, P99
from tritune.common.outcome import LoadResult

FLAT_OUT = 0.85  # Of a core. A worker is one thread for all its requests, so it has no more to give.
_BUSY = 0.4  # From here on a worker's delays come from its own work, and not from the host.
_ANY_HOSTS_DELAY_MS = 10.0  # Any busy host holds a process up for this long, so less counts as latency.
_LAG_SHARE = 0.2  # Of the p99, by which one request in a hundred may leave late.
_REQUEST_SHARE, _FIRST_TOKEN_SHARE = 0.03, 0.1  # Of those times, which the client's own delay may be.


def has_left_late(lag_ms: float, p99_ms: float) -> bool:
    """Returns whether an open loop's requests left too long after they were due."""
    return lag_ms > max(_ANY_HOSTS_DELAY_MS, _LAG_SHARE * p99_ms)


def sign_of_limit(load: LoadResult) -> str:
    """Returns what shows that the load generator was the limit, or nothing if the server was."""
    figures = load.metrics
    if has_left_late(load.lag_ms, figures.get(P99, 0.0)):
        return f"one request in a hundred left over {load.lag_ms:,.0f} ms late"
    if (first_token_ms := figures.get(f"{FIRST_TOKEN}_avg")) is None:
        return "it used all the cores that it can have" if load.worker_busy > FLAT_OUT else ""
    least_ms = 0.0 if load.worker_busy > _BUSY else _ANY_HOSTS_DELAY_MS
    for delay_ms, whole_ms, share, what in (
        (load.first_token_delay_ms, first_token_ms, _FIRST_TOKEN_SHARE, "to the first token"),
        (load.request_delay_ms, figures.get(AVERAGE_LATENCY, 0.0), _REQUEST_SHARE, "of a request"),
    ):
        if delay_ms > max(least_ms, share * whole_ms):
            return f"its own delay was {delay_ms:,.0f} ms, beside the {whole_ms:,.0f} ms {what}"
    return ""
