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
        NAMES, (), "An agent's HOST:PORT; repeatable. With no agent named, a local one is started."
    )
    discover: bool = option(SWITCH, False, "Use every agent on the local network that holds our key.")
    key: str = option(PATH, "", "The coordinator.key from `tritune keygen`.")
    ray: str = option(TEXT, "", "The address of a Ray cluster that places the agents.")
    ray_max_agents: int = option(COUNT, 1000, "The most agents that Ray is asked for.")
    agent_wait: float | None = option(
        number(0, 1e7), None, "Seconds to wait while no agent can be used. If not given: 25 at the start, and 60 later."
    )
    slow_host_tolerance: float = option(
        number(0, 10_000),
        25,
        "The percent by which a host may be slower than its class, or than itself at its best. 0 turns the check off.",
    )
    gpus: tuple[str, ...] = option(NAMES, ("all",), "The GPUs to use, by index or UUID.", modes="local docker c_api")
    slots: int = option(
        COUNT,
        1,
        "Measurements at once on the local agent, each with its own GPUs and cores.",
        modes="local docker c_api",
    )
