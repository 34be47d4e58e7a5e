"""Schedules, and what is made of a queue that can be worked out."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from tests.support import traffic
from tritune.agent.load import runs, schedule
from tritune.agent.load.pacing import Capacity
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.timeline import Timeline
from tritune.agent.measure import pooling
from tritune.agent.measure.falling_behind import fell_behind
from tritune.common.trial import Arrivals, Load


def served(plan, service_ms, stall_ms=0.0, lag_ms=0.0):
    """One queue. A stall holds up the last few requests."""
    answered = plan.due_s + traffic.latencies_ms(plan.due_s, service_ms) / 1000
    answered[-3:] += stall_ms / 1000
    return Replayed(plan, Timeline(0.0, answered[-1], plan.due_s, answered), lag_ms)


def result_of(arrivals, replayed):
    load = Load("m", arrivals=arrivals)
    run = runs.of_replay(replayed, load, {"m": Counter()}, {"m": Counter()}, {"m"})
    return pooling.pool([run], load, Capacity(1, 1, False))


@pytest.mark.parametrize("seed", range(4))
def test_a_few_seconds_of_poisson_arrivals_have_the_p99_of_a_long_run(seed):
    plan = schedule.at_rate(Arrivals("poisson", 60), 5.0, 0.25, (seed,))
    gaps = np.diff(plan.due_s[plan.due_s >= plan.begins_s])
    assert plan.cycle_requests == 300 and plan.cycle_s == pytest.approx(5)
    assert stats.kstest(gaps, "expon", args=(0, 1 / 60)).pvalue > 0.01
    endless = traffic.latencies_ms(np.random.default_rng(0).exponential(1 / 60, 400_000).cumsum(), 10)
    found = result_of(Arrivals("poisson", 60), served(plan, 10))
    assert found.metrics["perf_latency_p99"] == pytest.approx(np.quantile(endless, 0.99), rel=0.15)
    assert found.metrics["perf_throughput"] == pytest.approx(60) and not found.overloaded


@pytest.mark.parametrize("kind", ["constant", "poisson"])
@pytest.mark.parametrize(("rate", "is_overloaded"), [(97, False), (103, True), (300, True)])
def test_a_queue_that_still_grows_is_overload(kind, rate, is_overloaded):
    arrivals = Arrivals(kind, rate)
    found = result_of(arrivals, served(schedule.at_rate(arrivals, 3.0, 0.25, (0,)), 10))
    assert found.overloaded == is_overloaded
    assert found.metrics["perf_throughput"] == pytest.approx(min(rate, 100), rel=0.015)


@pytest.mark.parametrize("kind", ["constant", "poisson"])
@pytest.mark.parametrize(("rate", "is_overloaded"), [(20, False), (26, True)])
def test_requests_that_skip_the_queue_hide_no_overload(kind, rate, is_overloaded):
    """One in ten is answered at once, and the others take 50 ms in turn."""
    plan = schedule.at_rate(Arrivals(kind, rate), 10.0, 0.25, (0,))
    answered, queued = plan.due_s + 0.001, np.arange(len(plan.due_s)) % 10 > 0
    answered[queued] += traffic.latencies_ms(plan.due_s[queued], 50) / 1000
    found = result_of(Arrivals(kind, rate), Replayed(plan, Timeline(0, answered.max(), plan.due_s, answered)))
    assert found.overloaded == is_overloaded and found.completed_rate == pytest.approx(min(rate, 22.4), rel=0.03)


def test_a_long_tail_is_seldom_taken_for_overload():
    plan, chance = schedule.at_rate(Arrivals("poisson", 100), 4.0, 0.25, (0,)), np.random.default_rng(0)
    answers = (plan.due_s + chance.lognormal(-4, 1.5, len(plan.due_s)) for _ in range(300))
    assert sum(Replayed(plan, Timeline(0, 9, plan.due_s, one)).served_share < 1 for one in answers) <= 3


def test_one_stall_at_the_end_is_a_pause_and_no_overload():
    arrivals = Arrivals("constant", 50)
    found = result_of(arrivals, served(schedule.at_rate(arrivals, 4.0, 0.25, (0,)), 10, stall_ms=300))
    assert not found.overloaded and found.pause_ms == pytest.approx(300, abs=15)


@pytest.mark.parametrize(("size", "is_overloaded"), [(90, False), (110, True)])
def test_a_burst_that_drains_before_the_next_is_no_overload(size, is_overloaded):
    arrivals = Arrivals("log", size, tuple(traffic.bursts(3, size, 1.0)), 3.0, is_whole=True)
    found = result_of(arrivals, served(schedule.from_log(arrivals, 1.5, 0.25), 10))
    assert found.overloaded == is_overloaded and found.requests == 3 * size


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_log_that_ends_in_its_rush_counts_each_request_once_with_its_own_row(is_whole):
    times = (*np.arange(0, 2, 0.1), *np.arange(2, 2.3, 0.004))
    arrivals = Arrivals("log", 40, times, 2.4, tuple(range(len(times))), is_whole)
    plan = schedule.from_log(arrivals, 1.5, 0.25)
    assert sorted(plan.rows[plan.due_s >= plan.begins_s - 1e-9]) == list(range(len(times)))
    assert (plan.rows[0] == 0) == is_whole and (np.diff(plan.due_s) > 0).all()
    assert not served(plan, 10).served_share < 1


@pytest.mark.parametrize(("service_ms", "lag_ms", "is_behind"), [(10, 4, False), (10, 30, True), (400, 30, False)])
def test_the_generator_is_behind_once_its_lag_is_a_real_part_of_the_latency(service_ms, lag_ms, is_behind):
    plan = schedule.at_rate(Arrivals("constant", 2), 10.0, 1.0, (0,))
    assert fell_behind(runs.of_replay(served(plan, service_ms, lag_ms=lag_ms), Load("m"), {}, {})) == is_behind
