"""One subject on one hardware class: asks the search, answers from the checkpoint, and records the rest. Pure."""

import itertools
from collections import Counter

from msgspec.structs import replace

from tritune.common.digest import digest
from tritune.common.hardware import Hardware
from tritune.common.outcome import Failure, Outcome
from tritune.coordinator.checkpoint import records
from tritune.coordinator.checkpoint.contents import Journal
from tritune.coordinator.checkpoint.readings import reading_of
from tritune.coordinator.checkpoint.records import Measurement, Reuse, TakenBack, variant_id
from tritune.coordinator.fleet.scheduler import MOST_TRIES
from tritune.coordinator.search.history import History, Reading
from tritune.coordinator.search.points import CRASH, REFERENCE, SEARCH, Ask, Point, Variant
from tritune.coordinator.sweep.budget import Budget
from tritune.coordinator.sweep.controls import Controls
from tritune.coordinator.sweep.study import Study

_MOST_BARREN_VARIANTS = 8


class Campaign:
    def __init__(self, study: Study, hardware: Hardware, journal: Journal, budget: Budget) -> None:
        self.study, self.hardware, self._journal, self.budget = study, hardware, journal, budget
        self.course, self._options, self._scope = study.course_on(hardware), study.options, study.sweep.scope
        self.controls = Controls(
            self.course.strategy.space.first_point(), self._options.slow_host_tolerance / 100, budget
        )
        self.history = History()
        self.absent: list[str] = []  # Objectives that this hardware cannot measure.
        self.measured_by: dict[str, str] = {}  # The agent of each key that this run measured.
        self.unfair = 0  # Stored readings that took their input rows from the top of the file alone.
        self._asks: dict[str, Ask] = {}  # Of this run, by key.
        self._broken: dict[Variant, Failure] = {}
        self._crashes: Counter[Point] = Counter()
        self._slow_loads: set[Variant] = set()
        self._numbers = itertools.count()
        self._recall()

    @property
    def is_hopeless(self) -> bool:
        automatic = not any(member.written for member in self.course.strategy.space.members)
        barren = not self.history.has_result and len(self.history.by_variant) > _MOST_BARREN_VARIANTS and automatic
        return bool(self.absent) or (barren and not self.history.pending)

    def key(self, ask: Ask) -> str:
        variant = variant_id(self.study.name, ask.point.variant)
        return digest(self.study.sweep.context, variant, ask.point.demands, self.hardware.class_id, ask.repeat)

    def admit(self, asks: list[Ask]) -> tuple[list[Ask], bool]:
        """Those that must really be measured, and whether the history has changed at all."""
        wanted, is_news = [], False
        for ask in asks:
            self.study.named(ask.point.variant)
            is_pending = (ask.point, ask.repeat) in self.history.pending
            is_news |= not self.history.knows(ask.point, ask.repeat) or not (
                ask.repeat or self.history.asked(ask.point, ask.role)
            )
            known = self._journal.contents.measurements.get(key := self.key(ask))
            if known and not is_pending and self._is_usable(known):
                self._journal.save([Reuse(key, self._scope, ask.role)])
                self._learn(ask, known)
                continue
            # A point that is on its way for another reason now has this one too.
            self.history.begin(ask)
            wanted += [] if is_pending else [ask]
        return wanted, is_news

    def known_failure(self, ask: Ask) -> Failure | None:
        """A variant that would not load is not loaded again for each of its points."""
        return None if ask.repeat or ask.role == REFERENCE else self._broken.get(ask.point.variant)

    def fills_batch(self, ask: Ask) -> bool:
        """A finalist must bear a burst. Once anything has crashed, so must every config, which finds the boundary."""
        is_open = not all(entry.loads_written for entry in self.course.strategy.space.entries)
        return ask.role != REFERENCE and (bool(self.history.crashes) or (is_open and ask.repeat == 1))

    def note_try(self, ask: Ask, result: Outcome, agent: str, now: float) -> bool:
        """Keeps a crash on record, whatever comes of later tries. Returns whether to try again."""
        failure = result.failure
        if failure is None:
            return False
        if failure.is_slow_load and ask.point.variant not in self._slow_loads:  # Once may be the host's doing.
            self._slow_loads.add(ask.point.variant)
            return True
        if not failure.is_crash:
            return failure.worth_retrying
        is_known_fault = max(self._crashes.values(), default=0) >= MOST_TRIES
        self._crashes[ask.point] += 1
        self._learn(
            crash := replace(ask, role=CRASH), self._save(self._unique_key(agent, now), crash, result, agent, now)
        )
        return failure.worth_retrying and not is_known_fault and not ask.repeat

    def record(self, ask: Ask, result: Outcome, agent: str, now: float) -> Reading:
        key = self._unique_key(agent, now) if ask.role == REFERENCE else self.key(ask)
        self.controls.add(agent, ask, result, key, now)
        if ask.role == REFERENCE and result.failure:
            return Reading(failure=result.failure)
        measurement = self._save(key, ask, result, agent, now)
        if ask.role != REFERENCE:
            others = () if ask.repeat else self.history.records[ask.point].roles
            self._journal.save(Reuse(key, self._scope, role) for role in others if role != ask.role)
            self.measured_by[key] = agent
            self.budget.note(ask, result.seconds)
        self._asks[key] = ask
        return self._learn(ask, measurement)

    def take_back(self, keys: list[str]) -> list[Ask]:
        """Those that are to be measured again. Confirmation asks anew for the repeats that it still needs."""
        asks = {key: self._asks.pop(key) for key in keys if key in self._asks}
        for key, ask in asks.items():
            self.history.take_back(ask, key)
            self.measured_by.pop(key, None)
        self._journal.save([TakenBack(tuple(asks))] if asks else [])
        return self.admit([ask for ask in asks.values() if ask.role != REFERENCE and not ask.repeat])[0]

    def drop(self, ask: Ask) -> None:
        if ask.role != REFERENCE:
            self.history.pending.pop((ask.point, ask.repeat), None)

    def _recall(self) -> None:
        contents, class_id = self._journal.contents, self.hardware.class_id
        stored = [
            pair for pair in contents.asked(self._scope) if pair[1].hardware == class_id and pair[0].role != CRASH
        ]
        crashes = [pair for pair in contents.crashes(self.study.sweep) if pair[1].hardware == class_id]
        # With no success beside them, failures may be the host's set-up, which the user has since mended.
        self._trusts_failures = not self._options.retry_failed and any(not m.outcome.failure for _, m in stored)
        if not self._trusts_failures:
            crashes += [pair for pair in stored if pair[1].outcome.failure and pair[1].outcome.failure.is_crash]
            self._journal.save([TakenBack(tuple(one.key for _, one in crashes))] if crashes else [])
            crashes = []
        usable = [(ask, one) for ask, one in stored if self._is_usable(one)]
        self.unfair = len({one.key for ask, one in stored if ask.role != REFERENCE and self._is_unfair(one)})
        self.controls.recall([(ask, one.outcome) for ask, one in usable])
        for ask, measurement in (*usable, *crashes):
            self._learn(ask, measurement)

    def _unique_key(self, agent: str, now: float) -> str:
        return digest(self._scope, self.hardware.class_id, agent, now, next(self._numbers))

    def _save(self, key: str, ask: Ask, result: Outcome, agent: str, now: float) -> Measurement:
        measurement = Measurement(
            key=key,
            scope=self._scope,
            role=ask.role,
            variant=self.study.named(ask.point.variant).id,
            demands=ask.point.demands,
            repeat=ask.repeat,
            hardware=self.hardware.class_id,
            agent=agent,
            time=now,
            outcome=replace(result, evidence=None),
            packed_evidence=records.pack(result.evidence) if result.evidence else b"",
            asked_for_sample=True,
        )
        self._journal.save([measurement])
        return measurement

    def _is_unfair(self, measurement: Measurement) -> bool:
        return self.study.has_many_rows and not (measurement.asked_for_sample or measurement.outcome.failure)

    def _is_usable(self, measurement: Measurement) -> bool:
        failure = measurement.outcome.failure
        if failure is None:
            return not self._is_unfair(measurement)
        had_less_time = failure.is_slow_load and measurement.outcome.seconds < self.study.load_timeout_s
        is_final = self._trusts_failures and failure.is_lasting and not had_less_time
        return is_final or measurement.key in self.measured_by

    def _learn(self, ask: Ask, measurement: Measurement) -> Reading:
        reading = reading_of(measurement.outcome, ask.point, self._options.always_report_gpu_metrics)
        if not reading.failure and not self.history.has_result and all(reading.figures) and ask.role != REFERENCE:
            self.absent = self.course.strategy.goal.absent_objectives(reading.figures)
        self.history.add(ask, reading, measurement.key)
        is_broken = reading.failure and reading.failure.whole_variant and not reading.failure.worth_retrying
        if reading.failure and is_broken and not ask.repeat:
            self._broken[ask.point.variant] = reading.failure
        return reading

    def searched(self) -> list[tuple[Reading, str | None]]:
        """The search's first readings, each with the agent that took it if this run did."""
        return [(one, self.measured_by.get(self.key(Ask(point, SEARCH)))) for point, one in self.history.firsts(SEARCH)]
