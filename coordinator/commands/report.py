"""`tritune report`: results again, from the checkpoint alone."""

import argparse
from dataclasses import replace
from pathlib import Path

from tritune.common.errors import InputError, RunError, suggest
from tritune.coordinator.checkpoint import contents as checkpoint
from tritune.coordinator.checkpoint.records import Sweep
from tritune.coordinator.commands.options import read_options
from tritune.coordinator.config import output_paths
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.options.declaration import REPORT
from tritune.coordinator.plan.goal import model_goal_of
from tritune.coordinator.plan.presentation import with_presentation
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.report import export, repositories
from tritune.coordinator.report.results import Result, gather


def run(given: argparse.Namespace) -> int:
    options, terminal = read_options(REPORT, given)
    contents = checkpoint.read(Path(options.checkpoint_directory), terminal.warn)
    sweeps = _chosen(contents, options)
    options = with_presentation(options, sweeps[-1].presentation)
    if "output_model_repository_path" not in options.given:
        options = replace(
            options, output_model_repository_path=str(Path(options.export_path, "output_model_repository"))
        )
    for sweep in sweeps:
        output_paths.check(options, options.model_repository or sweep.repository, terminal.warn, is_sweep=False)

    def result_of(sweep: Sweep, asked: Options) -> Result:
        own = (options.profile_models.get(name, options) for name in sweep.entries)
        return gather(contents, sweep, asked, Goal(tuple(map(model_goal_of, own, sweep.goal.models))))

    results = [result for sweep in sweeps if (result := result_of(sweep, options)).rankings]
    if not results:
        raise RunError(f"The checkpoint in {options.checkpoint_directory} has no result yet. Run `tritune profile`.")
    for result in results:
        if error := result.unrankable():
            raise error
    if options.report_model_configs:
        known = {named.name for result in results for named in result.variants.values()}
        if not known.issuperset(options.report_model_configs):  # An earlier sweep may have measured it.
            results = [result_of(result.sweep, replace(options, all_points=True)) for result in results]
        export.write_detailed(results, options, terminal)
    else:
        repositories.check_output_repository(options, [model.name for sweep in sweeps for model in sweep.models])
        export.write_all(results, options, terminal, None)
    return 0


def _chosen(contents: checkpoint.Contents, options: Options) -> list[Sweep]:
    sweeps = list(contents.latest_sweeps().values())
    if not sweeps:
        raise RunError(f"The checkpoint in {options.checkpoint_directory} has no sweep yet. Run `tritune profile`.")
    known = {name for sweep in sweeps for name in sweep.entries}
    for name, model in options.profile_models.items():
        if name not in known:
            raise InputError(f"{model.where}: the checkpoint has no results of '{name}'. {suggest(name, known)}")
    return [sweep for sweep in sweeps if not options.profile_models or set(sweep.entries) & set(options.profile_models)]
