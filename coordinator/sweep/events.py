"""What the sweep's state machine is told, and what it asks for."""

from dataclasses import dataclass

from tritune.common.answers import OutputRequest
from tritune.common.hardware import Hardware
from tritune.common.outcome import Outcome
from tritune.common.points import Proposal
from tritune.common.trial import Bar, Purpose
from tritune.coordinator.checkpoint.records import Record
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.sweep.differing_answers import Pair


@dataclass(frozen=True)
class SlotJoined:
    slot: str
    hardware: Hardware


@dataclass(frozen=True)
class SlotLeft:
    slot: str
    blame: bool = True  # Whether its trial may have been the cause.


@dataclass(frozen=True)
class TrialEnded:
    slot: str
    attempt: int
    outcome: Outcome
    sending_s: float = 0.0  # What the call took besides the agent's own work, mostly for the model's files.


@dataclass(frozen=True)
class Tick:
    """Time has passed. Work is handed out only on a tick, so that all that has arrived is known first."""


@dataclass(frozen=True)
class Stopped:
    """The sweep is cut short from outside."""

    reason: str


@dataclass(frozen=True)
class StartTrial:
    """Asks for a trial to be run on a slot."""

    slot: str
    attempt: int
    subject: str
    proposal: Proposal | None  # None for the inspection of the idle server and the default config.
    description: str
    # These are as in a `Trial`.
    purpose: Purpose
    fresh: bool
    fill_batch: bool = False
    outputs: tuple[OutputRequest, ...] = ()
    bars: tuple[Bar, ...] = ()
    evaluates: bool = False  # It runs the user's quality_command.


@dataclass(frozen=True)
class Save:
    """Asks for records to be saved. They must be on disk before any later instruction is followed."""

    records: tuple[Record, ...]


@dataclass(frozen=True)
class ShowReading:
    slot: str
    description: str
    proposal: Proposal
    reading: Reading


@dataclass(frozen=True)
class ShowAnswers:
    """Asks for a config's answers to be shown beside the default's."""

    config: str
    pairs: tuple[Pair, ...]


@dataclass(frozen=True)
class Tell:
    """Asks for a message to be shown to the user."""

    text: str
    level: str = "note"  # Or "warn", or "detail".


@dataclass(frozen=True)
class End:
    """Nothing more will be asked for."""


Event = SlotJoined | SlotLeft | TrialEnded | Tick | Stopped
Instruction = StartTrial | Save | ShowReading | ShowAnswers | Tell | End
