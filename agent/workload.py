"""Fits a load to the served model: its input data, the flags that it needs, and a first look at its speed."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tritune.agent import prompts
from tritune.agent.failures import failed
from tritune.agent.pacing import Capacity
from tritune.agent.probe import Probe
from tritune.agent.triton_client import TritonClient
from tritune.common import model_config, outcome
from tritune.common.input_data import given_shapes
from tritune.common.model_config import ModelConfig
from tritune.common.tree import is_plain_path
from tritune.common.trial import Flag, Load

_QUICK_S = 0.25


@dataclass(frozen=True)
class Workload:
    load: Load
    flags: tuple[Flag, ...]  # The user's, and those that this kind of model or load needs.
    models: tuple[str, ...]
    capacity: Capacity
    first_s: float  # The first inference after loading.
    lone_s: float  # One inference on the idle, warm server.
    gpus_count: bool  # Whether the GPUs' readings will be reported.
    metrics_url: str  # Set where NVML does not see the server.

    @property
    def fixed_windows(self) -> bool:
        named = any(flag.name == "measurement-interval" for flag in self.flags)
        return named or Flag("measurement-mode", "count_windows") in self.flags

    @property
    def own_windows(self) -> bool:
        """False where the user has set how perf_analyzer measures; its figures are then taken as they are."""
        return not self.fixed_windows and not any(flag.name == "stability-percentage" for flag in self.flags)


def locate(flags: Sequence[Flag], inputs: Path) -> tuple[Flag, ...]:
    """Turns the names of files that travelled into paths."""
    for flag in flags:
        if flag.is_file and not is_plain_path(flag.value):
            raise failed(outcome.BAD_LOAD, f"The file name '{flag.value}' would leave its folder.")
    return tuple(Flag(flag.name, str(inputs / flag.value)) if flag.is_file else flag for flag in flags)


def with_input_data(load: Load, config: ModelConfig, inputs: Path, target: Path) -> Load:
    flags = locate(load.flags, inputs)
    if load.prompts and not any(flag.name == "input-data" for flag in flags):
        locate([Flag("", load.prompts.file, bool(load.prompts.file))], inputs)
        prompts.write_input_data(config, load.prompts, given_shapes(flags), inputs, target)
        flags += (Flag("input-data", str(target)),)
    return replace(load, flags=flags)


def capacity_of(configs: Sequence[ModelConfig]) -> Capacity:
    working = [config for config in configs if not model_config.is_ensemble(config)] or configs
    instances, batch_limit = max(map(model_config.instance_count, working)), max(map(model_config.batch_limit, working))
    return Capacity(instances, batch_limit, any(map(model_config.is_sequence, working)))


def needed_flags(load: Load, capacity: Capacity) -> tuple[Flag, ...]:
    needed = []
    if load.prompts:
        needed += [Flag("async"), Flag("streaming")]
    elif load.request_rate:
        needed.append(
            Flag("num-of-sequences" if capacity.in_sequence else "max-threads", str(capacity.in_flight(load)))
        )
    given = {flag.name for flag in load.flags}
    return (*load.flags, *(flag for flag in needed if flag.name not in given))


async def first_look(probe: Probe, client: TritonClient, instances: int) -> tuple[float, float]:
    """The time of the very first inference, and of a lone one once every instance has run."""
    first_s = await probe.run(client)
    if instances > 1:
        for _ in range(2 if first_s < _QUICK_S else 1):
            await asyncio.gather(*(probe.run(client) for _ in range(min(32, instances + 1))))
    lone_s = await probe.run(client)
    return first_s, min(lone_s, await probe.run(client)) if lone_s < _QUICK_S else lone_s
