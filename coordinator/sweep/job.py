"""A job is one trial that the sweep wants done, with all that its result must be told to."""

from dataclasses import dataclass

from tritune.common.hardware import Hardware
from tritune.common.points import ABLATION, HOLD, REFERENCE, Proposal
from tritune.coordinator import words
from tritune.coordinator.fleet.scheduler import Task
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.output_checks import Order
from tritune.coordinator.sweep.study import Study

_PURPOSES = {REFERENCE: "control", HOLD: "held", ABLATION: "one setting changed"}


@dataclass(frozen=True, eq=False)
class Job:
    task: Task
    study: Study
    hardware: Hardware
    campaign: Campaign | None = None  # This and the proposal are None for an inspection.
    proposal: Proposal | None = None
    check: Order | None = None  # Set for an output check.

    @property
    def is_control(self) -> bool:
        return self.proposal is not None and self.proposal.role == REFERENCE

    def describe(self) -> str:
        if (proposal := self.proposal) is None:
            return f"{self.study.name}, the idle server and the default config"
        name = words.describe_variant(self.study.named(proposal.point.variant))
        if self.check:
            return f"{name}, its outputs"
        why = _PURPOSES.get(proposal.role, f"repeat {proposal.repeat}" if proposal.repeat else "")
        return f"{name} at {words.describe_load(proposal.point.demands)}" + (f" ({why})" if why else "")
