"""Who had the slot's cores, and who waited for one. The kernel counts each thread's time in its run queue."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tritune.agent import process
from tritune.agent.launchers.base import Site

_MOST_THREADS = 24  # perf_analyzer has a thread for each client. This many stand for all.


@dataclass(frozen=True)
class Interval:
    """What happened between two samples, in seconds of one core."""

    began: float
    ended: float
    others: float  # Work of other programs, and time that the hypervisor took.
    server_waited: float
    client_waited: float


@dataclass(frozen=True)
class _Totals:
    moment: float
    busy: float
    stolen: float
    own: dict[int, float]  # By process.
    server_waits: dict[int, float]  # By thread, scaled up for the threads that are not read.
    client_waits: dict[int, float]


class CpuWatch:
    def __init__(self, site: Site, server: Callable[[], Sequence[psutil.Process]]) -> None:
        self._site, self._server = site, server
        self._cores = set(site.cores or os.sched_getaffinity(0))
        self._clients: dict[int, list[psutil.Process]] = {}  # By guard. Finding them reads the whole process table.
        self._last: _Totals | None = None

    def sample(self) -> Interval | None:
        """None where a process of ours came or went, as its work would count as another program's."""
        before, now = self._last, self._read()
        self._last = now
        if before is None or before.own.keys() != now.own.keys():
            return None
        others = max(0.0, now.busy - before.busy - _growth(before.own, now.own))
        server_waited = _growth(before.server_waits, now.server_waits) + now.stolen - before.stolen
        return Interval(
            before.moment, now.moment, others, server_waited, _growth(before.client_waits, now.client_waits)
        )

    def _read(self) -> _Totals:
        self._clients = {pid: self._clients.get(pid) or process.descendants(pid) for pid in list(self._site.clients)}
        server, clients = self._server(), [one for family in self._clients.values() for one in family]
        own = {}
        for one in (psutil.Process(), *server, *clients):
            with contextlib.suppress(psutil.Error):
                own[one.pid] = sum(one.cpu_times()[:2])
        times = [one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        stolen = sum(one.steal for one in times)
        busy = sum(one.user + one.nice + one.system for one in times) + stolen
        return _Totals(time.monotonic(), busy, stolen, own, _waits(server, math.inf), _waits(clients, _MOST_THREADS))


def _waits(processes: Sequence[psutil.Process], most_threads: float) -> dict[int, float]:
    waits = {}
    for one in processes:
        with contextlib.suppress(OSError, IndexError, ValueError):
            threads = os.listdir(f"/proc/{one.pid}/task")
            step = max(1, math.ceil(len(threads) / most_threads))
            for thread in threads[::step]:
                nanoseconds = Path(f"/proc/{one.pid}/task/{thread}/schedstat").read_bytes().split()[1]
                waits[int(thread)] = step * int(nanoseconds) / 1e9
    return waits


def _growth(before: dict[int, float], now: dict[int, float]) -> float:
    return sum(max(0.0, value - before.get(key, value)) for key, value in now.items())
