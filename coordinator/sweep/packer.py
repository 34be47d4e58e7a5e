"""The rounds of a packing: it surveys each model, and then plans and proves until a plan's groups have all held."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tritune.common.hardware import Hardware
from tritune.common.metrics import METRICS
from tritune.common.outcome import FELL_BEHIND
from tritune.coordinator import words
from tritune.coordinator.checkpoint.contents import Journal
from tritune.coordinator.packing.boards import Board, boards_of
from tritune.coordinator.packing.corrections import Finding
from tritune.coordinator.packing.groups import GroupLoad
from tritune.coordinator.packing.placement import Placement
from tritune.coordinator.packing.planner import Planner
from tritune.coordinator.packing.proofs import Proofs
from tritune.coordinator.packing.queueing import QueueingPredictor
from tritune.coordinator.packing.survey import Survey
from tritune.coordinator.plan.packing import Question
from tritune.coordinator.plan.subjects import joined
from tritune.coordinator.ranking.estimates import Standing
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.verdict import judge
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.packing_studies import GroupStudy, SurveyStudy
from tritune.coordinator.sweep.rounds import Rounds
from tritune.coordinator.sweep.state import SweepState
from tritune.coordinator.sweep.study import SubjectStudy

_FEWEST_TRIES = 6  # Of groups that share. Otherwise there are as many as there are models.


class Packer(Rounds):
    """Each plan follows from the readings before it alone, so a resumed run retraces the same rounds."""

    is_single = False

    def __init__(self, question: Question, journal: Journal, say: Callable[[str], None]) -> None:
        self.question, self.journal, self._say = question, journal, say
        self.classes: dict[str, Hardware] = {}
        self.surveys: dict[tuple[str, str], Campaign] = {}  # By model and hardware class.
        self.survey_studies: list[SurveyStudy] = []
        self.studies: dict[GroupLoad, GroupStudy] = {}  # Those that have been run.
        self.predictor = QueueingPredictor(question.workloads)
        self.proofs = Proofs(self.predictor)
        self.planner: Planner | None = None
        self.plan = Placement([], [], [], 0.0)
        self.is_out_of_time = False
        self.forgone: Placement | None = None  # A cheaper plan that there was no time to prove.
        super().__init__(self._survey_round(), journal)

    @property
    def prices(self) -> dict[str, float]:
        """Returns the prices by hardware class, where the user gave them by name."""
        given, known = self.question.options.prices_per_hour, self.journal.contents.classes
        found = {key: given[known[key].name] for key in self.classes if known[key].name in given}
        return found if any(found.values()) else {}

    @property
    def boards(self) -> list[Board]:
        return boards_of(self.classes, self.prices)

    def after(self, ended: SweepState, classes: Mapping[str, Hardware], seconds: float) -> Sequence[SubjectStudy]:
        self.is_out_of_time = seconds > (self.question.options.time_budget or math.inf)
        for campaign in ended.campaigns:
            self._learn(campaign, is_finished=campaign not in ended.unfinished or not self.is_out_of_time)
        if isinstance(ended.studies[0], SurveyStudy):
            self.classes |= {key: hardware for key, hardware in classes.items() if key in ended.slot_counts}
        if classes.keys() - self.classes.keys() and not self.is_out_of_time:
            return self._survey_round()
        self._make_plan()
        return [] if self.is_out_of_time else self._proof_round()

    def _survey_round(self) -> list[SurveyStudy]:
        subjects, workloads = self.question.subjects, self.question.workloads
        studies = [SurveyStudy(subjects[name], workloads[name], set(self.classes), self.journal) for name in subjects]
        self.survey_studies += studies
        return studies

    def _make_plan(self) -> None:
        rules, models = self.question.rules, list(self.question.subjects)
        if rules.together:  # One that cannot be served at all must not take its partners with it.
            alone = Planner(self.predictor, models, self.boards, replace(rules, together=()))
            models = [name for (name,) in alone.units]
        self.planner, earlier = Planner(self.predictor, models, self.boards, rules), self.plan
        may_try = self.proofs.shared_tries < max(_FEWEST_TRIES, len(models))
        self.plan = self.planner.plan(self.proofs.standing, may_share_anew=may_try)
        if self.is_out_of_time:  # A dearer plan that has held is worth more than a cheaper guess.
            held = self.planner.plan_of([one for one in self.proofs.standing if self.proofs.is_measured(one)])
            self.plan, self.forgone = (
                (held, self.plan) if held and held.price > self.plan.price else (held or self.plan, None)
            )
        elif self.plan.groups != earlier.groups and not all(map(self.proofs.is_measured, self.plan.groups)):
            groups = [" + ".join(group.shares) for group in self.plan.groups]
            self._say(f"Predicted to fit on {words.plural(len(self.plan.placed), 'slot')}: {words.listing(groups)}.")

    def _proof_round(self) -> list[GroupStudy]:
        """Returns the next load of each group that lacks any. Other loads of the same models wait for a round."""
        loads: dict[tuple[str, ...], GroupLoad] = {}
        for group in self.plan.groups:
            if tuple(group.shares) not in loads and (wanted := self.proofs.begin(group)):
                loads[wanted[0].models] = wanted[0]
        self.studies |= {load: self._study_of(load) for load in loads.values()}
        return [self.studies[load] for load in loads.values()]

    def _study_of(self, load: GroupLoad) -> GroupStudy:
        surveys = [self.surveys[name, load.hardware] for name in load.models]
        subjects = [self.question.subjects[name] for name in load.models]
        subject = joined(subjects, {one.name: one.lead for one in subjects})
        subject.hash_files()
        chosen = [
            (study, survey_of(one).configs[config])
            for one, config in zip(surveys, load.configs, strict=True)
            if isinstance(study := one.study, SurveyStudy)
        ]
        return GroupStudy(subject, load, chosen, self.journal)

    def _learn(self, campaign: Campaign, is_finished: bool) -> None:
        study, key = campaign.study, (campaign.study.name, campaign.hardware.class_id)
        if isinstance(study, SurveyStudy):
            self.surveys[key] = campaign
            if timings := survey_of(campaign).timings(campaign.history):
                self.predictor.add(*key, timings, study.rooms_on(campaign.hardware))
        elif isinstance(study, GroupStudy) and is_finished:
            self.proofs.add(finding := _finding(study, campaign))
            if finding.has_failed:
                self._say(f"{' + '.join(study.load.models)} did not hold, so the plan is made again.")


def survey_of(campaign: Campaign) -> Survey:
    assert isinstance(campaign.proposer.sampler, Survey)
    return campaign.proposer.sampler


def _finding(study: GroupStudy, campaign: Campaign) -> Finding:
    """A load that the host or the load generator could not measure has not failed. It only stays unconfirmed."""
    load, goal, history = study.load, study.sweep.goal, campaign.history
    readings = history.records[study.point].readings.values() if study.point in history.records else []
    failures = [one.failure for one in readings if one.failure]
    has_broken = bool(history.crashes) or any(one.is_lasting for one in failures)
    if (row := next((one for one in judge(history, goal).rows if one.point == study.point), None)) is None:
        return Finding(load, has_broken, has_broken=has_broken)
    is_generators_fault = row.passes and any(one.kind == FELL_BEHIND for one in failures)
    has_failed = has_broken or not (row.standing == Standing.SOUND or is_generators_fault)
    pairs = zip(load.models, goal.models, row.figures, strict=True)
    wrong = tuple(name for name, model, own in pairs if not Goal((model,)).admits_outputs([own]))
    untimed = ((row.figures[entry], one) for entry, one in goal.limits() if not METRICS[one.tag].is_timing)
    has_broken |= any(limit.tag not in own or limit.spare(own[limit.tag]) < 0 for own, limit in untimed)
    return Finding(load, has_failed, row.expected, has_broken, wrong)
