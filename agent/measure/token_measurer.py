"""Measures one load on a server with OpenAI's API: how long to run, and what the runs add up to."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from tritune.agent.load import open_runs, pacing, runs, schedule
from tritune.agent.load.open_runs import Replayed
from tritune.agent.load.perf_analyzer import Pass
from tritune.agent.load.runs import Run
from tritune.agent.load.token_driver import Exchange, TokenDriver
from tritune.agent.measure.measurer import Measured
from tritune.agent.measure.open_loop import TRIES_TO_KEEP_TIME
from tritune.common.client_limit import FLAT_OUT, sign_of_limit
from tritune.common.metrics import OUTPUT_TOKENS, THROUGHPUT, TOKEN_THROUGHPUT
from tritune.common.outcome import LoadResult
from tritune.common.trial import Arrivals, Load, Purpose, Trial

_READING, _REPEAT = (1.0, 3), (2.5, 3)  # The least seconds and requests that count.
_FEWEST_VARIED = 24  # Requests, where their lengths vary.
_TIMES_IN_A_REPEAT = 2
_LATENCIES_TO_SETTLE, _LATENCIES_IN_A_SPAN = 1.5, 4  # Of an open loop.
_LONES_UNDER_LOAD = 2  # A first guess.
_LONES_TO_GIVE_UP, _SHORTEST_PATIENCE_S = 10, 4.0
_EACH_BY_ITSELF = pacing.Capacity(instances=1, batch_limit=1, in_sequence=False)


class TokenMeasurer:
    def __init__(self, driver: TokenDriver, trial: Trial, load: Load, gpu_lag_s: Callable[[], float]) -> None:
        assert load.prompts is not None
        self._driver, self._trial, self._load, self._gpu_lag_s = driver, trial, load, gpu_lag_s
        self._lengths_vary = bool(load.prompts.input_stddev or load.prompts.output_stddev or load.prompts.file)

    async def measure(self, lone_s: float) -> Measured:
        """Measures the load, and again while the load generator is the limit and another try may do better.

        `lone_s` is the time of a usual request on the idle server, which only an open loop needs.
        """
        tries = 0
        while True:
            measured = await (self._open_loop(lone_s) if self._load.arrivals else self._closed_loop())
            if not sign_of_limit(measured.result):
                return measured
            tries += 1
            is_hopeless = tries >= TRIES_TO_KEEP_TIME or measured.result.worker_busy > FLAT_OUT
            if not self._driver.crew.grow() and is_hopeless:
                return measured  # The audit rejects it.

    async def _closed_loop(self) -> Measured:
        trial, clients = self._trial, self._load.concurrency
        seconds, fewest = _REPEAT if trial.purpose is Purpose.REPEAT else _READING
        fewest = max(fewest, _FEWEST_VARIED * (self._lengths_vary and trial.purpose is not Purpose.CONTROL), clients)
        fewest *= _TIMES_IN_A_REPEAT if trial.purpose is Purpose.REPEAT else 1
        exchange = await self._driver.closed_loop(clients, max(seconds, trial.hold_s, self._gpu_lag_s()), fewest)
        timeline = exchange.timeline
        passes = [Pass(moment) for moment in np.linspace(timeline.began, timeline.ended, 4).tolist()]
        run = _with_facts(Run(runs.windows_of(passes, timeline, self._load, True), {}, "", timeline), exchange)
        result = runs.pool([run], self._load, _EACH_BY_ITSELF, as_reported=False)
        # Requests end in waves, so their count would depend on where the span ends. Little's law does not.
        rate = clients * timeline.requests / exchange.client_s
        rates = {THROUGHPUT: rate, TOKEN_THROUGHPUT: rate * result.metrics[OUTPUT_TOKENS]}
        return Measured(self._finished(structs.replace(result, metrics=result.metrics | rates), [exchange]), [run])

    async def _open_loop(self, lone_s: float) -> Measured:
        taken, exchanges, latency_s = list[tuple[Replayed, Run]](), [], _LONES_UNDER_LOAD * lone_s
        while (left_s := self._trial.hold_s - sum(run.seconds for _, run in taken)) > 0 or not taken:
            replayed, exchange = await self._replay(len(taken), lone_s, latency_s, left_s)
            is_overloaded, seen_s = replayed.served_share < 1, float(replayed.counted.latencies_ms.mean()) / 1000
            if seen_s > _LATENCIES_TO_SETTLE * latency_s and not (taken or is_overloaded):
                latency_s = seen_s  # Its first requests met an emptier server than later ones would.
                continue
            taken.append((replayed, _with_facts(open_runs.as_run(replayed, self._load, ({}, {}), ()), exchange)))
            exchanges.append(exchange)
            if is_overloaded or replayed.fell_behind:
                break
        result = open_runs.pool(taken, self._load, _EACH_BY_ITSELF)
        return Measured(self._finished(result, exchanges), [run for _, run in taken])

    async def _replay(self, number: int, lone_s: float, latency_s: float, hold_s: float) -> tuple[Replayed, Exchange]:
        arrivals = self._load.arrivals
        assert arrivals is not None
        planned = await asyncio.to_thread(self._schedule, arrivals, number, lone_s, latency_s, hold_s)
        patience_s = max(_SHORTEST_PATIENCE_S, _LONES_TO_GIVE_UP * lone_s * (1 + self._lengths_vary), 2 * latency_s)
        return await self._driver.open_loop(planned, latency_s, patience_s)

    def _schedule(
        self, arrivals: Arrivals, number: int, lone_s: float, latency_s: float, hold_s: float
    ) -> schedule.Schedule:
        lead_in_s = max(pacing.lead_in_for(0.0), _LATENCIES_TO_SETTLE * latency_s)
        seconds = max(_LATENCIES_IN_A_SPAN * latency_s, self._gpu_lag_s(), hold_s)
        if arrivals.times_s:
            return schedule.from_log(arrivals, seconds, lead_in_s)
        _, usual_s = pacing.open_loop_span(
            arrivals.rate, lone_s / _LATENCIES_IN_A_SPAN, self._trial.purpose is Purpose.REPEAT
        )
        return schedule.at_rate(arrivals, max(seconds, usual_s), lead_in_s, (self._trial.draw, number))

    def _finished(self, result: LoadResult, exchanges: Sequence[Exchange]) -> LoadResult:
        """An engine's latency moves in whole answers as requests wait for a slot, so no stalls are read from it."""
        weights = [one.timeline.requests for one in exchanges]

        def mean(name: str) -> float:
            return float(np.average([getattr(one, name) for one in exchanges], weights=weights))

        return structs.replace(
            self._driver.with_errors(result),
            stalls=0,
            asked_tokens=mean("asked_tokens"),
            prompt_words=mean("prompt_words"),
            request_delay_ms=mean("delay_ms"),
            first_token_delay_ms=mean("first_token_delay_ms"),
            guessed_tokens=any(one.is_guessed for one in exchanges),
        )


def _with_facts(run: Run, exchange: Exchange) -> Run:
    return replace(run, own_client_busy=exchange.busy, rows=exchange.rows)
