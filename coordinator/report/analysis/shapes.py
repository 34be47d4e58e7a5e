"""Finds the models whose requests differ in shape, so that Triton cannot batch them.

The shapes within a pipeline are never seen, so this goes by their effect: requests wait through several executions, and
the batches stay small all the same. Any reading may show it, since such a model often wins with batching off.
"""

from dataclasses import dataclass

from tritune.common.outcome import Stage
from tritune.common.points import ModelVariant
from tritune.coordinator.engines.stored_config import StoredConfig
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result

_EXECUTIONS_WAITED = 1.6  # With equal shapes and room in the next batch, no request waits for more than one.
_SMALL_BATCH = 0.45  # Of the most that a batch may hold.
_FEWEST_REQUESTS = 20


@dataclass(frozen=True)
class Finding:
    kind: str  # docs/results.md lists them.
    model: str
    claim: str
    advice: str


def findings(result: Result, ranking: Ranking) -> list[Finding]:
    found = []
    rankings = [one for one in (ranking, ranking.capacity) if one]
    for index in (index for index in result.working if not result.sweep.models[index].is_engine):
        name = result.sweep.models[index].name
        inputs = " and ".join(f"'{one}'" for one in result.configs.completed(ranking, index).inputs_of_any_shape())
        if not inputs:
            continue
        telling = [
            (stage, point.variant.models[index])
            for one in rankings
            for (point, _), measurement in one.measurements.items()
            for stage in measurement.outcome.stages
            if stage.model == name
            and _is_held_apart(stage, point.variant.models[index], result.configs.of(point.variant)[index])
        ]
        if telling:
            stage, variant = max(telling, key=lambda pair: pair[0].requests)
            claim = (
                f"Requests of differing shapes keep Triton from batching. It formed batches of {stage.mean_batch:.1f} "
                f"on average, of the {variant.batch_limit} allowed, while requests waited for "
                f"{stage.queue_ms / stage.compute_ms:.0f} executions."
            )
            advice = (
                f"Give {inputs} one length by padding, or a few by buckets, or turn on ragged batching "
                "(allow_ragged_batch) if the backend takes it."
            )
            found.append(Finding("differing_shapes", name, claim, advice))
    return found


def _is_held_apart(stage: Stage, variant: ModelVariant, config: StoredConfig) -> bool:
    """Returns whether requests waited for several executions, and batches stayed small all the same."""
    largest_batch = config.largest_batch(variant)
    if not (stage.requests >= _FEWEST_REQUESTS and stage.mean_batch and stage.compute_ms and variant.batch_limit > 1):
        return False
    has_waited = stage.queue_ms - variant.delay_us / 1000 > _EXECUTIONS_WAITED * stage.compute_ms
    return has_waited and stage.batch_of_a_request < _SMALL_BATCH * largest_batch
