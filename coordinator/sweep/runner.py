"""The thin shell of I/O around the sweep's state machine: agents, the clock, the disk and the terminal."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence

from tritune.common import tasks
from tritune.common.errors import RunError
from tritune.common.hardware import Hardware
from tritune.common.outcome import Outcome
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.config.options import Options
from tritune.coordinator.fleet.fleet import AgentSlot, Fleet, SlotDown, SlotUp
from tritune.coordinator.fleet.link import SlotGone
from tritune.coordinator.sweep import events, privacy
from tritune.coordinator.sweep.ending import OUT_OF_TIME
from tritune.coordinator.sweep.progress import Progress
from tritune.coordinator.sweep.rounds import Rounds
from tritune.coordinator.sweep.state import SweepState
from tritune.coordinator.sweep.study import SubjectStudy

_TICK_S = 0.25
_WAIT_AT_START_S = 25  # Longer than a dead coordinator's lease lasts.
_WAIT_LATER_S = 60
_MOST_QUOTED = 5
_News = SlotUp | SlotDown | tuple[AgentSlot, events.TrialEnded] | Exception


class Runner:
    """Feeds the agents' news to the state machine, and carries out its instructions. Each round has a new machine."""

    def __init__(self, options: Options, rounds: Rounds, checkpoint: Checkpoint, progress: Progress) -> None:
        self._options, self._rounds, self._checkpoint, self._progress = options, rounds, checkpoint, progress
        self._news: asyncio.Queue[_News] = asyncio.Queue()
        self._fleet = Fleet(options, rounds.first[0].subject, self._news.put_nowait, progress.note)
        self._slots: dict[str, AgentSlot] = {}
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._stranded_since: float | None = None
        self._ever_joined = False
        self._epoch = time.time() - time.monotonic()  # Records want the date, and a budget a clock that never jumps.
        self._quoted: set[str] = set()
        self._classes: dict[str, Hardware] = {}  # Of all slots that have joined.
        self._began = self._now()
        self._begin(rounds.first)

    async def run(self) -> None:
        self._fleet.start()
        try:
            await self._run_round()
            while not self._rounds.is_single:
                # A checkpoint may answer a round before every agent has joined.
                while self._fleet.is_gathering:
                    await asyncio.sleep(_TICK_S)
                await tasks.cancel(*self._running)
                await self._step([], events.Tick())
                ended = (self.state, self._classes, self._now() - self._began)
                if not (studies := await asyncio.to_thread(self._rounds.after, *ended)):
                    break
                await self._follow_up(studies)
        except asyncio.CancelledError:
            await self._step([], events.Stopped("the sweep was interrupted"))  # Results that have arrived are kept.
            raise
        finally:
            await tasks.finish(self._stop())

    def _begin(self, studies: Sequence[SubjectStudy]) -> None:
        self._studies = {study.name: study for study in studies}
        self._users_text = {study.name: privacy.UsersText(study.subject.inputs.values()) for study in studies}
        shared_s = self._options.time_budget if self._rounds.is_single else None
        self.state = SweepState(studies, self._rounds.journal, shared_s, self._now())

    async def _follow_up(self, studies: Sequence[SubjectStudy]) -> None:
        """Runs a further round. A class whose agents have all left still gets its work, which then waits for one."""
        self._begin(studies)
        for hardware in self._classes.values():
            if all(slot.hardware.class_id != hardware.class_id for slot in self._slots.values()):
                for event in (events.SlotJoined("", hardware), events.SlotLeft("", blame=False)):
                    await self._step([], event)
        await self._step([SlotUp(slot) for slot in self._slots.values()], events.Tick())
        await self._run_round()

    async def _run_round(self) -> None:
        while not self.state.is_over:
            first = []
            with contextlib.suppress(asyncio.TimeoutError):
                first = [await tasks.wait_for(self._news.get(), _TICK_S)]
            is_late = not self._rounds.is_single and self._now() - self._began > (self._options.time_budget or math.inf)
            await self._step(first, events.Stopped(OUT_OF_TIME) if is_late else events.Tick())
            self._progress.tick(self.state)
            if error := self._lack_of_agents():
                await self._step([], events.Stopped("no agent was left"))
                raise error

    async def _stop(self) -> None:
        await tasks.cancel(*self._running)
        await self._fleet.stop()

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    async def _step(self, news: list[_News], last: events.Event) -> None:
        while not self._news.empty():
            news.append(self._news.get_nowait())
        batch = [event for one in news if not isinstance(one, Exception) and (event := self._translate(one))]
        errors = [one for one in news if isinstance(one, Exception)]

        async def decide_and_follow() -> None:
            # In a thread, so that heartbeats go on while a search thinks and the disk syncs.
            for instruction in await asyncio.to_thread(self._decide, batch if errors else [*batch, last]):
                self._follow(instruction)

        await tasks.finish(decide_and_follow())
        if errors:
            raise errors[0]

    def _decide(self, batch: list[events.Event]) -> list[events.Instruction]:
        instructions: list[events.Instruction] = []
        written = 0
        for event in batch:
            if isinstance(event, events.Tick):  # A proposal may take a while, and results must not wait for it.
                written = self._write(instructions, written)
            instructions += self.state.handle(event, self._now())
        self._write(instructions, written)
        return instructions

    def _write(self, instructions: list[events.Instruction], start: int) -> int:
        self._checkpoint.write(
            [one for save in instructions[start:] if isinstance(save, events.Save) for one in save.records]
        )
        return len(instructions)

    def _translate(self, news: SlotUp | SlotDown | tuple[AgentSlot, events.TrialEnded]) -> events.Event | None:
        slot = news[0] if isinstance(news, tuple) else news.slot
        if isinstance(news, SlotUp):
            self._ever_joined, self._slots[slot.name] = True, slot
            self._classes.setdefault(slot.hardware.class_id, slot.hardware)
            self._progress.joined(slot.name)
            return events.SlotJoined(slot.name, slot.hardware)
        if self._slots.get(slot.name) is not slot:  # Of a connection that has since been replaced.
            return None
        call = self._calls.pop(slot.name, None)
        if isinstance(news, tuple):
            self._progress.resting(slot.name)
            return news[1]
        del self._slots[slot.name]
        if call:
            call.cancel()
        self._progress.left(slot.name)
        return events.SlotLeft(slot.name, news.blame)

    def _follow(self, instruction: events.Instruction) -> None:
        match instruction:
            case events.StartTrial(slot):
                self._progress.started(instruction, self._studies[instruction.subject].activity)
                call = self._calls[slot] = asyncio.create_task(self._call(self._slots[slot], instruction))
                self._running.add(call)
                call.add_done_callback(self._running.discard)
            case events.ShowReading(slot, description, _, reading):
                self._progress.result(slot, description, reading)
            case events.ShowAnswers(config, pairs):
                self._progress.answers(config, pairs)
            case events.Tell(text, level):
                getattr(self._progress, level)(text)

    async def _call(self, slot: AgentSlot, start: events.StartTrial) -> None:
        study, started = self._studies[start.subject], time.monotonic()
        try:
            trial, bundle = study.trial(start, slot.hardware)
            result = await slot.link.measure(slot.index, trial, bundle, self._progress.watcher(slot.name))
            if start.proposal is None:
                await asyncio.to_thread(study.read_files_for, result)
            else:
                result = await self._without_users_text(start, result)
            sending_s = max(0.0, time.monotonic() - started - result.seconds)
            self._news.put_nowait((slot, events.TrialEnded(slot.name, start.attempt, result, sending_s)))
        except SlotGone as gone:
            self._news.put_nowait(SlotDown(slot, gone.blame))
        except Exception as error:
            self._news.put_nowait(error)

    async def _without_users_text(self, start: events.StartTrial, result: Outcome) -> Outcome:
        """Returns the outcome as it may be stored. Only the terminal gets the server's whole words."""
        kept = await asyncio.to_thread(self._users_text[start.subject].removed_from, result)
        words = privacy.quotes(result)
        if words != privacy.quotes(kept) and words not in self._quoted and len(self._quoted) < _MOST_QUOTED:
            self._quoted.add(words)
            self._progress.note(f"{start.description}, shown here and not kept: {words}")
        return kept

    def _lack_of_agents(self) -> RunError | None:
        """Returns an error once work has waited a stated time with no agent that can do it, and otherwise None."""
        if self.state.is_over or not self.state.is_stranded:
            self._stranded_since = None
            return None
        if not self._ever_joined and (error := self._fleet.hopeless()):
            return error
        now, wait = time.monotonic(), self._options.agent_wait
        if wait is None:
            wait = _WAIT_LATER_S if self._ever_joined or self._options.ray else _WAIT_AT_START_S
        if self._stranded_since is None or self._fleet.is_preparing:
            if self._stranded_since is None and self._ever_joined:
                self._progress.note(
                    f"No agent is left for the remaining work. Waiting {wait:g} s for one (--agent-wait)."
                )
            self._stranded_since = now
        elif now - self._stranded_since > max(wait, 2.0):
            if not self._ever_joined:
                return RunError(f"No agent could be used within {wait:g} s (--agent-wait).\n{self._fleet.reasons()}")
            return RunError(f"No agent came back within {wait:g} s. All is saved: run the same command to go on.")
        return None
