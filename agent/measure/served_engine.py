"""A language-model server that is ready, and the points that are measured on it."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tritune.agent.failures import failed, within
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.nvml import Nvml
from tritune.agent.load import input_files
from tritune.agent.load.driver import Driver
from tritune.agent.load.engine_work import EngineWork
from tritune.agent.load.generators import generators_for
from tritune.agent.load.prompt_source import PromptSource, new_marker, read_file
from tritune.agent.load.sessions import Visit
from tritune.agent.load.traits import ModelTraits
from tritune.agent.measure.closed import ClosedLoop
from tritune.agent.measure.engine_answers import AnswerCollector
from tritune.agent.measure.evaluation import evaluate
from tritune.agent.measure.falling_behind import TRIES_TO_KEEP_TIME
from tritune.agent.measure.open import OpenLoop
from tritune.agent.measure.reading import Reading
from tritune.agent.measure.served import Emit, Served, SlotCache, in_time
from tritune.agent.servers import openai_fit
from tritune.agent.servers.engine_metrics import EngineMetrics
from tritune.agent.servers.openai_client import Reply
from tritune.agent.servers.openai_request import Api, Request
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.common import outcome
from tritune.common.metrics import P99, THROUGHPUT
from tritune.common.outcome import LongestPrompt, Outcome, Phase
from tritune.common.prompts import PromptFile
from tritune.common.row_order import row_order
from tritune.common.trial import Load, Prompts, Trial

_SMALL = Prompts(input_length=16, output_length=6)  # By which the host's speed is watched.
_TRIES = 3  # A server that fails now and then has not stopped working.
_PAUSE_S = 0.5  # Before another try. A server that sheds load takes requests again after a while.
_ROWS_IN_SIGHT = 1000  # Of made-up prompts whose lengths vary.
_AS_QUICK_AS_EVER, _STILL_BUSY = 1.1, 1.5
_LONGEST_DRAIN_S, _LATENCIES_TO_DRAIN = 60.0, 1.5
_LONES_FOR_A_FILE = 3


@dataclass
class _Requests:
    """Holds one kind of requests, and what this server makes of them."""

    source: PromptSource
    api: Api
    deviations: tuple[str, ...]
    longest: LongestPrompt | None = None
    lone_s: float = 0.0


class ServedEngine(Served):
    outlives_errors = True

    def __init__(
        self, launcher: OpenAiLauncher, api: Api, nvml: Nvml, neighbours: Neighbours, cache: SlotCache
    ) -> None:
        super().__init__(launcher, nvml, neighbours, cache)
        self._launcher, self._api, self._metrics = launcher, api, EngineMetrics(launcher)
        self._small = PromptSource(_SMALL, PromptFile(), endpoint=api.endpoint)
        self._small_s = math.inf  # The quickest small request.
        self._requests: dict[Prompts, _Requests] = {}

    @property
    def has_worked(self) -> bool:
        return True  # It answered when it was connected to.

    async def measure(self, trial: Trial, emit: Emit) -> Outcome:
        load, requests = _only_load(trial), await self._requests_of(trial)
        if math.isinf(self._small_s):
            emit(Phase("warming up"))
            self._small_s = min([await self._time_small(trial) for _ in range(2)])
        is_first = requests.longest is None
        requests.longest = requests.longest or await self._longest_prompt(trial, requests)
        telemetry = self._telemetry(emit)
        work = EngineWork(
            trial=trial,
            load=load,
            traits=ModelTraits(),
            lone_s=await self._lone(trial, requests) if load.arrivals else self._small_s,
            gpu_lag_s=telemetry.least_load_s,
            file_rows=len(requests.source.file.rows),
            launcher=self._launcher,
            api=requests.api,
            source=requests.source,
        )
        driver = Driver(work, generators_for(work))

        async def measuring() -> list[Reading]:
            await work.prime(Visit(number, new_marker()) for number in work.source.file.warm_rows if is_first)
            if work.shape.is_open_loop:
                (reading,) = await self._metrics.during(OpenLoop([driver], emit).measure())
            else:
                reading = await self._metrics.during(ClosedLoop(driver, emit).measure(fresh=False))
            result, windows = reading.result, [run.trend.under_full_load for run in reading.runs]
            metrics = self._metrics.figures(windows, result.metrics[THROUGHPUT]) | result.metrics
            result = replace(result, metrics=metrics, longest_prompt=requests.longest, deviations=requests.deviations)
            return [Reading(result, reading.runs)]

        thinking_s = work.prompts.think_s * (2 + work.fewest_requests / max(1, load.concurrency))
        result = await self._watched(trial, telemetry, in_time(trial, measuring(), 2 * TRIES_TO_KEEP_TIME, thinking_s))
        await self._launcher.check_prompts_were_whole()
        assert result.conditions is not None
        return replace(result, conditions=replace(result.conditions, lone_ms=await self._once_idle(trial, result)))

    async def collect_outputs(self, trial: Trial, emit: Emit) -> Outcome:
        if trial.evaluation:
            emit(Phase("evaluating"))
            return Outcome(quality=await evaluate(self._launcher, self._api, trial))
        (wanted,), requests = trial.outputs, await self._requests_of(trial)
        emit(Phase("checking outputs"))

        async def send(request: Request, body: dict[str, Any]) -> Reply:
            return await self._send_in_time(trial, requests.api, request, body)

        collector = await asyncio.to_thread(AnswerCollector, requests.source, requests.api, send)
        return Outcome(answers=(await collector.collect(wanted),))

    async def has_stopped_working(self) -> bool:
        return bool((await self._send(self._api, self._small.request(0, new_marker()))).error)

    async def _requests_of(self, trial: Trial) -> _Requests:
        prompts = _only_load(trial).prompts
        assert prompts is not None
        if prompts not in self._requests:
            if prompts.file:
                input_files.check_file_name(prompts.file)
            file = await asyncio.to_thread(read_file, prompts, self._launcher.slot.inputs)
            fitting = openai_fit.fitted(self._launcher, self._api, file)
            api, deviations = await within(
                trial.settings.perf_timeout_s, fitting, "One request", "perf_analyzer_timeout"
            )
            source = PromptSource(prompts, file, 0, api.endpoint, api.answer_scale)
            self._requests[prompts] = _Requests(source, api, deviations)
        return self._requests[prompts]

    async def _longest_prompt(self, trial: Trial, requests: _Requests) -> LongestPrompt:
        """Sends the longest prompt to each server, so that all configs can be compared on one request."""
        source = requests.source
        numbers = range(len(source.file.rows) or _ROWS_IN_SIGHT)
        request = source.request(await asyncio.to_thread(max, numbers, key=source.likely_size), new_marker())
        reply = await self._send_in_time(trial, requests.api, request)
        if reply.error:  # Once may be chance.
            reply = await self._send_in_time(trial, requests.api, request)
        return LongestPrompt(request.words, reply.generated.input_tokens or 0, is_refused=bool(reply.error))

    async def _lone(self, trial: Trial, requests: _Requests) -> float:
        """Returns the time of a usual request on the idle server."""
        if not requests.lone_s:
            rows = len(requests.source.file.rows)
            numbers = row_order(rows, 0, 0, _LONES_FOR_A_FILE).tolist() if rows else [0]
            each = (requests.source.request(number, new_marker()) for number in numbers)
            requests.lone_s = sum([await self._time(trial, requests.api, one) for one in each]) / len(numbers)
        return requests.lone_s

    async def _once_idle(self, trial: Trial, result: Outcome) -> float:
        """Returns the milliseconds of a small request, once the server has dropped or ended what the run left it."""
        load = result.loads[0]
        latency_s = load.metrics[P99] / 1000
        deadline = time.monotonic() + (_LONGEST_DRAIN_S if load.overloaded else _LATENCIES_TO_DRAIN * latency_s)
        times: list[float] = []
        while len(times) < _TRIES or (min(times) > _STILL_BUSY * self._small_s and time.monotonic() < deadline):
            times.append(await self._time_small(trial))
            if times[-1] <= _AS_QUICK_AS_EVER * self._small_s:
                break
        self._small_s = min(self._small_s, *times)
        return 1000 * min(times)

    async def _time_small(self, trial: Trial) -> float:
        return await self._time(trial, self._api, self._small.request(0, new_marker()))

    async def _time(self, trial: Trial, api: Api, request: Request) -> float:
        reply = await self._send_in_time(trial, api, request)
        if reply.error:
            raise self._launcher.error_of(api, reply)
        return reply.ended - reply.sent

    async def _send_in_time(
        self, trial: Trial, api: Api, request: Request, body: dict[str, Any] | None = None
    ) -> Reply:
        sending = self._send(api, request, body)
        return await within(trial.settings.perf_timeout_s, sending, "One request", "perf_analyzer_timeout")

    async def _send(self, api: Api, request: Request, body: dict[str, Any] | None = None) -> Reply:
        for tries in range(_TRIES):
            await asyncio.sleep(tries * _PAUSE_S)
            reply = await self._launcher.client.generate(api, request, body)
            if not reply.error or 400 <= reply.status < 500:
                break
        return reply


def _only_load(trial: Trial) -> Load:
    load = trial.loads[0]
    if trial.loads[1:] or load.prompts is None or not (load.concurrency or load.arrivals):
        raise failed(outcome.BAD_LOAD, "A language-model server takes one load of prompts, by clients or by arrivals.")
    return load
