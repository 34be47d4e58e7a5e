"""72 points on one agent, then on four. The model sleeps, so four fit on a small machine."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import harness
from tests.support.processes import Agent


def sweep(folder: Path, repository: Path, count: int) -> float:
    config = {"model_repository": repository, "profile_models": "staged", "confirm": 0}
    config |= harness.grid(4, 8, 16, [2**power for power in range(8)])
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(Agent(folder / f"state-{index}", f"agent-{index}")) for index in range(count)]
        return harness.profile(folder, config | {"agent": [agent.address for agent in agents]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-repository", help="one with a model named staged; default: the sleeping test model")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        models = harness.staged_repository(root, parser.parse_args().model_repository)
        one, four = sweep(root / "one", models, 1), sweep(root / "four", models, 4)
        figures = harness.throughputs(root / "one"), harness.throughputs(root / "four")
        print(
            f"{len(figures[0])} points: one agent {one:.0f} s, four {four:.0f} s, {one / four:.2f} times as "
            "fast (target 3.4)"
        )
        print(f"Throughput differs by {harness.median_difference(*figures):.1%} (median; target 5%)")
        print(f"One: {harness.time_spent(root / 'one')}\nEach of four: {harness.time_spent(root / 'four')}")
        print(f"Points by agent: {harness.summary(root / 'four')['run']['by_agent']}")
