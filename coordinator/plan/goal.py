"""Turns a model's options into its part of the goal."""

from tritune.common.metrics import P99, THROUGHPUT
from tritune.coordinator.config.options.goal import GoalOptions
from tritune.coordinator.ranking.goal import Limit, ModelGoal


def model_goal_of(options: GoalOptions, earlier: ModelGoal | None = None) -> ModelGoal:
    """Returns a model's goal from its options. What the options do not say stays as it was in `earlier`."""
    earlier = earlier or ModelGoal()
    limits = [Limit(*limit) for limit in options.constraints] if "constraints" in options.given else earlier.limits
    bounds = {(limit.tag, limit.is_max): limit.bound for limit in limits}
    if options.latency_budget is not None:
        bounds[P99, True] = options.latency_budget
    if options.min_throughput is not None:
        bounds[THROUGHPUT, False] = options.min_throughput
    return ModelGoal(
        options.objectives or earlier.objectives,
        tuple(Limit(tag, float(bound), is_max) for (tag, is_max), bound in sorted(bounds.items())),
        float(options.weighting) if "weighting" in options.given else earlier.weight,
    )
