"""Where a sweep's time goes, and what it does without, on simulated hosts."""

from collections import Counter
from dataclasses import replace
from statistics import median

import pytest

from simulated_host import SimulatedHost, Unruly
from simulated_sweep import sweep
from tritune.common.points import CONFIRM, CURVE, HOLD, SEARCH
from tritune.common.trial import Purpose
from tritune.coordinator import words
from tritune.coordinator.report.analysis import certainty
from tritune.coordinator.report.analysis.timeline import timeline

STAGED = Unruly(own_ms=8, own_ms_per_item=0.5, device_ms=8, device_ms_per_item=1)
GRID = {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 2, "concurrency": [1, 8, 32]}
GRID |= {"run_config_search_min_model_batch_size": 8, "run_config_search_max_model_batch_size": 16}


def starts(swept, *roles):
    return [start for _, start in swept.log.started if start.proposal and start.proposal.role in roles]


def served(swept):
    return SimulatedHost(STAGED, 99).long_run(swept.winning_config, swept.summary["best"]["load"]["concurrency"], 120)


@pytest.fixture(scope="module")
def guided():
    return sweep(STAGED, latency_budget=100)


def test_each_agents_seconds_add_up_to_the_sweeps():
    swept = sweep([STAGED] * 3, **GRID)
    spent = timeline(swept.results)
    assert len(spent["agents"]) == 3 and spent["runs"] == 1
    for own in spent["agents"].values():
        assert sum(own.values()) == pytest.approx(spent["seconds"], abs=0.05)
    totals = sum(map(Counter, spent["agents"].values()), Counter())
    assert totals["loading"] == pytest.approx(swept.loads * STAGED.load_s, abs=0.05)
    assert totals["repeating"] > 10 and totals["measuring"] > 15 * 0.5
    assert totals["idle"] > 10  # Two of them wait through the hold.


def test_a_resumed_sweep_adds_its_time_only_if_it_measures():
    first = sweep(STAGED, **GRID)
    before = timeline(first.results)
    assert timeline(sweep(STAGED, contents=first.contents, **GRID).results) == before


def test_only_the_winner_gets_a_curve_unless_more_configs_are_asked_for(guided):
    def curved(swept):
        return {one.proposal.point.variant for one in starts(swept, CURVE) if not one.proposal.point.variant.is_default}

    assert curved(guided) == {guided.results[0].rankings[0].verdict.winner.point.variant}
    assert len(curved(sweep(STAGED, latency_budget=100, num_configs_per_model=3))) > 1


def test_rivals_and_the_winner_get_more_repeats_where_readings_scatter():
    def repeats(scatter):
        model = replace(STAGED, load_scatter=scatter)
        return sum(len(starts(sweep(model, seed, **GRID | {"concurrency": [22]}), CONFIRM)) for seed in range(4))

    assert 4 * (2 + 2) <= repeats(0.002) < repeats(0.08)  # The winner and the default get two each.


def test_only_loads_that_the_search_chose_may_be_cut_short(guided):
    last = starts(guided, SEARCH)[-1]
    assert any(bar.is_missed({"perf_latency_p99": 120}) for bar in last.bars)
    assert not any(bar.is_missed({"perf_latency_p99": 105}) for bar in last.bars)
    assert not any(start.bars for start in starts(guided, CONFIRM, HOLD))
    assert not any(start.bars for start in starts(sweep(STAGED, latency_budget=100, concurrency=[8]), SEARCH))
    assert all(
        (start.purpose is Purpose.SEARCH) == start.proposal.point.variant.is_default
        for start in starts(guided, CONFIRM)
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_a_model_that_is_slow_to_load_is_loaded_eight_times_at_most(guided, seed):
    swept = sweep(replace(STAGED, load_s=20), seed, latency_budget=100)
    throughput, p99 = served(swept)
    assert swept.loads <= 8 and swept.summary["best"]["confirmed"]
    assert throughput > 0.85 * served(guided)[0] and p99 <= 100
    ranking = swept.results[0].rankings[0]
    assert len(ranking.history.servers_of(ranking.verdict.winner.point.variant)) >= 2


def test_finalists_that_keep_changing_places_do_not_each_get_a_slow_load():
    model = replace(STAGED, load_s=20, jitter=0.3)
    swept = sweep(model, 8, latency_budget=100)
    best = swept.summary["best"]
    assert swept.loads <= 11 and best["confirmed"]
    assert SimulatedHost(model, 99).long_run(swept.winning_config, best["load"]["concurrency"], 120)[1] <= 100


def test_without_a_latency_limit_the_load_stops_rising_where_it_buys_nothing():
    model = replace(STAGED, device_ms=0)
    sweeps = [sweep(model, seed, run_config_search_max_model_batch_size=8) for seed in range(5)]
    heaviest = [max(start.proposal.point.load for start in starts(one, CURVE, CONFIRM, HOLD)) for one in sweeps]
    assert median(heaviest) <= 64 and max(heaviest) <= 128  # The search may go up to 1,024.
    slowest = min(one.summary["best"]["metrics"]["perf_throughput"] for one in sweeps)
    assert slowest > 970  # The device takes 1 ms for each.


@pytest.mark.parametrize("repeats", [1, 2, 4])
def test_a_winner_that_is_slow_to_load_is_seen_on_two_loads_whatever_the_number_of_repeats(repeats):
    swept = sweep(replace(STAGED, load_s=20), run_config_search_disable=True, concurrency=[2], confirm=repeats)
    ranking = swept.results[0].rankings[0]
    assert swept.summary["best"]["confirmed"]
    assert len(ranking.history.servers_of(ranking.verdict.winner.point.variant)) >= 2
    said = certainty.facts(swept.results[0], ranking)["Verdict"]
    assert (
        said.startswith("Confirmed")
        and f"{words.times(repeats + 1)} more, on 2 starts of the server, and then held" in said
    )


@pytest.mark.parametrize("time_budget", [90, 180])
def test_under_a_time_budget_the_default_still_gets_its_own_best_rate(time_budget):
    found = sweep(Unruly(), arrivals="poisson", latency_budget=80, time_budget=time_budget).summary
    assert found["best"]["confirmed"] and "the default does not" not in found["headline"]
    assert 25 < found["default"]["load"]["request_rate"] < 38


def test_a_search_of_other_ranges_does_not_overlook_the_points_that_are_known():
    first = sweep(Unruly(), latency_budget=100, confirm=0)
    narrower = {"run_config_search_max_instance_count": 4, "time_budget": 8, "confirm": 0}
    second = sweep(Unruly(), contents=first.contents, latency_budget=100, **narrower)
    assert second.results[0].sweep.scope != first.results[0].sweep.scope
    known, found = (one.summary["best"]["metrics"]["perf_throughput"] for one in (first, second))
    assert found > 0.98 * known


@pytest.mark.parametrize("seed", [0, 3, 5])
def test_a_floor_that_only_few_instances_reach_is_met(seed):
    goal = {"min_throughput": 850, "objectives": ["perf_latency_avg"]}
    best = sweep(Unruly(), seed, arrivals="constant", **goal).summary["best"]
    assert best["confirmed"] and best["metrics"]["perf_throughput"] >= 850
