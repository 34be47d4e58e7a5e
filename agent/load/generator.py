"""What the measuring loops ask of a load generator. A new one subclasses `LoadGenerator`, and joins `GENERATORS`."""

import abc
import contextlib
import enum
import math
from dataclasses import dataclass
from typing import Generic, TypeVar

from tritune.agent.load.runs import Run
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.work import Work

SupportedWork = TypeVar("SupportedWork", bound=Work)


class RunKind(enum.Enum):
    WARM_UP = enum.auto()
    READING = enum.auto()
    HOLD = enum.auto()


@dataclass(frozen=True)
class Clients:
    """Asks for one run of a closed loop."""

    kind: RunKind
    span_s: float  # About this long must count. The generator adds the time that its clients need to settle.
    latency_s: float  # What to expect.


@dataclass(frozen=True)
class Replay:
    """Asks for one run of an open loop."""

    schedule: Schedule
    latency_s: float  # What to expect.


class TakeAgain(Exception):
    """A run is lost through its generator's fault. The next try goes to whichever generator suits it then."""


class LoadGenerator(abc.ABC, Generic[SupportedWork]):
    """Sends one load, as often as it is asked to, and counts its failed requests in `work.errors`."""

    def __init__(self, work: SupportedWork, is_alone: bool) -> None:
        self.work = work
        self.is_alone = is_alone  # No other generator supports the work.

    @staticmethod
    @abc.abstractmethod
    def supports(work: Work) -> bool:
        """Returns whether it can send this work's requests at all."""

    def suits(self, order: Clients | Replay) -> bool:
        """Returns whether it would do this run well. If not, it gets the run only where no other generator suits."""
        return True

    @abc.abstractmethod
    async def run_clients(self, order: Clients) -> Run | None:
        """Runs a closed loop. Returns None if the span was too short to give any figures."""

    @abc.abstractmethod
    async def run_schedule(self, order: Replay) -> Run:
        """Sends each request when it is due, and returns a run that has `replayed`."""

    def in_background(self, latency_s: float) -> contextlib.AbstractAsyncContextManager[None]:
        """Keeps the clients at work from before the block until after it. Only models that share a server need it."""
        raise NotImplementedError

    def add_workers(self) -> bool:
        """Makes later runs use more cores. Returns False if they cannot."""
        return False

    @property
    def most_scheduled_requests(self) -> float:
        """Returns the size of the largest schedule that suits it."""
        return math.inf
