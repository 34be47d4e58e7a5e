"""Whole sweeps of simulated models and hosts that misbehave, through the real state machine and reports."""

from dataclasses import replace

import pytest

from replay import goal_of
from simulated_host import SimulatedHost, Unruly
from simulated_sweep import sweep
from tritune.common.points import HOLD, REFERENCE
from tritune.coordinator.report.analysis.gather import gather
from tritune.coordinator.sweep import events
from tritune.coordinator.sweep.host_watch import HostWatch

PLAIN = Unruly(own_ms=20, own_ms_per_item=0.5, device_ms=0, device_ms_per_item=0)
SMALL = {"run_config_search_max_instance_count": 2, "run_config_search_max_model_batch_size": 64}
GRID = {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 2, "concurrency": [1, 8, 32]}
GRID |= {"run_config_search_min_model_batch_size": 8, "run_config_search_max_model_batch_size": 16}


def warnings(swept):
    return {one["kind"]: one["text"] for one in swept.summary["warnings"]}


def truth(swept, model):
    return SimulatedHost(model, 99).long_run(swept.winning_config, swept.summary["best"]["load"]["concurrency"], 600)


def start_of(swept, role):
    return next(moment for moment, start in swept.log.started if start.proposal and start.proposal.role == role)


def throughputs(swept):
    return {row.point: row.figures[0]["perf_throughput"] for row in swept.results[0].rankings[0].rows}


@pytest.fixture(scope="module")
def calm():
    return sweep(PLAIN, latency_budget=100, **GRID)


def test_a_calm_winner_is_held_and_confirmed_without_a_warning(calm):
    best = calm.summary["best"]
    assert best["confirmed"] and not warnings(calm)
    assert best["evidence"]["held_seconds"] >= 10 and best["evidence"]["independent_batches"] >= 459
    (low, high), counted = (
        best["intervals"]["perf_throughput"],
        best["evidence"]["requests"] / best["evidence"]["seconds"],
    )
    assert low < truth(calm, PLAIN)[0] < high and counted == pytest.approx(best["metrics"]["perf_throughput"], rel=0.01)
    assert "was steady" in calm.summary["hardware"]["cpu-2"]["steadiness"]


def test_a_resumed_sweep_measures_nothing_but_the_longer_hold_that_is_asked_for():
    first = sweep(PLAIN, latency_budget=100, **GRID)
    best = first.summary["best"]
    again = sweep(PLAIN, contents=first.contents, latency_budget=100, **GRID)
    assert not again.log.started and again.summary["best"] == best
    longer = sweep(PLAIN, contents=first.contents, latency_budget=100, min_duration=70, **GRID)
    assert {shown.proposal.role for _, shown in longer.log.shown} == {HOLD}
    assert longer.summary["best"]["evidence"]["held_seconds"] >= 70


def test_a_hold_that_is_interrupted_says_so_and_starts_anew_on_the_next_server():
    options = {"run_config_search_disable": True, "min_duration": 100}
    stop = start_of(sweep(PLAIN, **options), HOLD) + 70, events.Stopped("it was interrupted")
    stopped = sweep(PLAIN, surprises=(stop,), **options)
    assert "held under load for 60 s of the 100 s that it needs" in warnings(stopped)["unconfirmed"]
    resumed = sweep(PLAIN, contents=stopped.contents, **options)
    assert resumed.summary["best"]["confirmed"] and resumed.log.seconds > 100


def test_without_confirmation_nothing_is_held():
    swept = sweep(PLAIN, confirm=0, **GRID)
    assert not swept.summary["best"]["confirmed"] and not any(shown.proposal.repeat for _, shown in swept.log.shown)


def test_a_proof_that_would_take_too_long_is_not_begun_and_what_is_known_is_said():
    swept = sweep(replace(PLAIN, own_ms=2000), latency_budget=5000, run_config_search_disable=True)
    assert not swept.summary["best"]["confirmed"] and swept.log.seconds < 200
    assert "perf_latency_p99" not in swept.summary["best"]["intervals"]
    assert all(text in warnings(swept)["unconfirmed"] for text in ("show only that at most", "459", "--min-duration"))


@pytest.mark.parametrize("seed", range(3))
def test_stalls_are_in_the_p99(seed):
    model = replace(PLAIN, stall_share=0.025, stall_ms=200)
    swept = sweep(model, seed, latency_budget=400, **GRID)
    best = swept.summary["best"]
    low, high = best["intervals"]["perf_latency_p99"]
    assert best["confirmed"] and low <= truth(swept, model)[1] <= high and high > 220
    assert "ms longer than the rest" in warnings(swept)["stalls"]


@pytest.mark.parametrize("seed", range(5))
def test_nothing_passes_where_stalls_break_the_budget_at_every_point(seed):
    swept = sweep(replace(PLAIN, stall_share=0.02, stall_ms=150), seed, latency_budget=110, **GRID)
    assert swept.summary["best"] is None and swept.summary["nearest"]["metrics"]["perf_latency_p99"] > 160


@pytest.mark.parametrize("seed", range(3))
def test_stalls_of_large_batches_do_not_rule_out_a_config_whose_batches_are_smaller(seed):
    model = replace(PLAIN, stall_share=0.1, stall_ms=150, stalls_above=8)
    swept = sweep(model, seed, latency_budget=110, **SMALL)
    throughput, p99 = truth(swept, model)
    assert swept.summary["best"]["confirmed"] and throughput > 600 and p99 <= 110


def test_a_config_that_crashes_once_in_its_hold_does_not_win_until_crashes_are_forgotten(calm):
    moment = start_of(calm, HOLD) + 3
    swept = sweep(replace(PLAIN, crash_during=(moment, moment + 0.5)), latency_budget=100, **GRID)
    crashed = calm.summary["best"]["variant"]
    assert swept.summary["best"]["confirmed"] and swept.summary["best"]["variant"] != crashed
    assert crashed in warnings(swept)["crashes"]
    assert "crashes" in warnings(sweep(PLAIN, contents=swept.contents, latency_budget=100, **GRID))
    mended = sweep(PLAIN, contents=swept.contents, latency_budget=100, retry_failed=True, **GRID)
    assert mended.summary["best"]["variant"] == crashed and not warnings(mended)


def test_a_crash_that_a_second_try_gets_past_still_counts():
    swept = sweep(replace(PLAIN, crash_during=(2.2, 2.5)), run_config_search_disable=True)
    assert not swept.summary["failed"] and swept.summary["best"] is None and "crashes" in warnings(swept)


def test_a_config_that_hangs_in_its_hold_is_not_confirmed_at_a_lighter_load():
    swept = sweep(replace(PLAIN, hang_after=400), run_config_search_disable=True, concurrency=[1, 16])
    assert swept.summary["best"] is None and "The model hangs" in warnings(swept)["crashes"]


def test_a_slow_config_is_held_past_the_point_at_which_a_fast_one_wore_out():
    swept = sweep(replace(PLAIN, hang_after=3000), **GRID)
    assert swept.summary["best"] is None and "has crashed" in swept.summary["headline"]


@pytest.mark.parametrize("confirm", [None, 0])
def test_the_search_finds_the_best_batch_below_the_one_that_crashes(confirm):
    swept = sweep(replace(PLAIN, crash_above=24), confirm=confirm, **SMALL)
    best = swept.summary["best"]
    assert (best["instances"], best["max_batch_size"], best["confirmed"]) == (2, 16, confirm is None)
    assert best["metrics"]["perf_throughput"] > 1050


def test_rare_errors_are_a_metric_and_cost_the_winner_nothing(calm):
    model = replace(PLAIN, fail_every=500)
    swept = sweep(model, latency_budget=100, **GRID)
    best = swept.summary["best"]
    assert best["confirmed"] and best["variant"] == calm.summary["best"]["variant"]
    assert best["metrics"]["error_rate"] == pytest.approx(0.002, rel=0.1)
    assert "the feature store timed out" in warnings(swept)["errors"]
    assert sweep(model, constraints={"error_rate": {"max": 0.01}}, **GRID).summary["best"]["confirmed"]
    strict = sweep(model, constraints={"error_rate": {"max": 0.0005}}, **GRID).summary["best"]
    assert strict is None or not strict["confirmed"]


@pytest.mark.parametrize("spell", [(0, 14), (12, 40), (36, 55), (32, 55)], ids=str)
def test_readings_of_a_slow_spell_are_taken_again(calm, spell):
    swept = sweep(replace(PLAIN, slow_during=spell), latency_budget=100, **GRID)
    assert swept.summary["best"]["confirmed"] and swept.summary["best"]["variant"] == calm.summary["best"]["variant"]
    assert throughputs(swept) == pytest.approx(throughputs(calm), rel=0.2)
    assert "times slower" in warnings(swept)["drift"] and not swept.summary["slow_hosts"]


def test_where_the_host_stays_slow_no_reading_from_before_wins_unrepeated():
    model = replace(PLAIN, slow_during=(25, 1e9))
    swept = sweep(model, latency_budget=120, **GRID)
    assert swept.summary["best"]["confirmed"] and "did not settle" in warnings(swept)["drift"]


def test_a_host_that_was_slow_for_one_model_works_on_the_next():
    hosts = [PLAIN, replace(PLAIN, slow_during=(0, 32))]
    swept = sweep(hosts, profile_models=["m", "other"], confirm=0, **GRID)
    assert [host["agent"] for host in swept.summary["slow_hosts"]] == ["agent-1"]
    assert "agent-1" in {one.agent for one in swept.results[1].rankings[0].measurements.values()}


def test_hosts_are_still_compared_after_a_control_has_failed():
    hosts = [PLAIN, replace(PLAIN, crash_during=(0, 20), slow_during=(0, 1e9))]
    swept = sweep(hosts, confirm=0, **GRID | {"concurrency": list(range(1, 12))})
    assert swept.log.started[2][1].proposal.role == REFERENCE
    assert [host["agent"] for host in swept.summary["slow_hosts"]] == ["agent-1"]
    assert min(throughputs(swept).values()) > 45


@pytest.mark.parametrize("ageing", [0.03, 0.005])
def test_a_model_that_keeps_slowing_is_reported_and_not_confirmed_under_a_limit(ageing):
    swept = sweep(replace(PLAIN, ageing=ageing), latency_budget=100, run_config_search_disable=True)
    assert not swept.summary["best"]["confirmed"] and swept.summary["best"]["evidence"]["held_seconds"] >= 30
    assert "had not levelled off" in warnings(swept)["degrades"] and "drift" not in warnings(swept)


@pytest.mark.parametrize("seconds", [45, 60, 80])
def test_a_time_budget_keeps_room_for_the_hold_and_lists_what_it_left_out(seconds):
    variants = {"max_batch_size": list(range(4, 24)), "dynamic_batching": {}}
    models = {"m": {"model_config_parameters": variants}}
    swept = sweep(PLAIN, profile_models=models, concurrency=[4, 8], latency_budget=100, time_budget=seconds)
    assert swept.summary["best"]["confirmed"] and swept.log.seconds <= seconds + 0.3
    left_out = [one["what"] for one in swept.summary["not_measured"]]
    assert "max_batch_size 23" in left_out[-1] and "time budget" in warnings(swept)["not_measured"]
    assert len(throughputs(swept)) + sum(what.count("concurrency") for what in left_out) == 42


@pytest.mark.parametrize("seed", range(2))
def test_a_report_under_a_hair_less_of_a_budget_has_the_same_winner(seed):
    swept = sweep(Unruly(jitter=0.1), seed, latency_budget=100, **SMALL)
    (result,) = swept.results
    again = gather(swept.contents, result.sweep, swept.options, goal_of(latency_budget=99.9))
    assert again.rankings[0].featured.point == result.rankings[0].featured.point and swept.summary["best"]["confirmed"]


def test_a_last_control_that_asks_for_more_proof_gets_it(monkeypatch):
    """A control that differs from the others widens the margin that the winner must keep."""
    is_due = HostWatch.is_due

    def always_at_the_end(watch, name, now, is_last_chance, start_s=0.0):
        has_measured_since = watch.controls_of(name) and watch.controls_of(name)[-1].ended < now - 5
        return (is_last_chance and has_measured_since) or is_due(watch, name, now, is_last_chance, start_s)

    monkeypatch.setattr(HostWatch, "is_due", always_at_the_end)
    model, options = Unruly(), SMALL | {"latency_budget": 80}
    moment, last = sweep(model, 1, **options).log.started[-1]
    swept = sweep(replace(model, slow_during=(moment, moment + 4), slowdown=1.2), 1, **options)
    assert last.proposal.role == REFERENCE and swept.summary["best"]["confirmed"], warnings(swept)
