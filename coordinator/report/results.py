"""A sweep's results, ranked for each hardware class. Every report is made from this."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from msgspec import structs

from tritune.common import model_config
from tritune.common.engines import TRITON
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.metrics import METRICS, combine
from tritune.common.model_config import ModelConfig
from tritune.common.outcome import Evidence, Failure, GpuReading, Outcome
from tritune.common.points import ASIDE, ModelVariant, Point, Variant
from tritune.coordinator import words
from tritune.coordinator.checkpoint import peer
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.checkpoint.histories import HistoryBuilder
from tritune.coordinator.checkpoint.readings import shown_gpus
from tritune.coordinator.checkpoint.records import (
    Ending,
    Measurement,
    Model,
    NamedVariant,
    SlowHost,
    SlowSpell,
    Sweep,
    TimeSpent,
)
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.engines.triton.configs import flatten, for_host
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.forgone import best_forgone
from tritune.coordinator.ranking.goal import Goal, unmarked
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.hold import Hold
from tritune.coordinator.ranking.outputs import OutputFindings
from tritune.coordinator.ranking.stalls import Stalls, find_stalls
from tritune.coordinator.ranking.verdict import Verdict, judge, judge_again
from tritune.coordinator.report import rerun

# The fields of a config that every table has a column for.
USUAL_PATHS = re.compile(r"max_batch_size|dynamic_batching|instance_group(\[\d+\](\.(count|kind|name))?)?")
QUEUE_DELAY_PATH = "dynamic_batching.max_queue_delay_microseconds"


@dataclass
class Ranking:
    """Holds the results on one hardware class."""

    name: str
    hardware: Hardware
    history: History
    verdict: Verdict
    measurements: dict[tuple[Point, int], Measurement]
    idle: Outcome
    always_gpus: bool
    spells: list[SlowSpell]
    first_crash: str  # What the first one showed.
    goal: Goal
    twins: frozenset[Variant] = frozenset()  # The variants that only spell the default out.
    capacity: "Ranking | None" = None  # The winner's further readings, in an open loop at other rates.

    @functools.cached_property
    def rows(self) -> list[Estimate]:
        return self.verdict.rows

    @functools.cached_property
    def stalls(self) -> Stalls:
        return find_stalls(self.history)

    @functools.cached_property
    def forgone(self) -> Estimate | None:
        """Returns the best point that fails only because its outputs differ."""
        return best_forgone(self.history, self.goal)

    @property
    def featured(self) -> Estimate:
        """Returns the winner, or else what came nearest."""
        return self.rows[0]

    def variant_of(self, row: Estimate) -> Variant:
        """Returns the config that a point stands for. A winner that only spells out the default is the default."""
        default = self.verdict.default
        if default and row is self.verdict.winner and row.point.variant in self.twins:
            return default.point.variant
        return row.point.variant

    @property
    def to_serve(self) -> Variant | None:
        """Returns the config that is named and exported as the answer, if there is one."""
        return self.variant_of(self.verdict.winner) if self.verdict.winner else None

    @functools.cached_property
    def asides(self) -> list[Estimate]:
        """Returns the points that are shown but not ranked."""
        readings = ((point, record.first) for point, record in self.history.records.items() if record.roles == (ASIDE,))
        return [
            Estimate(point, one.figures, ({},) * len(one.figures), ({},) * len(one.figures), overloaded=one.overloaded)
            for point, one in sorted(readings, key=lambda pair: pair[0])
            if one and not one.failure
        ]

    @property
    def failures(self) -> list[tuple[Point, Failure]]:
        return [(point, one.outcome.failure) for (point, _), one in self.measurements.items() if one.outcome.failure]

    @property
    def has_repeats(self) -> bool:
        """Returns whether confirmation began at all."""
        return any(row.repeats for row in self.rows)

    @property
    def tied(self) -> list[Estimate]:
        """Returns the rivals that tie with the winner."""
        return [row for row in self.verdict.tied if row.point.variant not in self.twins]

    def is_like_default(self, variant: Variant) -> bool:
        return variant.is_default or variant in self.twins

    @functools.cached_property
    def rivals(self) -> list[list[Estimate]]:
        """Returns each config's rows, the best first. A twin of the default is left out, unless it is the answer."""
        groups = self.verdict.by_variant
        return [rows for variant, rows in groups.items() if variant not in self.twins or rows[0] is self.featured]

    def behind(self, point: Point) -> list[Measurement]:
        """Returns the measurements that a point's figures come from."""
        return [self.measurements[point, repeat] for repeat in self.history.records[point].counted]

    def gpus_taken(self, point: Point) -> int:
        """Returns the number of GPUs that the server was given."""
        return len(self.behind(point)[-1].outcome.gpus)

    def gpus(self, point: Point) -> list[GpuReading]:
        """Returns each GPU's mean readings at a point.

        Repeats on other hosts have other GPUs, so the last host's stand for all.
        """
        by_uuid = defaultdict(list)
        readings = [shown_gpus(one.outcome, self.always_gpus) for one in self.behind(point)]
        for gpu in (gpu for gpus in readings for gpu in gpus):
            by_uuid[gpu.uuid].append(gpu.metrics)
        return [
            GpuReading(
                gpu.uuid, {tag: fmean(one[tag] for one in by_uuid[gpu.uuid] if tag in one) for tag in gpu.metrics}
            )
            for gpu in readings[-1]
        ]


@dataclass
class Result:
    sweep: Sweep
    goal: Goal
    variants: dict[Variant, NamedVariant]
    rankings: list[Ranking]  # The first is the answer: the cheapest class where prices were given, or else the best.
    slow_hosts: list[SlowHost]
    first_failure: Failure | None
    default: NamedVariant | None
    ending: Ending | None
    runs: list[TimeSpent]  # Those that measured for it.
    evidence: Callable[[Measurement], Evidence]  # Reads a measurement's samples and commands from the disk.
    rerun: str = ""  # The command that goes on with the sweep under this goal, if it is known.
    further_flags: str = ""  # What that command has beside the sweep's own.
    _configs: dict[Variant, list[ModelConfig]] = field(default_factory=dict)
    _flat: dict[Variant, list[dict[str, str]]] = field(default_factory=dict)

    @property
    def is_shared(self) -> bool:
        return len(self.sweep.entries) > 1

    @property
    def is_triton(self) -> bool:
        return self.sweep.engine == TRITON

    @property
    def is_running_server(self) -> bool:
        """Returns whether an engine was measured as it ran, so that there is no config to choose, only a load."""
        return not (self.is_triton or self.sweep.command)

    @property
    def is_imported(self) -> bool:
        return self.sweep.launch_mode == peer.LAUNCH_MODE

    @property
    def is_one_engine(self) -> bool:
        return self.sweep.is_one_engine

    @property
    def where_to_look(self) -> str:
        return f"the log of {ENGINES[self.sweep.engine].title} (--triton-output-path)"

    @property
    def working(self) -> list[int]:
        """Returns the models that have instances: those that take requests first, then their members."""
        models = self.sweep.models
        indices = [index for index, model in enumerate(models) if not model.is_ensemble]
        return sorted(indices, key=lambda index: models[index].name not in self.sweep.entries)

    @property
    def not_measured(self) -> tuple[tuple[str, str], ...]:
        return self.ending.not_measured if self.ending else ()

    def is_confirmed(self, row: Estimate) -> bool:
        """Returns whether a point is confirmed. A point that does not win is never held, and need not be."""
        if self.sweep.hold_s is None:  # What 0.1.0 confirmed stays so, with a warning, unless it failed meanwhile.
            return row.repeats > 0 and not row.broke and row.standing != Standing.CRASHES
        rankings = (one for ranking in self.rankings for one in (ranking, ranking.capacity) if one)
        is_winner = any(row is ranking.verdict.winner for ranking in rankings)
        return Hold(self.sweep.hold_s).confirms(row) if is_winner else row.is_settled

    @property
    def wants_confirmation(self) -> bool:
        """Returns False for a sweep with --confirm 0."""
        if self.sweep.confirms is not None:
            return self.sweep.confirms
        # Earlier releases did not record it. A sweep of theirs that came to its end without any repeat had it.
        was_cut_short = bool(self.not_measured) or (self.ending is None and self.sweep.hold_s is not None)
        return self.is_imported or was_cut_short or any(ranking.has_repeats for ranking in self.rankings)

    def title_on(self, ranking: Ranking) -> str:
        """A server that runs elsewhere may not say what hardware it has."""
        is_known = ranking.hardware.gpus or ranking.hardware.cores
        return f"{self.sweep.subject} on {ranking.name}" if is_known else self.sweep.subject

    def completed_config(self, ranking: Ranking, index: int) -> ModelConfig:
        """Returns a model's config as Triton completed it, as a file need not name the inputs."""
        text = ranking.idle.configs.get(self.sweep.models[index].name)
        return model_config.parse(text) if text else self.configs(ranking.featured.point.variant)[index]

    def name_of(self, row: Estimate) -> str:
        return self.variants[row.point.variant].name

    def in_prose(self, ranking: Ranking, row: Estimate) -> str:
        return "the default config" if ranking.is_like_default(row.point.variant) else self.name_of(row)

    def describe(self, variant: Variant) -> str:
        """Returns a variant's name, and the settings in which it differs from the default."""
        return words.describe_variant(self.variants[variant])

    def configs(self, variant: Variant) -> list[ModelConfig]:
        if variant not in self._configs:
            named = self.variants.get(variant) or self.default
            assert named is not None
            self._configs[variant] = list(map(model_config.parse, named.configs))
        return self._configs[variant]

    def flat_configs(self, variant: Variant) -> list[dict[str, str]]:
        if variant not in self._flat:
            pairs = zip(self.configs(variant), self.sweep.models, variant.models, strict=True)
            self._flat[variant] = [flatten(config) | labels_of(model, own) for config, model, own in pairs]
        return self._flat[variant]

    def served_configs(self, variant: Variant, ranking: Ranking) -> list[ModelConfig]:
        if not self.is_triton:
            return self.configs(variant)
        has_gpu = bool(ranking.hardware.gpus) or self.sweep.launch_mode in ("remote", "imported")
        return [for_host(config, has_gpu, variant.gpu_count) for config in self.configs(variant)]

    def unrankable(self) -> InputError | None:
        """Returns an error if an objective was read nowhere, which would make every config a tie."""
        absent = [self.goal.absent_objectives(row.figures) for ranking in self.rankings for row in ranking.rows]
        if not absent or not all(absent):
            return None
        tag = absent[0][0]
        mend = {
            "gpu": "It needs a GPU that gives this reading; for a CPU model, also always_report_gpu_metrics.",
            "token": "It needs a model that streams tokens.",
            "counts": "It needs a server that tells its counts of tokens.",
            "outputs": "It needs a sweep with the output check.",
        }.get(METRICS[tag].source, "Choose one that this hardware and launch mode give.")
        return InputError(
            f"The objective '{tag}' was not measured for '{self.sweep.subject}', so nothing can be ranked. {mend}"
        )


def labels_of(model: Model, variant: ModelVariant) -> dict[str, str]:
    """Returns the label of each of a model's tuned settings."""
    return {setting.path: setting.default.label for setting in model.settings} | dict(variant.settings)


def settings_of(model: Model, variant: ModelVariant) -> dict[str, Any]:
    """Returns the value of each of a model's tuned settings."""
    values = {
        (setting.path, choice.label): choice.value
        for setting in model.settings
        for choice in (setting.default, *setting.choices)
    }
    # With all_points a variant may have a value that only an earlier sweep searched.
    return {path: values.get((path, label), label) for path, label in labels_of(model, variant).items()}


def totals(row: Estimate) -> dict[str, float]:
    """Returns one set of figures for all of a point's models.

    Across models that share a GPU, throughput adds and latency averages. The host's readings are common to all.
    """
    active = [figures for figures in unmarked(row.figures) if figures]
    if len(active) == 1:
        return active[0]
    common = {tag: value for tag, value in active[0].items() if METRICS[tag].source in ("gpu", "host")}
    derived = {tag: sum(one.get(tag, 0.0) for one in active) for tag in active[0] if METRICS[tag].source == "derived"}
    return combine(active) | common | derived


def gather(contents: Contents, sweep: Sweep, options: ReportOptions, goal: Goal | None = None) -> Result:
    goal = goal or sweep.goal
    classes = {one.hardware for _, one in contents.asked(sweep.scope)} & contents.classes.keys()
    if not any(contents.classes[class_id].hardware.gpus for class_id in classes):
        goal, sweep = goal.without_gpus(), structs.replace(sweep, goal=sweep.goal.without_gpus())
    scopes = [sweep.scope]
    if options.all_points:
        related = (one for one in contents.sweeps if (one.context, one.subject) == (sweep.context, sweep.subject))
        scopes = list(dict.fromkeys([*(one.scope for one in related), sweep.scope]))
    builders: dict[str, HistoryBuilder] = {}
    default = _default_of(contents, sweep)
    variants: dict[Variant, NamedVariant] = {}
    current = (
        {one.variant for proposal, one in contents.asked(sweep.scope) if proposal.point.variant.is_default}
        if scopes[1:]
        else None
    )
    first_crash: dict[str, str] = {}
    ending = contents.endings.get(sweep.subject)
    ending = ending if ending and ending.scope == sweep.scope else None
    for proposal, measurement in (
        *(pair for scope in scopes for pair in contents.asked(scope)),
        *contents.crashes(sweep),
    ):
        is_old_default = (
            current is not None and proposal.point.variant.is_default and measurement.variant not in current
        )
        if is_old_default or measurement.hardware not in contents.classes:
            continue
        if measurement.hardware not in builders:
            outputs = contents.output_findings(sweep, measurement.hardware, default)
            builders[measurement.hardware] = HistoryBuilder(contents, goal, outputs, options.always_report_gpu_metrics)
        history, failure = builders[measurement.hardware].history, measurement.outcome.failure
        builders[measurement.hardware].add(proposal, measurement)
        if failure and failure.is_crash:
            first_crash.setdefault(measurement.hardware, words.describe_failure(failure))
        if ending and measurement.key in ending.passed_over:
            history.passed_over.add(proposal.point)
        variants[proposal.point.variant] = contents.variants[measurement.variant]
    histories = {class_id: builder.history for class_id, builder in builders.items()}
    measurements = {class_id: builder.measurements() for class_id, builder in builders.items()}
    failures = (one.outcome.failure for own in measurements.values() for one in own.values())
    first_failure = next(filter(None, failures), None)
    idle = {one.hardware: one.outcome for one in contents.inspections.values() if one.context == sweep.context}
    rankings = []
    for class_id, history in histories.items():
        known, verdict = contents.classes[class_id], judge_again(history, goal, sweep.goal)
        if verdict.by_variant:
            rankings.append(
                Ranking(
                    known.name,
                    known.hardware,
                    history,
                    verdict,
                    measurements[class_id],
                    idle.get(class_id, Outcome()),
                    options.always_report_gpu_metrics,
                    [one for one in contents.slow_spells if one.scope in scopes and one.hardware == class_id],
                    first_crash.get(class_id, ""),
                    goal,
                )
            )
    for ranking in rankings:
        ranking.twins = _twins_of_default(ranking, variants)
        ranking.capacity = _capacity_of(contents, sweep, ranking, ending.passed_over if ending else ())
    rankings.sort(
        key=lambda b: (min(b.featured.standing, Standing.DOUBTFUL), -goal.excess(b.featured.figures), b.featured.score),
        reverse=True,
    )
    slow = list({host.agent: host for host in contents.slow_hosts if host.scope in scopes}.values())
    runs = [run for run in contents.runs.values() if set(run.scopes) & set(scopes)]
    result = Result(
        sweep, goal, variants, rankings, slow, first_failure, default, ending, runs, contents.measurements.evidence
    )
    result.rerun = rerun.command(sweep, goal, options)
    result.further_flags = rerun.further_flags(sweep, goal, options)
    _put_cheapest_first(result, options)
    return result


def _put_cheapest_first(result: Result, options: ReportOptions) -> None:
    from tritune.coordinator.report import economics  # It prices the classes that this module defines.

    if options.prices_per_hour and (cheapest := economics.cheapest(economics.offers(result, options))):
        result.rankings.sort(key=lambda ranking: ranking is not cheapest.ranking)


def _twins_of_default(ranking: Ranking, variants: dict[Variant, NamedVariant]) -> frozenset[Variant]:
    """Returns the variants that Triton serves just as it serves the default, once it has completed both configs."""
    if (default := ranking.verdict.default) is None or default.point.variant in ranking.history.crashes:
        return frozenset()

    def as_served(row: Estimate) -> object:
        models = row.point.variant.models
        numbers = [(one.instances, one.max_batch_size, one.batching, one.delay_us, one.settings) for one in models]
        return numbers, ranking.gpus_taken(row.point), ranking.behind(row.point)[-1].outcome.placement

    def is_twin(row: Estimate) -> bool:
        variant = row.point.variant
        paths = (path for changes in variants[variant].changes for path in changes)
        is_alike = all(map(USUAL_PATHS.fullmatch, paths)) and as_served(row) == as_served(default)
        return not variant.is_default and (is_alike or variant.configs == default.point.variant.configs)

    return frozenset(variant for variant, rows in ranking.verdict.by_variant.items() if is_twin(rows[0]))


def _capacity_of(contents: Contents, sweep: Sweep, ranking: Ranking, passed_over: Collection[str]) -> Ranking | None:
    """Ranks the readings that were taken to find what one replica of the winner holds, if there are any."""
    winner, goal = ranking.verdict.winner, ranking.goal.for_capacity()
    if winner is None:
        return None
    builder = HistoryBuilder(contents, goal, OutputFindings(), ranking.always_gpus)
    history = builder.history
    for proposal, one in contents.asked(sweep.capacity_scope):
        if one.hardware == ranking.hardware.class_id and proposal.point.is_served_like(winner.point, sweep.arrivals):
            builder.add(proposal, one)
            history.passed_over |= {proposal.point} if one.key in passed_over else set()
    if not (measurements := builder.measurements()):
        return None
    history.take_controls(ranking.history)
    return replace(
        ranking, history=history, verdict=judge(history, goal), measurements=measurements, spells=[], goal=goal
    )


def _default_of(contents: Contents, sweep: Sweep) -> NamedVariant | None:
    """Returns the sweep's default variant.

    The user may have changed the config between sweeps, so a checkpoint can hold several defaults.
    """
    measured = (one.variant for proposal, one in contents.asked(sweep.scope) if proposal.point.variant.is_default)
    defaults = [one for one in contents.variants.values() if one.subject == sweep.subject and one.variant.is_default]
    return contents.variants.get(next(measured, "")) or (defaults[-1] if defaults else None)
