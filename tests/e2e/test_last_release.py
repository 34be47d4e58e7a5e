"""Release 0.1.0 itself, taken from git, with today's other half."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.models import sleeper, tunable
from tests.support.user import ONE_POINT

RELEASE = "f06ae7c"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def release(user):
    """The environment in which `tritune` is that release."""
    archive = subprocess.run(["git", "archive", "--prefix=release/tritune/", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=user.folder, check=True)
    (user.folder / "release/tritune/__init__.py").touch()
    return {"PYTHONPATH": str(user.folder / "release")}


def test_its_agent_serves_a_sweep_and_its_lack_of_sampling_is_told(user, release):
    sleeper(user.models)
    (user.folder / "rows.json").write_text(json.dumps({"data": [{"IN": [1.0] * 4}] * 500}))
    agent = user.agent(environment=release)
    user.profile(**ONE_POINT, concurrency=[1, 2], agent=agent.address, perf_analyzer_flags={"input-data": "rows.json"})
    assert user.counts() == (2, 0, 0) and user.best()["evidence"]["input_rows"] is None
    assert "input_coverage" in [one["kind"] for one in user.summary()["models"]["m"]["warnings"]]


@pytest.mark.long
def test_its_agent_leaves_the_output_check_out_with_a_warning_and_a_later_run_makes_up_for_it(user, release):
    tunable(user.models, mixes_batch=1)
    options = {"run_config_search_mode": "brute", "concurrency": 8, "run_config_search_max_instance_count": 1}
    options |= {"run_config_search_max_model_batch_size": 2}
    user.profile(**options, agent=user.agent(environment=release).address)
    warnings = {one["kind"]: one["text"] for one in user.summary()["models"]["m"]["warnings"]}
    assert user.best()["batch_limit"] == 2 and "0.1.0 cannot collect outputs" in warnings["not_measured"]
    user.profile(**options)
    kinds = [one["kind"] for one in user.summary()["models"]["m"]["warnings"]]
    assert user.counts() == (0, 3, 0) and user.best()["batch_limit"] != 2
    assert "outputs_differ" in kinds and "not_measured" not in kinds


def test_its_coordinator_drives_an_agent_and_its_checkpoint_gets_the_hold(user, release):
    sleeper(user.models, own_ms=3)
    options = ONE_POINT | {"confirm": 1, "latency_budget": 500, "slow_host_tolerance": 0}
    agent, today = user.agent(), user.environment
    user.environment = today | release
    user.profile(**options, agent=agent.address)
    assert user.best()["confirmed"] and "evidence" not in user.best()

    user.environment = today
    output = user.profile(**options, agent=agent.address, min_duration=2)
    assert user.counts() == (0, 1, 0) and "repeat 1" not in output and "(held)" in output
    assert user.best()["confirmed"] and user.best()["evidence"]["independent_batches"] >= 459
