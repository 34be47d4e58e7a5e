"""What a config has, in words, and what it takes to change over to it."""

import re
from collections.abc import Iterator

from tritune.common.settings import Target
from tritune.coordinator import words
from tritune.coordinator.engines.paths import label_of
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.report.analysis import start_command
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.analysis.triton_config import SAID_IN_WORDS


def describe_config(result: Result, ranking: Ranking, row: Estimate) -> str:
    """Returns what a config has, as the end of a sentence."""
    variant = row.point.variant
    settings = words.describe_settings(result.variants[variant], SAID_IN_WORDS)
    settings = re.sub(r"(?<!\S)env:", "", re.sub(r"(?<!\S)flag:", "--", settings))
    count = variant.gpu_count if result.is_triton else ranking.gpus_taken(row.point)
    gpus = f", on {words.plural(count, 'GPU')}" if count else ""
    if result.is_one_engine or not result.is_triton:
        engine = "its engine" if result.is_triton else ENGINES[result.sweep.engine].title
        return (f"these settings of {engine}: {settings}" if settings else f"no setting of {engine} changed") + gpus
    parts = []
    for index in result.working:
        whose = f" for {result.sweep.models[index].name}" if len(result.working) > 1 else ""
        parts.append(_describe_model(result, ranking, row, index) + whose)
    text = "; ".join(parts) + gpus
    return f"{text}, and sets {settings}" if settings else text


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
    if result.configs.is_sequence(row.point.variant, index):
        return f"{instances} and a sequence batcher with a max batch size of {own.max_batch_size}"
    if not own.batching or own.batch_limit <= 1:
        return f"{instances} and no dynamic batching"
    batching = f"dynamic batching of up to {words.plural(own.batch_limit, 'item')}"
    if own.delay_us:
        return f"{instances}, {batching} and a wait of up to {own.delay_us / 1000:g} ms for a batch to fill"
    return f"{instances} and {batching}"


def smaller_batches(result: Result, row: Estimate) -> Iterator[str]:
    """Yields a warning for each model whose max batch size shrinks, as Triton then refuses larger requests."""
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
