"""The shapes that a load can have. Each has a level, a number of clients or a rate, that can be raised and lowered."""

import enum


class LoadShape(enum.Enum):
    CLIENTS = "clients"  # Each waits for its answer before it sends again: a closed loop.
    PACED = "paced"  # perf_analyzer's request rate, whose few clients keep to a rate only while they are answered.
    # Open loops, in which requests leave on time whether or not earlier ones were answered.
    CONSTANT = "constant"
    POISSON = "poisson"
    LOG = "log"

    @property
    def is_rate(self) -> bool:
        """Returns whether its level is in requests a second."""
        return self is not LoadShape.CLIENTS

    @property
    def is_open_loop(self) -> bool:
        return self not in (LoadShape.CLIENTS, LoadShape.PACED)

    @property
    def arrivals(self) -> str:
        """Returns its name in options and checkpoints, which only open loops have."""
        return self.value if self.is_open_loop else ""

    def straightened(self, latency: float) -> float:
        """Returns a function of the latency that is nearly a straight line in the level.

        By Little's law, a busy server's latency grows in proportion to its clients. Under a rate it grows without
        bound towards the capacity, and its inverse falls straight to zero there.
        """
        return -1 / latency if self.is_rate else latency
