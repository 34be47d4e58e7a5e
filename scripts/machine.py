"""Drives the product's own state machine on a simulated clock, with something else in the agents' place."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tritune.common.hardware import Hardware
from tritune.common.outcome import Outcome
from tritune.coordinator.checkpoint.contents import Journal
from tritune.coordinator.checkpoint.records import Record
from tritune.coordinator.sweep import events
from tritune.coordinator.sweep.ending import OUT_OF_TIME
from tritune.coordinator.sweep.rounds import Rounds
from tritune.coordinator.sweep.state import SweepState
from tritune.coordinator.sweep.study import Study, SubjectStudy

HARDWARE = Hardware(cpu="simulated", cores=2)
_TICK_S = 0.25
_LONGEST_IDLE_S = 600.0

Answer = Callable[[events.StartTrial, float], Outcome]  # Its `seconds` say when the outcome arrives.


@dataclass
class Log:
    state: SweepState
    started: list[tuple[float, events.StartTrial]] = field(default_factory=list)
    shown: list[tuple[float, events.ShowReading]] = field(default_factory=list)
    saved: list[Record] = field(default_factory=list)
    told: list[str] = field(default_factory=list)
    seconds: float = 0.0


def drive(
    studies: Sequence[Study],
    journal: Journal,
    answer: Answer,
    agents: int = 1,
    time_budget: float | None = None,
    hardware: Hardware = HARDWARE,
    surprises: Sequence[tuple[float, events.Event]] = (),
    watch: Callable[[Log], None] = lambda _: None,
) -> Log:
    """Runs a sweep to its end. `surprises` are further events, each with its time. `watch` sees every tick."""
    log, order = Log(SweepState(studies, journal, time_budget, 0.0)), itertools.count()
    joins = [(0.0, events.SlotJoined(f"agent-{number}", hardware)) for number in range(agents)]
    coming = sorted((moment, next(order), event) for moment, event in (*joins, *surprises))

    def due() -> Iterator[events.Event]:
        while coming and coming[0][0] <= log.seconds:
            yield heapq.heappop(coming)[2]
        yield events.Tick()

    busy_until = 0.0
    while not log.state.is_over:
        for event in due():
            for instruction in log.state.handle(event, log.seconds):
                if isinstance(instruction, events.StartTrial):
                    log.started.append((log.seconds, instruction))
                    result = answer(instruction, log.seconds)
                    ended = events.TrialEnded(instruction.slot, instruction.attempt, result)
                    heapq.heappush(coming, (log.seconds + result.seconds, next(order), ended))
                elif isinstance(instruction, events.ShowReading):
                    log.shown.append((log.seconds, instruction))
                elif isinstance(instruction, events.Save):
                    log.saved += instruction.records
                elif isinstance(instruction, events.Tell):
                    log.told.append(instruction.text)
        watch(log)
        busy_until = max([busy_until, *(moment for moment, _, _ in coming)])
        assert log.seconds < busy_until + _LONGEST_IDLE_S, "The sweep neither ends nor asks for anything."
        if not log.state.is_over:
            log.seconds = min(coming[0][0] if coming else math.inf, log.seconds + _TICK_S)
    return log


def drive_rounds(
    rounds: Rounds,
    answer: Callable[[SubjectStudy, events.StartTrial, float], Outcome],
    slots: Mapping[str, Hardware],
    time_budget: float | None = None,
) -> list[Log]:
    """Runs each round to its end, as the product's runner does."""
    studies, logs = rounds.first, list[Log]()
    while studies:
        surprises = [(0.0, events.SlotJoined(name, hardware)) for name, hardware in slots.items()]
        if time_budget and not rounds.is_single:
            surprises.append((time_budget - sum(log.seconds for log in logs) + _TICK_S, events.Stopped(OUT_OF_TIME)))

        def answered(start: events.StartTrial, now: float, own: Sequence[SubjectStudy] = studies) -> Outcome:
            return answer(next(one for one in own if one.name == start.subject), start, now)

        shared_s = time_budget if rounds.is_single else None
        logs.append(drive(studies, rounds.journal, answered, 0, shared_s, surprises=surprises))
        classes = {hardware.class_id: hardware for hardware in slots.values()}
        studies = rounds.after(logs[-1].state, classes, sum(log.seconds for log in logs))
    return logs
