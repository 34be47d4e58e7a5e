"""The whole policy of a sweep, as one state machine: events and the time in, instructions out.

It reads no clock and touches no file or socket. The real run, the replays and the tests all drive this one.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tritune.common import outcome
from tritune.common.engines import OPENAI
from tritune.common.hardware import Hardware
from tritune.common.outcome import Failure, Outcome
from tritune.common.points import CONFIRM, FIRST_HOLD, HOLD, LONE, OUTPUT_CHECK, REFERENCE, SEARCH, Proposal, Variant
from tritune.coordinator import words
from tritune.coordinator.checkpoint.contents import Journal
from tritune.coordinator.checkpoint.names import name_class
from tritune.coordinator.fleet import scheduler as sched
from tritune.coordinator.sweep import events, slow_spells
from tritune.coordinator.sweep.budget import Shares
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.capacity import CapacityCampaign, winner_to_measure
from tritune.coordinator.sweep.controls import Finding
from tritune.coordinator.sweep.ending import OUT_OF_TIME, ending_of
from tritune.coordinator.sweep.events import Event, Instruction, Tell
from tritune.coordinator.sweep.job import Job
from tritune.coordinator.sweep.output_checks import Order
from tritune.coordinator.sweep.starts import Starts
from tritune.coordinator.sweep.study import Study
from tritune.coordinator.sweep.time_left import USUAL_POINT_S
from tritune.coordinator.sweep.timesheet import Timesheet

# A slot rests after a fault, twice as long each time.
_FIRST_REST_S, _LONGEST_REST_S, _MOST_DOUBLINGS = 0.1, 8.0, 10


@dataclass
class _Slot:
    hardware: Hardware
    last: Job | None = None
    attempt: int | None = None  # Of the trial that it runs.
    reading: Job | None = None  # The last job that put a load on the variant which it has running.
    faults: int = 0
    rests_until: float = 0.0


class SweepState:
    """Hands the campaigns' work to the slots, takes in their results, and decides when the sweep ends."""

    def __init__(self, studies: Sequence[Study], journal: Journal, time_budget: float | None, now: float) -> None:
        self.studies, self._journal, self._time_budget = studies, journal, time_budget
        self.campaigns: list[Campaign] = []
        self.is_over = False
        self._scheduler = sched.Scheduler()
        self._slots: dict[str, _Slot] = {}
        self._present: dict[str, set[str]] = defaultdict(set)  # The slots of each hardware class.
        self._jobs: dict[str, Job] = {}
        # Campaigns with nothing to ask for now, and whether their search was over then.
        self._exhausted: dict[Campaign, bool] = {}
        self._followed: dict[Campaign, int] = {}  # Those whose winner's capacity was begun, and their crashes then.
        self._starts: dict[tuple[Study, str], Starts] = defaultdict(Starts)  # By subject and hardware class.
        self._inspected_twice: set[Job] = set()
        self._numbers = itertools.count()
        self._out: list[Instruction] = []
        self._started = self._now = now
        self._shares = Shares(studies, time_budget, now)
        self._has_measured = False
        self._timesheet = Timesheet(now)

    @property
    def slot_counts(self) -> dict[str, int]:
        """Returns the number of slots of each hardware class."""
        return {class_id: len(names) for class_id, names in self._present.items()}

    @property
    def unfinished(self) -> list[Campaign]:
        return [campaign for campaign in self.campaigns if not self._is_finished(campaign)]

    @property
    def seconds_left(self) -> float | None:
        return None if self._time_budget is None else self._started + self._time_budget - self._now

    @property
    def is_stranded(self) -> bool:
        """Returns whether all the work that is left needs hardware of which no slot is there."""
        asking = {campaign.hardware.class_id for campaign in self.campaigns if campaign not in self._exhausted}
        wanted = asking | {job.task.pool for job in self._jobs.values()}
        return not self._present or (bool(wanted) and not any(self._present[class_id] for class_id in wanted))

    def handle(self, event: Event, now: float) -> list[Instruction]:
        """Applies one event, and returns the instructions that follow from it."""
        self._now = now
        match event:
            case _ if self.is_over:
                pass
            case events.SlotJoined(name, hardware):
                self._leave(name, blame=True)
                self._join(name, _Slot(hardware))
            case events.SlotLeft(name, blame):
                self._leave(name, blame)
            case events.TrialEnded(name, attempt, result, sending_s) if name in self._slots:
                self._take_result(name, attempt, result, sending_s)
            case events.Tick():
                self._tick()
            case events.Stopped(reason):
                self._end(reason)
        out, self._out = self._out, []
        saved = self._journal.drain()
        return [events.Save(saved), *out] if saved else out

    def _join(self, name: str, slot: _Slot) -> None:
        """Adds a slot. The first of a hardware class opens that class's campaigns."""
        hardware = slot.hardware
        is_first = hardware.class_id not in self._present
        self._slots[name] = slot
        self._timesheet.join(name, self._now)
        self._present[hardware.class_id].add(name)
        self._tell(sched.Joined(name, hardware.class_id))
        if hardware.class_id not in self._journal.contents.classes:
            if replace(hardware, without_reserve=False).class_id in self._journal.contents.classes:
                text = "Stored readings count the driver's reserve as used GPU memory, and new ones do not."
                self._out.append(Tell(f"{text} So these GPUs are measured afresh, as a hardware class of their own."))
            self._journal.save([name_class(self._journal.contents, hardware)])
        for study in (one for one in self.studies if is_first and one.runs_on(hardware)):
            if study.recall_inspection(hardware):
                self._open(study, hardware)
            else:
                self._submit(Job(self._task(hardware, (study, None)), study, hardware))

    def _leave(self, name: str, blame: bool) -> None:
        if slot := self._slots.pop(name, None):
            self._timesheet.end(name, Outcome(), self._now)
            self._present[slot.hardware.class_id].discard(name)
            for starts in self._starts.values():
                starts.forget(name)
            lost = Failure(outcome.AGENT_LOST, f"{name} was lost while it measured this.", hint="It may be the cause.")
            self._tell(sched.Left(name, blame), Outcome(lost), name)

    def _open(self, study: Study, hardware: Hardware) -> None:
        budget, starts = self._shares.for_search(study), self._starts[study, hardware.class_id]
        campaign = Campaign(study, hardware, self._journal, budget, starts)
        self.campaigns.append(campaign)
        self._out += [Tell(text, "warn") for text in study.take_warnings()]
        for fault, count in campaign.unfair.items():
            readings = words.plural(count, "stored reading")
            self._out.append(Tell(f"{readings} of {study.name} {fault}, and will not be used."))
        if study.sweep.engine == OPENAI and campaign.history.has_result:
            text = f"The checkpoint has readings of {study.sweep.url}, which are used as they are."
            self._out.append(Tell(f"{text} If that server has changed, give another --checkpoint-directory.", "warn"))

    def _open_capacity_campaigns(self) -> None:
        """Opens a capacity campaign for each finished campaign whose winner's capacity is wanted."""
        for main in [
            one for one in self.campaigns if one.study.wants_capacity and not isinstance(one, CapacityCampaign)
        ]:
            if self._followed.get(main, len(main.history.crashes)) != len(main.history.crashes):
                del self._followed[main]  # Its winner has crashed in the open loop.
                self._exhausted.pop(main, None)
            if main in self._followed or not self._is_finished(main):
                continue
            self._followed[main] = len(main.history.crashes)
            if winner := winner_to_measure(main):
                budget = self._shares.for_capacity(main.study, self._now)
                self.campaigns.append(CapacityCampaign(main, winner, self._journal, budget))
                self._out.append(Tell(f"Measuring what one replica of {main.study.named(winner.variant).name} holds."))

    def _take_result(self, name: str, attempt: int, result: Outcome, sending_s: float) -> None:
        slot = self._slots[name]
        if slot.attempt != attempt or (job := slot.last) is None:
            return
        self._timesheet.end(name, result, self._now, sending_s)
        self._starts[job.study, job.hardware.class_id].end(name, result)
        again = bool(result.failure and result.failure.worth_retrying)
        if job.campaign and job.proposal and not job.check:
            result = job.campaign.interpret(job.proposal, result)
            again = job.campaign.note_try(job.proposal, result, name, self._now)
            slot.reading = job
        elif job.campaign and job.proposal and job.check:
            again = False  # The checker counts its own tries.
            if not job.proposal.point.variant.is_default:  # The default also gets requests that may not suit it.
                job.campaign.note_try(job.proposal, result, name, self._now)
        elif result.failure and result.failure.cause == outcome.Cause.UNEXPLAINED and job not in self._inspected_twice:
            again = True
            self._inspected_twice.add(job)
        if failure := result.failure:
            slot.reading = None
        slot.attempt, slot.faults = None, slot.faults + 1 if again else 0
        if failure and again:  # A host in trouble must not burn through the queue.
            slot.rests_until = self._now + min(_LONGEST_REST_S, _FIRST_REST_S * 2 ** min(slot.faults, _MOST_DOUBLINGS))
            self._out.append(Tell(f"{name}: {failure.explain()}", "detail"))
        self._tell(sched.Finished(name, attempt, again), result, name)

    def _tell(self, event: sched.Event, result: Outcome | None = None, slot: str = "") -> None:
        """Passes an event to the scheduler, and follows its answer. `result` settles a task that the event ends."""
        for instruction in self._scheduler.handle(event):
            if isinstance(instruction, sched.Start):
                self._start(instruction)
                continue
            job = self._jobs.pop(instruction.task.id)
            if result is not None:
                self._settle(job, result, slot)
            elif job.campaign and job.check:
                job.campaign.checker.drop(job.check)
                self._exhausted.pop(job.campaign, None)
            elif job.campaign and job.proposal:
                job.campaign.drop(job.proposal)
                self._exhausted.pop(job.campaign, None)

    def _start(self, start: sched.Start) -> None:
        slot, job = self._slots[start.slot], self._jobs[start.task.id]
        campaign, proposal = job.campaign, job.proposal
        slot.last = job
        if not (job.check and slot.reading and slot.reading.task.group == job.task.group):
            slot.reading = None
        if campaign and proposal:
            failure = None if job.check else campaign.known_failure(proposal)
            # Without a failure it is dropped: the start that it was to have has gone to another since.
            if failure or not campaign.may_run(start.slot, proposal.point.variant):
                result = Outcome(failure) if failure else None
                self._tell(sched.Finished(start.slot, start.attempt, False), result, start.slot)
                return
        trial, own = job.start_trial(start.slot, start.attempt), self._starts[job.study, job.hardware.class_id]
        for starts in self._starts.values():
            if starts is not own:
                starts.forget(start.slot)
        own.begin(start.slot, proposal.point.variant if proposal else None, trial.fresh)
        slot.attempt = start.attempt
        self._timesheet.begin(start.slot, job, self._now)
        self._out.append(trial)

    def _settle(self, job: Job, result: Outcome, slot: str) -> None:
        """Passes a job's final outcome to its study or campaign."""
        campaign, proposal = job.campaign, job.proposal
        if campaign is None or proposal is None:
            if job.study.take_inspection(result, job.hardware):
                self._open(job.study, job.hardware)
            return
        if job.check:
            if pairs := campaign.checker.record(job.check, result):
                config = words.describe_variant(job.study.named(proposal.point.variant))
                self._out.append(events.ShowAnswers(config, tuple(pairs)))
            level = "warn" if job.check.is_evaluation else "detail"
            self._out += [Tell(f"{job.describe()}: {result.failure.explain()}", level)] if result.failure else []
            self._reconsider(campaign)
            return
        allowance = campaign.history.host_allowance
        reading = campaign.record(proposal, result, slot, self._now)
        if job.is_control and campaign.history.host_allowance > allowance:
            self._reconsider(campaign)  # The winner may now need a longer hold, or a lighter load.
        if not job.is_control:
            self._has_measured |= proposal.role != LONE
            self._out.append(events.ShowReading(slot, job.describe(), proposal, reading))
            self._reconsider(campaign)
        present = self._present[campaign.hardware.class_id]
        for finding in campaign.controls.findings(slot, present, self._now):
            self._follow(campaign, finding)

    def _reconsider(self, campaign: Campaign) -> None:
        """Has a campaign asked for proposals again, as its history has changed."""
        # Asking again scans the whole grid, and a fixed one has nothing new until its last point is in.
        if not (campaign.proposer.is_fixed and campaign.history.waiting(SEARCH)):
            self._exhausted.pop(campaign, None)

    def _follow(self, campaign: Campaign, found: Finding) -> None:
        """Queues again the measurements that a slow spell spoilt, and reports the spell."""
        for proposal in campaign.take_back(found.retaken):
            self._submit(self._job(campaign, proposal))
        if found.retaken:
            self._exhausted.pop(campaign, None)
        self._journal.save(slow_spells.records_of(campaign, found))
        self._out += slow_spells.messages_of(campaign, found, self._now)

    def _tick(self) -> None:
        if self.seconds_left is not None and self.seconds_left <= 0 and self._has_measured:
            self._out.append(Tell("The time budget is spent. The same command again would go on from here."))
            self._end(OUT_OF_TIME)
            return
        for job in [job for job in self._jobs.values() if self._is_pointless(job)]:
            self._tell(sched.Withdrawn(job.task.id))
        self._dispatch()
        self._open_capacity_campaigns()
        self._save_timesheet(is_last=False)
        if self._present and not self._jobs and all(map(self._is_finished, self.campaigns)):
            self._end("")

    def _dispatch(self) -> None:
        """Gives each idle slot work: on its running variant, on a new one, or else a share of another slot's."""
        idle = [name for name in self._scheduler.idle() if self._slots[name].rests_until <= self._now]
        for name in self._slots if idle else ():
            self._scheduler.handle(sched.Barred(name, self._is_barred(name)))
        idle = [name for name in idle if not self._checks_running_variant(name)]
        for name in idle:
            # A failure that is known beforehand ends at once, and leaves the slot free.
            while self._slots[name].attempt is None and self._offer_work(name):
                pass
        for name in (name for name in idle if self._slots[name].attempt is None):
            start_s = max((campaign.history.start_s for campaign in self._campaigns_of(name)), default=0.0)
            # Another slot's points are left to it if it would be through with them before a start ends.
            self._tell(sched.Ready(name, fewest_to_split=math.ceil(start_s / USUAL_POINT_S)))
            if self._slots[name].attempt is None and self._order_control(name, is_spare=True):
                self._tell(sched.Ready(name))

    def _offer_work(self, name: str) -> bool:
        """Queues a control or other work for a slot, and returns whether the slot took any."""
        before = self._slots[name].last
        urgent = (one for one in self._campaigns_of(name) if one.controls.is_urgent(name, self._now))
        if (campaign := next(urgent, None)) and not (self._goes_on_holding(name) or self._keeps_its_engine(name)):
            self._submit_control(campaign, name)
        else:
            if not self._is_barred(name) and not self._scheduler.has_work_for(name):
                self._find_work(name)
            self._order_control(name, is_spare=False)
        self._tell(sched.Ready(name))
        return self._slots[name].last is not before

    def _checks_running_variant(self, name: str) -> bool:
        """Returns whether the slot is now busy with an output check, or keeps its variant running for one."""
        job = self._slots[name].reading
        if job is None or job.campaign is None or job.proposal is None:
            return False
        checker = job.campaign.checker
        if order := checker.after_reading(job.proposal, functools.partial(job.campaign.may_run, name)):
            is_running = order.point.variant == job.proposal.point.variant
            self._submit_check(job.campaign, order, name, job.task.group if is_running else None)
            self._tell(sched.Ready(name))
            return True
        return checker.must_wait(job.proposal)

    def _find_work(self, name: str) -> None:
        if not self._order_overdue_check(name, is_ending=False):
            self._propose(name)
            if not self._scheduler.has_work_for(name):
                self._order_overdue_check(name, is_ending=True)

    def _order_overdue_check(self, name: str, is_ending: bool) -> bool:
        for campaign in self._campaigns_of(name):
            is_due = not is_ending or (campaign in self._exhausted and not campaign.history.pending)
            if is_due and (order := campaign.checker.overdue(is_ending, functools.partial(campaign.may_run, name))):
                self._submit_check(campaign, order, name)
                return True
        return False

    def _submit_check(self, campaign: Campaign, order: Order, name: str, group: Hashable = None) -> None:
        """Queues an output check on one slot.

        With the group of the slot's last reading, that variant's other points stay the slot's own.
        """
        campaign.checker.begin(order)
        task = self._task(campaign.hardware, group or (campaign.study, order.point.variant, 0), pinned=name)
        self._submit(Job(task, campaign.study, campaign.hardware, campaign, Proposal(order.point, OUTPUT_CHECK), order))

    def _goes_on_holding(self, name: str) -> bool:
        """Returns whether a slot is in the middle of a hold, which a control must not interrupt.

        A control starts another server, after which the hold begins anew. So one may only follow its first step.
        """
        last = self._slots[name].last
        if not (last and last.campaign and last.proposal and last.proposal.role == HOLD) or self._is_barred(name):
            return False
        history, point = last.campaign.history, last.proposal.point
        if len(history.records[point].hold_steps) < 2:
            return False
        if not self._scheduler.has_work_for(name):
            self._propose(name)
        return any(proposal.role == HOLD and proposal.point == point for proposal in history.pending.values())

    def _keeps_its_engine(self, name: str) -> bool:
        """Returns whether a slot's engine has points left, which come before a control to save a start."""
        last = self._slots[name].last
        if not (last and last.campaign and last.proposal and last.campaign.history.is_of_engine):
            return False
        variant, pending = last.proposal.point.variant, last.campaign.history.pending
        if variant.is_default or self._is_barred(name):
            return False
        if not self._scheduler.has_work_for(name):
            self._propose(name)
        return any(proposal.point.variant == variant for proposal in pending.values())

    def _propose(self, name: str) -> None:
        """Queues work from the subject that the slot has running, or else from the first that wants anything."""
        last = self._slots[name].last
        for campaign in sorted(self._campaigns_of(name), key=lambda one: last is None or one is not last.campaign):
            running = last.proposal.point.variant if last and last.proposal and last.campaign is campaign else None
            if proposals := self._proposals(campaign, running):
                for proposal in proposals:
                    self._submit(self._job(campaign, proposal))
                return

    def _proposals(self, campaign: Campaign, running: Variant | None) -> list[Proposal]:
        clock = campaign.budget.clock(campaign.proposer, campaign.history, self._now)
        while self._exhausted.get(campaign) != clock.is_search_over:
            is_open = clock.seconds_left > 0 and not campaign.is_hopeless
            wanted, is_news = campaign.admit(campaign.propose(running, clock) if is_open else [])
            if wanted:
                self._exhausted.pop(campaign, None)
                return wanted
            if not is_news:  # The same history would give the same proposal for ever.
                self._exhausted[campaign] = clock.is_search_over
        return []

    def _order_control(self, name: str, is_spare: bool) -> bool:
        """Queues a control on a slot if one is due, and returns whether it was.

        `is_spare` says that the slot has found nothing to do. In the last stage, its closing control then need not wait
        for the other slots.
        """
        last = self._slots[name].last
        for campaign in self._campaigns_of(name):
            history, is_exhausted = campaign.history, campaign in self._exhausted
            is_last_chance = is_exhausted and (not history.pending or (is_spare and self._is_in_last_stage(campaign)))
            is_holding = last and last.proposal and any(one.role == HOLD for one in history.pending.values())
            is_active = is_last_chance or (history.pending and not is_holding) or self._is_barred(name)
            present = self._present[campaign.hardware.class_id]
            is_wanted = is_active and not self._is_finished(campaign)
            if is_wanted and campaign.controls.is_due(name, present, self._now, is_last_chance, history.start_s):
                self._submit_control(campaign, name)
                return True
        return False

    def _submit_control(self, campaign: Campaign, name: str) -> None:
        assert campaign.controls.point is not None
        if not any(job.task.pinned == name for job in self._jobs.values()):  # One that failed waits for its next try.
            self._submit(self._job(campaign, Proposal(campaign.controls.point, REFERENCE), pinned=name))

    def _is_in_last_stage(self, campaign: Campaign) -> bool:
        if campaign.proposer.confirmation:
            return all(proposal.role == HOLD for proposal in campaign.history.pending.values())
        return campaign.proposer.is_fixed

    def _is_finished(self, campaign: Campaign) -> bool:
        if campaign not in self._exhausted or campaign.history.pending:
            return False
        present, controls = self._present[campaign.hardware.class_id], campaign.controls
        return not any(controls.is_awaited(name, present, self._now) for name in present)

    def _is_barred(self, name: str) -> bool:
        """Returns whether an unfinished campaign keeps work from a slot because its host is slow.

        So a host that was slow for one subject is judged afresh for the next.
        """
        present = self._present[self._slots[name].hardware.class_id]
        barring = (one for one in self._campaigns_of(name) if one.controls.is_barred(name, present, self._now))
        return not all(map(self._is_finished, barring))

    def _is_pointless(self, job: Job) -> bool:
        campaign, proposal = job.campaign, job.proposal
        if campaign is None or proposal is None or job.is_control or job.check:
            return False
        if proposal.repeat and proposal.point.variant in campaign.history.crashes:
            return True
        if self._time_budget is None:
            return False
        clock = campaign.budget.clock(campaign.proposer, campaign.history, self._now)
        return clock.seconds_left <= 0 or (clock.is_search_over and proposal.role not in (CONFIRM, HOLD))

    def _end(self, reason: str) -> None:
        unfinished = {one: reason for one in self.campaigns if one not in self._exhausted or one.history.pending}
        for study in (one for one in self.studies if not one.activity):
            ending = ending_of(study, [one for one in self.campaigns if one.study is study], unfinished)
            self._journal.save([ending] if ending != self._journal.contents.endings.get(study.name) else [])
        self._save_timesheet(is_last=True)
        self.is_over = True
        self._out.append(events.End())

    def _save_timesheet(self, is_last: bool) -> None:
        scopes = tuple(study.sweep.scope for study in self.studies if study.is_planned)
        self._journal.save(self._timesheet.due(scopes, self._now, is_last))

    def _campaigns_of(self, name: str) -> list[Campaign]:
        class_id = self._slots[name].hardware.class_id
        own = (campaign for campaign in self.campaigns if campaign.hardware.class_id == class_id)
        return sorted(own, key=lambda campaign: self.studies.index(campaign.study))

    def _submit(self, job: Job) -> None:
        self._jobs[job.task.id] = job
        self._tell(sched.Submitted(job.task))

    def _job(self, campaign: Campaign, proposal: Proposal, pinned: str = "") -> Job:
        # A hold goes on where its variant was repeated last, so it has that repeat's group.
        repeats = (
            [one for one in campaign.history.records[proposal.point].readings if one < FIRST_HOLD]
            if proposal.role == HOLD
            else []
        )
        start_number = 0 if campaign.history.has_slow_starts else max(repeats, default=proposal.repeat)
        group = (campaign.study, proposal.point.variant, start_number)
        if not pinned and not campaign.may_start(proposal.point.variant):
            pinned = next(iter(campaign.starts.slots_with(proposal.point.variant)), "")
        return Job(self._task(campaign.hardware, group, pinned), campaign.study, campaign.hardware, campaign, proposal)

    def _task(self, hardware: Hardware, group: Hashable, pinned: str = "") -> sched.Task:
        return sched.Task(str(next(self._numbers)), hardware.class_id, group, pinned)
