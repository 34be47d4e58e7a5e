"""The models that a Triton serves, and the points that are measured on them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from tritune.agent.failures import diagnose, failed, within
from tritune.agent.host.neighbours import Neighbours
from tritune.agent.host.nvml import Nvml
from tritune.agent.load import input_files
from tritune.agent.load.driver import Driver
from tritune.agent.load.errors import RequestFailed
from tritune.agent.load.generators import generators_for
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.perf_analyzer import windows
from tritune.agent.load.triton import prompts, tensors
from tritune.agent.load.triton.input_rows import InputRows
from tritune.agent.load.triton.work import TritonWork, capacity_of, cycle_seconds, needed_flags, without_pacing
from tritune.agent.measure.closed import ClosedLoop
from tritune.agent.measure.open import OpenLoop
from tritune.agent.measure.reading import Reading
from tritune.agent.measure.served import Emit, Served, SlotCache, in_time
from tritune.agent.measure.triton.check_requests import CheckRequests
from tritune.agent.measure.triton.outputs import OutputCollector
from tritune.agent.measure.triton.probe import Probe
from tritune.agent.servers.telemetry import Telemetry
from tritune.agent.servers.triton_client import TritonError
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import language, model_config, outcome, tasks
from tritune.common.digest import digest
from tritune.common.model_config import ModelConfig, batch_limit
from tritune.common.outcome import Log, Outcome, Phase
from tritune.common.trial import Flag, Load, Purpose, Trial, flag_values

Result = TypeVar("Result")
_MOST_BACKGROUND_ERRORS = 4
_LONE_REQUEST_PATIENCE_S = 30.0
_ENDPOINT_LAG_S = 3.6  # A server's metrics endpoint does not say how old its GPU figures are.


@dataclass(frozen=True)
class _Entry:
    """Describes a model that takes requests, with its input data in place."""

    load: Load
    rows: InputRows | None
    probe: Probe


class ServedModels(Served):
    def __init__(
        self,
        launcher: TritonLauncher,
        configs: dict[str, ModelConfig],
        nvml: Nvml,
        neighbours: Neighbours,
        cache: SlotCache,
    ) -> None:
        super().__init__(launcher, nvml, neighbours, cache)
        self._launcher, self.configs = launcher, configs
        self._entries: dict[str, _Entry] = {}
        self._took_full_batch = self._has_had_load = False
        self._has_engine = any(map(language.is_engine, configs.values()))

    @property
    def has_worked(self) -> bool:
        return bool(self._entries)

    def config_texts(self) -> dict[str, str]:
        return {name: model_config.render(config) for name, config in self.configs.items()}

    async def measure(self, trial: Trial, emit: Emit) -> Outcome:
        launcher, fresh = self._launcher, not self._has_had_load
        entries, telemetry = [await self._entry(trial, load, emit) for load in trial.loads], self._telemetry(emit)
        self._has_had_load = True
        await launcher.hand_over()
        pairs = zip(trial.loads, entries, strict=True)
        works = [self._work(trial, load, entry, telemetry, emit) for load, entry in pairs]

        measuring = (self._open_loops if works[0].shape.is_open_loop else self._closed_loops)(trial, works, fresh, emit)
        result = await self._watched(trial, telemetry, measuring)
        loads = tuple(
            replace(load, only_empty=entry.probe.is_answer_empty and not load.file_rows)
            for load, entry in zip(result.loads, entries, strict=True)
        )
        conditions = result.conditions
        if conditions and launcher.client and not self.is_buried:
            lone = [await self._time_lone(trial, *pair, fresh) for pair in zip(entries, works, strict=True)]
            conditions = replace(conditions, lone_ms=1000 * sum(lone))
        if trial.fill_batch and not (self._took_full_batch or self.is_buried):
            self._took_full_batch = all([await self._send_full_batches(trial, entry) for entry in entries])
        return replace(result, loads=loads, conditions=conditions, took_full_batch=self._took_full_batch)

    async def _closed_loops(self, trial: Trial, works: list[TritonWork], fresh: bool, emit: Emit) -> list[Reading]:
        loops = [ClosedLoop(_driver(work), emit) for work in works]
        return [await in_time(trial, _among(one, loops, fresh), holds=2) for one in loops]

    async def _open_loops(self, trial: Trial, works: list[TritonWork], fresh: bool, emit: Emit) -> list[Reading]:
        for work in works:
            await in_time(trial, ClosedLoop(_driver(work.as_closed_loop()), emit).warm_up_for_open_loop(fresh), holds=3)
        readings = await in_time(trial, OpenLoop(list(map(_driver, works)), emit).measure(), holds=3)
        # Someone else's server cannot be started anew. There the next lone request waits for the queue to end.
        self.is_buried = any(one.runs[-1].left_a_queue for one in readings) and not trial.server.is_remote
        return readings

    async def collect_outputs(self, trial: Trial, emit: Emit) -> Outcome:
        client, answers = self._launcher.client, []
        assert client is not None
        for load, wanted in zip(trial.loads, trial.outputs, strict=True):
            entry = await self._entry(trial, load, emit)
            emit(Phase("checking outputs"))
            requests = CheckRequests(
                entry.load, self.configs[load.model], entry.rows, entry.probe.request, wanted.may_vary
            )
            others = {other.model for other in trial.loads} - {load.model}
            batching = [name for name, one in self.configs.items() if batch_limit(one) > 1 and name not in others]
            in_sequence, is_generated = self._capacity(trial, load).in_sequence, self._has_engine
            collector = OutputCollector(client, entry.load, requests, in_sequence, batching, is_generated)
            answers.append(await self._ask(trial, collector.collect(wanted)))
        return Outcome(answers=tuple(answers))

    async def has_stopped_working(self) -> bool:
        if (client := self._launcher.client) is None:
            return False
        for entry in self._entries.values():
            try:
                seconds = max(_LONE_REQUEST_PATIENCE_S, 10 * entry.probe.first_s)
                if not await tasks.wait_for(entry.probe.still_works(client), seconds):
                    return True
            except asyncio.TimeoutError:
                return True
        return False

    async def _entry(self, trial: Trial, load: Load, emit: Emit) -> _Entry:
        if load.model not in self.configs:
            raise failed(outcome.BAD_LOAD, f"The trial puts a load on '{load.model}', but does not serve it.")
        look = digest(load.model, load.flags, load.prompts)
        if look not in self._entries:
            emit(Phase("checking"))
            entry = await tasks.finish(asyncio.to_thread(self._prepare, trial, load, look))
            if client := self._launcher.client:
                first_look = entry.probe.take_first_look(client, self._capacity(trial, load).instances)
                await self._ask(trial, first_look, _hint_for_rejected_input(entry.load))
            else:  # The server has been handed over to perf_analyzer, so an earlier look must do.
                earlier = next(iter(self._entries.values())).probe
                entry.probe.first_s, entry.probe.lone_s = earlier.first_s, earlier.lone_s
            self._entries[look] = entry
        return self._entries[look]

    def _prepare(self, trial: Trial, load: Load, look: str) -> _Entry:
        """Prepares a model's input data and probe. It reads and writes files, which may be large."""
        slot, config = self._launcher.slot, self.configs[load.model]
        in_sequence = self._capacity(trial, load).in_sequence
        located = replace(load, flags=input_files.locate(load.flags, slot.inputs))
        rows: InputRows | None = None
        if load.prompts and not flag_values(load.flags, "input-data"):
            if load.prompts.file:
                input_files.check_file_name(load.prompts.file)
            streams, file = any(map(model_config.is_decoupled, self.configs.values())), f"prompts-{look}.json"
            rows = prompts.rows_for(load, config, streams, slot.inputs, slot.folder / file)
            located = replace(located, flags=(*located.flags, Flag("input-data", str(slot.folder / file))))
        sources = [Path(one) for one in flag_values(located.flags, "input-data") if one not in tensors.MADE_UP]
        if sources and rows is None and not sources[0].is_dir():
            key = digest(trial.inputs, look, in_sequence)
            rows = self._cache.rows[key] = self._cache.rows.get(key) or InputRows(sources, in_sequence)
        probe = Probe(located, config, rows, in_sequence)
        return _Entry(located, rows, probe)

    def _capacity(self, trial: Trial, load: Load) -> Capacity:
        others = {other.model for other in trial.loads} - {load.model}
        configs = [served for name, served in self.configs.items() if name not in others]
        return capacity_of(configs, len(self._launcher.local_gpus))

    def _work(self, trial: Trial, asked: Load, entry: _Entry, telemetry: Telemetry, emit: Emit) -> TritonWork:
        flags = without_pacing(entry.load.flags) if asked.arrivals else entry.load.flags
        launcher, load = self._launcher, replace(asked, flags=flags)
        capacity = self._capacity(trial, load)
        gpus_count = self._gpus_count(trial)
        metrics_url = launcher.metrics_url if gpus_count and not launcher.local_gpus else ""
        rows = entry.rows if entry.rows and (entry.rows.count > 1 or entry.rows.are_fresh) else None

        def gpu_lag_s() -> float:
            if metrics_url:
                return _ENDPOINT_LAG_S
            return telemetry.least_load_s() if gpus_count else 0.0

        def keep_log(text: str) -> None:
            if trial.settings.send_perf_log:
                emit(Log("perf_analyzer", text))

        return TritonWork(
            trial=trial,
            traits=self._cache.traits[digest(load.model, [model.tree for model in trial.models])],
            launcher=launcher,
            keep_log=keep_log,
            # Inside perf_analyzer the model starts anew for each run, so no earlier run can warm it.
            gets_warm_up=launcher.client is not None,
            fixed_seconds=windows.fixed_seconds(flags),
            takes_runs_as_they_come=bool(windows.fixed_seconds(flags)),
            is_as_reported=windows.are_set_by_user(flags),
            load=load,
            flags=needed_flags(load, capacity),
            configs=self.configs,
            capacity=capacity,
            rows=rows,
            file_rows=rows.count if rows else 0,
            sample_file=launcher.slot.folder / f"sample-{trial.loads.index(asked)}.json",
            first_s=entry.probe.first_s,
            lone_s=entry.probe.lone_s,
            request=entry.probe.request,
            probe_row=entry.probe.row,
            values=entry.probe.values,
            gpu_lag_s=gpu_lag_s,
            metrics_url=metrics_url,
            cycle_s=cycle_seconds(load.flags),
            has_empty_tensors=bool(entry.rows and entry.rows.has_empty_tensors),
            may_go_unanswered=entry.probe.may_go_unanswered,
        )

    async def _ask(self, trial: Trial, requests: Awaitable[Result], hint: str = "") -> Result:
        try:
            return await within(trial.settings.perf_timeout_s, requests, "One inference", "perf_analyzer_timeout")
        except TritonError as error:
            log = [*str(error).splitlines()[1:], *await self._launcher.log()]
            message = f"One inference failed: {error}"
            raise diagnose(outcome.MODEL_ERROR, message, log, hint) from None

    async def _time_lone(self, trial: Trial, entry: _Entry, work: TritonWork, fresh: bool) -> float:
        """Controls and repeats are compared closely, so they get several lone requests whatever the first took."""
        assert self._launcher.client is not None
        traits = work.traits
        usual_s = min(entry.probe.lone_s, traits.lone_s) if fresh else entry.probe.lone_s
        is_compared_closely = trial.fresh or trial.purpose in (Purpose.CONTROL, Purpose.REPEAT)
        timing = entry.probe.time_lone_request(self._launcher.client, 0.0 if is_compared_closely else usual_s)
        seconds = await self._ask(trial, timing)
        traits.lone_s = min(seconds, traits.lone_s or seconds)
        return seconds

    async def _send_full_batches(self, trial: Trial, entry: _Entry) -> bool:
        if self._launcher.client is None:
            return False
        instances = self._capacity(trial, entry.load).instances
        sending = entry.probe.send_full_batches(self._launcher.client, instances)
        try:
            return await within(trial.settings.perf_timeout_s, sending, "A full batch", "perf_analyzer_timeout")
        except TritonError as error:
            size = batch_limit(self.configs[entry.load.model])
            log = [f"error: {error}", *await self._launcher.log()]
            found = diagnose(outcome.CRASHED, f"The model failed on a full batch of {size}.", log)
            hint = "A burst of requests would fill such a batch. Set a smaller preferred_batch_size, with no delay."
            found.failure = replace(found.failure, hint=hint, whole_variant=not found.failure.worth_retrying)
            raise found from None


def _hint_for_rejected_input(load: Load) -> str:
    if load.prompts or tensors.is_made_up(load.flags):
        return "If the model rejects made-up input, give `input-data` under perf_analyzer_flags."
    return "The model rejected each row of input-data that was tried. Check the rows against its message."


def _driver(work: TritonWork) -> Driver:
    return Driver(work, generators_for(work))


async def _among(loop: ClosedLoop, loops: Sequence[ClosedLoop], fresh: bool) -> Reading:
    """Measures one model while the loads of the others run."""
    others = {other.work.load.model: other for other in loops if other is not loop}
    for tries_left in reversed(range(_MOST_BACKGROUND_ERRORS + 1)):
        try:
            async with contextlib.AsyncExitStack() as running:
                for other in others.values():
                    await running.enter_async_context(other.in_background())
                reading = await loop.measure(fresh)
            break
        except RequestFailed as error:
            if not tries_left:
                raise
            others[error.model].work.errors.note_failure(error)
    return reading
