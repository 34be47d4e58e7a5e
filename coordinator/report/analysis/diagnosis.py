"""What limits a config, read from where its time goes. Where the evidence is thin, it claims nothing."""

from dataclasses import dataclass

from msgspec.structs import replace

from tritune.common.metrics import AVERAGE_LATENCY, GPU_UTILIZATION, QUEUE
from tritune.common.outcome import Stage
from tritune.common.points import ModelVariant
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.report.analysis import engine_limits, shapes
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.analysis.shapes import Finding
from tritune.coordinator.words import number, plural, rate

_FEWEST_REQUESTS = 20
_MOST_SPREAD = 0.25
_READINGS_TO_AVERAGE = 3  # The means of this many say where the time goes, however unsteady each reading was.
_LEAST_COPY_MS = 0.5  # Less is the backend's fixed cost, whatever the tensors' size.
_COMPUTE_WEIGHT = 0.2  # A pipeline's limit shows in a member's queue first, so compute time counts for less.
_COPY_SHARE = 0.35  # Of an execution. Copying that takes less is not worth advice.
_SERVER_SHARE = 0.2  # Of the latency. Where the server takes less, quicker copying would hardly show.
_BUSY_CLIENT = 0.2  # Of its time. A load generator that is this busy holds the load back.
_NOTABLY_BUSY_CLIENT = 0.01  # Less is too little to show as a whole percentage.
_OUTSIDE_SHARE = 0.5  # Of the latency. With this much outside the server, the model is not the limit.
_FILLED_SHARE = 0.5  # Of the batch limit. Batches that are smaller on average count as unfilled.
_DELAY_US_PER_QUEUE_MS = 500  # A queue delay of half the time in the queue explains that wait.
_NOTABLE_WAIT_SHARE = 0.1  # Of the latency. A shorter wait for a batch is not worth advice.
_SATURATED_PERCENT = 85  # A GPU that is this busy has no room for more instances or larger batches.
# The shares of the latency at which queueing or compute is the limit. A pipeline's member has only a part of the
# latency, so less is enough there.
_QUEUE_SHARE, _MEMBER_QUEUE_SHARE = 0.45, 0.3
_COMPUTE_SHARE, _MEMBER_COMPUTE_SHARE = 0.5, 0.25
_NOTABLE_BATCH = 1.05  # A smaller mean batch would be shown as 1.0.


def findings(result: Result, ranking: Ranking, row: Estimate) -> list[Finding]:
    """Returns what limits each model that takes requests, and at most one lesser cause for each."""
    if any(model.is_engine for model in result.sweep.models):  # Triton records neither its queue nor its work.
        return list(engine_limits.findings(result.sweep.entries[0], row.figures[0]))
    measurements = ranking.behind(row.point)
    outcome = measurements[-1].outcome
    names = [model.name for model in result.sweep.models]
    found = shapes.findings(result, ranking)
    misshapen = {one.model for one in found}
    for entry, (name, figures) in enumerate(zip(result.sweep.entries, row.figures, strict=True)):
        loads = [one.outcome.loads[entry] for one in measurements]
        latency = figures.get(AVERAGE_LATENCY, 0.0)
        is_unsteady = len(loads) < _READINGS_TO_AVERAGE and min(load.spread for load in loads) > _MOST_SPREAD
        is_unsteady &= not row.point.is_open_loop  # Its windows differ by their arrivals.
        if not latency or 0 < sum(load.requests for load in loads) < _FEWEST_REQUESTS or is_unsteady:
            continue
        others = set(result.sweep.entries) - {name}
        working = {names[index] for index in result.working} - others
        stages = [stage for stage in outcome.stages if stage.model in working]
        copy_in, infer, copy_out = (figures.get(f"perf_server_compute_{x}", 0.0) for x in ("input", "infer", "output"))
        whole = Stage(name, 0, figures.get(QUEUE, 0.0), copy_in, infer, copy_out)
        limiting = _limiting(stages, name) if stages else whole
        if not limiting.compute_ms or (not stages and working != {name}):  # A pipeline needs its members' figures.
            continue
        if len(stages) == 1 and whole.compute_ms:  # The means of all repeats, as the tables show them.
            limiting = replace(limiting, queue_ms=whole.queue_ms, input_ms=copy_in, infer_ms=infer, output_ms=copy_out)
        model_variant = row.point.variant.models[names.index(limiting.model)] if limiting.model in working else None
        inside = max(whole.queue_ms + whole.compute_ms, limiting.queue_ms + limiting.compute_ms)
        reading = _Reading(
            limiting,
            model_variant,
            latency,
            max(0.0, latency - inside),
            loads[-1].client_busy,
            figures.get(GPU_UTILIZATION),
        )
        own = reading.findings(is_member=len(stages) > 1)
        # Real arrivals seldom fill a batch, and neither more load nor another delay mends differing shapes.
        is_expected = limiting.model in misshapen or (
            row.point.is_open_loop and not (model_variant and model_variant.delay_us)
        )
        found += [one for one in own if not (is_expected and one.kind == "unfilled_batches")][:2]
    return found


def _limiting(stages: list[Stage], entry: str) -> Stage:
    """Returns the member that limits a pipeline: the one in front of which requests pile up, or else the slowest."""

    def delay_ms(stage: Stage) -> float:
        if stage.model == entry:  # Its compute time includes that of the members which it calls.
            return stage.queue_ms
        return stage.queue_ms + _COMPUTE_WEIGHT * stage.compute_ms

    return max(stages, key=delay_ms)


@dataclass(frozen=True)
class _Reading:
    stage: Stage
    model_variant: ModelVariant | None
    latency: float
    outside_ms: float
    client_busy: float
    utilization: float | None

    def findings(self, is_member: bool) -> list[Finding]:
        stage, model_variant, latency = self.stage, self.model_variant, self.latency
        found = []

        def share(ms: float) -> str:
            return f"{number(ms)} ms of the {number(latency)} ms mean latency ({min(1.0, ms / latency):.0%})"

        def claim(kind: str, text: str, advice: str) -> None:
            found.append(Finding(kind, stage.model, text, advice))

        copying = stage.input_ms + stage.output_ms
        batch = stage.mean_batch
        if (
            copying >= max(_LEAST_COPY_MS, _COPY_SHARE * stage.compute_ms)
            and stage.compute_ms + stage.queue_ms >= _SERVER_SHARE * latency
        ):
            claim(
                "copying",
                f"Copying inputs and outputs takes {number(copying)} ms of each {number(stage.compute_ms)} ms "
                "execution.",
                "Send smaller tensors or narrower types, or try shared memory (`shared-memory: system`).",
            )
        if self.client_busy >= _BUSY_CLIENT or self.outside_ms >= _OUTSIDE_SHARE * latency:
            busy = (
                f", and perf_analyzer is busy {self.client_busy:.0%} of its time"
                if self.client_busy >= _NOTABLY_BUSY_CLIENT
                else ""
            )
            claim(
                "load_generator",
                f"The load generator and the transport take {share(self.outside_ms)}{busy}. "
                "The model could do more than this test shows.",
                "Send larger client batches, use shared memory, or give perf_analyzer more cores.",
            )
        if model_variant and model_variant.batching and 0 < batch < _FILLED_SHARE * model_variant.batch_limit:
            delayed = (
                model_variant.delay_us >= _DELAY_US_PER_QUEUE_MS * stage.queue_ms
                and stage.queue_ms >= _NOTABLE_WAIT_SHARE * latency
            )
            claim(
                "unfilled_batches",
                f"Batches do not fill: Triton formed {batch:.1f} items on average, of the "
                f"{model_variant.batch_limit} allowed"
                f"{f', and waiting for more takes {share(stage.queue_ms)}' if delayed else ''}.",
                "Shorten the queue delay, or raise the load."
                if delayed
                else "A higher load or fewer instances would give larger batches.",
            )
            if delayed:
                return found
        gpu = f" GPU utilisation is {self.utilization:.0f}%." if self.utilization else ""
        saturated = (self.utilization or 0) >= _SATURATED_PERCENT
        if stage.queue_ms >= (_MEMBER_QUEUE_SHARE if is_member else _QUEUE_SHARE) * latency:
            busy = f", with {stage.busy_instances:.1f} instances busy" if stage.busy_instances else ""
            more = (
                "another GPU"
                if saturated
                else "more instances or larger batches"
                if model_variant and model_variant.batching
                else "more instances or dynamic batching"
            )
            text = f"Queueing takes {share(stage.queue_ms)}{busy}.{gpu}"
            claim(
                "queueing",
                text,
                f"A lower load would cut latency at little cost. For more throughput, try {more}.",
            )
        elif stage.infer_ms >= (_MEMBER_COMPUTE_SHARE if is_member else _COMPUTE_SHARE) * latency:
            sized = f", in batches of {batch:.1f}" if batch > _NOTABLE_BATCH else ""
            text = f"Compute takes {share(stage.infer_ms)}{sized}.{gpu}"
            faster = "Make the model itself faster: lower precision, an optimised backend, or faster hardware."
            claim("compute", text, faster)
        return found


def edges(result: Result, ranking: Ranking, row: Estimate) -> list[str]:
    """Returns a note for each searched range at whose end the winner sits, as a better config may lie beyond it."""
    if row.point.variant.is_default:
        return []
    stages = {stage.model: stage for stage in ranking.behind(row.point)[-1].outcome.stages}
    notes = []

    def note(what: str, option: str) -> None:
        notes.append(
            f"The winner is at the edge of the searched range, with {what}. A better one may lie beyond it: widen "
            f"run_config_search_{option}."
        )

    for model, model_variant in zip(result.sweep.models, row.point.variant.models, strict=True):
        of = f" of {model.name}" if len(result.sweep.models) > 1 else ""
        (fewest, most), (smallest, largest) = model.tuned_instances, model.tuned_batch
        if fewest < most and model_variant.instances in (most, fewest if fewest > 1 else 0):
            note(
                plural(model_variant.instances, "instance") + of,
                f"{'max' if model_variant.instances == most else 'min'}_instance_count",
            )
        fills = (
            model.name not in stages or stages[model.name].mean_batch >= _FILLED_SHARE * model_variant.max_batch_size
        )
        if smallest < largest == model_variant.max_batch_size and not model_variant.preferred_size and fills:
            note(f"max batch size {largest}{of}", "max_model_batch_size")
    for top, demand in zip(result.sweep.top_loads, row.point.demands, strict=False):
        if (
            top > 1
            and (round(demand.load) >= top if demand.shape.is_open_loop else 2 * demand.load > top)
            and not any(r.point.load > row.point.load for r in ranking.verdict.by_variant[row.point.variant])
        ):
            note(f"a load of {rate(demand.load)}", "max_request_rate" if demand.shape.is_rate else "max_concurrency")
    return notes
