"""Each variant's config.pbtxt, and a model repository that serves the winners."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from tritune.common.engines import CONFIG_FILE
from tritune.common.errors import InputError
from tritune.common.points import Variant
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.config.output_paths import BEST, BEST_CONFIGS, safe_name, start_script
from tritune.coordinator.plan.files import Bundle
from tritune.coordinator.plan.triton import beside
from tritune.coordinator.plan.triton.repository import model_files
from tritune.coordinator.report.analysis import start_command
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.export.output import Link, Output

_SIGNATURE = b"# Written by tritune.\n"


def check_output_repository(options: ReportOptions, models: Iterable[str]) -> None:
    for path in _variant_configs(options, models):
        if path.parent.is_symlink() or (not _is_ours(path) and not options.override_output_model_repository):
            mend = (
                "Remove the link"
                if path.parent.is_symlink()
                else "Add --override-output-model-repository to replace such files"
            )
            raise InputError(
                f"{path} was not written by tritune. {mend}, or give another --output-model-repository-path."
            )


def write_variants(results: list[Result], options: ReportOptions, output: Output) -> None:
    current = {}
    results = [result for result in results if result.engine.exports_repository]
    for result in results:
        for variant, named in result.variants.items():
            ranking = next((one for one in result.rankings if variant in one.history.by_variant), result.rankings[0])
            for label, config in zip(named.labels, result.configs.served(variant, ranking), strict=True):
                current[Path(options.output_model_repository_path, safe_name(label), CONFIG_FILE)] = config
    for path in _variant_configs(options, {model.name for result in results for model in result.sweep.models}):
        if path not in current and _is_ours(path):
            output.write_elsewhere(path, None)
    for path, config in current.items():
        output.write_elsewhere(path, _SIGNATURE + config.text.encode())


def write_best(results: list[Result], options: ReportOptions, output: Output) -> list[str]:
    """Writes the model repository that serves the winners, and returns what the user should know about it."""
    notes = []
    written: dict[str, tuple[str, dict[str, bytes]]] = {}
    for result in results:
        if result.sweep.command and (variant := result.rankings[0].to_serve):
            _write_script(result, variant, options, [], output)
    results = [result for result in results if result.engine.exports_repository]
    winners = {model.name for one in results if one.rankings[0].to_serve for model in one.sweep.models}
    for result in results:
        ranking, subject = result.rankings[0], result.sweep.subject
        if (variant := ranking.to_serve) is None:
            continue
        source = options.model_repository or result.sweep.repository
        sources, lack = _sources(result, source)
        folder = BEST if not lack else BEST_CONFIGS
        if lack:
            notes.append(
                f"There is no {BEST} for {subject}: {lack} Its winning config.pbtxt is in {output.root / folder}."
            )
        configs, all_edits = result.configs.served(variant, ranking), result.variants[variant].edits
        for model, config, edits in zip(result.sweep.models, configs, all_edits or [()] * len(configs), strict=True):
            own_folder = None if lack else Path(source, safe_name(model.name))
            changed = dict(result.engine.export(own_folder, model.config_file, config.text, edits))
            for name in {CONFIG_FILE, model.config_file}:
                changed[name] = _SIGNATURE + changed[name].removeprefix(_SIGNATURE)
            earlier, kept = written.setdefault(model.name, (subject, changed))
            if kept != changed:
                notes.append(
                    f"{subject} and {earlier} want different configs of '{model.name}'. {folder} has {earlier}'s."
                )
            for path, file in (sources.get(model.name, {}) | kept).items():
                output.write(subject, (folder, model.name, *path.split("/")), file)
        if not lack:
            notes += _write_beside(result, Path(source), winners, output)
            only = [model.name for model in result.sweep.models] if results[1:] else []
            _write_script(result, variant, options, only, output)
    return notes


def _write_script(result: Result, variant: Variant, options: ReportOptions, only: list[str], output: Output) -> None:
    given = (options.profile_models[name] for name in result.sweep.entries if name in options.profile_models)
    values = {name: value for own in given for name, value in own.triton_server_environment.items()}
    if "PYTHONPATH" in values:  # The script may be run in any folder.
        values["PYTHONPATH"] = ":".join(map(os.path.abspath, filter(None, values["PYTHONPATH"].split(":"))))
    script = start_command.script(result, variant, values, only)
    output.write(result.sweep.subject, start_script(result.sweep.subject), script, is_program=True)


def _write_beside(result: Result, repository: Path, winners: set[str], output: Output) -> list[str]:
    """Gives the winners what their models use from outside their own folders. Environments are linked, not copied."""
    subject, notes = result.sweep.subject, []
    inside = [path for path in result.sweep.beside if not beside.level_of(path) and path not in winners]
    for path, file in beside.sources(repository, inside).items():
        # A neighbour may be a model, of which an earlier sweep has put its winner here.
        if not (path.endswith(CONFIG_FILE) and (there := output.root / BEST / path).is_file() and _is_ours(there)):
            output.write(subject, (BEST, *path.split("/")), file)
    for path in (path for path in result.sweep.beside if beside.level_of(path)):
        needed, original = Path(os.path.normpath(output.root / BEST / path)), (repository / path).resolve()
        name = path.removeprefix("../")
        if beside.level_of(path) == 1 and (output.has_written(name) if needed.is_symlink() else not needed.exists()):
            output.write(subject, name.split("/"), Link(original))
        elif needed.resolve() != original:
            notes.append(f"{subject} looks for {needed} when it is served from {BEST}. Put a copy of {original} there.")
    return notes


def _sources(result: Result, repository: str) -> tuple[dict[str, dict[str, Path | bytes | None]], str]:
    """Returns each model's files, or the reason why they cannot be had."""
    if not repository:
        return {}, "the model files are not known. Give their repository with -m."
    sources = {}
    for model in result.sweep.models:
        folder = Path(repository, safe_name(model.name))
        if not folder.is_dir():
            return {}, f"the model files are not at {folder}. Give their repository with -m."
        sources[model.name] = model_files(folder, model.config_file)
        if model.tree and Bundle().add_tree(sources[model.name]) != model.tree:
            return {}, f"the files in {folder} are not the ones that were measured."
    inside = [path for path in result.sweep.beside if not beside.level_of(path)]
    if inside and Bundle().add_tree(beside.sources(Path(repository), inside)) != result.sweep.beside_tree:
        return {}, f"{', '.join(inside)} in {repository}, which it uses, changed after it was measured."
    return sources, ""


def _variant_configs(options: ReportOptions, models: Iterable[str]) -> list[Path]:
    root = Path(options.output_model_repository_path)
    return [path for model in models for path in root.glob(f"{glob.escape(safe_name(model))}_config_*/{CONFIG_FILE}")]


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE
