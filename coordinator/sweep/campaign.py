"""One subject on one hardware class: asks the search, answers from the checkpoint, and records the rest."""

import time

from msgspec.structs import replace

from tritune.common.digest import digest
from tritune.common.hardware import Hardware
from tritune.common.metrics import AVERAGE_LATENCY, P99
from tritune.common.outcome import Failure, Outcome
from tritune.coordinator.checkpoint import records
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.checkpoint.readings import reading_of
from tritune.coordinator.checkpoint.records import Measurement, Reuse, SlowHost, variant_id
from tritune.coordinator.report.summary_json import Tally
from tritune.coordinator.search.history import History, Reading
from tritune.coordinator.search.points import REFERENCE, SEARCH, Ask, Variant
from tritune.coordinator.sweep.calibration import Calibration
from tritune.coordinator.sweep.study import Study

_MOST_BARREN_VARIANTS = 8


class Campaign:
    def __init__(self, study: Study, hardware: Hardware, checkpoint: Checkpoint) -> None:
        self.study, self.hardware, self._checkpoint = study, hardware, checkpoint
        self._class_id = hardware.class_id
        self._options = study.subject.options
        self.calibration = Calibration(self._options.slow_host_tolerance / 100)
        self.reference = study.plan.space.first_point()
        self.history = History()
        self.earlier_hosts: set[str] = set()
        self.absent: list[str] = []  # Objectives that this hardware cannot measure.
        self._own: dict[str, str] = {}  # The agent of each key that this run measured.
        self._broken: dict[Variant, Failure] = {}
        stored = [pair for pair in checkpoint.asked(study.sweep.scope) if pair[1].hardware == self._class_id]
        # With no success beside them, failures may be the host's set-up, which the user has since mended.
        self._trusts_failures = not self._options.retry_failed and any(not m.outcome.failure for _, m in stored)
        for ask, measurement in stored:
            if ask.point == self.reference and not ask.repeat and (latency := _latency(measurement.outcome)):
                self.calibration.recall(latency)
            if ask.role != REFERENCE and self._is_usable(measurement):
                self._learn(ask, measurement)
                self.earlier_hosts.add(measurement.agent)

    @property
    def is_hopeless(self) -> bool:
        automatic = not any(member.written for member in self.study.plan.space.members)
        barren = not self.history.has_result and len(self.history.by_variant) > _MOST_BARREN_VARIANTS and automatic
        return bool(self.absent) or (barren and not self.history.pending)

    @property
    def is_in_last_stage(self) -> bool:
        course = self.study.plan.course
        if course.repeats:
            return all(ask.repeat >= course.repeats for ask in self.history.pending.values())
        return course.strategy.is_fixed

    def key(self, ask: Ask) -> str:
        variant = variant_id(self.study.subject.name, ask.point.variant)
        return digest(self.study.sweep.context, variant, ask.point.demands, self._class_id, ask.repeat)

    def admit(self, asks: list[Ask]) -> list[Ask]:
        """Those that must really be measured."""
        wanted, reused = [], []
        for ask in asks:
            self.study.named(ask.point.variant)
            known = self._checkpoint.measurements.get(key := self.key(ask))
            if known and self._is_usable(known):
                reused.append(Reuse(key, self.study.sweep.scope, ask.role))
                self._learn(ask, known)
            elif (ask.point, ask.repeat) not in self.history.pending:
                self.history.begin(ask)
                wanted.append(ask)
        self._checkpoint.save(reused)
        return wanted

    def known_failure(self, ask: Ask) -> Failure | None:
        """A variant that would not load is not loaded again for each of its points."""
        return None if ask.repeat else self._broken.get(ask.point.variant)

    def record(self, ask: Ask, result: Outcome, agent: str) -> Reading:
        measurement = self._save(self.key(ask), ask, result, agent)
        self._own[measurement.key] = agent
        self.calibration.measured(agent, measurement.key)
        return self._learn(ask, measurement)

    def record_reference(self, result: Outcome, host: str) -> list[SlowHost]:
        assert self.reference is not None
        latency = _latency(result)
        if not latency:
            self.calibration.is_on = bool(result.failure and result.failure.worth_retrying) and self.history.has_result
            return []
        self._save(digest(self.study.sweep.scope, host, time.time()), Ask(self.reference, REFERENCE), result, host)
        found = self.calibration.add(host, latency, time.monotonic())
        slow = [SlowHost(self.study.sweep.scope, name, slowdown, tuple(keys)) for name, slowdown, keys in found]
        self._checkpoint.save(slow)
        if any(one.keys for one in slow):
            self._forget({key for one in slow for key in one.keys})
        return slow

    def count(self, tally: Tally) -> None:
        for point, reading in self.history.firsts(SEARCH):
            agent = self._own.get(self.key(Ask(point, SEARCH)))
            tally.failed += bool(reading.failure)
            tally.reused += not reading.failure and agent is None
            if not reading.failure and agent is not None:
                tally.measured += 1
                tally.by_agent[agent] = tally.by_agent.get(agent, 0) + 1

    def _save(self, key: str, ask: Ask, result: Outcome, agent: str) -> Measurement:
        measurement = Measurement(
            key=key,
            scope=self.study.sweep.scope,
            role=ask.role,
            variant=self.study.named(ask.point.variant).id,
            demands=ask.point.demands,
            repeat=ask.repeat,
            hardware=self._class_id,
            agent=agent,
            time=time.time(),
            outcome=replace(result, evidence=None),
            packed_evidence=records.pack(result.evidence) if result.evidence else b"",
        )
        self._checkpoint.save([measurement])
        return measurement

    def _is_usable(self, measurement: Measurement) -> bool:
        failure = measurement.outcome.failure
        return not failure or measurement.key in self._own or (self._trusts_failures and failure.is_lasting)

    def _learn(self, ask: Ask, measurement: Measurement) -> Reading:
        reading = reading_of(measurement.outcome, ask.point, self._options.always_report_gpu_metrics)
        if not reading.failure and not self.history.has_result and all(reading.figures):
            self.absent = self.study.plan.goal.absent_objectives(reading.figures)
        self.history.add(ask, reading)
        if reading.failure and reading.failure.whole_variant and not ask.repeat:
            self._broken[ask.point.variant] = reading.failure
        return reading

    def _forget(self, keys: set[str]) -> None:
        old, self.history = self.history, History()
        for point, record in old.records.items():
            for repeat, reading in record.readings.items():
                if self.key(Ask(point, SEARCH, repeat)) not in keys:
                    for role in record.roles or (SEARCH,):
                        self.history.add(Ask(point, role, repeat), reading)
        for ask in old.pending.values():
            self.history.begin(ask)
        self._broken.clear()


def _latency(result: Outcome) -> float:
    """Latency shows a slow host under a fixed rate too, where throughput would not."""
    return sum(load.metrics.get(AVERAGE_LATENCY) or load.metrics.get(P99, 0.0) for load in result.loads)
