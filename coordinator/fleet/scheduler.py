"""Who measures what. A pure state machine: events in, instructions out.

Every task that is submitted ends in exactly one Accept or GiveUp, whatever is lost, repeated or late.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

MOST_TRIES = 3


@dataclass(frozen=True)
class Task:
    id: str
    pool: str  # The hardware class.
    group: Hashable  # Tasks of one group share a running variant.
    pinned: str = ""  # The only slot that may run it.


@dataclass(frozen=True)
class Joined:
    slot: str
    pool: str


@dataclass(frozen=True)
class Left:
    slot: str
    blame: bool = True  # Whether its task may have been the cause.


@dataclass(frozen=True)
class Barred:
    """Bars a slot, or lifts its bar. A barred slot gets only what is pinned to it."""

    slot: str
    barred: bool


@dataclass(frozen=True)
class Submitted:
    task: Task


@dataclass(frozen=True)
class Ready:
    slot: str
    # It may take from a variant that another slot runs, if this many of its tasks wait. None is never.
    fewest_to_split: int | None = None


@dataclass(frozen=True)
class Finished:
    slot: str
    attempt: int
    worth_retrying: bool


@dataclass(frozen=True)
class Withdrawn:
    """Gives up a task that waits. One that runs is left to finish."""

    task_id: str


@dataclass(frozen=True)
class Start:
    slot: str
    task: Task
    attempt: int


@dataclass(frozen=True)
class Accept:
    """Accepts the result that has just arrived as the task's."""

    task: Task


@dataclass(frozen=True)
class GiveUp:
    task: Task
    tries: int


Event = Joined | Left | Barred | Submitted | Ready | Finished | Withdrawn
Instruction = Start | Accept | GiveUp


@dataclass
class _Slot:
    pool: str
    group: Hashable = None  # Of its last task, whose variant it has running.
    running: Start | None = None
    barred: bool = False
    pinned: list[Task] = field(default_factory=list)


class Scheduler:
    def __init__(self) -> None:
        self._slots: dict[str, _Slot] = {}
        self._queues: dict[str, dict[Hashable, list[Task]]] = defaultdict(dict)  # By pool, then by group.
        self._open: dict[str, Task] = {}
        self._failed_on: dict[str, list[str]] = {}
        self._attempts = itertools.count()

    def idle(self) -> list[str]:
        return [name for name, slot in self._slots.items() if slot.running is None]

    def has_work_for(self, name: str) -> bool:
        """Returns whether there is work for a slot, without splitting another slot's variant."""
        return self._choose(name, fewest_to_split=None) is not None

    def handle(self, event: Event) -> list[Instruction]:
        match event:
            case Joined(name, pool):
                instructions = self.handle(Left(name))
                self._slots[name] = _Slot(pool)
                return instructions
            case Left(name, blame) if name in self._slots:
                slot = self._slots.pop(name)
                again = self._try_again(slot.running, blame) if slot.running else []
                return [*again, *map(self._give_up, slot.pinned)]
            case Barred(name, barred) if name in self._slots:
                self._slots[name].barred = barred
            case Submitted(task) if task.id not in self._open:
                self._open[task.id] = task
                return self._enqueue(task)
            case Ready(name, fewest_to_split) if name in self._slots and self._slots[name].running is None:
                return self._start(name, fewest_to_split)
            case Finished(name, attempt, worth_retrying) if name in self._slots:
                return self._finish(self._slots[name], attempt, worth_retrying)
            case Withdrawn(task_id) if task_id in self._open and self._dequeue(self._open[task_id]):
                return [self._give_up(self._open[task_id])]
        return []

    def validate(self) -> None:
        """Asserts that each open task is in exactly one place. Tests call it."""
        queued = [task for groups in self._queues.values() for tasks in groups.values() for task in tasks]
        held = [task for slot in self._slots.values() for task in slot.pinned]
        running = [slot.running.task for slot in self._slots.values() if slot.running]
        assert sorted(task.id for task in (*queued, *held, *running)) == sorted(self._open)
        assert all(len(slots) < MOST_TRIES and task in self._open for task, slots in self._failed_on.items())

    def _start(self, name: str, fewest_to_split: int | None) -> list[Instruction]:
        slot = self._slots[name]
        task = slot.pinned[0] if slot.pinned else None if slot.barred else self._choose(name, fewest_to_split)
        if task is None:
            return []
        self._dequeue(task)
        slot.group, slot.running = task.group, Start(name, task, next(self._attempts))
        return [slot.running]

    def _choose(self, name: str, fewest_to_split: int | None) -> Task | None:
        slot = self._slots[name]
        if not (groups := self._queues[slot.pool]):
            return None
        claimed = [other.group for other in self._slots.values() if other.pool == slot.pool and not other.barred]
        own = groups.get(slot.group, [])
        # Heavy loads come last and take longest. Where slots share a variant, they must not be left till last.
        if task := self._first_fit(own[::-1] if claimed.count(slot.group) > 1 else own, name):
            return task
        taken = set(claimed)
        queues = [tasks for group, tasks in groups.items() if group not in taken]
        for tasks in sorted(groups.values(), key=len, reverse=True) if fewest_to_split is not None else ():
            is_worth_a_load = len(tasks) >= (fewest_to_split or 0)
            queues.append([task for task in reversed(tasks) if is_worth_a_load or task.id in self._failed_on])
        return next(filter(None, (self._first_fit(tasks, name) for tasks in queues)), None)

    def _first_fit(self, tasks: list[Task], name: str) -> Task | None:
        """Returns the first task that the slot may take.

        A task goes back to a slot where it failed only when no other could take it.
        """
        for task in tasks:
            failed_on = self._failed_on.get(task.id, [])
            others = (n for n, slot in self._slots.items() if slot.pool == task.pool and not slot.barred)
            if name not in failed_on or all(other in failed_on for other in others):
                return task
        return None

    def _finish(self, slot: _Slot, attempt: int, worth_retrying: bool) -> list[Instruction]:
        start = slot.running
        if start is None or start.attempt != attempt:
            return []
        slot.running = None
        if worth_retrying:
            slot.group = None
            return self._try_again(start, blame=True)
        self._close(start.task)
        return [Accept(start.task)]

    def _try_again(self, start: Start, blame: bool) -> list[Instruction]:
        if blame:
            self._failed_on.setdefault(start.task.id, []).append(start.slot)
        if len(self._failed_on.get(start.task.id, [])) >= MOST_TRIES:
            return [self._give_up(start.task)]
        return self._enqueue(start.task)

    def _enqueue(self, task: Task) -> list[Instruction]:
        if not task.pinned:
            self._queues[task.pool].setdefault(task.group, []).append(task)
        elif task.pinned in self._slots:
            self._slots[task.pinned].pinned.append(task)
        else:
            return [self._give_up(task)]
        return []

    def _dequeue(self, task: Task) -> bool:
        groups = self._queues[task.pool]
        tasks = self._slots[task.pinned].pinned if task.pinned else groups.get(task.group, [])
        if task not in tasks:
            return False
        tasks.remove(task)
        if not tasks and not task.pinned:
            del groups[task.group]
        return True

    def _give_up(self, task: Task) -> GiveUp:
        return GiveUp(task, self._close(task))

    def _close(self, task: Task) -> int:
        del self._open[task.id]
        return len(self._failed_on.pop(task.id, []))
