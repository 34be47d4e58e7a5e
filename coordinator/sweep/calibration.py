"""Finds a host that is slower than its class, by one reference point that every host measures."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median_low

_INTERVAL_S = 120.0
_RECHECK_S = 15.0
_JITTER_MS = 0.5  # Scheduling alone moves a latency by this much.


@dataclass
class _Host:
    latencies: list[float] = field(default_factory=list)
    vouched: list[list[str]] = field(default_factory=list)  # The keys that it measured before each reference.
    unchecked: list[str] = field(default_factory=list)
    checked_at: float = 0.0
    is_slow: bool = False
    rechecks: int = 0


class Calibration:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._hosts: dict[str, _Host] = defaultdict(_Host)
        self._earlier: list[float] = []
        self._standard = 0.0
        self.is_on = tolerance > 0

    def recall(self, latency_ms: float) -> None:
        """A reading from an earlier run, whose host may be gone."""
        self._earlier.append(latency_ms)
        self._standard = self._find_standard()

    def measured(self, host: str, key: str) -> None:
        self._hosts[host].unchecked.append(key)

    def is_slow(self, host: str) -> bool:
        return host in self._hosts and self._hosts[host].is_slow

    def is_due(self, name: str, now: float, closing: bool) -> bool:
        host = self._hosts[name]
        if not self.is_on or (closing and not host.unchecked and not self._is_suspect(host)):
            return False
        if host.is_slow:
            return not closing and now - host.checked_at > min(_INTERVAL_S, _RECHECK_S * 2**host.rechecks)
        overdue = bool(host.unchecked) and (closing or now - host.checked_at > _INTERVAL_S)
        return not host.latencies or self._is_suspect(host) or overdue

    def add(self, name: str, latency_ms: float, now: float) -> list[tuple[str, float, list[str]]]:
        """The hosts now found slow: each with its slowdown, and the measurements to take back."""
        own = self._hosts[name]
        own.latencies.append(latency_ms)
        self._standard = self._find_standard()
        own.vouched.append(own.unchecked)
        own.unchecked, own.checked_at = [], now
        own.rechecks = own.rechecks + 1 if own.is_slow else 0
        own.is_slow = own.is_slow and self._exceeds(latency_ms)
        found = []
        for other, host in self._hosts.items():
            # Twice running, as one slow reading may be chance.
            if not host.is_slow and len(host.latencies) > 1 and all(map(self._exceeds, host.latencies[-2:])):
                host.is_slow = True
                keys, host.unchecked = host.unchecked, []
                for index in reversed(range(len(host.latencies))):
                    if not self._exceeds(host.latencies[index]):
                        break
                    keys, host.vouched[index] = host.vouched[index] + keys, []
                found.append((other, min(host.latencies[-2:]) / self._standard, keys))
        return found

    def _is_suspect(self, host: _Host) -> bool:
        return not host.is_slow and bool(host.latencies) and self._exceeds(host.latencies[-1])

    def _find_standard(self) -> float:
        """The fastest host's usual reading: a disturbance only ever slows."""
        series = [self._earlier, *(host.latencies for host in self._hosts.values())]
        return min(median_low(values) for values in series if values)

    def _exceeds(self, latency_ms: float) -> bool:
        return latency_ms > self._standard * (1 + self._tolerance) + _JITTER_MS
