"""Each model's part in a window, from two readings of Triton's statistics."""

from collections import Counter
from collections.abc import Iterable

from tritune.agent.servers.triton_client import TritonClient
from tritune.common.outcome import Stage

Counters = dict[str, Counter[str | int]]  # By model. A whole-number key counts the batches of that size.
_PARTS = ("queue", "compute_input", "compute_infer", "compute_output")


async def read_counters(client: TritonClient, models: Iterable[str]) -> Counters:
    counters: Counters = {}
    for model in models:
        counter = counters[model] = Counter()
        for version in await client.statistics(model):
            totals = version.get("inference_stats", {})
            counter["requests"] += int(totals.get("success", {}).get("count", 0))
            counter["cached"] += int(totals.get("cache_hit", {}).get("count", 0))
            for part in _PARTS:
                counter[part] += int(totals.get(part, {}).get("ns", 0))
            for batch in version.get("batch_stats", []):
                counter[int(batch.get("batch_size", 1))] += int(batch.get("compute_infer", {}).get("count", 0))
                counter["busy"] += sum(int(batch.get(part, {}).get("ns", 0)) for part in _PARTS[1:])
    return counters


def changes(before: Counters, after: Counters) -> Counters:
    return {model: counter - before[model] for model, counter in after.items() if model in before}


def total(parts: Iterable[Counters]) -> Counters:
    summed: Counters = {}
    for part in parts:
        for model, counter in part.items():
            summed.setdefault(model, Counter()).update(counter)
    return summed


def stages_of(changed: Counters, seconds: float) -> tuple[Stage, ...]:
    stages = []
    for model, change in changed.items():
        if requests := change["requests"]:
            queue, copy_in, infer, copy_out = (change[part] / requests / 1e6 for part in _PARTS)
            sizes = {size: count for size, count in change.items() if isinstance(size, int)}
            stages.append(
                Stage(model, requests, queue, copy_in, infer, copy_out, change["busy"] / 1e9 / seconds, sizes)
            )
    return tuple(stages)


def cached_share(changed: Counters) -> float:
    """Returns the share of requests that the response cache answered, for the model where that share is largest."""
    hit = (change for change in changed.values() if change["cached"])
    return max((change["cached"] / max(change["requests"], change["cached"]) for change in hit), default=0.0)


def batch_sizes(counters: Counters) -> set[tuple[str, int]]:
    return {(model, size) for model, counter in counters.items() for size in counter if isinstance(size, int)}
