"""Replays the search on a recorded table, and prints one line of JSON for each seed."""

import argparse
import json
import sys

from replay import Surface, goal_of, replay
from tritune.common.errors import InputError, run_command


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("surface", metavar="SURFACE.csv")
    parser.add_argument("--latency-budget", type=float, metavar="MS")
    parser.add_argument("--max-gpu-memory", type=float, metavar="MB")
    parser.add_argument("--min-throughput", type=float, metavar="N", help="the objective is then the least p99")
    parser.add_argument("--noise", type=float, default=0.0, metavar="F", help="the relative deviation of each reading")
    parser.add_argument("--seeds", type=int, default=1, metavar="N")
    parser.add_argument("--parallel", type=int, default=1, metavar="K", help="points in each round")
    given = parser.parse_args()
    surface = Surface(given.surface)
    goal = goal_of(given.latency_budget, given.max_gpu_memory, given.min_throughput)
    for _, limit in goal.limits():
        if not any(limit.tag in row for row in surface.rows.values()):
            raise InputError(f"{given.surface} has no figures for {limit.tag}. Leave out that constraint.")
    for seed in range(given.seeds):
        run = replay(
            surface.space,
            goal,
            lambda proposal, seed=seed: surface.read(proposal, given.noise, seed),
            max(1, given.parallel),
        )
        line = {
            "seed": seed,
            "variant": surface.names[run.pick.variant] if run.pick else None,
            "concurrency": run.pick.load if run.pick else None,
            "client_batch_size": run.pick.demands[0].batch_size if run.pick else None,
            "measurements": len(run.searched),
            "rounds": len({moment for moment, _ in run.searched}),
            "readings": sum(len(record.readings) for record in run.history.records.values()),
        }
        print(json.dumps(line), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
