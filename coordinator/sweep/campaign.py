"""One subject on one hardware class: asks the search, answers from the checkpoint, and records the rest. Pure."""

import itertools
from collections import Counter

from msgspec.structs import replace

from tritune.common.digest import digest
from tritune.common.engines import TRITON
from tritune.common.hardware import Hardware
from tritune.common.metrics import OUTPUT_TAGS
from tritune.common.outcome import LOAD_REFUSED, UNKNOWN_MODEL, Cause, Failure, Outcome
from tritune.common.points import CRASH, CURVE, REFERENCE, SEARCH, Point, Proposal, Variant
from tritune.common.settings import Target
from tritune.coordinator.checkpoint import records
from tritune.coordinator.checkpoint.contents import Journal
from tritune.coordinator.checkpoint.histories import HistoryBuilder
from tritune.coordinator.checkpoint.records import Measurement, Reuse, TakenBack, variant_id
from tritune.coordinator.fleet.scheduler import MOST_TRIES
from tritune.coordinator.ranking import audit
from tritune.coordinator.ranking.outputs import OutputFindings
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.verdict import judge
from tritune.coordinator.search import start_failures
from tritune.coordinator.search.proposer import Proposer
from tritune.coordinator.search.stages.stage import Clock, Context
from tritune.coordinator.sweep.budget import Budget
from tritune.coordinator.sweep.controls import Controls
from tritune.coordinator.sweep.output_checks import OutputChecker
from tritune.coordinator.sweep.starts import Starts
from tritune.coordinator.sweep.study import Study

_MOST_FAILED_VARIANTS = 8


class Campaign:
    """Runs the search for one subject on one hardware class, and keeps its history and the checkpoint in step."""

    subject_of_search = "the search"

    def __init__(self, study: Study, hardware: Hardware, journal: Journal, budget: Budget, starts: Starts) -> None:
        self.starts = starts
        self.is_out_of_starts = False  # Something was left undone for that reason.
        self.study, self.hardware, self._journal, self.budget = study, hardware, journal, budget
        self.proposer, self._options, self._lessons = self._new_proposer(), study.options, study.lessons
        tolerance = self._options.slow_host_tolerance / 100
        problem = self.proposer.problem
        always_gpus = self._options.always_report_gpu_metrics
        self._builder = HistoryBuilder(journal.contents, problem.goal, self._output_findings(), always_gpus)
        self.history = self._builder.history
        self.history.note_start(study.first_start_s)
        self.history.is_of_engine = problem.space.is_one_engine
        has_start_left = (
            (lambda: self.history.start_count < self.proposer.max_starts) if self.history.is_of_engine else None
        )
        self.controls = Controls(study.control_point(problem.space), tolerance, budget, self.may_run, has_start_left)
        self.checker = OutputChecker(study, hardware.class_id, self.proposer, self.history, journal)
        self.absent: list[str] = []  # Objectives that this hardware cannot measure.
        self.measured_by: dict[str, str] = {}  # The agent of each key that this run measured.
        self.unfair: Counter[str] = Counter()  # Stored readings that an earlier release took wrongly, by the reason.
        self._proposals: dict[str, Proposal] = {}  # Of this run, by key.
        self._broken: dict[Variant, Failure] = {}
        if failure := study.default_failures.get(hardware.class_id):  # The inspection has just spent a start on that.
            self._broken[self.proposer.problem.space.default] = failure
        self._crashes: Counter[Point] = Counter()
        self._given_another_start: set[Variant] = set()
        self._numbers = itertools.count()
        self._recall()
        if not (self.proposer.is_grid or problem.space.chosen):
            self._adopt()

    @property
    def _scope(self) -> str:
        return self.study.sweep.scope

    @property
    def is_hopeless(self) -> bool:
        """Returns whether to give up: an objective or a model is missing, or many automatic variants all failed."""
        automatic = not any(member.written for member in self.proposer.problem.space.members)
        all_failed = not self.history.has_result and len(self.history.by_variant) > _MOST_FAILED_VARIANTS and automatic
        of_default = self._broken.get(self.proposer.problem.space.default)
        lacks_a_model = of_default is not None and of_default.kind == UNKNOWN_MODEL and not self.history.has_result
        return bool(self.absent) or lacks_a_model or (all_failed and not self.history.pending)

    def key(self, proposal: Proposal) -> str:
        """Returns the key under which the checkpoint stores a proposal's measurement."""
        point, context = proposal.point, self.study.sweep.context
        variant = variant_id(self.study.name, point.variant)
        return records.measurement_key(context, variant, point.demands, self.hardware.class_id, proposal.repeat)

    def propose(self, running: Variant | None, clock: Clock) -> list[Proposal]:
        """Returns what the search wants next, as far as the starts that are left allow it."""
        wanted = self.proposer.propose(self.history, running, clock)
        allowed = [one for one in wanted if self._can_serve(one.point.variant) or self._is_stored(one)]
        if allowed or not wanted or self.history.pending or self.history.outputs.running:
            return allowed
        self.is_out_of_starts = True
        if (confirmation := self.proposer.confirmation) is None:
            return []
        ranked = judge(self.history, self.proposer.problem.goal).by_variant
        best = next((one for one in ranked if one not in self._broken and self._can_serve(one)), None)
        return (
            confirmation.propose(Context(self.proposer.problem, self.history.of_variant(best), best, clock))
            if best
            else []
        )

    def may_start(self, variant: Variant) -> bool:
        """Returns whether a variant may have one of the starts that are left. The last are kept for the winner."""
        left = self.proposer.max_starts - self.starts.made
        if left > self._starts_for_winner or left <= 0:
            return left > 0
        winner = judge(self.history, self.proposer.problem.goal).winner
        return winner is None or winner.point.variant == variant

    def may_run(self, slot: str, variant: Variant) -> bool:
        """Returns whether a slot has a variant running, or may start it."""
        return slot in self.starts.slots_with(variant) or self.may_start(variant)

    @property
    def _starts_for_winner(self) -> int:
        for_confirmation = 1 if self.proposer.confirmation else 0
        return for_confirmation + 1 if self.study.wants_capacity else for_confirmation

    def _can_serve(self, variant: Variant) -> bool:
        return self.may_start(variant) or bool(self.starts.slots_with(variant)) or variant in self._broken

    def _is_stored(self, proposal: Proposal) -> bool:
        known = self._journal.contents.measurements.get(self.key(proposal))
        return known is not None and self._is_usable(proposal, known)

    def admit(self, proposals: list[Proposal]) -> tuple[list[Proposal], bool]:
        """Answers proposals from the checkpoint where it can, and marks the others as pending.

        Returns those that must be measured, and whether the history has changed at all.
        """
        wanted, is_news = [], False
        for proposal in proposals:
            self._name(proposal.point.variant)
            is_pending = (proposal.point, proposal.repeat) in self.history.pending
            is_news |= not self.history.knows(proposal.point, proposal.repeat) or not (
                proposal.repeat or self.history.asked(proposal.point, proposal.role)
            )
            known = self._journal.contents.measurements.get(key := self.key(proposal))
            if known and not is_pending and self._is_usable(proposal, known):
                self._journal.save([Reuse(key, self._scope, proposal.role)])
                self._learn(proposal, known)
                continue
            # A point that is on its way for another reason now has this one too.
            self.history.begin(proposal)
            wanted += [] if is_pending else [proposal]
        return wanted, is_news

    def known_failure(self, proposal: Proposal) -> Failure | None:
        """Returns the failure that a proposal is sure to meet, so that a broken variant is not started again."""
        if proposal.repeat or proposal.role == REFERENCE:
            return None
        return self._broken.get(proposal.point.variant) or self._refusal_of(proposal.point.variant)

    def _refusal_of(self, variant: Variant) -> Failure | None:
        """Returns the failure of another variant, if the engine refused a value that this one has too.

        An engine that has refused a flag would refuse it beside any other settings.
        """
        member = self.proposer.problem.space.members[0]
        for other, failure in self._broken.items():
            refused = start_failures.refused(member, [(other, failure)])
            if refused and refused & set(member.labels(variant.models[0]).items()):
                return failure
        return None

    def fills_batch(self, proposal: Proposal) -> bool:
        """Returns whether to send a full batch as a crash test.

        A finalist gets one on its first repeat, unless the user wrote the loads. After any crash, every measurement but
        a control does, which finds the batch size at which crashes begin.
        """
        is_open = self.proposer.problem.space.searches_loads
        return proposal.role != REFERENCE and (bool(self.history.crashes) or (is_open and proposal.repeat == 1))

    def interpret(self, proposal: Proposal, result: Outcome) -> Outcome:
        """Returns the outcome, with a server's failure to start blamed on the variant if it tunes flags or variables.

        The agent blames its host, as it cannot know that other variants have started.
        """
        failure = result.failure
        if failure is None or failure.cause != Cause.SERVER_ENDED or not self.history.has_result:
            return result
        edits = (edit for own in self.study.named(proposal.point.variant).edits for edit in own)
        if not any(edit.target in (Target.ENVIRONMENT, Target.FLAG) for edit in edits):
            return result
        hint = "It starts without this config's flags and variables. Check their values under tune."
        return replace(result, failure=replace(failure, kind=LOAD_REFUSED, hint=hint, whole_variant=True))

    def note_try(self, proposal: Proposal, result: Outcome, agent: str, now: float) -> bool:
        """Keeps a crash on record, whatever comes of later tries. Returns whether to try again."""
        failure = result.failure
        if failure is None:
            return False
        if failure.may_be_chance and proposal.point.variant not in self._given_another_start:
            self._given_another_start.add(proposal.point.variant)
            return True
        if not failure.is_crash:
            return failure.worth_retrying
        is_known_fault = max(self._crashes.values(), default=0) >= MOST_TRIES
        self._crashes[proposal.point] += 1
        self._learn(
            crash := replace(proposal, role=CRASH), self._save(self._unique_key(agent, now), crash, result, agent, now)
        )
        return failure.worth_retrying and not is_known_fault and not proposal.repeat

    def record(self, proposal: Proposal, result: Outcome, agent: str, now: float) -> Reading:
        """Saves a trial's final outcome, adds it to the history, and returns it as a reading."""
        key = self._unique_key(agent, now) if proposal.role == REFERENCE else self.key(proposal)
        self.checker.note_reading()
        self.controls.add(agent, proposal, result, key, now)
        if proposal.role == REFERENCE and result.failure:
            return Reading(failure=result.failure)
        measurement = self._save(key, proposal, result, agent, now)
        if proposal.role != REFERENCE:
            others = () if proposal.repeat else self.history.records[proposal.point].roles
            self._journal.save(Reuse(key, self._scope, role) for role in others if role != proposal.role)
            self.measured_by[key] = agent
            self.budget.note(proposal, result.seconds)
        self._proposals[key] = proposal
        if result.failure:
            self.study.learn(proposal.point.variant, result.failure)
        if self._lessons != self.study.lessons:
            self.proposer, self._lessons = self._new_proposer(), self.study.lessons
        return self._learn(proposal, measurement)

    def take_back(self, keys: list[str]) -> list[Proposal]:
        """Discards the measurements with these keys, and returns the proposals to measure again.

        Repeats are not among them: confirmation asks anew for those that it still needs.
        """
        proposals = {key: self._proposals.pop(key) for key in keys if key in self._proposals}
        for key, proposal in proposals.items():
            self.history.take_back(proposal, key)
            self.measured_by.pop(key, None)
        self._journal.save([TakenBack(tuple(proposals))] if proposals else [])
        return self.admit(
            [proposal for proposal in proposals.values() if proposal.role != REFERENCE and not proposal.repeat]
        )[0]

    def drop(self, proposal: Proposal) -> None:
        """Forgets a pending proposal that will not be measured."""
        if proposal.role != REFERENCE:
            self.history.pending.pop((proposal.point, proposal.repeat), None)

    def _new_proposer(self) -> Proposer:
        return self.study.proposer_on(self.hardware)

    def _output_findings(self) -> OutputFindings:
        default = self.study.named(self.proposer.problem.space.default)
        return self._journal.contents.output_findings(self.study.sweep, self.hardware.class_id, default)

    def _concerns(self, proposal: Proposal, measurement: Measurement) -> bool:
        return measurement.hardware == self.hardware.class_id

    def _recall(self) -> None:
        """Fills the history with the usable measurements of earlier runs, and discards the outdated ones."""
        contents = self._journal.contents
        stored = [pair for pair in contents.asked(self._scope) if self._concerns(*pair) and pair[0].role != CRASH]
        crashes = [pair for pair in contents.crashes(self.study.sweep) if self._concerns(*pair)]
        # With no success beside them, failures may be the host's set-up, which the user has since mended.
        self._trusts_failures = not self._options.retry_failed and any(not m.outcome.failure for _, m in stored)
        if not self._trusts_failures:
            crashes += [pair for pair in stored if pair[1].outcome.failure and pair[1].outcome.failure.is_crash]
            self._journal.save([TakenBack(tuple(one.key for _, one in crashes))] if crashes else [])
            crashes = []
        usable = [(proposal, one) for proposal, one in stored if self._is_usable(proposal, one)]
        unfair = {one.key: self._why_unfair(one) for proposal, one in stored if proposal.role != REFERENCE}
        self.unfair = Counter(filter(None, unfair.values()))
        outdated = tuple(dict.fromkeys(one.key for _, one in stored if self._why_unfair(one)))
        self._journal.save([TakenBack(outdated)] if outdated else [])  # Or reports would still count them.
        self.controls.recall([(proposal, one.outcome) for proposal, one in usable])
        for proposal, measurement in (*usable, *crashes):
            self._learn(proposal, measurement)

    def _adopt(self) -> None:
        """Adds the first readings that other sweeps took of today's points, so that a search cannot overlook them.

        They are candidates to win, but not the sampler's own, which would use up its points on what others chose.
        """
        contents, space = self._journal.contents, self.proposer.problem.space
        others = (scope for scope in contents.related_scopes(self.study.sweep) if scope != self._scope)
        found = (pair for scope in others for pair in contents.asked(scope) if self._concerns(*pair))
        points = dict.fromkeys(one.point for one, _ in found if one.role in (SEARCH, CURVE) and not one.repeat)
        new = (point for point in points if not self.history.knows(point) and space.has_point(point))
        self.admit([one for point in new if space.allows(point) and self._is_stored(one := Proposal(point, CURVE))])

    def _name(self, variant: Variant) -> None:
        if variant not in self.history.outputs.keys:
            self.history.outputs.name(variant, self.study.named(variant).output_key)

    def _unique_key(self, agent: str, now: float) -> str:
        return digest(self._scope, self.hardware.class_id, agent, now, next(self._numbers))

    def _save(self, key: str, proposal: Proposal, result: Outcome, agent: str, now: float) -> Measurement:
        measurement = Measurement(
            key=key,
            scope=self._scope,
            role=proposal.role,
            variant=self.study.named(proposal.point.variant).id,
            demands=proposal.point.demands,
            repeat=proposal.repeat,
            hardware=self.hardware.class_id,
            agent=agent,
            time=now,
            outcome=replace(result, evidence=None),
            packed_evidence=records.pack(result.evidence) if result.evidence else b"",
            asked_for_sample=True,
            asked_for_fresh_prompts=True,
            counts_aborts=True,
            is_staggered=True,
            stretches=self.study.stretches(proposal.point),
        )
        self._journal.save([measurement])
        return measurement

    def _why_unfair(self, measurement: Measurement) -> str:
        """Returns what an earlier release did wrong in a stored reading, or nothing."""
        if measurement.outcome.failure:
            return ""
        if self.study.writes_prompts and not measurement.asked_for_fresh_prompts:
            return "sent the same prompts again"
        if self.study.has_many_rows and not measurement.asked_for_sample:
            return "took input rows from the top of the file alone"
        if self.study.sweep.engine != TRITON and not measurement.counts_aborts:
            return "may have counted aborted streams as answers"
        models = self._journal.contents.variants[measurement.variant].variant.models
        has_delay = any(model.delay_us and model.batch_limit > 1 for model in models)
        if has_delay and any(one.concurrency > 1 for one in measurement.demands) and not measurement.is_staggered:
            return "may have had clients that a queue delay kept in step"
        return ""

    def _is_usable(self, proposal: Proposal, measurement: Measurement) -> bool:
        if self._why_unfair(measurement):
            return False
        if (failure := audit.checked(measurement.outcome, proposal.point).failure) is None:
            return True
        had_less_time = failure.cause == Cause.SLOW_START and measurement.outcome.seconds < self.study.start_timeout_s
        is_final = self._trusts_failures and failure.is_lasting and not had_less_time
        return is_final or measurement.key in self.measured_by

    def _learn(self, proposal: Proposal, measurement: Measurement) -> Reading:
        is_first = not self.history.has_result and proposal.role != REFERENCE
        self._name(proposal.point.variant)
        reading = self._builder.add(proposal, measurement)
        if is_first and not reading.failure and all(reading.figures):
            absent = self.proposer.problem.goal.absent_objectives(reading.figures)
            self.absent = [tag for tag in absent if tag not in OUTPUT_TAGS]  # Those come with the output check.
        is_broken = reading.failure and reading.failure.whole_variant and not reading.failure.worth_retrying
        if reading.failure and is_broken and not proposal.repeat:
            self._broken[proposal.point.variant] = reading.failure
        return reading

    def searched(self) -> list[tuple[Reading, str | None]]:
        """Returns the search's first readings, each with the agent that took it if this run did."""
        return [
            (one, self.measured_by.get(self.key(Proposal(point, SEARCH)))) for point, one in self.history.firsts(SEARCH)
        ]
