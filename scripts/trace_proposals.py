"""Prints what each kind of sweep measures, in order: python scripts/trace_proposals.py [NAME]...

A change that is to leave behaviour as it is must leave these as they are. tests/traces has those that are the same on
every machine, which the model-guided ones are not: their single precision rounds otherwise on another CPU.
"""

import functools
import sys
from collections.abc import Callable

from simulated_pipeline import Pipeline

import bench_engine_search
import harness
from engine_surface import Slotted
from replay import Run, Surface, goal_of, replay
from tritune.coordinator.config.options import Options

TIMINGS = [(2, 3, 0, 0), (1, 0.2, 12, 1.5), (8, 1, 0, 0)]


def on_a_table(**options: object) -> Run:
    surface = Surface(harness.ROOT / "scripts/surfaces/surface-linear.csv")
    read = functools.partial(surface.read, noise=0.02, seed=0)
    return replay(surface.space, goal_of(latency_budget=40), read, options=Options(**options))


def of_an_engine() -> Run:
    surface = Slotted(0)
    return bench_engine_search.replayed(surface, surface.goals()[2])


SWEEPS: dict[str, Callable[[], Run]] = {
    "brute": functools.partial(on_a_table, run_config_search_mode="brute", early_exit_enable=True),
    "ensemble": lambda: Pipeline(TIMINGS).sweep(),
    "ensemble-budget": lambda: Pipeline(TIMINGS, latency_budget=90).sweep(),
    "shared-device": lambda: Pipeline(TIMINGS[1:], shared=True, latency_budget=60).sweep(),
    "poisson": lambda: Pipeline(TIMINGS[1:2], arrivals="poisson", latency_budget=80).sweep(),
    "guided": on_a_table,
    "optuna": functools.partial(on_a_table, run_config_search_mode="optuna"),
    "engine": of_an_engine,
}


def trace(name: str) -> str:
    """Returns a line for each measurement: why it was taken, its repeat, each model's config, and the loads."""
    lines = []
    for proposal in SWEEPS[name]().proposals:
        configs = (
            " ".join([f"{model.instances}x{model.batch_limit}+{model.delay_us}", *map("=".join, model.settings)])
            for model in proposal.point.variant.models
        )
        loads = ", ".join(f"{demand.load:g}" for demand in proposal.point.demands)
        lines.append(f"{proposal.role} {proposal.repeat}: {', '.join(configs)} at {loads}\n")
    return "".join(lines)


if __name__ == "__main__":
    print("".join(map(trace, sys.argv[1:] or SWEEPS)), end="")
