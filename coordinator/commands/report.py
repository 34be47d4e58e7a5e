"""`tritune report`: results again, from the checkpoint alone."""

import argparse
from dataclasses import replace
from pathlib import Path

from tritune.common.errors import InputError
from tritune.coordinator.checkpoint import contents as checkpoint
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.checkpoint.records import Packing
from tritune.coordinator.commands.options import read_options
from tritune.coordinator.config import output_paths
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.options.declaration import REPORT, flag_of
from tritune.coordinator.report.analysis import decision, stored
from tritune.coordinator.report.analysis.packing import PackingAnalysis, require_plan
from tritune.coordinator.report.export import files, repositories
from tritune.coordinator.report.export.packing import write_packing
from tritune.coordinator.terminal import Terminal

_OF_A_PLAN = ("latency_budget", "constraints", "target_rate", "headroom", "prices_per_hour")


def run(given: argparse.Namespace) -> int:
    options, terminal = read_options(REPORT, given)
    contents = checkpoint.read(Path(options.checkpoint_directory), terminal.warn)
    if contents.packing and not (options.report_model_configs or (options.profile_models and contents.sweeps)):
        _write_packing(contents.packing, contents, options, terminal)
        if not contents.sweeps:
            return 0
    found, options = stored.gather_all(contents, list(contents.latest_sweeps().values()), options)
    results = stored.rankable(found, options)
    if "output_model_repository_path" not in options.given:
        options = replace(
            options, output_model_repository_path=str(Path(options.export_path, "output_model_repository"))
        )
    for result in results:
        output_paths.check(options, options.model_repository or result.sweep.repository, terminal.warn, is_sweep=False)
    if options.report_model_configs:
        known = {named.name for result in results for named in result.variants.values()}
        is_known = known.issuperset(options.report_model_configs)  # If not, an earlier sweep may have measured it.
        files.write_detailed(
            results if is_known else stored.with_all_points(contents, results, options), options, terminal
        )
    else:
        repositories.check_output_repository(options, [model.name for one in results for model in one.sweep.models])
        files.write_all(found, options, terminal, None)
    if options.require_winner:
        decision.require_winners(results)
    return 0


def _write_packing(packing: Packing, contents: Contents, options: Options, terminal: Terminal) -> None:
    given = {name for one in (options, *options.profile_models.values()) for name in one.given}
    if asked := [name for name in _OF_A_PLAN if name in given]:
        text = f"{flag_of(asked[0])} would change which models can share. Give it to `tritune pack`, which goes on"
        if not contents.sweeps:
            raise InputError(f"{text} from this checkpoint.")
        terminal.warn(f"The packing is not written again: {text} from this checkpoint.")
        return
    output_paths.check(options, options.model_repository, terminal.warn, is_sweep=False)
    write_packing(analysis := PackingAnalysis(packing, contents, options), options, terminal)
    if options.require_winner:
        require_plan(analysis)
