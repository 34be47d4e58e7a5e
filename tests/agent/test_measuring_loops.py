"""What the measuring loops decide, with a generator that takes no time."""

import asyncio

import pytest

from tests.support.fake_generator import FakeGenerator, open_readings, work_of
from tritune.agent.failures import TrialFailed
from tritune.agent.load.driver import Driver
from tritune.agent.load.engine_work import EngineWork
from tritune.agent.load.errors import RequestFailed
from tritune.agent.load.generator import Clients, RunKind
from tritune.agent.load.prompt_source import PromptSource
from tritune.agent.load.traits import ModelTraits
from tritune.common.client_limit import sign_of_limit
from tritune.common.outcome import MODEL_ERROR, Failure
from tritune.common.prompts import PromptFile
from tritune.common.trial import Arrivals, Bar, Load, Prompts, Purpose, Settings

CLIENTS = Load("m", concurrency=2)
NEW_SIZE = {"met_new_batch_size": True}
ENGINE = {"kind": EngineWork, "own": {"launcher": None, "api": None, "source": PromptSource(Prompts(), PromptFile())}}


def at_rate(rate, model="m"):
    return Load(model, arrivals=Arrivals("constant", rate))


def throughput(reading):
    return reading.result.metrics["perf_throughput"]


def slow_between(began, ended, slow_ms):
    return lambda now: slow_ms if began <= now < ended else 10


def test_a_steady_model_takes_one_short_run():
    fake = FakeGenerator(work_of(CLIENTS))
    assert throughput(fake.closed_reading()) == pytest.approx(100)
    assert fake.kinds == ["READING"] and fake.now < 1


def test_a_slow_start_is_warmed_away_and_remembered_for_the_next_start():
    def service_ms(now):
        return max(10, 40 - 10 * now)

    traits = ModelTraits()
    for _ in range(2):
        fake = FakeGenerator(work_of(CLIENTS, traits=traits), service_ms)
        reading = fake.closed_reading(fresh=True)
        assert throughput(reading) == pytest.approx(100) and reading.runs[0].trend.began > 3
        assert 3 < traits.settle_s < 5


def test_a_reading_in_which_the_model_speeds_up_belongs_to_its_first_warm_up():
    fake = FakeGenerator(work_of(CLIENTS, traits=ModelTraits()), slow_between(0, 2, 20))
    assert throughput(fake.closed_reading(fresh=True)) == pytest.approx(100)
    assert fake.kinds[-3:] == ["READING", "WARM_UP", "READING"]


def test_a_warm_up_that_never_settles_ends_after_a_minute():
    fake = FakeGenerator(work_of(CLIENTS, first_ms=900, traits=ModelTraits()), script=[NEW_SIZE] * 1000)
    fake.closed_reading()
    assert 60 < fake.now < 63


def test_a_control_is_the_last_run_of_its_warm_up():
    fake = FakeGenerator(work_of(CLIENTS, traits=ModelTraits(), purpose=Purpose.CONTROL))
    assert throughput(fake.closed_reading()) == pytest.approx(100) and set(fake.kinds) == {"WARM_UP"}


@pytest.mark.parametrize("service_ms", [100, 2000], ids=["few answers", "no answer"])
def test_a_span_that_was_too_short_is_dropped_and_the_next_trial_knows(service_ms):
    work = work_of(CLIENTS)
    reading = (fake := FakeGenerator(work, service_ms)).closed_reading()
    assert len(fake.orders) > 1 and len(reading.runs) == 1 and reading.result.requests >= 5
    assert throughput(reading) == pytest.approx(1000 / service_ms, rel=0.02)
    (again := FakeGenerator(work, service_ms)).closed_reading()
    assert len(again.orders) == 1


@pytest.mark.parametrize("trial", [{}, {"purpose": Purpose.HOLD, "hold_s": 5}])
def test_a_model_that_answers_in_no_span_is_unstable(trial):
    fake = FakeGenerator(work_of(CLIENTS, settings=Settings(max_adjusts=2), **trial), 1e6)
    with pytest.raises(TrialFailed, match="long enough"):
        fake.closed_reading()
    assert len(fake.orders) == 3


def test_scatter_adds_a_second_run_and_both_count():
    reading = FakeGenerator(work_of(CLIENTS), slow_between(0.45, 0.6, 15)).closed_reading()
    assert len(reading.runs) == 2 and 90 < throughput(reading) < 98


@pytest.mark.parametrize("how", [{"purpose": Purpose.REPEAT}, {"own": {"takes_runs_as_they_come": True}}, ENGINE])
def test_scatter_adds_no_run_to_a_repeat_a_users_own_length_or_an_engine(how):
    fake = FakeGenerator(work_of(CLIENTS, **how), lambda now: 12 if 0.4 < now < 0.8 or now > 1.2 else 9)
    assert fake.closed_reading().result.spread > 0.15 and len(fake.orders) == 1


@pytest.mark.parametrize(("least", "runs"), [(200, 1), (50, 2)])
def test_a_run_that_misses_a_bar_gets_no_second(least, runs):
    work = work_of(CLIENTS, bars=(Bar("perf_throughput", least, is_max=False),))
    assert len(FakeGenerator(work, slow_between(0.45, 0.6, 15)).closed_reading().runs) == runs


def test_a_bar_does_not_judge_a_model_that_is_speeding_up():
    work = work_of(CLIENTS, bars=(Bar("perf_throughput", 200, is_max=False),))
    assert len(FakeGenerator(work, lambda now: max(10, 20 - 15 * now)).closed_reading().runs) == 2


@pytest.mark.parametrize(("facts", "p99_ms"), [(NEW_SIZE, 20), ({}, 110)], ids=["compiling", "a true stall"])
def test_a_stall_is_dropped_only_if_it_met_a_new_batch_size(facts, p99_ms):
    work = work_of(CLIENTS, first_ms=900, own={"gets_warm_up": False})
    reading = FakeGenerator(work, slow_between(0.3, 0.32, 100), [facts]).closed_reading()
    assert reading.result.metrics["perf_latency_p99"] == pytest.approx(p99_ms)


def test_a_hold_lasts_its_time_in_runs_of_half_a_minute_and_keeps_its_stalls():
    fake = FakeGenerator(work_of(CLIENTS, purpose=Purpose.HOLD, hold_s=70), slow_between(40, 40.02, 500))
    result = fake.closed_reading().result
    assert fake.kinds == ["HOLD"] * 3 and 70 <= result.seconds < 71 and result.stalls == 1


@pytest.mark.parametrize(("spare_cores", "is_limit"), [(2, False), (1, True)])
def test_clients_that_are_flat_out_get_workers_while_there_are_cores(spare_cores, is_limit):
    fake = FakeGenerator(work_of(CLIENTS), script=[{"worker_busy": 0.95}] * 2, spare_cores=spare_cores)
    reading = fake.closed_reading()
    assert len(fake.orders) == spare_cores + 1 and bool(sign_of_limit(reading.result)) == is_limit


def test_a_failed_request_is_counted_and_the_run_goes_to_a_generator_that_bears_errors():
    work, error = work_of(CLIENTS), RequestFailed(Failure(MODEL_ERROR, "It failed."), "m", "no luck")
    first = FakeGenerator(work, script=[error], suits=lambda _: not work.traits.has_errors, is_alone=False)
    second = FakeGenerator(work, is_alone=False)
    assert asyncio.run(Driver(work, [first, second]).run_clients(Clients(RunKind.HOLD, 8, 0.02))).seconds > 7.9
    assert len(first.orders) == len(second.orders) == 1
    result = second.closed_reading().result
    assert (result.errors, result.error_message) == (1, "no luck")


def test_a_lone_generator_that_errors_end_gets_ever_shorter_holds_and_then_fails():
    errors = [RequestFailed(Failure(MODEL_ERROR, "It failed."), "m", "no luck")] * 20
    fake = FakeGenerator(work_of(CLIENTS, purpose=Purpose.HOLD, hold_s=20), script=errors)
    with pytest.raises(TrialFailed, match="no run got through"):
        fake.closed_reading()
    assert len(fake.orders) == 9 and fake.orders[1].span_s == fake.orders[0].span_s / 2


@pytest.mark.parametrize(("rate", "runs", "is_overloaded"), [(80, 3, False), (120, 1, True)])
def test_an_open_hold_lasts_its_time_unless_it_is_overloaded(rate, runs, is_overloaded):
    (reading,) = open_readings(FakeGenerator(work_of(at_rate(rate), purpose=Purpose.HOLD, hold_s=70)))
    assert (len(reading.runs), reading.result.overloaded) == (runs, is_overloaded)
    assert throughput(reading) == pytest.approx(min(rate, 100), rel=0.01)
    assert is_overloaded or 70 <= reading.result.seconds < 71


@pytest.mark.parametrize(
    ("lags_ms", "spare_cores", "tries", "is_limit"),
    [([50], 0, 2, False), ([50] * 9, 0, 3, True), ([50] * 3, 3, 4, False), ([60_000], 0, 1, True)],
)
def test_a_generator_that_falls_behind_gets_more_tries_and_workers(lags_ms, spare_cores, tries, is_limit):
    fake = FakeGenerator(work_of(at_rate(50)), script=[{"lag_ms": one} for one in lags_ms], spare_cores=spare_cores)
    (reading,) = open_readings(fake)
    assert (len(fake.orders), len(reading.runs), bool(sign_of_limit(reading.result))) == (tries, 1, is_limit)


def test_no_run_follows_one_that_left_a_queue():
    buried = FakeGenerator(work_of(at_rate(500)), script=[{"left_a_queue": True}])
    open_readings(buried, FakeGenerator(work_of(at_rate(50, "other")), script=[{"lag_ms": 50}]))
    assert len(buried.orders) == 1


@pytest.mark.parametrize(("first_ms", "tries"), [(900, 2), (10, 1)])
def test_an_open_run_is_taken_again_if_the_model_paused_to_compile(first_ms, tries):
    fake = FakeGenerator(work_of(at_rate(2), first_ms=first_ms), slow_between(0, 1, 480), [NEW_SIZE])
    open_readings(fake)
    assert len(fake.orders) == tries


def test_loads_that_share_a_server_run_equally_long():
    slow, quick = open_readings(FakeGenerator(work_of(at_rate(4))), FakeGenerator(work_of(at_rate(90, "other"))))
    assert quick.result.seconds == pytest.approx(slow.result.seconds, abs=0.3)


def test_an_engine_that_is_slower_than_expected_gets_a_longer_lead_in():
    fake = FakeGenerator(work_of(at_rate(1), lone_ms=100, **ENGINE), 900)
    (reading,) = open_readings(fake)
    assert [order.latency_s for order in fake.orders] == pytest.approx([0.2, 0.9]) and len(reading.runs) == 1
