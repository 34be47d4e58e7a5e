"""Chooses the sampler and the stages that the options ask for."""

import math
from collections.abc import Callable
from typing import Any

from tritune.common.engines import OPENAI
from tritune.coordinator.config.options import Options
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.hold import Hold
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.proposer import Proposer
from tritune.coordinator.search.samplers.bayes import BayesSampler
from tritune.coordinator.search.samplers.engine import EngineSampler
from tritune.coordinator.search.samplers.grid import EveryVariantSampler, GridSampler
from tritune.coordinator.search.samplers.local import LocalSampler
from tritune.coordinator.search.samplers.sampler import Sampler
from tritune.coordinator.search.samplers.written import WithWrittenPoints
from tritune.coordinator.search.space import Space
from tritune.coordinator.search.stages.best_loads import Baseline, BestLoads
from tritune.coordinator.search.stages.confirmation import Confirmation
from tritune.coordinator.search.stages.curves import Curves
from tritune.coordinator.search.stages.explanations import Ablations, Asides, ForgoneGain
from tritune.coordinator.search.stages.sampling import ControlPoint, Sampling
from tritune.coordinator.search.stages.stage import Stage


def _quick(problem: Problem, options: Options) -> Sampler:
    space = problem.space
    fits_the_starts = space.is_grid and space.count_variants() < options.max_starts  # The winner gets a second.
    if space.is_one_engine and not fits_the_starts:
        return EngineSampler(problem, options.max_starts)
    if space.is_grid:
        return GridSampler(problem, options.early_exit_enable)
    return BayesSampler(problem) if space.is_single and not problem.shape.is_rate else LocalSampler(problem)


def _brute(problem: Problem, options: Options) -> Sampler:
    if problem.space.is_open_loop and problem.space.searches_loads:
        return EveryVariantSampler(problem)
    return GridSampler(problem, options.early_exit_enable)


def _optuna(problem: Problem, options: Options) -> Sampler:
    if problem.space.is_grid:
        return GridSampler(problem, options.early_exit_enable)
    if problem.space.is_open_loop:
        return LocalSampler(problem)
    from tritune.coordinator.search.samplers.optuna import OptunaSampler  # Optuna is an extra.

    def applies(name: str, rival: str) -> Any:
        """Returns an option's value, or None if the user gave only its rival. Of both, the stricter holds."""
        return getattr(options, name) if name in options.given or rival not in options.given else None

    pairs = [(f"optuna_{end}_trials", f"{end}_percentage_of_search_space") for end in ("min", "max")]
    return OptunaSampler(
        problem,
        (applies(*pairs[0]), applies(*pairs[1])),
        (applies(*reversed(pairs[0])), applies(*reversed(pairs[1]))),
        options.optuna_early_exit_threshold,
        options.use_concurrency_formula,
    )


# By the value of run_config_search_mode.
SAMPLERS: dict[str, Callable[[Problem, Options], Sampler]] = {"quick": _quick, "brute": _brute, "optuna": _optuna}


def proposer_of(space: Space, goal: Goal, options: Options) -> Proposer:
    problem = Problem(space, goal)
    sampler = SAMPLERS[options.run_config_search_mode](problem, options)
    if isinstance(sampler, GridSampler):
        stages = [Sampling(sampler), *_after_a_grid(space, options)]
    else:
        # These have found the default's best load already.
        has_baseline = isinstance(sampler, EngineSampler | EveryVariantSampler)
        sampler = WithWrittenPoints(sampler)
        stages = [ControlPoint(), Sampling(sampler), *_after_a_search(space, options, has_baseline)]
    # A search that was asked to be thorough is limited only by a number that the user gave.
    limits_starts = options.run_config_search_mode == "quick" or "max_starts" in options.given
    has_starts = space.is_one_engine and options.engine != OPENAI
    return Proposer(problem, sampler, stages, options.max_starts if has_starts and limits_starts else math.inf)


def _after_a_grid(space: Space, options: Options) -> list[Stage]:
    stages: list[Stage] = []
    if space.searches_loads and (options.confirm != 0 or "run_config_search_max_binary_search_steps" in options.given):
        stages.append(BestLoads(options.num_configs_per_model, options.run_config_search_max_binary_search_steps))
    return [*stages, *_confirming(space, options, then=[]), Asides(None)]


def _after_a_search(space: Space, options: Options, has_baseline: bool) -> list[Stage]:
    top, adds_loads = options.num_configs_per_model, not options.concurrency_sweep_disable
    before: list[Stage] = []
    curves: list[Stage] = []
    if space.searches_loads and not has_baseline and (adds_loads or space.is_open_loop):
        before.append(Baseline())
    if space.searches_loads and adds_loads:
        # The other searches look for the best load themselves.
        if options.run_config_search_mode != "quick" and not space.is_open_loop:
            before.append(BestLoads(top, options.run_config_search_max_binary_search_steps))
        curves.append(Curves(top if "num_configs_per_model" in options.given else 1))
    if adds_loads and not all(entry.batches_written for entry in space.entries) and not space.is_open_loop:
        before.append(Curves(top, over_batches=True))  # These can change the answer.
    return [*before, *_confirming(space, options, then=curves), Asides(top)]


def _confirming(space: Space, options: Options, then: list[Stage]) -> list[Stage]:
    """Returns confirmation and the stages that explain its answer. `then` comes while the winner is still running."""
    # With an engine, each explanation would cost a start.
    settings = 0 if space.is_one_engine else sum(len(member.settings) for member in space.members)
    ablations: list[Stage] = [Ablations(settings)] if settings else []
    if options.confirm == 0:
        return [*then, *ablations]
    confirmation = Confirmation(Hold(options.min_duration), options.num_configs_per_model, options.confirm)
    early: list[Stage] = [Ablations(settings, ahead_of=confirmation)] if settings else []
    forgone: list[Stage] = [] if space.is_one_engine else [ForgoneGain(confirmation.repeats)]
    return [*early, confirmation, *then, *forgone, *ablations]
