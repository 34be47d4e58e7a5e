"""What programs read: the library's results, measurements.csv and the JSON of the commands."""

import json
import subprocess
import sys

import pytest

import tritune as library
from tests.support import simulated
from tests.support.models import sleeper
from tritune.common.outcome import Failure, Outcome


@pytest.fixture
def folder(user):
    def bend(outcome, number, load):
        return Outcome(Failure("out_of_memory", "No.")) if (number, load) == (3, 32) else outcome

    return simulated.write_checkpoint(user.folder / "checkpoints", bend=bend)


def test_a_summary_is_that_of_the_command_under_any_goal(user, tritune, folder):
    results, seen = library.load(folder), []
    for options in ({}, {"latency_budget": 30}, {"objectives": ["gpu_used_memory"], "min_throughput": 150.5}, {}):
        flags = [
            f"--{name.replace('_', '-')}={str(value).strip('[]').strip(chr(39))}" for name, value in options.items()
        ]
        tritune("report", "--skip-summary-reports", "--skip-detailed-reports", *flags)
        assert results.summary(**options) == user.summary()
        seen.append(user.best())
    assert seen[0] == seen[3] and seen[0] != seen[1] != seen[2]


def test_rows_are_flat_and_those_of_measurements_csv(user, tritune, folder):
    rows = library.load(str(folder)).rows()
    tritune("report", "--skip-summary-reports", "--skip-detailed-reports")
    written = user.rows("measurements.csv")
    assert len(rows) == len(written) == 24 and all(list(row) == list(written[0]) for row in rows)
    assert {type(value) for row in rows for value in row.values()} <= {str, int, float, bool, type(None)}
    for row, line in zip(rows, written, strict=True):
        for name, value in row.items():
            assert line[name] == (value or "") if isinstance(value, str | None) else float(line[name]) == value
    first = {
        "variant": "m_config_default",
        "instances": 1,
        "max_batch_size": 8,
        "concurrency": 1,
        "gpu_used_memory": 1340,
    }
    assert first.items() <= rows[0].items() and rows[0]["perf_throughput"] == pytest.approx(1000 / 15.5)
    assert (rows[-1]["failure"], rows[-1]["perf_throughput"]) == ("out_of_memory", None)


def test_faults_are_exceptions(user, folder, monkeypatch):
    monkeypatch.chdir(user.folder)
    results = library.load()
    sleeper(user.models)
    for call, text in (
        (lambda: library.load("nowhere"), "There is no checkpoint"),
        (lambda: results.summary(latency_buget=30), "Did you mean 'latency_budget'"),
        (lambda: results.summary(latency_budget="soon"), "latency_budget"),
        (lambda: results.summary(concurrency=[1]), "only tritune.profile takes it"),
        (lambda: results.summary(checkpoint_directory="other"), "tritune.load"),
        (lambda: library.profile("missing.yaml"), "missing.yaml"),
        (lambda: library.profile(["a", "list"]), "config"),
        (lambda: library.profile({"model_repository": user.models}, profile_models="n"), "'n'"),
    ):
        with pytest.raises(library.InputError, match=text):
            call()
    with pytest.raises(library.RunError, match="Nothing meets the goal"):
        results.summary(latency_budget=1, require_winner=True)


def test_the_package_runs_as_the_command_and_imports_little():
    assert "profile" in subprocess.check_output([sys.executable, "-m", "tritune", "--help"], text=True)
    assert subprocess.run([sys.executable, "-m", "tritune", "nonsense"], capture_output=True).returncode == 2
    script = "import sys, tritune; print(*sys.modules)"
    assert not {"numpy", "grpc"} & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_status_as_json(tritune, folder):
    found = json.loads(tritune("status", "--format", "json"))
    model = found["models"]["m"]
    assert found["measurements"] == 24 and model["hardware"]["1x-sim-a"]["failed"] == 1
    assert model["best"]["variant"] == library.load(folder).summary()["models"]["m"]["best"]["variant"]


@pytest.mark.parametrize(("slowdown", "status", "verdict"), [(1, 0, "no_regression"), (1.3, 1, "regression")])
def test_compare_as_json(user, tritune, slowdown, status, verdict):
    old = simulated.write_checkpoint(user.folder / "old")
    new = simulated.write_checkpoint(user.folder / "new", hosts=[{"slowdown": slowdown}])
    found = json.loads(tritune("compare", old, new, "--format", "json", status=status))
    changes = [one["change"] for one in found["changes"] if one["metric"] == "perf_throughput"]
    assert found["verdict"] == verdict and changes == [pytest.approx(1 / slowdown - 1)] * 24


def test_agents_as_json(user, tritune):
    with simulated.fleet(user.folder, [{"gpus": 2}]) as (addresses, _):
        (agent,) = json.loads(tritune("agents", "--agent", addresses[0], "--format", "json"))["agents"]
    assert (agent["name"], agent["address"], agent["state"], len(agent["gpus"])) == ("sim-0", addresses[0], "free", 2)
