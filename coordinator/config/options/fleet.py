"""The options that say which agents measure."""

from dataclasses import dataclass

from tritune.coordinator.config.kinds import (
    COUNT,
    NAMES,
    PATH,
    SWITCH,
    TEXT,
    number,
)
from tritune.coordinator.config.options.declaration import OptionGroup, option


@dataclass(frozen=True)
class FleetOptions(OptionGroup):
    agent: tuple[str, ...] = option(
        NAMES,
        (),
        "The HOST:PORT of an agent to measure on. It may be repeated. If not given: an agent is started on this host.",
    )
    discover: bool = option(SWITCH, False, "Measure on every agent on the local network whose key matches `key`.")
    key: str = option(PATH, "", "The coordinator.key file from `tritune keygen`, which gives access to the agents.")
    ray: str = option(TEXT, "", "The address of a Ray cluster on which to start the agents.")
    ray_max_agents: int = option(COUNT, 1000, "The most agents to start on the Ray cluster.")
    agent_wait: float | None = option(
        number(0, 1e7),
        None,
        "The seconds to wait for an agent when none can be used. If not given: 25 at the start of a sweep, and 60 "
        "later or with Ray.",
    )
    slow_host_tolerance: float = option(
        number(0, 10_000),
        25,
        "The percent by which a host may be slower than others of its hardware class, or than its own best, before "
        "its measurements are taken again. 0 turns the check off.",
    )
    gpus: tuple[str, ...] = option(
        NAMES, ("all",), "The GPUs to use, by nvidia-smi's index or by UUID.", modes="local docker c_api"
    )
    slots: int = option(
        COUNT,
        1,
        "How many points the local agent measures at once, each on its own share of the GPUs and cores.",
        modes="local docker c_api",
    )

    @property
    def has_own_agent(self) -> bool:
        """Returns whether the coordinator starts its own agent, which shares its disk."""
        return not (self.agent or self.discover or self.ray)
