"""The sweep's event loop: the thin shell of I/O around the scheduler and the searches."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from tritune.common import outcome, tasks
from tritune.common.errors import RunError
from tritune.common.outcome import Failure, Outcome
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.config.options import Options
from tritune.coordinator.fleet import scheduler as sched
from tritune.coordinator.fleet.fleet import Fleet, Place, PlaceDown, PlaceUp
from tritune.coordinator.fleet.link import SlotGone
from tritune.coordinator.plan.subject import Subject
from tritune.coordinator.sweep.agenda import Agenda, Job
from tritune.coordinator.sweep.progress import Progress

_TICK_S = 0.25
_WAIT_AT_START_S = 25  # Longer than a dead coordinator's lease lasts.
_WAIT_LATER_S = 60
_LONGEST_REST_S = 8.0


@dataclass(frozen=True)
class _Done:
    place: Place
    attempt: int
    result: Outcome


@dataclass
class _Seat:
    place: Place
    last: Job | None = None
    call: "asyncio.Task[None] | None" = None
    faults: int = 0
    rests_until: float = 0.0


class Runner:
    def __init__(self, options: Options, subjects: list[Subject], checkpoint: Checkpoint, progress: Progress) -> None:
        self._options, self._progress = options, progress
        self._events: asyncio.Queue[PlaceUp | PlaceDown | _Done | Exception] = asyncio.Queue()
        self._fleet = Fleet(options, subjects[0], self._events.put_nowait, progress.note)
        self._scheduler = sched.Scheduler()
        self._seats: dict[str, _Seat] = {}
        self._jobs: dict[str, Job] = {}
        self._calls: set[asyncio.Task[None]] = set()
        self._stranded_since: float | None = None
        self._ever_joined = False
        self.agenda = Agenda(options, subjects, checkpoint, progress)

    async def run(self) -> None:
        self._fleet.start()
        try:
            while True:
                with contextlib.suppress(asyncio.TimeoutError):
                    self._take(await tasks.wait_for(self._events.get(), _TICK_S))
                self._take_waiting()
                await self._dispatch()
                self._progress.tick(self.agenda.campaigns, len(self._seats), self.agenda.seconds_left)
                if self.agenda.is_out_of_time:
                    self._progress.note("The time budget is spent. The same command again would go on from here.")
                    return
                if self._ever_joined and not self._jobs and self.agenda.is_done:
                    return
                self._check_agents()
        except asyncio.CancelledError:
            self._take_waiting()  # Results that have arrived are finished points.
            raise
        finally:
            await tasks.finish(self._stop())

    async def _stop(self) -> None:
        await tasks.cancel(*self._calls)
        await self._fleet.stop()

    def _take_waiting(self) -> None:
        while not self._events.empty():
            self._take(self._events.get_nowait())

    def _take(self, event: PlaceUp | PlaceDown | _Done | Exception) -> None:
        if isinstance(event, Exception):
            raise event
        place = event.place
        if isinstance(event, PlaceUp):
            self._ever_joined = True
            self._tell(sched.Joined(place.name, place.hardware.class_id))
            self._seats[place.name] = _Seat(place)
            self._submit(self.agenda.welcome(place))
            self._progress.joined(place.name)
            return
        seat = self._seats.get(place.name)
        if seat is None or seat.place is not place:
            return
        if isinstance(event, PlaceDown):
            del self._seats[place.name]
            if seat.call:
                seat.call.cancel()
            lost = Failure(
                outcome.AGENT_LOST, f"{place.name} was lost while it measured this.", hint="It may be the cause."
            )
            self._tell(sched.Left(place.name, event.blame), Outcome(lost), place.name)
            self._progress.left(place.name)
            return
        failure = event.result.failure
        retry = bool(failure and failure.worth_retrying)
        seat.call, seat.faults = None, seat.faults + 1 if retry else 0
        if failure and retry:  # A host in trouble must not burn through the queue.
            seat.rests_until = time.monotonic() + min(_LONGEST_REST_S, 0.1 * 2**seat.faults)
            self._progress.detail(f"{place.name}: {failure.explain()}")
        self._progress.resting(place.name)
        self._tell(sched.Finished(place.name, event.attempt, retry), event.result, place.name)

    def _tell(self, event: sched.Event, result: Outcome | None = None, place: str = "") -> None:
        """`result` is what the event brought, in case it ends a task."""
        for instruction in self._scheduler.handle(event):
            if isinstance(instruction, sched.Start):
                self._start(instruction)
                continue
            job = self._jobs.pop(instruction.task.id)
            if result is not None:
                self.agenda.settle(job, result, place)
                for name in self._seats if job.is_reference else ():
                    self._scheduler.handle(sched.Barred(name, self.agenda.is_slow(name)))
            else:
                self.agenda.drop(job)

    def _submit(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._jobs[job.task.id] = job
            self._tell(sched.Submitted(job.task))

    def _start(self, start: sched.Start) -> None:
        seat, job = self._seats[start.slot], self._jobs[start.task.id]
        place, seat.last = seat.place, job

        async def call() -> None:
            try:
                result = job.foregone_result() or await place.link.measure(
                    place.index,
                    job.trial(place.hardware),
                    job.study.subject.bundle,
                    self._progress.watcher(place.name),
                )
                self._events.put_nowait(_Done(place, start.attempt, result))
            except SlotGone as gone:
                self._events.put_nowait(PlaceDown(place, gone.blame))
            except Exception as error:
                self._events.put_nowait(error)

        self._progress.started(place.name, job.describe())
        seat.call = asyncio.create_task(call())
        self._calls.add(seat.call)
        seat.call.add_done_callback(self._calls.discard)

    async def _dispatch(self) -> None:
        """Each idle slot takes its own variant, or a new one, or else splits another slot's."""
        now = time.monotonic()
        for job in (
            [job for job in self._jobs.values() if self.agenda.is_too_late(job)] if self._options.time_budget else ()
        ):
            self._tell(sched.Withdrawn(job.task.id))
        idle = [self._seats[name] for name in self._scheduler.idle() if self._seats[name].rests_until <= now]
        for seat in idle:
            name = seat.place.name
            if not self.agenda.is_slow(name) and not self._scheduler.has_work_for(name):
                self._submit(await self.agenda.propose(seat.place, seat.last))
            self._submit(self.agenda.references(seat.place, is_spare=False))
            self._tell(sched.Ready(name, may_split=False))
        for seat in idle:
            self._tell(sched.Ready(seat.place.name, may_split=True))
            if seat.call is None:
                self._submit(self.agenda.references(seat.place, is_spare=True))
                self._tell(sched.Ready(seat.place.name, may_split=False))

    def _check_agents(self) -> None:
        """Waits a stated time while there is work that no agent can do."""
        usable = {seat.place.hardware.class_id for name, seat in self._seats.items() if not self.agenda.is_slow(name)}
        if self._ever_joined and usable & self.agenda.open_classes(self._jobs.values()):
            self._stranded_since = None
            return
        if not self._ever_joined and (error := self._fleet.hopeless()):
            raise error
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
                raise RunError(f"No agent could be used within {wait:g} s (--agent-wait).\n{self._fleet.reasons()}")
            slow = [name for name in self._seats if self.agenda.is_slow(name)]
            hint = f" To use the slower {', '.join(slow)}, give --slow-host-tolerance 0." if slow else ""
            raise RunError(f"No agent came back within {wait:g} s. All is saved: run the same command to go on.{hint}")
