"""A language-model server that is ready, and the points that are measured on it."""

import asyncio
import math
import time
from statistics import median

from msgspec.structs import replace

from tritune.agent.failures import failed, within
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.nvml import Nvml
from tritune.agent.load import input_files
from tritune.agent.load.driver import Driver
from tritune.agent.load.engine_work import EngineWork
from tritune.agent.load.generators import generators_for
from tritune.agent.load.prompt_source import PromptSource, Request, read_rows
from tritune.agent.load.traits import ModelTraits
from tritune.agent.measure.check_prompts import QUESTIONS
from tritune.agent.measure.closed import ClosedLoop
from tritune.agent.measure.falling_behind import TRIES_TO_KEEP_TIME
from tritune.agent.measure.open import OpenLoop
from tritune.agent.measure.reading import Reading
from tritune.agent.measure.served import Emit, Served, SlotCache, in_time
from tritune.agent.measure.triton.outputs import generated_text
from tritune.agent.servers.openai_client import Api, Reply
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.common import outcome
from tritune.common.answers import Answer, Answers, OutputRequest
from tritune.common.digest import digest
from tritune.common.language import PromptRow
from tritune.common.metrics import P99
from tritune.common.outcome import LongestPrompt, Outcome, Phase
from tritune.common.row_order import row_order
from tritune.common.trial import Load, Prompts, Trial

_SMALL = PromptSource(Prompts(input_length=16, output_length=6), ())  # By which the host's speed is watched.
_TRIES = 3  # A server that fails now and then has not stopped working.
_PAUSE_S = 0.5  # Before another try. A server that sheds load takes requests again after a while.
_ROWS_IN_SIGHT = 1000  # Of made-up prompts whose lengths vary.
_AS_QUICK_AS_EVER, _STILL_BUSY = 1.1, 1.5
_LONGEST_DRAIN_S, _LATENCIES_TO_DRAIN = 60.0, 1.5
_CHECKED_TOKENS = 12
_SENT_AGAIN = 4
_LONES_FOR_A_FILE = 3


class ServedEngine(Served):
    outlives_errors = True

    def __init__(
        self, launcher: OpenAiLauncher, api: Api, nvml: Nvml, neighbours: Neighbours, cache: SlotCache
    ) -> None:
        super().__init__(launcher, nvml, neighbours, cache)
        self._launcher, self._api = launcher, api
        self._small_s = math.inf  # The quickest small request.
        self._lone_s: dict[str, float] = {}  # By the kind of prompts.
        self._longest: dict[str, LongestPrompt] = {}  # Likewise.
        self._rows: dict[str, list[PromptRow]] = {}

    @property
    def has_worked(self) -> bool:
        return True  # It answered when it was connected to.

    async def measure(self, trial: Trial, emit: Emit) -> Outcome:
        load, prompts = _only_load(trial)
        rows = await self._rows_of(prompts)
        if math.isinf(self._small_s):
            emit(Phase("warming up"))
            for _ in range(2):
                self._small_s = min(self._small_s, await self._time(trial, _SMALL.request(0)))
        longest = await self._longest_prompt(trial, prompts)
        lone_s = await self._lone(trial, prompts) if load.arrivals else self._small_s
        telemetry = self._telemetry(emit)
        work = EngineWork(
            trial=trial,
            load=load,
            traits=ModelTraits(),
            lone_s=lone_s,
            gpu_lag_s=telemetry.least_load_s,
            file_rows=len(rows),
            launcher=self._launcher,
            api=self._api,
            prompts=prompts,
        )
        driver = Driver(work, generators_for(work))

        async def measuring() -> list[Reading]:
            if work.shape.is_open_loop:
                (reading,) = await OpenLoop([driver], emit).measure()
            else:
                reading = await ClosedLoop(driver, emit).measure(fresh=False)
            return [Reading(replace(reading.result, longest_prompt=longest), reading.runs)]

        result = await self._watched(trial, telemetry, in_time(trial, measuring(), 2 * TRIES_TO_KEEP_TIME))
        await self._launcher.check_prompts_were_whole()
        assert result.conditions is not None
        return replace(result, conditions=replace(result.conditions, lone_ms=await self._once_idle(trial, result)))

    async def collect_outputs(self, trial: Trial, emit: Emit) -> Outcome:
        (wanted,), (_, prompts) = trial.outputs, _only_load(trial)
        emit(Phase("checking outputs"))
        texts = list(dict.fromkeys(row.text for row in await self._rows_of(prompts) if row.text))
        own = [texts[number] for number in row_order(len(texts), 0, 0, len(QUESTIONS))[: len(texts)]] if texts else []
        checking = self._answers(wanted, [*own, *QUESTIONS][: len(QUESTIONS)])
        answers = await within(trial.settings.perf_timeout_s, checking, "The output check", "perf_analyzer_timeout")
        return Outcome(answers=(answers,))

    async def has_stopped_working(self) -> bool:
        return bool((await self._send(_SMALL.request(0))).error)

    async def _answers(self, wanted: OutputRequest, texts: list[str]) -> Answers:
        """Every request is sent however long that takes, as only the share of texts that differ tells anything."""
        seconds = []

        async def answer(number: int) -> Answer:
            reply = await self._send(Request(texts[number], _CHECKED_TOKENS), is_greedy=True)
            seconds.append(reply.ended - reply.sent)
            tensors = () if reply.error else (generated_text(reply.generated.text.encode()),)
            return Answer(number, tensors, reply.error)

        numbers = [number for number in wanted.alone if number < len(texts)]
        alone = [await answer(number) for number in numbers]
        again = [await answer(number) for number in numbers[: _SENT_AGAIN * bool(wanted.again_s)]]
        seconds_each = median(seconds or [0.0])
        together = await asyncio.gather(*(answer(number % len(texts)) for number in wanted.together))
        return Answers(
            wanted.model, tuple(alone), tuple(again), tuple(together), len(texts), seconds_each, len(together)
        )

    async def _rows_of(self, prompts: Prompts) -> list[PromptRow]:
        inputs = self._launcher.slot.inputs
        if prompts.file not in self._rows:
            if prompts.file:
                input_files.check_file_name(prompts.file)
            self._rows[prompts.file] = await asyncio.to_thread(read_rows, prompts, inputs)
        return self._rows[prompts.file]

    async def _longest_prompt(self, trial: Trial, prompts: Prompts) -> LongestPrompt:
        """Sends the longest prompt to each server, so that all configs can be compared on one request."""
        if (kind := digest(prompts)) not in self._longest:
            rows = await self._rows_of(prompts)
            source, numbers = PromptSource(prompts, rows), range(len(rows) or _ROWS_IN_SIGHT)
            request = source.request(await asyncio.to_thread(max, numbers, key=source.likely_size))
            reply = await self._send_in_time(trial, request)
            if reply.error:  # Once may be chance.
                reply = await self._send_in_time(trial, request)
            tokens = reply.generated.input_tokens or 0
            self._longest[kind] = LongestPrompt(len(request.text.split()), tokens, is_refused=bool(reply.error))
        return self._longest[kind]

    async def _lone(self, trial: Trial, prompts: Prompts) -> float:
        """Returns the time of a usual request on the idle server."""
        if (kind := digest(prompts)) not in self._lone_s:
            rows = await self._rows_of(prompts)
            numbers = row_order(len(rows), 0, 0, _LONES_FOR_A_FILE).tolist() if rows else [0]
            times = [await self._time(trial, PromptSource(prompts, rows).request(number)) for number in numbers]
            self._lone_s[kind] = sum(times) / len(times)
        return self._lone_s[kind]

    async def _once_idle(self, trial: Trial, result: Outcome) -> float:
        """Returns the milliseconds of a small request, once the server has dropped or ended what the run left it."""
        load = result.loads[0]
        latency_s = load.metrics[P99] / 1000
        deadline = time.monotonic() + (_LONGEST_DRAIN_S if load.overloaded else _LATENCIES_TO_DRAIN * latency_s)
        times: list[float] = []
        while len(times) < _TRIES or (min(times) > _STILL_BUSY * self._small_s and time.monotonic() < deadline):
            times.append(await self._time(trial, _SMALL.request(0)))
            if times[-1] <= _AS_QUICK_AS_EVER * self._small_s:
                break
        self._small_s = min(self._small_s, *times)
        return 1000 * min(times)

    async def _time(self, trial: Trial, request: Request) -> float:
        reply = await self._send_in_time(trial, request)
        if reply.error:
            raise self._launcher.error_of(self._api, reply)
        return reply.ended - reply.sent

    async def _send_in_time(self, trial: Trial, request: Request) -> Reply:
        return await within(trial.settings.perf_timeout_s, self._send(request), "One request", "perf_analyzer_timeout")

    async def _send(self, request: Request, is_greedy: bool = False) -> Reply:
        for tries in range(_TRIES):
            await asyncio.sleep(tries * _PAUSE_S)
            reply = await self._launcher.client.generate(self._api, *request, is_greedy)
            if not reply.error or 400 <= reply.status < 500:
                break
        return reply


def _only_load(trial: Trial) -> tuple[Load, Prompts]:
    load = trial.loads[0]
    if trial.loads[1:] or load.prompts is None or not (load.concurrency or load.arrivals):
        raise failed(outcome.BAD_LOAD, "A language-model server takes one load of prompts, by clients or by arrivals.")
    return load, load.prompts
