"""What limits a language-model engine, read from its own metrics. Where it has none, this claims nothing."""

from collections.abc import Iterator, Mapping

from tritune.common.metrics import DRAFTS_ACCEPTED, KV_CACHE_USE, PREEMPTIONS, RUNNING, WAITING
from tritune.coordinator.report.analysis.shapes import Finding
from tritune.coordinator.words import number

_FULL_CACHE = 0.9  # An engine admits no request whose prompt does not fit, so it seldom reaches 100%.
_NOTABLE_PREEMPTIONS = 0.01  # For each request.
_NOTABLE_QUEUE = 0.1  # Of the requests in the server. Fewer only wait for the next step to begin.
_POOR_DRAFTS = 0.3


def findings(model: str, figures: Mapping[str, float]) -> Iterator[Finding]:
    use, preemptions = figures.get(KV_CACHE_USE), figures.get(PREEMPTIONS, 0.0)
    waiting, running = figures.get(WAITING, 0.0), figures.get(RUNNING, 0.0)
    queue = f"{number(waiting)} requests were waiting on average" + (
        f", beside {number(running)} running" if running else ""
    )
    cache = "" if use is None else f"The KV cache was up to {use:.0%} full"
    if preemptions >= _NOTABLE_PREEMPTIONS or (use or 0) >= _FULL_CACHE:
        preempted = f"{number(100 * preemptions)} of every 100 requests were preempted" if preemptions else ""
        evidence = "; ".join(filter(None, [cache, preempted, queue if waiting else ""]))
        advice = "Give the cache more memory or a smaller type, use more GPUs, or admit fewer sequences."
        yield Finding("kv_cache", model, f"The KV cache is the limit. {evidence}.", advice)
    elif waiting > _NOTABLE_QUEUE * (waiting + running):
        evidence = f"{queue}." + (f" {cache}." if cache else "")
        advice = "Allow more sequences or batched tokens, or lower the load for a sooner first token."
        yield Finding("queueing", model, f"Requests wait for a place in the batch: {evidence}", advice)
    elif running:
        evidence = f"{number(running)} requests ran at once, and hardly any waited." + (f" {cache}." if cache else "")
        advice = "Only more load, lighter weights or faster hardware would give more."
        yield Finding("compute", model, f"The model's own steps are the limit: {evidence}", advice)
    if (accepted := figures.get(DRAFTS_ACCEPTED, 1.0)) < _POOR_DRAFTS:
        advice = "The others are wasted work. Try shorter drafts, a better draft model, or no speculation."
        yield Finding("rejected_drafts", model, f"Only {accepted:.0%} of the drafted tokens were accepted.", advice)
