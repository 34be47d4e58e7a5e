"""The answer for one hardware class: what it is, what it gains, and how safely it keeps the constraints."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tritune.common import model_config
from tritune.common.metrics import (
    AVERAGE_LATENCY,
    GPU_MEMORY,
    GPU_POWER,
    METRICS,
    OUTPUT_TAGS,
    P99,
    RAM,
    THROUGHPUT,
    TOKEN_THROUGHPUT,
)
from tritune.common.settings import Target
from tritune.coordinator import words
from tritune.coordinator.engines.paths import label_of
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.gains import BETTER, NO_DIFFERENCE, Gain, gain_of
from tritune.coordinator.ranking.goal import Limit
from tritune.coordinator.ranking.pooling import Interval
from tritune.coordinator.report import start_command
from tritune.coordinator.report.results import QUEUE_DELAY_PATH, USUAL_PATHS, Ranking, Result

_COMPARED = (
    THROUGHPUT,
    P99,
    AVERAGE_LATENCY,
    TOKEN_THROUGHPUT,
    words.FIRST_TOKEN,
    words.BETWEEN_TOKENS,
    GPU_MEMORY,
    GPU_POWER,
)

_SAID_IN_WORDS = re.compile(f"{USUAL_PATHS.pattern}|{re.escape(QUEUE_DELAY_PATH)}")
_WIDE_GAP = 1.3  # Between two loads. The default's best may lie well within such a gap.
_STILL_RISING = 1.1
AS_A_FACTOR = 1.0  # From this gain on, "3 times as much" is plainer than "200% more".


def describe_gain(gain: Gain) -> str:
    def signed(share: float) -> str:
        return f"{round(share, 3) + 0.0:+,.1%}"

    if gain.interval is None or gain.error is None:
        return signed(gain.change)
    if gain.error > words.NEARLY_EVEN * (1 + gain.change):
        return f"{signed(gain.change)} ({signed(gain.interval[0])} to {signed(gain.interval[1])})"
    return f"{signed(gain.change)} ± {gain.error:,.1%}"


@dataclass(frozen=True)
class Margin:
    entry: int
    limit: Limit
    value: float | None
    interval: Interval | None

    @property
    def spare(self) -> float | None:
        return None if self.value is None else self.limit.spare(self.value)

    @property
    def is_close(self) -> bool:
        """Returns whether the interval reaches past the limit."""
        return self.limit.is_crossed_by(self.interval)

    def describe(self, whose: str) -> str:
        subject, bound = f"The {words.metric_name(self.limit.tag)}{whose}", words.bound(self.limit)
        if self.value is None or self.spare is None:
            return f"{subject} was not measured, so it does not keep the limit of {bound}."
        figure, share = words.amount(self.limit.tag, self.value, self.interval), f"{abs(self.spare):.1%}"
        if self.spare < 0:
            return f"{subject} is {figure}, which misses the limit of {bound}{f' by {share}' * bool(self.limit.bound)}."
        has_room = self.limit.bound and self.limit.tag not in OUTPUT_TAGS
        return f"{subject} is {figure}, which keeps the limit of {bound}{f' with {share} to spare' * bool(has_room)}."


def gains(result: Result, ranking: Ranking, row: Estimate, default: Estimate | None = None) -> list[Gain]:
    """Returns a point's gains against a point of the default: unless given, its best under the same goal."""
    default = default or ranking.verdict.default
    if default is None or ranking.is_like_default(row.point.variant):
        return []
    found = []
    for entry, model_goal in enumerate(result.goal.models):
        ours, theirs = row.figures[entry], default.figures[entry]
        asked = [*(tag for tag, _ in model_goal.objectives), *(limit.tag for limit in model_goal.limits)]
        for tag in dict.fromkeys([*asked, *_COMPARED, *([] if GPU_MEMORY in ours else [RAM])]):
            is_repeated = entry > 0 and METRICS[tag].source in ("gpu", "host")
            if ours.get(tag) and theirs.get(tag) and not is_repeated and tag not in OUTPUT_TAGS:
                found.append(gain_of(row, default, entry, tag))
    return found


def objective_gains(result: Result, ranking: Ranking, default: Estimate | None = None) -> list[Gain]:
    asked = [(entry, tag) for entry, tag, _ in result.goal.terms()]
    return [gain for gain in gains(result, ranking, ranking.featured, default) if (gain.entry, gain.tag) in asked]


def risky_match(result: Result, ranking: Ranking) -> Estimate | None:
    """Returns a point of the default that does as well as the winner within the limits, but not safely so."""

    def is_beaten(row: Estimate) -> bool:
        return any(gain.verdict == BETTER for gain in objective_gains(result, ranking, row))

    default = ranking.verdict.default
    if default is None or min(default.standing, ranking.featured.standing) != Standing.SOUND or not is_beaten(default):
        return None
    risky = (row for row in ranking.verdict.by_variant[default.point.variant] if row.standing == Standing.DOUBTFUL)
    return max((row for row in risky if not is_beaten(row)), key=lambda row: (row.repeats, row.score), default=None)


def gain_sentences(result: Result, ranking: Ranking) -> Iterator[str]:
    default = ranking.verdict.default
    if default is None:
        yield "The default config gave no result, so there is nothing to compare with."
    if default is None or not (found := objective_gains(result, ranking)):
        return
    load = words.load_in_words(default.point.demands)
    if not default.passes:
        yield f"The default meets the goal at no load that was tried. It comes nearest with {load}."
        return
    yield f"Under the same goal, the default does best with {load}."
    for gain in found:
        theirs = words.amount(gain.tag, default.figures[gain.entry][gain.tag])
        theirs += of_model(result, gain.entry, gain.tag)
        noise = "that range includes zero" if gain.interval else "that is within the noise of single measurements"
        ending = f": {noise}, so it counts as no difference" * (gain.verdict == NO_DIFFERENCE)
        if gain.change >= AS_A_FACTOR and not ending:
            ending = f", which makes {1 + gain.change:,.1f} times as much"
        yield f"Against its {words.metric_name(gain.tag)} of {theirs}, the change is {describe_gain(gain)}{ending}."
    if risky := risky_match(result, ranking):
        reached = words.amount(found[0].tag, risky.figures[found[0].entry][found[0].tag])
        why = "that was not confirmed"
        if risky.point not in ranking.history.passed_over:
            why = "with too little to spare to rely on"
        yield (
            f"With {words.load_in_words(risky.point.demands)}, the default reached {reached} within the limits, but "
            f"{why}. So what is gained is safety."
        )


def doubt_about_default(result: Result, ranking: Ranking) -> str:
    """Says so if the default's own best load may not have been measured, as under a goal that was given afterwards."""
    default, sweep = ranking.verdict.default, result.sweep
    won = [one for one in objective_gains(result, ranking) if one.change > 0 and one.verdict == BETTER]
    if default is None or not (won and default.passes) or result.is_shared or 0 in sweep.top_loads:
        return ""
    tag, load = won[0].tag, default.point.load
    line = [row for row in ranking.verdict.by_variant[default.point.variant] if row.point.line == default.point.line]
    figures = {row.point.load: row.figures[0].get(tag, 0.0) for row in line if not row.overloaded}
    above = min((row.point.load for row in line if row.point.load > load), default=None)
    below = max((one for one in figures if one < load), default=None)
    has_failed = any(point.line == default.point.line and point.load > load for point, _ in ranking.failures)
    if above is None:
        is_level = below is not None and figures[load] < _STILL_RISING * figures[below]
        is_at_top = bool(sweep.top_loads) and 2 * load > sweep.top_loads[0]
        text = "The default was not measured at a higher load, where it may do better, so the gain may be smaller."
        return "" if is_level or is_at_top or has_failed else text
    if above > max(_WIDE_GAP * load, load + 1) and figures.get(above, 0.0) > _STILL_RISING * figures[load]:
        return (
            "The default was not measured just above its best load. It may reach up to "
            f"{words.amount(tag, figures[above])} there, so the gain may be smaller."
        )
    return ""


def margins(result: Result, row: Estimate) -> list[Margin]:
    return [
        Margin(i, limit, row.figures[i].get(limit.tag), row.intervals[i].get(limit.tag))
        for i, limit in result.goal.limits()
    ]


def margin_sentences(result: Result, row: Estimate) -> list[str]:
    return [one.describe(of_model(result, one.entry, one.limit.tag)) for one in margins(result, row)]


def config_changes(result: Result, ranking: Ranking, row: Estimate) -> dict[str, list[str]]:
    """Returns the top-level fields of config.pbtxt that go and come, a line each, for each model that changes."""
    if result.default is None or not result.is_triton:
        return {}
    pairs = zip(
        result.served_configs(result.default.variant, ranking),
        result.served_configs(row.point.variant, ranking),
        strict=True,
    )
    changes = {}
    for model, (before, after) in zip(result.sweep.models, pairs, strict=True):
        lines = [line for line in difflib.ndiff(field_lines(before), field_lines(after)) if line[0] in "+-"]
        if lines:
            changes[model.name] = lines
    return changes


def smaller_batches(result: Result, row: Estimate) -> Iterator[str]:
    """Triton refuses a request that is larger than the max batch size, so a smaller one can break a client."""
    defaults = result.default.variant.models if result.default and result.is_triton else ()
    for model, ours, theirs in zip(result.sweep.models, row.point.variant.models, defaults, strict=False):
        if ours.max_batch_size < theirs.max_batch_size:
            yield (
                f"Check your clients: {model.name} will refuse a request of more than "
                f"{words.plural(ours.max_batch_size, 'item')}, where it took {theirs.max_batch_size:,}."
            )


def other_changes(result: Result, row: Estimate) -> list[str]:
    """Returns what the variant changes in its models' files, and its command if that has flags or variables."""
    named, lines = result.variants[row.point.variant], []
    for model, edits in zip(result.sweep.models, named.edits, strict=False):
        in_files = (edit for edit in edits if edit.target == Target.FILE)
        lines += [
            f"{model.name}/{one.file}: {'.'.join(map(str, one.keys))} = {label_of(one.value)}" for one in in_files
        ]
    has_flags = result.sweep.server or any(edit.target != Target.FILE for edits in named.edits for edit in edits)
    if result.sweep.command or (result.is_triton and has_flags):
        lines.append(start_command.one_line(result, row.point.variant))
    return lines


def field_lines(config: model_config.ModelConfig) -> list[str]:
    """Returns the config with one line for each top-level field, which is still valid config.pbtxt."""
    lines: list[str] = []
    for line in model_config.render(config).splitlines():
        if line.startswith((" ", "}")):
            lines[-1] += " " + line.strip()
        else:
            lines.append(line)
    return lines


def describe_config(result: Result, ranking: Ranking, row: Estimate) -> str:
    """Returns what a config has, as the end of a sentence."""
    variant = row.point.variant
    settings = words.describe_settings(result.variants[variant], _SAID_IN_WORDS)
    settings = re.sub(r"(?<!\S)env:", "", re.sub(r"(?<!\S)flag:", "--", settings))
    count = variant.gpu_count if result.is_triton else ranking.gpus_taken(row.point)
    gpus = f", on {words.plural(count, 'GPU')}" * bool(count)
    if result.is_one_engine or not result.is_triton:
        engine = "its engine" if result.is_triton else ENGINES[result.sweep.engine].title
        return (f"these settings of {engine}: {settings}" if settings else f"no setting of {engine} changed") + gpus
    parts = (
        _describe_model(result, ranking, row, index)
        + f" for {result.sweep.models[index].name}" * bool(result.working[1:])
        for index in result.working
    )
    return "; ".join(parts) + gpus + f", and sets {settings}" * bool(settings)


def _describe_model(result: Result, ranking: Ranking, row: Estimate, index: int) -> str:
    model, own = result.sweep.models[index], row.point.variant.models[index]
    if model.is_engine:
        return "an engine that batches by itself"
    placement = ranking.behind(row.point)[-1].outcome.placement.get(model.name, str(own.instances))
    groups = (group.strip().partition(":") for group in placement.split("+"))
    instances = " and ".join(
        words.plural(int(count), f"{kind.replace('MODEL', 'self-placed')} instance".strip())
        for count, _, kind in groups
    )
    if model_config.is_sequence(result.configs(row.point.variant)[index]):
        return f"{instances} and a sequence batcher with a max batch size of {own.max_batch_size}"
    if not own.batching or own.batch_limit <= 1:
        return f"{instances} and no dynamic batching"
    waiting = f" and a wait of up to {own.delay_us / 1000:g} ms for a batch to fill" * bool(own.delay_us)
    return (
        f"{instances}{',' if waiting else ' and'} dynamic batching of up to "
        f"{words.plural(own.batch_limit, 'item')}{waiting}"
    )


def of_model(result: Result, entry: int, tag: str) -> str:
    """Returns whose figure it is, where several models share the server. A GPU's figures belong to all."""
    is_own = result.is_shared and METRICS[tag].source not in ("gpu", "host")
    return f" for {result.sweep.entries[entry]}" if is_own else ""
