"""The answer for one hardware class: what to deploy, what it gains, and how safely it keeps the constraints."""

import difflib
import math
from dataclasses import dataclass

from tritune.common import model_config
from tritune.common.engines import title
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
from tritune.common.points import FIRST_HOLD
from tritune.common.settings import Target
from tritune.coordinator import words
from tritune.coordinator.engines.paths import label_of
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.goal import Limit
from tritune.coordinator.ranking.pooling import Interval
from tritune.coordinator.report import deployment, evidence, outputs, start_command, steadiness, tokens
from tritune.coordinator.report.results import Ranking, Result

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


_USUAL_NOISE = 0.03  # Between two lone readings.
_NO_CHANGE = 0.005


@dataclass(frozen=True)
class Gain:
    entry: int
    tag: str
    change: float  # As a share of the default's figure.
    interval: Interval | None

    @property
    def error(self) -> float | None:
        """Returns the distance from the change to the further end of its interval, or None without an interval."""
        return None if self.interval is None else max(self.change - self.interval[0], self.interval[1] - self.change)

    @property
    def verdict(self) -> str:
        low, high = self.interval or (self.change - _USUAL_NOISE, self.change + _USUAL_NOISE)
        if low <= 0 <= high or abs(self.change) <= _NO_CHANGE:
            return "no clear change"
        return "better" if (self.change > 0) == METRICS[self.tag].higher_is_better else "worse"

    def describe(self) -> str:
        def signed(share: float) -> str:
            return f"{round(share, 3) + 0.0:+,.1%}"

        if self.interval is None or self.error is None:
            return signed(self.change)
        if self.error > words.NEARLY_EVEN * (1 + self.change):
            return f"{signed(self.change)} ({signed(self.interval[0])} to {signed(self.interval[1])})"
        return f"{signed(self.change)} ± {self.error:,.1%}"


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

    def describe(self) -> str:
        if self.value is None or self.spare is None:
            return "not measured, so it does not pass"
        unit = "" if self.limit.tag in OUTPUT_TAGS else f" {words.unit(self.limit.tag)}"
        figure = words.figure(self.limit.tag, self.value, self.interval) + unit
        return f"{figure}, {self.spare:.1%} to spare" if self.spare >= 0 else f"{figure}, missed by {-self.spare:.1%}"


def gains(result: Result, ranking: Ranking, row: Estimate) -> list[Gain]:
    """Returns a point's gains against the default's own best point under the same goal."""
    default = ranking.verdict.default
    if default is None or row.point.variant.is_default:
        return []
    found = []
    for entry, model_goal in enumerate(result.goal.models):
        ours, theirs = row.figures[entry], default.figures[entry]
        asked = [*(tag for tag, _ in model_goal.objectives), *(limit.tag for limit in model_goal.limits)]
        for tag in dict.fromkeys([*asked, *_COMPARED, *([] if GPU_MEMORY in ours else [RAM])]):
            is_repeated = entry > 0 and METRICS[tag].source in ("gpu", "host")
            if ours.get(tag) and theirs.get(tag) and not is_repeated and tag not in OUTPUT_TAGS:
                found.append(
                    Gain(entry, tag, ours[tag] / theirs[tag] - 1, _interval_of_change(row, default, entry, tag))
                )
    return found


def _interval_of_change(row: Estimate, base: Estimate, entry: int, tag: str) -> Interval | None:
    """Returns the interval of a metric's relative change from `base`, or None if either lacks an interval.

    It is worked out on logarithms, so that it never reaches a loss of more than 100%.
    """
    ours, theirs = (one.intervals[entry].get(tag) for one in (row, base))
    if not (ours and theirs and ours[0] > 0 and theirs[0] > 0):
        return None
    value, usual = row.figures[entry][tag], base.figures[entry][tag]
    down = math.hypot(math.log(value / ours[0]), math.log(theirs[1] / usual))
    up = math.hypot(math.log(ours[1] / value), math.log(usual / theirs[0]))
    return value / usual * math.exp(-down) - 1, value / usual * math.exp(up) - 1


def margins(result: Result, row: Estimate) -> list[Margin]:
    return [
        Margin(i, limit, row.figures[i].get(limit.tag), row.intervals[i].get(limit.tag))
        for i, limit in result.goal.limits()
    ]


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
    if not result.is_triton:
        return _describe_engine(result, ranking, row)
    placement = ranking.behind(row.point)[-1].outcome.placement
    parts = []
    for index in result.working:
        model, model_variant = result.sweep.models[index], row.point.variant.models[index]
        count, _, kind = placement.get(model.name, str(model_variant.instances)).partition(":")
        instances = (
            words.plural(int(count), f"{kind} instance".strip()) if "+" not in kind else f"instances {count}:{kind}"
        )
        batching = f"dynamic batching {words.describe_batching(model_variant)}"
        if model_config.is_sequence(result.configs(row.point.variant)[index]):
            batching = "its sequence batcher"
        platform = model.platform or "unknown"
        text = f"{instances}, max batch size {model_variant.max_batch_size}, {batching}, platform {platform}"
        if model.is_engine:
            text = f"an engine that batches by itself, platform {platform}"
        parts.append(f"{model.name}: {text}" if len(result.sweep.models) > 1 else text)
    gpus = f", on {words.plural(row.point.variant.gpu_count, 'GPU')}" if row.point.variant.gpu_count else ""
    return "; ".join(parts) + gpus


def _describe_engine(result: Result, ranking: Ranking, row: Estimate) -> str:
    if not result.sweep.command:
        return f"the server at {result.sweep.url}, as it was running"
    settings = words.describe_settings(result.variants[row.point.variant]) or "its own defaults"
    gpus = ranking.gpus_taken(row.point)
    return f"{title(result.sweep.engine)} with {settings}" + f", on {words.plural(gpus, 'GPU')}" * bool(gpus)


def headline(result: Result, ranking: Ranking) -> str:
    name = result.describe(ranking.featured.point.variant)
    if ranking.verdict.winner is None and ranking.featured.broke and ranking.featured.passes:
        return f"No config is safe to deploy. The best, {name}, failed when it was measured again"
    if ranking.verdict.winner is None and ranking.forgone and not any(result.goal.output_limits()):
        return f"No config meets the goal with the default's outputs. Nearest: {name}"
    if ranking.verdict.winner is None:
        return f"Nothing meets the constraints. Nearest: {name}"
    if ranking.featured.standing == Standing.CRASHES:
        return f"No config is safe to deploy. The best, {name}, has crashed"
    if any(row.repeats for row in ranking.rows) and not result.is_confirmed(ranking.featured):
        return f"No config is confirmed. The best so far is {name}"
    if not (result.is_triton or result.sweep.command):
        return f"The best load is {words.describe_load(ranking.featured.point.demands)}"
    return f"Keep the default config, {name}" if ranking.featured.point.variant.is_default else f"Deploy {name}"


def standing(result: Result, ranking: Ranking) -> list[str]:
    """Returns sentences that say how far the answer can be trusted."""
    row, verdict = ranking.featured, ranking.verdict
    behind, notes = evidence.evidence_of(ranking, row), []
    source = f"its figures come from {behind.describe()}" if behind.requests else ""
    if result.is_confirmed(row):
        held = f" and a hold of {words.duration(row.held_s)}" if row.held_s else ""
        notes.append(f"Confirmed by {_repeats(ranking, row)}{held}{f': {source}' if source else ''}.")
    elif verdict.winner and not any(one.repeats for one in ranking.rows):
        notes.append(
            f"Not confirmed{f': {source}' if source else ''}. {evidence.why_unconfirmed(result, ranking, row)}"
        )
    elif source:  # A warning says why it is not confirmed.
        notes.append(f"Not confirmed: {source}." if verdict.winner else f"{source.capitalize()}.")
    if any(row.intervals):
        notes.append("± and ranges are 95% intervals.")
    if result.is_confirmed(row) and (close := [one.limit.describe() for one in margins(result, row) if one.is_close]):
        notes.append(f"It has little to spare, so a later run may miss this: {'; '.join(close)}.")
    if row.expected != row.figures:
        p99 = words.number(row.expected[0].get(P99, 0.0))
        notes.append(f"With the stalls that other readings met, its p99 would be about {p99} ms in a long run.")
    if row.overloaded:
        notes.append("It is overloaded: the server did not keep up with the request rate.")
    if verdict.tied:
        tied = ", ".join(result.describe(one.point.variant) for one in verdict.tied)
        notes.append(f"Ties with {tied}; of those it needs the least.")
    if verdict.winner is None and row.point.is_open_loop:
        notes.append("No rate that was tried holds, so there is no capacity, and no number of replicas is advised.")
    if verdict.default is None:
        notes.append("The default config has no measurement to compare with.")
    return [
        *notes,
        *tokens.sentences(row),
        *filter(
            None, [outputs.sentence(ranking), steadiness.sentence(ranking), deployment.closed_loop_sentence(ranking)]
        ),
    ]


def _repeats(ranking: Ranking, row: Estimate) -> str:
    """Where loads are slow, repeats share them."""
    readings, text = ranking.history.records[row.point].counted, words.plural(row.repeats, "repeat")
    servers = {number: one.conditions.server_id for number, one in readings.items() if one.conditions}
    before_hold = [server for number, server in servers.items() if number < FIRST_HOLD]
    if len(set(before_hold)) < len(before_hold):
        of_repeats = {server for number, server in servers.items() if 0 < number < FIRST_HOLD}
        return f"{text} on {words.plural(len(of_repeats), 'load')} of the model"
    return f"{text} on {'fresh loads' if row.repeats > 1 else 'a fresh load'}"


def whose(result: Result, entry: int, tag: str) -> str:
    return f"{result.sweep.entries[entry]}: " if result.is_shared and METRICS[tag].source not in ("gpu", "host") else ""
