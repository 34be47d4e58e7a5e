"""One load on a language-model server, whose long answers call for other spans than batches do."""

import asyncio
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tritune.agent.load import pacing
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.prompt_source import PromptSource
from tritune.agent.load.sessions import Sessions, Visit
from tritune.agent.load.work import Work
from tritune.agent.servers.openai_request import Api
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.common.load_shape import LoadShape
from tritune.common.trial import Prompts, Purpose

_READING_S, _REPEAT_S = 1.0, 2.5
_FEWEST, _FEWEST_VARIED = 3, 24  # Requests that count, and those where their lengths vary.
_SAME_LENGTH = 1.2  # Lengths within this factor are alike.
_FEWEST_SESSIONS = 8  # That a reading must meet.
_TIMES_IN_A_REPEAT = 2
_LATENCIES_TO_SETTLE, _LATENCIES_IN_A_SPAN = 1.5, 4  # Of an open loop.
_PRIMED_AT_ONCE = 4
_LONES_UNDER_LOAD = 2  # A first guess.
_LONES_TO_GIVE_UP, _SHORTEST_PATIENCE_S = 10, 4.0


@dataclass(frozen=True, kw_only=True)
class EngineWork(Work):
    launcher: OpenAiLauncher
    api: Api
    source: PromptSource
    capacity: Capacity = Capacity(instances=1, batch_limit=1, in_sequence=False)  # An engine tells of no batches.
    first_s: float = 0.0
    gets_warm_up: bool = False  # An engine warms itself up as it starts.
    takes_runs_as_they_come: bool = True  # A run goes on until it has enough requests, and those end in waves.

    @property
    def prompts(self) -> Prompts:
        return self.source.prompts

    async def prime(self, visits: Iterable[Visit]) -> None:
        """Puts those requests' prompts into the server's cache. One that fails only stays out of it."""
        waiting = iter(visits)

        async def send_some() -> None:
            for visit in waiting:
                request = dataclasses.replace(self.source.request(*visit), output_length=1)
                await self.launcher.client.generate(self.api, request)

        await asyncio.gather(*(send_some() for _ in range(_PRIMED_AT_ONCE)))

    @cached_property
    def lengths_vary(self) -> bool:
        """Returns whether requests differ in what they cost: in their lengths, or in what a cache saves of them."""
        source, rows = self.source, self.source.file.rows
        sizes = (source.output_length, lambda number: source.likely_size(number) - rows[number].shared_tokens)
        each = (list(map(size, range(len(rows)))) for size in sizes if rows)
        has_spread = bool(self.prompts.input_stddev or self.prompts.output_stddev)
        return has_spread or any(max(own) > _SAME_LENGTH * min(own) for own in each)

    @cached_property
    def sessions(self) -> Sessions:
        return Sessions(self.source.file, self.trial.draw)

    @property
    def runs_in_a_reading(self) -> int:
        """A few clients in long sessions would meet only those few. Each further run joins others."""
        clients, size = max(1, self.load.concurrency), self.sessions.usual_size
        meets_enough = clients + _FEWEST_VARIED / size >= _FEWEST_SESSIONS
        return 1 if meets_enough or self.purpose is Purpose.CONTROL else math.ceil(_FEWEST_SESSIONS / clients)

    @property
    def fewest_requests(self) -> int:
        """Returns how many requests of a closed loop's run must count."""
        is_varied = self.lengths_vary and self.purpose is not Purpose.CONTROL
        fewest = max(_FEWEST_VARIED if is_varied else _FEWEST, self.load.concurrency)
        return _TIMES_IN_A_REPEAT * fewest if self.purpose is Purpose.REPEAT else fewest

    def patience_s(self, latency_s: float) -> float:
        """Returns how long an open loop waits for answers after its last request was due."""
        longest_lone_s = 2 * self.lone_s if self.lengths_vary else self.lone_s
        return max(_SHORTEST_PATIENCE_S, _LONES_TO_GIVE_UP * longest_lone_s, 2 * latency_s)

    def guess_latency_s(self) -> float:
        return _LONES_UNDER_LOAD * self.lone_s

    def closed_span_s(self, latency_s: float) -> float:
        return max(_REPEAT_S if self.purpose is Purpose.REPEAT else _READING_S, self.gpu_lag_s())

    def closed_hold_span_s(self, left_s: float, latency_s: float) -> float:
        return left_s

    def open_span_s(self, latency_s: float) -> tuple[float, float]:
        lead_in_s = max(pacing.lead_in_for(0.0), _LATENCIES_TO_SETTLE * latency_s)
        span_s = max(_LATENCIES_IN_A_SPAN * latency_s, self.gpu_lag_s())
        if self.shape is LoadShape.LOG:
            return lead_in_s, span_s
        is_repeat = self.purpose is Purpose.REPEAT
        _, usual_s = pacing.open_loop_span(self.arrivals.rate, self.lone_s / _LATENCIES_IN_A_SPAN, is_repeat)
        return lead_in_s, max(span_s, usual_s)

    def open_hold_span_s(self, left_s: float, most_requests: float) -> float:
        return left_s

    def needs_longer_lead_in(self, expected_s: float, seen_s: float) -> bool:
        return seen_s > _LATENCIES_TO_SETTLE * expected_s
