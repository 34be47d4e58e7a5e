"""Watches a language-model engine's own /metrics while a load is on it."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from statistics import fmean
from typing import NoReturn, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.agent.servers.telemetry import Window
from tritune.common import engines, tasks
from tritune.common.metrics import CACHE_HITS, DRAFTS_ACCEPTED, KV_CACHE_USE, PREEMPTIONS, RUNNING, WAITING

Result = TypeVar("Result")
Scrape = dict[str, float]  # By the quantities in common/engines.py.

_INTERVAL_S = 1.0  # A scrape takes some milliseconds from the process that streams the tokens.
_PATIENCE_S = 5.0
_SHARES = (engines.KV_USE, engines.ACCEPTED_SHARE)  # Of several workers the largest counts. All else adds up.


class EngineMetrics:
    def __init__(self, launcher: OpenAiLauncher) -> None:
        self._launcher = launcher
        self._scrapes: list[tuple[float, Scrape]] = []
        self._is_offered = bool(launcher.server.traits.metrics)

    async def during(self, work: Awaitable[Result]) -> Result:
        """Scrapes while `work` runs, and once after it. A server without known metrics is asked only once."""
        self._scrapes = []

        async def repeat() -> NoReturn:
            while True:
                await self._scrape()
                await asyncio.sleep(_INTERVAL_S)

        result = await tasks.race(work, repeat())
        await self._scrape()
        return result

    def figures(self, windows: Sequence[Window], requests_per_s: float) -> dict[str, float]:
        return figures_of(self._scrapes, windows, requests_per_s)

    async def _scrape(self) -> None:
        if not self._is_offered:
            return
        began = time.monotonic()
        try:
            text = await tasks.wait_for(self._launcher.metrics_page(), _PATIENCE_S)
        except asyncio.TimeoutError:  # llama.cpp answers only between two batches.
            return
        if found := parse(text, self._launcher.server.traits.metrics):
            self._scrapes.append(((began + time.monotonic()) / 2, found))
        self._is_offered = bool(self._scrapes)


def parse(text: str, names: Mapping[str, str]) -> Scrape:
    """Returns the quantities in a scrape. `names` has the quantity that each of the engine's metrics gives."""
    lines = [line for line in text.split("\n") if line.startswith(tuple(names))]  # Far quicker than parsing all.
    values = defaultdict(list)
    try:
        for sample in (one for family in text_string_to_metric_families("\n".join(lines)) for one in family.samples):
            if sample.name in names and 0 <= sample.value < math.inf:
                values[names[sample.name]].append(sample.value)
    except ValueError:
        return {}
    return {quantity: max(own) if quantity in _SHARES else sum(own) for quantity, own in values.items()}


def figures_of(scrapes: Sequence[tuple[float, Scrape]], windows: Sequence[Window], requests_per_s: float) -> Scrape:
    """Returns the metrics of the time within the windows."""
    if not scrapes:
        return {}
    inside = [one for moment, one in scrapes if any(start <= moment <= end for start, end in windows)]
    found = {}
    for tag, quantity, summed_up in (
        (KV_CACHE_USE, engines.KV_USE, max),
        (WAITING, engines.WAITING, fmean),
        (RUNNING, engines.RUNNING, fmean),
        (DRAFTS_ACCEPTED, engines.ACCEPTED_SHARE, fmean),
    ):
        if values := [one[quantity] for one in inside if quantity in one]:
            found[tag] = summed_up(values)
    if not found.get(DRAFTS_ACCEPTED):  # Such a gauge is there, at 0, without any speculation.
        found.pop(DRAFTS_ACCEPTED, None)
    began, first = next((one for one in reversed(scrapes) if one[0] <= min(windows)[0]), scrapes[0])
    ended, last = next((one for one in scrapes if one[0] >= max(windows)[1]), scrapes[-1])
    gained = {name: count - first.get(name, 0.0) for name, count in last.items() if count >= first.get(name, 0.0)}
    if engines.PREEMPTED in gained and ended > began:
        found[PREEMPTIONS] = gained[engines.PREEMPTED] / (ended - began) / requests_per_s
    for tag, part, whole in (
        (DRAFTS_ACCEPTED, engines.ACCEPTED, engines.DRAFTED),
        (CACHE_HITS, engines.CACHE_HITS, engines.CACHE_QUERIES),
    ):
        if gained.get(whole) and part in gained:
            found[tag] = gained[part] / gained[whole]
    return found
