"""Chooses the strategy that the options ask for."""

import math
from typing import Any

from tritune.common.engines import OPENAI
from tritune.coordinator.config.options import Options
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.ranking.hold import Hold
from tritune.coordinator.search.brute import GridSearch
from tritune.coordinator.search.climb import HillClimb
from tritune.coordinator.search.confirm import Confirmation, Repeats
from tritune.coordinator.search.engine_search import EngineSearch
from tritune.coordinator.search.guided import GuidedSearch
from tritune.coordinator.search.open_loop import OpenLoopSearch
from tritune.coordinator.search.proposer import Proposer
from tritune.coordinator.search.space import Space
from tritune.coordinator.search.strategy import Strategy


def proposer_of(space: Space, goal: Goal, options: Options) -> Proposer:
    confirms = options.confirm != 0
    repeats = Repeats() if options.confirm is None else Repeats(*[options.confirm] * 3)
    strategy = _strategy(space, goal, options, careful=confirms)
    bisects = strategy.is_exhaustive and (confirms or "run_config_search_max_binary_search_steps" in options.given)
    open_loads = not all(entry.loads_written for entry in space.entries)
    return Proposer(
        strategy,
        Confirmation(strategy, repeats, Hold(options.min_duration), options.num_configs_per_model)
        if confirms
        else None,
        top=options.num_configs_per_model,
        with_curves=not options.concurrency_sweep_disable,
        bisections=options.run_config_search_max_binary_search_steps if bisects and open_loads else 0,
        offline=options.mode == "offline",
        rivals_get_curves="num_configs_per_model" in options.given,
        max_starts=options.max_starts if space.is_one_engine and _limits_starts(options) else math.inf,
    )


def _limits_starts(options: Options) -> bool:
    """A search that was asked to be thorough is limited only by a number that the user gave."""
    return options.engine != OPENAI and (options.run_config_search_mode == "quick" or "max_starts" in options.given)


def _strategy(space: Space, goal: Goal, options: Options, careful: bool) -> Strategy:
    is_searched = not all(entry.loads_written for entry in space.entries)
    is_brute = options.run_config_search_mode == "brute"
    fits_the_starts = space.is_grid and space.count_variants() < options.max_starts  # The winner gets a second.
    if space.is_one_engine and options.run_config_search_mode == "quick" and not fits_the_starts:
        return EngineSearch(space, goal, careful, options.max_starts, is_hurried=bool(options.time_budget))
    if space.is_open_loop and (is_searched or not (is_brute or space.is_grid)):
        return OpenLoopSearch(space, goal, careful, every_variant=is_brute)
    if is_brute or space.is_grid:
        return GridSearch(space, goal, careful, options.early_exit_enable)
    if options.run_config_search_mode == "quick":
        return GuidedSearch(space, goal, careful) if space.is_single else HillClimb(space, goal, careful)
    from tritune.coordinator.search.optuna_search import OptunaSearch

    def applies(name: str, rival: str) -> Any:
        """Returns an option's value, or None if the user gave only its rival.

        Of a count and a percentage the stricter holds, unless the user gave only one.
        """
        return getattr(options, name) if name in options.given or rival not in options.given else None

    pairs = [(f"optuna_{end}_trials", f"{end}_percentage_of_search_space") for end in ("min", "max")]
    return OptunaSearch(
        space,
        goal,
        careful,
        (applies(*pairs[0]), applies(*pairs[1])),
        (applies(*reversed(pairs[0])), applies(*reversed(pairs[1]))),
        options.optuna_early_exit_threshold,
        options.use_concurrency_formula,
    )
