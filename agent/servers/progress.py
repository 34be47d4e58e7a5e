"""Waits for a server to load its model, for as long as it gets on. A download or a compilation may take hours."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import psutil

from tritune.agent.failures import failed
from tritune.agent.servers.base import Launcher
from tritune.common import outcome, tasks

Result = TypeVar("Result")

_LOOKS = 10  # In each timeout.
_LEAST_BYTES = 16 << 20
_BUSY = 0.5  # Of a core. Answering our questions about its health takes less.
# A hung server may spin, or say again and again that it waits. So these signs count for only so many timeouts.
_TIMEOUTS_WITHOUT_DATA = 6
_LAST_LINES = 100
_OUR_OWN_REQUEST = re.compile(r"/health|/v1/models")


@dataclass(frozen=True)
class _Signs:
    data_bytes: int  # Held in memory, read from a disk or written to one.
    cpu_s: float
    log: list[str]


async def while_it_advances(seconds: float, loading: Awaitable[Result], launcher: Launcher) -> Result:
    """Awaits `loading`, and gives up once the server has shown no progress for that many seconds."""
    return await tasks.race(loading, _until_it_stalls(seconds, launcher))


async def _until_it_stalls(seconds: float, launcher: Launcher) -> NoReturn:
    before, step_s = await _read(launcher), seconds / _LOOKS
    data_bytes = before.data_bytes
    last_data = last_sign = time.monotonic()
    while True:
        await asyncio.sleep(step_s)
        signs, now = await _read(launcher), time.monotonic()
        if signs.data_bytes >= data_bytes + _LEAST_BYTES:
            data_bytes, last_data, last_sign = signs.data_bytes, now, now
        elif signs.log != before.log or signs.cpu_s - before.cpu_s > _BUSY * step_s:
            last_sign = now
        before = signs
        hint = "If it is slow rather than hung, raise model_load_timeout."
        if now - last_sign >= seconds:
            message = f"Loading did not end within {seconds:g} s of the server's last sign of progress."
            raise failed(outcome.TIMEOUT, message, hint, outcome.Cause.SLOW_START)
        if now - last_data >= _TIMEOUTS_WITHOUT_DATA * seconds:
            message = f"Loading did not end: for {now - last_data:.0f} s the server ran, but loaded nothing."
            raise failed(outcome.TIMEOUT, message, hint, outcome.Cause.SLOW_START)


async def _read(launcher: Launcher) -> _Signs:
    data_bytes, cpu_s = 0, 0.0
    for one in launcher.find_processes():
        with contextlib.suppress(psutil.Error):  # A container's user may keep its disk counters from us.
            cpu_s += sum(one.cpu_times()[:4])  # With that of children which have ended, such as compilers.
            data_bytes += one.memory_info().rss
            disk = one.io_counters()
            data_bytes += disk.read_bytes + disk.write_bytes
    lines = [line for line in await launcher.log() if not _OUR_OWN_REQUEST.search(line)]
    return _Signs(data_bytes, cpu_s, lines[-_LAST_LINES:])
