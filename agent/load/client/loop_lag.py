"""Measures how long a worker's event loop keeps its tasks waiting, which is the client's own part in any timing."""

import asyncio
import bisect
import time
from typing import NoReturn

_TICK_S = 0.004
_TIMER_ROUNDING_S = 0.001  # An idle loop wakes this much late.


class LoopLag:
    """A timer that wakes late has waited as long as the data that came in at the same time."""

    def __init__(self) -> None:
        self._woke: list[float] = []
        self._late_s: list[float] = []

    async def watch(self) -> NoReturn:
        while True:
            due = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self._woke.append(time.monotonic())
            self._late_s.append(max(0.0, self._woke[-1] - due - _TIMER_ROUNDING_S))

    def at(self, moment: float) -> float:
        """Returns the seconds that a task which ran at that moment had to wait for its turn."""
        place = min(bisect.bisect_left(self._woke, moment), len(self._woke) - 1)
        return self._late_s[place] if self._woke else 0.0
