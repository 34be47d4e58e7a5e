"""The work of a sweep: which jobs there are, for which hardware, and what becomes of their results."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from tritune.common.hardware import Hardware
from tritune.common.outcome import Outcome
from tritune.common.trial import Trial
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.checkpoint.names import name_class
from tritune.coordinator.config.options import Options
from tritune.coordinator.fleet.fleet import Place
from tritune.coordinator.fleet.scheduler import Task
from tritune.coordinator.plan.subject import Subject
from tritune.coordinator.report.summary_json import Tally
from tritune.coordinator.report.words import describe_load
from tritune.coordinator.search.points import CONFIRM, REFERENCE, SEARCH, Ask, Variant
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.progress import Progress
from tritune.coordinator.sweep.study import Study

_SEARCH_SHARE = 0.6  # Of a time budget, where the rest is needed to confirm.


@dataclass(frozen=True, eq=False)
class Job:
    """Without an ask it is an inspection."""

    task: Task
    study: Study
    hardware: Hardware
    campaign: Campaign | None = None
    ask: Ask | None = None

    @property
    def is_reference(self) -> bool:
        return self.ask is not None and self.ask.role == REFERENCE

    def trial(self, hardware: Hardware) -> Trial:
        if self.ask is None:
            return self.study.inspection_trial(hardware)
        trial = self.study.plan.trial(self.ask.point, hardware, repeat=self.ask.repeat > 0)
        return replace(trial, rough=self.is_reference)

    def foregone_result(self) -> Outcome | None:
        failure = self.campaign.known_failure(self.ask) if self.campaign and self.ask else None
        return Outcome(failure) if failure else None

    def describe(self) -> str:
        if self.ask is None:
            return f"{self.study.subject.name}, the idle server and the default config"
        why = "reference" if self.is_reference else f"repeat {self.ask.repeat}" if self.ask.repeat else ""
        text = f"{self.study.named(self.ask.point.variant).name} at {describe_load(self.ask.point.demands)}"
        return f"{text} ({why})" if why else text


class Agenda:
    def __init__(self, options: Options, subjects: list[Subject], checkpoint: Checkpoint, progress: Progress) -> None:
        self._options, self._checkpoint, self._progress = options, checkpoint, progress
        self.studies = [Study(subject, checkpoint, progress.warn) for subject in subjects]
        self.campaigns: list[Campaign] = []
        self._places: dict[str, set[str]] = defaultdict(set)  # All that have joined, by class.
        self._exhausted: dict[Campaign, bool] = {}  # Those with nothing to ask for now, and whether in a hurry.
        self._numbers = itertools.count()
        self._started = time.monotonic()
        self._has_measured = False

    @property
    def seconds_left(self) -> float | None:
        budget = self._options.time_budget
        return None if budget is None else budget - (time.monotonic() - self._started)

    @property
    def is_out_of_time(self) -> bool:
        """Never before the first result: a budget too small for anything still gives that."""
        return self.seconds_left is not None and self.seconds_left <= 0 and self._has_measured

    @property
    def is_done(self) -> bool:
        return all(campaign in self._exhausted for campaign in self.campaigns)

    def open_classes(self, jobs: Iterable[Job]) -> set[str]:
        asking = {campaign.hardware.class_id for campaign in self.campaigns if campaign not in self._exhausted}
        return asking | {job.task.pool for job in jobs}

    def is_slow(self, place: str) -> bool:
        return any(campaign.calibration.is_slow(place) for campaign in self.campaigns)

    def tally(self) -> Tally:
        tally = Tally()
        for campaign in self.campaigns:
            campaign.count(tally)
        return tally

    def welcome(self, place: Place) -> list[Job]:
        """The first slot of a hardware class opens that class's campaigns."""
        hardware, known = place.hardware, self._places[place.hardware.class_id]
        is_first = not known
        known.add(place.name)
        if not is_first:
            return []
        if hardware.class_id not in self._checkpoint.classes:
            self._checkpoint.save([name_class(self._checkpoint, hardware)])
        jobs = []
        for study in self.studies:
            if study.recall_inspection(hardware):
                self._open(study, hardware)
            else:
                jobs.append(Job(self._task(hardware, (study, None)), study, hardware))
        return jobs

    async def propose(self, place: Place, last: Job | None) -> list[Job]:
        """From the subject that the slot has loaded if it can, or else from the first that wants anything."""
        own = [campaign for campaign in self.campaigns if campaign.hardware.class_id == place.hardware.class_id]
        own.sort(
            key=lambda campaign: (
                last is None or campaign is not last.campaign,
                self.studies.index(campaign.study),
            )
        )
        for campaign in own:
            loaded = last.ask.point.variant if last and last.ask and last.campaign is campaign else None
            if asks := await self._asks(campaign, loaded):
                return [self._job(campaign, ask) for ask in asks]
        return []

    def references(self, place: Place, is_spare: bool) -> list[Job]:
        """Where hosts' results are ranked together, each measures the reference before, during and after its work.

        A spare slot has found nothing to do. In the last stage it need not wait for the others to finish.
        """
        for campaign in self.campaigns:
            class_id = campaign.hardware.class_id
            if class_id != place.hardware.class_id or campaign.reference is None:
                continue
            closing = not campaign.history.pending or (is_spare and campaign.is_in_last_stage)
            if closing and campaign not in self._exhausted and not self.is_slow(place.name):
                continue
            compared = len(self._places[class_id] | campaign.earlier_hosts) > 1
            if compared and campaign.calibration.is_due(
                place.name, time.monotonic(), closing and campaign in self._exhausted
            ):
                return [self._job(campaign, Ask(campaign.reference, REFERENCE), pinned=place.name)]
        return []

    def settle(self, job: Job, result: Outcome, place: str) -> None:
        campaign, ask = job.campaign, job.ask
        if campaign is None or ask is None:
            if job.study.take_inspection(result, job.hardware):
                self._open(job.study, job.hardware)
            return
        if not job.is_reference:
            self._has_measured = True
            self._progress.result(place, job.describe(), campaign.record(ask, result, place), ask, result.seconds)
            # Asking again scans the whole grid, and a fixed one has nothing new until its last point is in.
            if not (campaign.study.plan.course.strategy.is_fixed and campaign.history.waiting(SEARCH)):
                self._exhausted.pop(campaign, None)
            return
        for slow in campaign.record_reference(result, place):
            self._exhausted.pop(campaign, None)
            self._progress.warn(
                f"{slow.agent} is slower than its class: the reference point takes {slow.slowdown:.2f} times as long "
                f"there. It is kept out of the ranking, and {len(slow.keys)} of its measurements are taken back."
            )

    def drop(self, job: Job) -> None:
        if job.campaign and job.ask and not job.is_reference:
            job.campaign.history.pending.pop((job.ask.point, job.ask.repeat), None)
            self._exhausted.pop(job.campaign, None)

    def is_too_late(self, job: Job) -> bool:
        if job.campaign is None or job.ask is None or job.is_reference or not job.campaign.history.has_result:
            return False
        hurry, over = self._clock(job.campaign)
        return over or (hurry and job.ask.role != CONFIRM)

    def _clock(self, campaign: Campaign) -> tuple[bool, bool]:
        """Whether to stop searching, and whether to stop altogether. Subjects get equal shares of a budget."""
        if self._options.time_budget is None or not campaign.history.has_result:
            return False, False
        share = self._options.time_budget / len(self.studies)
        used = (time.monotonic() - self._started) / share - self.studies.index(campaign.study)
        return used > (_SEARCH_SHARE if campaign.study.plan.course.repeats else 1), used > 1

    async def _asks(self, campaign: Campaign, loaded: Variant | None) -> list[Ask]:
        hurry, over = self._clock(campaign)
        course = campaign.study.plan.course
        while self._exhausted.get(campaign) != hurry:
            asks = []
            if not over and not campaign.is_hopeless:
                # In a thread, so that heartbeats go on. Only this task changes the history.
                asks = await asyncio.to_thread(course.propose, campaign.history, loaded, hurry)
            if not asks:
                self._exhausted[campaign] = hurry
            elif wanted := campaign.admit(asks):
                self._exhausted.pop(campaign, None)
                return wanted
        return []

    def _open(self, study: Study, hardware: Hardware) -> None:
        self.campaigns.append(Campaign(study, hardware, self._checkpoint))

    def _job(self, campaign: Campaign, ask: Ask, pinned: str = "") -> Job:
        group = (campaign.study, ask.point.variant, ask.repeat)
        return Job(self._task(campaign.hardware, group, pinned), campaign.study, campaign.hardware, campaign, ask)

    def _task(self, hardware: Hardware, group: tuple[object, ...], pinned: str = "") -> Task:
        return Task(str(next(self._numbers)), hardware.class_id, group, pinned)
