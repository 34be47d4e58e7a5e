"""A job is one trial that the sweep wants done, with all that its result must be told to."""

import functools
from dataclasses import dataclass

from tritune.common.hardware import Hardware
from tritune.common.points import ABLATION, HOLD, REFERENCE, Proposal
from tritune.common.trial import Purpose
from tritune.coordinator import words
from tritune.coordinator.fleet.scheduler import Task
from tritune.coordinator.sweep import savings
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.events import StartTrial
from tritune.coordinator.sweep.output_checks import Order
from tritune.coordinator.sweep.study import Study

_REASONS = {REFERENCE: "control", HOLD: "held", ABLATION: "one setting changed"}


@dataclass(frozen=True, eq=False)
class Job:
    """One trial that is queued or running: an inspection, a measurement or an output check."""

    task: Task
    study: Study
    hardware: Hardware
    campaign: Campaign | None = None  # This and the proposal are None for an inspection.
    proposal: Proposal | None = None
    check: Order | None = None  # Set for an output check.

    @property
    def is_control(self) -> bool:
        return self.proposal is not None and self.proposal.role == REFERENCE

    def start_trial(self, slot: str, attempt: int) -> StartTrial:
        """Returns the instruction that runs it on a slot."""
        campaign, proposal = self.campaign, self.proposal
        start = functools.partial(StartTrial, slot, attempt, self.study.name, proposal, self.describe())
        if campaign is None or proposal is None:
            return start(Purpose.INSPECT, fresh=True)
        if self.check:
            check = self.check
            return start(Purpose.CHECK, check.needs_fresh_start, outputs=check.requests, evaluates=check.is_evaluation)
        proposer, history = campaign.proposer, campaign.history
        may_start, fill_batch = campaign.may_start(proposal.point.variant), campaign.fills_batch(proposal)
        if self.is_control:
            return start(Purpose.CONTROL, may_start and campaign.controls.needs_fresh_start(slot))
        if proposal.role == HOLD:
            return start(Purpose.HOLD, False, fill_batch)
        if not proposal.repeat:
            return start(Purpose.SEARCH, False, fill_batch, bars=savings.bars(proposer, history, proposal))
        purpose = Purpose.SEARCH if savings.is_beaten_default(proposer, history, proposal) else Purpose.REPEAT
        return start(purpose, may_start and not savings.keeps_server(proposer, history, proposal), fill_batch)

    def describe(self) -> str:
        if (proposal := self.proposal) is None:
            return f"{self.study.name}, the idle server and the default config"
        name = words.describe_variant(self.study.named(proposal.point.variant))
        if self.check:
            return f"{name}, its {'quality' if self.check.is_evaluation else 'outputs'}"
        why = _REASONS.get(proposal.role, f"repeat {proposal.repeat}" if proposal.repeat else "")
        return f"{name} at {words.describe_load(proposal.point.demands)}" + (f" ({why})" if why else "")
