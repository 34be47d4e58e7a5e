"""`tritune status`: what a checkpoint holds."""

import argparse
import time
from collections import Counter

from tritune.coordinator import words
from tritune.coordinator.checkpoint import contents as checkpoint
from tritune.coordinator.checkpoint import log
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.plan.presentation import with_presentation
from tritune.coordinator.report.results import gather
from tritune.coordinator.terminal import Terminal


def run(given: argparse.Namespace) -> int:
    terminal, folder = Terminal(), given.checkpoint_directory
    contents = checkpoint.read(folder, terminal.warn)
    writer = log.writer_of(folder)
    terminal.say(
        f"{folder}: {len(contents.measurements):,} measurements. {writer + ' is' if writer else 'No sweep is'} "
        "writing to it."
    )
    if contents.measurements:
        latest = max(measurement.time for measurement in contents.measurements.values())
        terminal.say(f"The latest is from {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(latest))}.")
    for sweep in contents.latest_sweeps().values():
        result = gather(contents, sweep, with_presentation(ReportOptions(), sweep.presentation))
        terminal.say(f"\n{sweep.subject}: {words.describe_goal(sweep.goal, sweep.entries)}")
        if failure := not result.rankings and result.first_failure:
            terminal.say(f"  Every point has failed so far: {failure.message}")
        for ranking in result.rankings:
            agents = Counter(measurement.agent for measurement in ranking.measurements.values())
            terminal.say(
                f"  {ranking.name}: {words.plural(len(ranking.rows), 'point')} of "
                f"{words.plural(len(ranking.verdict.by_variant), 'variant')}, {len(ranking.failures)} failed"
            )
            terminal.say(f"    Measured by {', '.join(f'{name} ({count})' for name, count in agents.most_common(12))}")
            best = ranking.verdict.winner
            text = words.describe_row(result.describe(best.point.variant), best) if best else ""
            terminal.say(f"    Best so far: {text or 'nothing meets the constraints'}")
        for host in result.slow_hosts:
            terminal.say(f"  {words.describe_slow_host(host)}")
    return 0
