"""The real coordinator with hosts that this machine lacks."""

from collections import Counter

import pytest

from tests.support import simulated
from tests.support.models import sleeper
from tritune.common.about import version

GRID = {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 2, "concurrency": [1, 8, 64]}
GRID |= {"run_config_search_min_model_batch_size": 8, "run_config_search_max_model_batch_size": 32}


@pytest.fixture(autouse=True)
def model(user):
    sleeper(user.models, kind="KIND_GPU")


def test_a_mixed_fleet_has_a_winner_for_each_class(user):
    hosts = [{"gpu": "Big", "gpus": 2, "watts": 300}, {"gpu": "Small", "slowdown": 2, "watts": 50}]
    with simulated.fleet(user.folder, hosts) as (agents, _):
        prices = {"2x-big": 8, "1x-small": 1}
        user.profile(
            **GRID,
            agent=agents,
            latency_budget=100,
            prices_per_hour=prices,
            target_rate=2000,
            skip_summary_reports=None,
        )
    result = user.summary()["models"]["m"]
    big, small = (result["best_by_class"][name] for name in ("2x-big", "1x-small"))
    assert result["best"] == small and (big["load"], small["load"]) == ({"concurrency": 64}, {"concurrency": 8})
    assert Counter(user.column("Hardware")) == {"2x-big": 21, "1x-small": 21}
    rate = big["metrics"]["perf_throughput"]
    assert result["hardware"]["2x-big"]["inferences_per_joule"] == pytest.approx(rate / 600)
    assert result["hardware"]["2x-big"]["cost_per_million"] == pytest.approx(8e6 / 3600 / rate)
    assert result["hardware"]["2x-big"]["hosts_needed"] == 3
    assert "The cheapest hardware for 2,000 inferences/s is 1x-small" in " ".join(user.summary_pdf())
    assert not result["slow_hosts"]


@pytest.mark.long
def test_a_host_that_slows_down_in_mid_sweep_has_its_points_measured_again(user):
    with simulated.fleet(user.folder, [{}, {"slowdown": 2, "slow_after": 4}], point_s=0.2) as (agents, _):
        assert "sim-1 is slower than its class" in user.profile(**GRID, agent=agents)
        mixed = sorted(user.column("Throughput (infer/sec)"))
        user.profile(**GRID, agent=agents[0], checkpoint_directory="good-host-alone")
    assert len(mixed) == 21 and mixed == sorted(user.column("Throughput (infer/sec)"))


def test_a_point_that_takes_down_its_host_is_tried_three_times(user):
    with simulated.fleet(user.folder, [{"dies_at": 8}] * 4) as (agents, journal):
        user.profile(run_config_search_disable=True, concurrency=[1, 8, 64], agent=agents)
        assert [entry[2] for entry in journal()].count("died") == 3
    assert user.counts() == (2, 0, 1)
    assert user.summary()["models"]["m"]["failed"][0]["kind"] == "agent_lost"


@pytest.mark.long
def test_a_guided_search_keeps_several_agents_busy_and_resumes_on_others(user):
    with simulated.fleet(user.folder, [{"keeps_timings": True}] * 4, point_s=0.3) as (agents, _):
        user.profile(agent=agents[:3], latency_budget=100, confirm=None)
        best, run = user.best(), user.summary()["run"]
        assert len(run["by_agent"]) == 3 and best["confirmed"]
        assert best["metrics"]["perf_throughput"] > 700 and best["metrics"]["perf_latency_p99"] <= 97
        user.profile(agent=agents[3], latency_budget=100, confirm=None)
    assert user.counts() == (0, run["measured"], 0) and user.best() == best


def test_a_time_budget_leaves_time_to_confirm(user):
    with simulated.fleet(user.folder, [{}], point_s=0.3) as (agents, _):
        user.profile(run_config_search_mode="brute", agent=agents, time_budget=10, confirm=1)
    assert user.counts()[0] < 25 and user.best()["confirmed"]


def test_optuna_keeps_to_its_trials(user):
    with simulated.fleet(user.folder, [{}], point_s=0) as (agents, _):
        options = {"run_config_search_mode": "optuna", "optuna_min_trials": 12, "optuna_max_trials": 12}
        user.profile(**options, agent=agents, use_concurrency_formula=True, concurrency_sweep_disable=True)
    assert user.counts() == (12, 0, 0)
    best = user.best()
    assert best["load"]["concurrency"] == pytest.approx(min(1024, 2 * best["instances"] * best["batch_limit"]), rel=0.1)


def test_an_agent_of_another_protocol_gets_one_message(user):
    with simulated.fleet(user.folder, [{"protocol": 99}]) as (agents, _):
        output = user.profile(agent=agents, status=1)
    assert "upgrade the coordinator to 9.9" in output and version() in output and len(output.splitlines()) == 1


def test_a_full_disk_ends_the_sweep_with_every_reported_point_saved(user):
    with simulated.fleet(user.folder, [{}]) as (agents, _):
        user.start_profile(**GRID, agent=agents, dry_run=True).finish()
        limit = (
            "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)); "
            "runpy.run_module('tritune.coordinator')"
        )
        (user.folder / "limited.py").write_text(limit)
        config = user.folder / "config.yaml"
        config.write_text(config.read_text().replace("dry_run: true", ""))
        output = user.run("profile", "-f", "config.yaml", command="limited", status=1)
        saved = len(user.checkpoint().measurements)
        assert "Free some space" in output and 0 < saved < 21
        user.profile(**GRID, agent=agents)
    assert user.counts() == (21 - saved, saved, 0)
