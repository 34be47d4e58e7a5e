"""Where a sweep's time went, summed over the runs that it took."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tritune.coordinator.report.analysis.result import Result

ACTIVITIES = ("starting", "loading", "warming_up", "measuring", "repeating", "checking", "idle")


def timeline(results: Iterable[Result]) -> dict[str, Any] | None:
    """Returns summary.json's `timeline`, or None for a checkpoint that has no record of its runs."""
    runs = {run.began: run for result in results for run in result.runs}.values()
    agents: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(ACTIVITIES, 0.0))
    for name, spent in (pair for run in runs for pair in run.agents.items()):
        for activity in ACTIVITIES:
            agents[name][activity] += spent.get(activity, 0.0)
    rounded = {name: {one: round(seconds, 2) for one, seconds in agents[name].items()} for name in sorted(agents)}
    return (
        {"seconds": round(sum(run.seconds for run in runs), 2), "runs": len(runs), "agents": rounded} if runs else None
    )
