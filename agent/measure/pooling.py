"""From the runs of one load to its figures. Every run counts, so a stall stays in. Pure arithmetic."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from tritune.agent.load.pacing import Capacity
from tritune.agent.load.runs import MEDIAN, Run
from tritune.agent.load.timeline import Timeline, Tokens, Values
from tritune.agent.servers import stages
from tritune.common.histogram import Histogram
from tritune.common.metrics import (
    CACHE_HITS,
    INPUT_TOKENS,
    LATENCY,
    METRICS,
    OUTPUT_TOKENS,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
)
from tritune.common.outcome import Distribution, LoadResult, Stage
from tritune.common.trial import Flag, Load

_SLICE_S = 1.0
_LATENCIES_PER_SLICE = 4
# A stall adds more than each of these to the median latency.
_STALL_BATCHES = 1.5
_STALL_SHARE = 0.4
_SHORTEST_STALL_MS = 5.0
_LONGEST_RANDOM_GAP = 14  # Times the mean gap. One in a million of Poisson arrivals waits longer for the next.


def pool(runs: Sequence[Run], load: Load, capacity: Capacity, as_reported: bool = False) -> LoadResult:
    """Combines the runs of one load into one result.

    With `as_reported`, the user has set how the generator measures, and its figures are taken as they are.
    """
    result = _with_streams(_pool_requests(runs, load, capacity, as_reported), runs)
    return _with_schedules(result, runs, load) if load.arrivals else result


def generator_figures(run: Run) -> LoadResult:
    """Returns only those figures of a run that tell whether its generator was the limit."""
    timings = _timings([run.timeline] if run.timeline else [])
    return _with_streams(LoadResult("", _statistics(timings), lag_ms=run.lag_ms, worker_busy=run.worker_busy), [run])


def _pool_requests(runs: Sequence[Run], load: Load, capacity: Capacity, as_reported: bool) -> LoadResult:
    seconds, requests = [run.seconds for run in runs], [run.requests(load) for run in runs]
    each = [run.reported if as_reported else run.means(load) for run in runs]
    metrics = {}
    for tag in (tag for tag in each[0] if all(tag in figures for figures in each)):
        values = [figures[tag] for figures in each]
        # Without each request's time, all that is known of a pooled percentile is that no run's is exceeded.
        is_tail = METRICS[tag].percentile and tag != MEDIAN
        metrics[tag] = max(values) if is_tail else float(np.average(values, weights=_by(tag, seconds, requests)))
    timelines = [run.timeline for run in runs if run.timeline]
    timings = _timings(timelines)
    metrics = _statistics(timings) | metrics if as_reported else metrics | _statistics(timings)
    if tokens := [timeline.tokens for timeline in timelines if timeline.tokens]:
        metrics |= _token_counts(tokens)
        metrics[TOKEN_THROUGHPUT] = metrics[THROUGHPUT] / load.batch_size * metrics[OUTPUT_TOKENS]
    in_batch = _requests_per_batch(stages_of(runs), load, capacity)
    timed_s = sum(timeline.seconds for timeline in timelines)
    distributions = tuple(distribution(*timing, timed_s, in_batch, capacity.lanes) for timing in timings.items())
    stalled_above_ms = _stall_bound_ms(timings[LATENCY], distributions[0], in_batch) if timings else 0.0
    is_poisson = Flag("request-distribution", "poisson") in load.flags
    return LoadResult(
        load.model,
        metrics,
        requests=round(sum(requests)),
        overloaded=2 * sum(run.seconds for run in runs if run.trend.is_overloaded(load, is_poisson)) >= sum(seconds),
        spread=max(run.trend.spread for run in runs),
        client_busy=fmean(run.client_busy for run in runs),
        seconds=sum(seconds),
        batches=sum(requests) / in_batch,
        distributions=distributions,
        # A long answer takes far longer than the rest, and is no stall.
        stalls=0 if _lengths_vary(tokens) else sum(one.episodes_above(stalled_above_ms) for one in timelines),
        stalled_above_ms=stalled_above_ms,
        pause_ms=_pause_ms(timelines, load, is_poisson),
        cached=stages.cached_share(stages.total(run.served for run in runs)),
        run_latencies_ms=tuple(_mean_without_stalls(run, stalled_above_ms) for run in runs),
        rows_sent=tuple(run.rows for run in runs if run.rows),
        worker_busy=float(np.average([run.worker_busy for run in runs], weights=seconds)),
        asked_tokens=_asked_tokens(tokens, load),
        prompt_words=_prompt_words(load),
        longest_answer=round(max((one.counts.max(initial=0) for one in tokens), default=0)),
    )


def _mean_without_stalls(run: Run, stalled_above_ms: float) -> float:
    latencies_ms = run.timeline.latencies_ms if run.timeline else np.zeros(0)
    usual = latencies_ms[latencies_ms <= stalled_above_ms]
    return float(usual.mean()) if len(usual) else 1000 * run.usual_latency_s


def _with_streams(result: LoadResult, runs: Sequence[Run]) -> LoadResult:
    """Adds what is known of the requests to a language-model server."""
    streams = [run.streams for run in runs if run.streams]
    if not streams:
        return result
    weights = [run.timeline.requests for run in runs if run.timeline]

    def mean(values: list[float]) -> float:
        return float(np.average(values, weights=weights))

    sums = {tag: np.sum([one.counts[tag] for one in streams], axis=0) for tag in streams[0].counts}
    return replace(
        result,
        metrics=result.metrics | {tag: float(part / whole) for tag, (part, whole) in sums.items() if whole},
        stalls=0,  # An engine's latency moves in whole answers as requests wait for a slot.
        asked_tokens=mean([one.asked_tokens for one in streams]),
        prompt_words=mean([one.prompt_words for one in streams]),
        request_delay_ms=mean([one.delay_ms for one in streams]),
        first_token_delay_ms=mean([one.first_token_delay_ms for one in streams]),
        guessed_tokens=any(one.is_guessed for one in streams),
    )


def _with_schedules(result: LoadResult, runs: Sequence[Run], load: Load) -> LoadResult:
    """Adds an open loop's figures. The last run decides on overload, as a hold ends with the first that shows it."""
    assert load.arrivals is not None
    replays = [run.replayed for run in runs if run.replayed]
    # This claims the rate that was asked for. The audit holds that against the rate that was completed.
    seconds = [one.schedule.cycle_s for one in replays]
    shares = np.average([one.served_share for one in replays], weights=seconds)
    whole = [one for one in replays if one.served_rate is None]
    worked = sum(one.timeline.requests for one in whole) / sum(len(one.schedule.due_s) for one in whole) if whole else 1
    factor = load.arrivals.rate * load.batch_size * float(shares) * worked / result.metrics[THROUGHPUT]
    rates = {tag: result.metrics[tag] * factor for tag in (THROUGHPUT, TOKEN_THROUGHPUT) if tag in result.metrics}
    return replace(
        result,
        metrics=result.metrics | rates,
        overloaded=replays[-1].served_share < 1,
        stalls=0,  # Queues come and go by themselves here, and make a tail without any stall.
        pause_ms=0.0
        if load.prompts
        else max(one.pause_ms(stages_of([run])) for one, run in zip(replays, runs, strict=True)),
        lag_ms=max(one.lag_ms for one in replays),
        completed_rate=float(np.average([one.completed_rate for one in replays], weights=seconds)),
    )


def stages_of(runs: Sequence[Run]) -> tuple[Stage, ...]:
    changes = stages.total(run.served for run in runs)
    return stages.stages_of(changes, sum(run.trend.seconds for run in runs))


def distribution(name: str, values_ms: Values, seconds: float, in_batch: float, lanes: int) -> Distribution:
    """Returns a histogram of the timings, with the number of independent samples among them.

    One slow batch makes its own requests late, and those that queue behind it. Together they are one sample.
    """
    in_flight = float(values_ms.sum()) / 1000 / seconds
    return Distribution(name, Histogram.of(values_ms).encode(), len(values_ms) / max(in_batch, in_flight / lanes, 1.0))


def slices_of(timeline: Timeline, load: Load) -> list[Timeline]:
    if load.arrivals and load.arrivals.times_s:  # The seconds of a log differ by nature, so only whole runs compare.
        return [timeline]
    length_s = max(_SLICE_S, _LATENCIES_PER_SLICE * float(np.median(timeline.latencies_ms)) / 1000)
    return [part for part in timeline.parts(max(1, round(timeline.seconds / length_s))) if part.requests]


def _token_counts(tokens: Sequence[Tokens]) -> dict[str, float]:
    outputs, inputs, cached = (
        np.concatenate([getattr(one, name) for one in tokens]) for name in ("counts", "inputs", "cached")
    )
    found = {OUTPUT_TOKENS: float(outputs.mean())}
    if np.nansum(inputs):
        found[INPUT_TOKENS] = float(np.nanmean(inputs))
    if np.nansum(inputs) and not np.isnan(cached).all():  # Some servers tell of hits only where there are any.
        found[CACHE_HITS] = float(np.nansum(cached) / np.nansum(inputs))
    return found


def _asked_tokens(tokens: Sequence[Tokens], load: Load) -> float:
    """Returns the mean length of answer that was asked for. In the user's own input data, a length is only a cap."""
    asked = [one.asked for one in tokens if one.asked is not None and len(one.asked)]
    is_written = load.prompts is not None and bool(load.prompts.output_length or load.prompts.file)
    return float(np.concatenate(asked).mean()) if asked and is_written else 0.0


def _prompt_words(load: Load) -> int:
    """Returns the words of each prompt where all are made up alike, and else 0."""
    prompts = load.prompts
    return prompts.input_length if prompts and not (prompts.file or prompts.input_stddev) else 0


def _lengths_vary(tokens: Sequence[Tokens]) -> bool:
    return any(np.ptp(one.counts) > _STALL_SHARE * one.counts.mean() for one in tokens if len(one.counts))


def _stall_bound_ms(latencies_ms: Values, pooled: Distribution, in_batch: float) -> float:
    """Returns the latency above which a request counts as stalled.

    A request that just misses a batch waits for one more, so a stall is what takes clearly longer than that.
    """
    median_ms = float(np.median(latencies_ms))
    batch_ms = median_ms * in_batch * pooled.independent / len(latencies_ms)
    return median_ms + max(_STALL_BATCHES * batch_ms, _STALL_SHARE * median_ms, _SHORTEST_STALL_MS)


def _pause_ms(timelines: Sequence[Timeline], load: Load, is_poisson: bool) -> float:
    """Returns the longest silence that neither the gaps between requests nor their usual latency explain."""
    if not load.request_rate or load.prompts:
        return 0.0
    gap_s = (_LONGEST_RANDOM_GAP if is_poisson else 1) / load.request_rate
    pauses = (1000 * (one.longest_silence_s - gap_s) - float(np.median(one.latencies_ms)) for one in timelines)
    return max([0.0, *pauses])


def _by(tag: str, seconds: list[float], requests: list[float]) -> list[float]:
    return seconds if tag == THROUGHPUT else requests


def _timings(timelines: Sequence[Timeline]) -> dict[str, Values]:
    parts = defaultdict(list)
    for timeline in timelines:
        for name, values in timeline.timings().items():
            parts[name].append(values)
    merged = {name: np.concatenate(values) for name, values in parts.items()}
    return {name: values for name, values in merged.items() if len(values)}


def _statistics(timings: dict[str, Values]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, values in timings.items():
        found |= {f"{name}_avg": values.mean(), f"{name}_min": values.min(), f"{name}_max": values.max()}
    for metric in METRICS.values():
        if metric.percentile and metric.percentile[0] in timings:
            name, share = metric.percentile
            found[metric.tag] = np.quantile(timings[name], share, method="inverted_cdf")
    return {tag: float(value) for tag, value in found.items() if tag in METRICS}


def _requests_per_batch(parts: Sequence[Stage], load: Load, capacity: Capacity) -> float:
    """Returns the mean number of requests in a batch.

    In a pipeline, it is that of the member that gathers the most. Without Triton's statistics, it is the most that it
    could be.
    """
    seen = [stage.requests / sum(stage.batch_sizes.values()) for stage in parts if stage.mean_batch]
    return max(1.0, max(seen, default=min(capacity.requests_per_batch(load), capacity.in_flight(load))))
