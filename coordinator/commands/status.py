"""`tritune status`: what a checkpoint holds."""

import argparse
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from tritune.coordinator import words
from tritune.coordinator.checkpoint import contents as checkpoint
from tritune.coordinator.checkpoint import log
from tritune.coordinator.config.options.report import ReportOptions
from tritune.coordinator.plan.presentation import with_presentation
from tritune.coordinator.report.analysis.answer import Analysis
from tritune.coordinator.report.analysis.gather import gather
from tritune.coordinator.report.analysis.packing import PackingAnalysis
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result
from tritune.coordinator.report.render import json
from tritune.coordinator.terminal import Terminal

_MOST_AGENTS = 12


def run(given: argparse.Namespace) -> int:
    terminal, folder = Terminal(), given.checkpoint_directory
    contents, writer = checkpoint.read(folder, terminal.warn), log.writer_of(folder)
    times = (measurement.time for measurement in contents.measurements.values())
    latest = datetime.fromtimestamp(max(times)).astimezone() if contents.measurements else None
    asked = ((one, with_presentation(ReportOptions(), one.presentation)) for one in contents.latest_sweeps().values())
    results = [(gather(contents, sweep, options), options) for sweep, options in asked]
    packed = PackingAnalysis(contents.packing, contents, ReportOptions()).headline if contents.packing else None
    if given.format == "json":
        terminal.json(
            {
                "checkpoint_directory": str(folder),
                "measurements": len(contents.measurements),
                "latest": latest.isoformat(timespec="seconds") if latest else None,
                "writer": writer or None,
                "packing": packed,
                "models": {result.sweep.subject: _as_json(result, options) for result, options in results},
            }
        )
        return 0
    terminal.say(f"{folder}: {len(contents.measurements):,} measurements. {writer or 'No sweep'} is writing to it.")
    if latest:
        terminal.say(f"The latest is from {latest:%Y-%m-%d %H:%M:%S}.")
    if packed:
        terminal.say(f"\nThe last packing: {packed}.")
    for line in (line for result, options in results for line in _as_lines(result, options)):
        terminal.say(line)
    return 0


def _as_lines(result: Result, options: ReportOptions) -> Iterator[str]:
    yield f"\n{result.sweep.subject}: {words.describe_goal(result.goal, result.sweep.entries)}"
    if failure := not result.rankings and result.first_failure:
        yield f"  Every point has failed so far: {failure.message}"
    if result.rankings:
        yield f"  {Analysis(result, options).answer.decision.headline}"
    for ranking in result.rankings:
        yield (
            f"  {ranking.name}: {words.plural(len(ranking.rows), 'point')} of "
            f"{words.plural(len(ranking.verdict.by_variant), 'config')}, {len(ranking.failures)} failed"
        )
        agents = _by_agent(ranking).most_common(_MOST_AGENTS)
        yield f"    Measured by {', '.join(f'{name} ({count})' for name, count in agents)}"
        best = ranking.verdict.winner
        text = words.describe_row(result.describe(ranking.variant_of(best)), best) if best else ""
        yield f"    Best so far: {text or 'nothing meets the goal'}"
    yield from (f"  {words.describe_slow_host(host)}" for host in result.slow_hosts)


def _as_json(result: Result, options: ReportOptions) -> dict[str, Any]:
    answers = Analysis(result, options).answers if result.rankings else []
    classes = {
        answer.ranking.name: {
            "points": len(answer.ranking.rows),
            "variants": len(answer.ranking.verdict.by_variant),
            "failed": len(answer.ranking.failures),
            "by_agent": _by_agent(answer.ranking),
            "best": json.point(answer.best) if answer.best.is_winner else None,
        }
        for answer in answers
    }
    decided = answers[0].decision if answers else None
    return {
        "goal": words.describe_goal(result.goal, result.sweep.entries),
        "decision": decided.kind if decided else None,
        "headline": decided.headline if decided else None,
        "best": next((one["best"] for one in classes.values()), None),
        "hardware": classes,
        "failure": result.first_failure.message if result.first_failure and not classes else None,
        "slow_hosts": json.slow_hosts(result),
    }


def _by_agent(ranking: Ranking) -> Counter[str]:
    return Counter(measurement.agent for measurement in ranking.measurements.values())
