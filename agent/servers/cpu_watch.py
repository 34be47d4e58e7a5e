"""Who had the slot's cores, and who waited for one. The kernel counts each thread's time in its run queue."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from tritune.agent.host import process
from tritune.agent.host.slot import Slot

_MOST_CLIENT_THREADS = 12  # perf_analyzer has a thread for each client. This many stand for all.
_WORTH_A_LOOK = 0.15  # Cores that other programs use. Below that, the server's threads are not worth their reading.

Threads = dict[int, tuple[float, float]]  # The seconds that each has run, and has waited for a core.


@dataclass(frozen=True)
class Interval:
    """Records what happened between two samples."""

    began: float
    ended: float
    other_cores: float  # Used by other programs.
    starved: float  # The share of the time for which they kept the server's working threads waiting.
    clients_waiting: float  # The number of the load generator's threads that were waiting for a core.
    stolen: float  # The share of the working cores' time, or of one core's, that a hypervisor kept back.


@dataclass(frozen=True)
class _Totals:
    moment: float
    busy: float
    stolen: float
    own: dict[int, float]  # By process.
    server: Threads
    clients: Threads


class CpuWatch:
    def __init__(self, slot: Slot, server: Callable[[], Sequence[psutil.Process]]) -> None:
        self._site, self._server = slot, server
        self._cores = slot.usable_cores
        self._clients: dict[int, list[psutil.Process]] = {}  # By guard. Finding them reads the whole process table.
        self._last: _Totals | None = None
        self._has_company = True

    def sample(self) -> Interval | None:
        """Returns the interval since the last sample, or None for the first.

        It also returns None if a process of ours came or went, as its work would count as another program's.
        """
        before, now = self._last, self._read()
        self._last = now
        if before is None or before.own.keys() != now.own.keys():
            return None
        seconds, busy = now.moment - before.moment, now.busy - before.busy
        others = max(0.0, busy - sum(now.own.values()) + sum(before.own.values()))
        self._has_company = others / seconds >= _WORTH_A_LOOK
        server = _changes(before.server, now.server)
        # A thread counts by the work that it does: the many that only pass a request on decide little.
        waiting = sum(ran * waited for ran, waited in server) / (sum(ran for ran, _ in server) or 1.0) / seconds
        # The server's own threads also wait for each other, which is no fault of the host.
        starved = min(waiting, others / busy if busy else 0.0)
        clients_waiting = sum(waited for _, waited in _changes(before.clients, now.clients)) / seconds
        stolen_s = max(0.0, now.stolen - before.stolen)
        stolen = stolen_s / max(seconds, busy + stolen_s)
        return Interval(before.moment, now.moment, others / seconds, starved, clients_waiting, stolen)

    def _read(self) -> _Totals:
        self._clients = {pid: self._clients.get(pid) or process.descendants(pid) for pid in list(self._site.clients)}
        server, clients = self._server(), [one for family in self._clients.values() for one in family]
        own = {}
        for one in (psutil.Process(), *server, *clients):
            with contextlib.suppress(psutil.Error):
                own[one.pid] = sum(one.cpu_times()[:2])
        times = [one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        # Stolen time is kept apart, as some virtual machines lose a little whenever an idle core wakes.
        busy = sum(one.user + one.nice + one.system for one in times)
        threads = _threads(server if self._has_company else (), math.inf), _threads(clients, _MOST_CLIENT_THREADS)
        return _Totals(time.monotonic(), busy, sum(one.steal for one in times), own, *threads)


def _threads(processes: Sequence[psutil.Process], most: float) -> Threads:
    """Returns the seconds that each thread has run and waited.

    If a process has more than `most` threads, only some are read, and those count for their neighbours too.
    """
    found = {}
    for one in processes:
        with contextlib.suppress(OSError, ValueError):
            threads = os.listdir(f"/proc/{one.pid}/task")
            step = max(1, math.ceil(len(threads) / most))
            for thread in threads[::step]:
                with open(f"/proc/{one.pid}/task/{thread}/schedstat", "rb", buffering=0) as file:
                    ran_ns, waited_ns, _ = file.read(100).split()
                found[int(thread)] = (step * int(ran_ns) / 1e9, step * int(waited_ns) / 1e9)
    return found


def _changes(before: Threads, now: Threads) -> list[tuple[float, float]]:
    both = now.keys() & before.keys()
    return [(max(0.0, now[one][0] - before[one][0]), max(0.0, now[one][1] - before[one][1])) for one in both]
