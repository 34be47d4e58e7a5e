"""From the runs of one point to its figures. Every run counts, so a stall stays in. Pure arithmetic."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from tritune.agent.load import pacing
from tritune.agent.load.pacing import Capacity, Windows
from tritune.agent.load.perf_analyzer import Pass
from tritune.agent.load.timeline import Timeline, Tokens, Values
from tritune.agent.servers import stages
from tritune.common.histogram import Histogram
from tritune.common.metrics import (
    AVERAGE_LATENCY,
    CACHE_HITS,
    INPUT_TOKENS,
    LATENCY,
    METRICS,
    OUTPUT_TOKENS,
    QUEUE,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
)
from tritune.common.outcome import Distribution, GpuReading, LoadResult, RowsSent, Stage
from tritune.common.trial import Flag, Load

MEDIAN = f"{LATENCY}_p50"
_SLICE_S = 1.0
_LATENCIES_PER_SLICE = 4
# A stall adds more than each of these to the median latency.
_STALL_BATCHES = 1.5
_STALL_SHARE = 0.4
_SHORTEST_STALL_MS = 5.0
_LONGEST_RANDOM_GAP = 14  # Times the mean gap. One in a million of Poisson arrivals waits longer for the next.


@dataclass(frozen=True)
class Run:
    """Holds what one start of a load generator measured."""

    windows: Windows
    reported: dict[str, float]  # By the load generator, over all three windows.
    command: str  # Empty for our own client.
    timeline: Timeline | None = None
    gpus: tuple[GpuReading, ...] = ()  # From the server's metrics endpoint.
    client_busy: float = 0.0
    own_client_busy: float = 0.0
    rows: RowsSent | None = None

    def without_start(self, start_s: float, cycle_s: float = 0.0) -> "Run":
        """Returns the run without its first rounds of requests.

        All clients start at once, which no real traffic does. Those rounds are chosen by their position in the run, not
        by their figures. A load that repeats after `cycle_s` keeps only whole cycles.
        """
        timeline = self.timeline
        if timeline is None or self.windows.had_lead_in or not timeline.requests:
            return self
        if 0 < cycle_s <= timeline.seconds - start_s:
            start_s += (timeline.seconds - start_s) % cycle_s
        return replace(self, timeline=timeline.between(timeline.began + start_s, timeline.ended))

    @property
    def seconds(self) -> float:
        return self.timeline.seconds if self.timeline else self.windows.seconds

    @property
    def usual_latency_s(self) -> float:
        """Returns the mean, kept between the median and the upper quartile so that a stall does not move it.

        It is that of the later half, as latency climbs until every client has had its first answer.
        """
        if self.timeline and self.timeline.requests:
            in_order = self.timeline.latencies_ms[np.argsort(self.timeline.answered)]
            later = in_order[len(in_order) // 2 :]
            return float(np.clip(later.mean(), *np.quantile(later, (0.5, 0.75)))) / 1000
        return self.reported.get(MEDIAN, 1000 * self.windows.latency_s) / 1000

    def requests(self, load: Load) -> float:
        return self.timeline.requests if self.timeline else self.windows.throughput / load.batch_size * self.seconds

    def means(self, load: Load) -> dict[str, float]:
        if self.timeline is None:
            return self.windows.steady(self.reported, load)
        counted, latency_s = self.requests(load) * load.batch_size / self.seconds, self.timeline.latencies_ms.mean()
        return pacing.steady(self.reported, load, counted, float(latency_s) / 1000, self.seconds)


def pool(runs: Sequence[Run], load: Load, capacity: Capacity, as_reported: bool) -> LoadResult:
    """Combines the runs of one load into one result.

    With `as_reported`, the user has set how perf_analyzer measures, and its figures are taken as they are.
    """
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
        overloaded=2 * sum(run.seconds for run in runs if run.windows.is_overloaded(load, is_poisson)) >= sum(seconds),
        spread=max(run.windows.spread for run in runs),
        client_busy=fmean(run.client_busy for run in runs),
        seconds=sum(seconds),
        batches=sum(requests) / in_batch,
        distributions=distributions,
        # A long answer takes far longer than the rest, and is no stall.
        stalls=0 if _lengths_vary(tokens) else sum(one.episodes_above(stalled_above_ms) for one in timelines),
        stalled_above_ms=stalled_above_ms,
        pause_ms=_pause_ms(timelines, load, is_poisson),
        cached=stages.cached_share(stages.total(run.windows.changes() for run in runs)),
        rows_sent=tuple(run.rows for run in runs if run.rows),
        worker_busy=float(np.average([run.own_client_busy for run in runs], weights=seconds)),
        asked_tokens=_asked_tokens(tokens, load),
        prompt_words=_prompt_words(load),
        longest_answer=round(max((one.counts.max(initial=0) for one in tokens), default=0)),
    )


def windows_of(passes: list[Pass], timeline: Timeline, load: Load, had_lead_in: bool) -> Windows:
    """Gives each pass after the first the figures of its part of the timeline, as perf_analyzer would print them."""
    for one, part in zip(passes[1:], timeline.parts(len(passes) - 1), strict=True):
        if part.requests:
            one.throughput = part.requests * load.batch_size / part.seconds
            one.latency_s = float(part.latencies_ms.mean()) / 1000
    return Windows(passes, had_lead_in)


def means_of(windows: Windows, timed_models: Collection[str]) -> dict[str, float]:
    """Returns the means that perf_analyzer would report. As there, an ensemble's times are the sums of its members'."""
    if not windows.throughput:
        return {}
    figures = {THROUGHPUT: windows.throughput, AVERAGE_LATENCY: 1000 * windows.latency_s}
    return figures | server_times(windows, timed_models)


def server_times(windows: Windows, timed_models: Collection[str]) -> dict[str, float]:
    figures: dict[str, float] = defaultdict(float)
    for stage in (one for one in stages.stages_of(windows.changes(), windows.seconds) if one.model in timed_models):
        figures[QUEUE] += stage.queue_ms
        for part in ("input", "infer", "output"):
            figures[f"perf_server_compute_{part}"] += getattr(stage, f"{part}_ms")
    return dict(figures)


def stages_of(runs: Sequence[Run]) -> tuple[Stage, ...]:
    changes = stages.total(run.windows.changes() for run in runs)
    return stages.stages_of(changes, sum(run.windows.seconds for run in runs))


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
