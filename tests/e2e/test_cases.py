"""The repositories in the shared folder on which 0.1.0 went wrong. Each must give its right result."""

import shutil

import pytest

from tritune.common import model_config

MEASURED = ["execution-env", "shared-module", "input-fp16", "input-nested", "input-no-config", "nothing-detected"]


@pytest.fixture
def case(user, shared):
    def run(name, *arguments, status=0):
        shutil.copytree(shared / "cases" / name, user.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for folder in (user.folder, *(path for path in user.folder.rglob("*") if path.is_dir())):
            folder.chmod(0o755)
        return user.run("profile", "-f", "config.yaml", "--slow-host-tolerance", "0", *arguments, status=status)

    return run


def variant(user, name):
    return model_config.parse((user.folder / "output_model_repository" / name / "config.pbtxt").read_text())


@pytest.mark.parametrize("name", [*MEASURED, "partial-config", "pythonpath"])
def test_it_is_measured(user, case, name):
    case(name, *["--triton-server-environment", f"{{PYTHONPATH: {user.folder}/common}}"] * (name == "pythonpath"))
    assert user.counts() == (1, 0, 0) and user.best()["metrics"]["perf_throughput"] > 20


def test_analysis_goal(user, case):
    case("analysis-goal")
    assert user.best() is None and user.column("Satisfies Constraints") == ["No", "No"]


def test_audio_stream(case):
    assert "shape: WAVE:" in case("audio-stream", status=2)


def test_cached_responses(case):
    assert "warning (cached)" in case("cached-responses")


def test_named_config(user, case):
    case("named-config")
    assert (user.column("Max Batch Size"), user.column("Instance Group")) == (["16"], ["2:CPU"])


def test_sequence_preferred_sizes(user, case):
    case("sequence-preferred-sizes", "--run-config-search-max-instance-count", "2")
    assert user.counts()[2] == 0 and variant(user, "m_config_0").max_batch_size == 512


def test_written_group(user, case):
    case("written-group")
    fast, spare = variant(user, "m_config_0").instance_group
    assert (fast.name, fast.count, fast.rate_limiter.priority, spare.name, spare.count) == ("fast", 2, 2, "spare", 1)
