"""What crashes say about the configs that have not crashed yet."""

from tritune.common.points import Variant
from tritune.coordinator.ranking.history import History

_LONGEST_STEP_S = 30.0  # Of a hold. The rest of a failed step's time went into waiting for a model that hung.
_WELL_PAST = 1.5


def items_to_outlast(history: History) -> float:
    """Returns how many items a hold must serve to get well past every crash in an earlier hold.

    A config that crashed in its hold may have worn out, and a slower one would only take longer to get there.
    """
    served = [0.0]
    for record in history.records.values():
        failed = [one for one in record.hold_steps.values() if one.failure and one.failure.is_crash]
        if failed and record.counted:
            last = list(record.counted.values())[-1]
            before_s = record.held_s + max(load.seconds for load in last.loads)
            served.append(last.throughput * (before_s + min(failed[0].failed_after_s, _LONGEST_STEP_S)))
    return _WELL_PAST * max(served)


def proven(history: History) -> set[Variant]:
    """Returns the variants that never crashed, and whose largest batch is no larger than one that has been run."""
    largest = max((size for size, variant in _batches_run(history) if variant not in history.crashes), default=1)
    return {one for one in history.by_variant if one not in history.crashes and _batch_limit(one) <= largest}


def suspects(history: History) -> set[Variant]:
    """Returns the variants that allow batches as large as a crashed one did, unless such batches are proven.

    Where batches above some size are what crashes, every variant that allows them will crash in a burst.
    """
    if not history.crashes or any(len(variant.models) > 1 for variant in history.crashes):
        return set()
    safe = proven(history)
    smallest = min(map(_batch_limit, history.crashes))
    if any(_batch_limit(variant) >= smallest for variant in safe):
        return set()
    return {variant for variant in history.by_variant if _batch_limit(variant) >= smallest}


def _batch_limit(variant: Variant) -> int:
    return max(model.batch_limit for model in variant.models)


def _batches_run(history: History) -> set[tuple[int, Variant]]:
    found = set()
    for point, record in history.records.items():
        for reading in record.readings.values():
            sizes = [size for stage in reading.stages for size in stage.batch_sizes]
            if reading.took_full_batch:
                sizes.append(_batch_limit(point.variant))
            found.add((max(sizes, default=1), point.variant))
    return found
