"""What a config has, in words, and what it takes to change over to it."""

import re
from collections.abc import Iterator

from tritune.common.settings import Target
from tritune.coordinator import words
from tritune.coordinator.engines.paths import label_of
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.report.analysis import start_command
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result


def describe_config(result: Result, ranking: Ranking, row: Estimate) -> str:
    """Returns what a config has, as the end of a sentence."""
    variant = row.point.variant
    settings = words.describe_settings(result.variants[variant], result.engine.is_described)
    settings = re.sub(r"(?<!\S)env:", "", re.sub(r"(?<!\S)flag:", "--", settings))
    count = result.gpu_count(ranking, row)
    gpus = f", on {words.plural(count, 'GPU')}" if count else ""
    if result.is_one_engine:
        engine = result.engine_of(variant).batcher_title
        return (f"these settings of {engine}: {settings}" if settings else f"no setting of {engine} changed") + gpus
    each = ((result.sweep.models[index].name, describe_model(result, ranking, row, index)) for index in result.working)
    parts = [f"{text} for {names}" if result.working[1:] else text for text, names in words.by_text(each).items()]
    text = "; ".join(parts) + gpus
    return f"{text}, and sets {settings}" if settings else text


def describe_model(result: Result, ranking: Ranking, row: Estimate, index: int) -> str:
    model, own = result.sweep.models[index], row.point.variant.models[index]
    if model.is_engine:
        return "an engine that batches by itself"
    placement = ranking.behind(row.point)[-1].outcome.placement.get(model.name, str(own.instances))
    return result.configs.of(row.point.variant)[index].describe(own, placement)


def smaller_batches(result: Result, row: Estimate) -> Iterator[str]:
    """Yields a warning for each model whose max batch size shrinks, as the server then refuses larger requests."""
    defaults = result.default.variant.models if result.default else ()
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
    if result.engine.is_started and (result.sweep.command or has_flags):
        lines.append(" ".join(start_command.readable_words(result, row.point.variant)))
    return lines
