"""Turns a model's options into its part of the goal."""

from tritune.common.errors import InputError
from tritune.coordinator.config.options.goal import GoalOptions
from tritune.coordinator.ranking.goal import Limit, ModelGoal


def model_goal_of(options: GoalOptions, earlier: ModelGoal | None = None) -> ModelGoal:
    """Returns a model's goal from its options. What the options do not say stays as it was in `earlier`."""
    earlier = earlier or ModelGoal()
    merged = {(limit.tag, limit.is_max): limit.bound for limit in earlier.limits} | options.bounds
    bounds = {key: float(bound) for key, bound in merged.items() if bound is not None}
    for (tag, is_max), most in bounds.items():
        if is_max and (least := bounds.get((tag, False), most)) > most:
            raise InputError(
                f"'{tag}' has a min of {least:g} and a max of {most:g}, so nothing could pass. A limit holds until it "
                f"is replaced: give both bounds, or lift one, as in --constraints '{{{tag}: {{min: null}}}}'."
            )
    return ModelGoal(
        options.objectives or earlier.objectives,
        tuple(Limit(tag, bound, is_max) for (tag, is_max), bound in sorted(bounds.items())),
        float(options.weighting) if "weighting" in options.given else earlier.weight,
    )
