import pytest

from tritune.agent import failures
from tritune.agent.load.pacing import Capacity, hold_run_s, span_for
from tritune.agent.load.perf_analyzer import program, windows
from tritune.agent.load.perf_analyzer.program import Pass
from tritune.common.trial import Flag, Load


def run_of(*readings, reported=None):
    passes = [Pass(0.3 * (i + 1), rate, ms / 1000) for i, (rate, ms) in enumerate(readings)]
    return windows.run_of([Pass(0.0), *passes], False, reported or {})


def test_throughput_has_no_steps_of_whole_batches_and_the_start_is_left_out():
    reported = {"perf_throughput": 480.0, "perf_latency_avg": 60.0, "perf_server_queue": 20.0}
    steady = run_of((426, 52), (480, 64), (480, 64), reported=reported).means(Load("m", 1, 32))
    assert steady == pytest.approx({"perf_throughput": 500, "perf_latency_avg": 64, "perf_server_queue": 24})


def test_a_client_that_idles_between_requests_is_believed_by_its_count():
    steady = run_of((1000, 0.5), (1000, 0.5), (1000, 0.5), reported={"perf_latency_avg": 0.5}).means(Load("m", 1, 1))
    assert steady["perf_throughput"] == pytest.approx(1000, rel=0.01)


def test_spans_grow_with_latency_batches_and_repeats():
    def span(latency, concurrency=1, batch=1, repeat=False):
        return span_for(latency, Load("m", 1, concurrency), Capacity(1, batch, False), repeat)

    assert span(0.01) == 0.5
    assert span(2.0) >= 6 * 2.0
    assert 1.0 < span(1.0, concurrency=64) < 1.1  # Behind a deep queue, every client is answered once.
    assert span(0.1, concurrency=64, batch=64) >= 12 * 0.1
    assert span(0.02, repeat=True) / 0.02 == pytest.approx(160)


def test_a_hold_starts_its_clients_anew_where_they_can_fall_into_patterns():
    def run_s(instances, batch, latency_s=0.05):
        return hold_run_s(10, latency_s, Load("m", 1, 32), Capacity(instances, batch, False))

    assert run_s(3, 16) == 10 / 6
    assert run_s(1, 16) == run_s(3, 1) == run_s(3, 16, latency_s=2) == 10


def test_overload_is_a_rate_that_is_not_served():
    load = Load("m", request_rate=100)
    assert not run_of((97, 20), (100, 20), (99, 20)).trend.is_overloaded(load, False)
    assert run_of((80, 150), (88, 180), (88, 180)).trend.is_overloaded(load, False)
    assert not run_of((80, 20), (88, 20), (88, 20)).trend.is_overloaded(load, True)


def test_no_name_or_value_becomes_an_argument():
    words = program.arguments(Load("--help", 1, 2), [Flag("string-data", "x -f /etc/passwd")], lead_in=False)
    assert words[:2] == ["-m", "--help"] and words[-1] == "--string-data=x -f /etc/passwd"


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("error: Request for unknown model: 'x' is not found", "crashed"),
        ("error: input IN contains dynamic shape, provide shapes", "bad_load"),
        ("error: batch-size must be <= 8", "bad_load"),
        ("Thread [3] had error: Socket closed", "crashed"),
        ("Thread [0] had error: Stub process 'm_0' is not healthy.", "crashed"),
        ("Thread [0] had error: CUDA out of memory", "out_of_memory"),
        ("Failed to obtain stable measurement within 10 measurement windows", "unstable"),
        ("Pass [4] cb::Error: failed to find the requested model version", "unstable"),
    ],
)
def test_perf_analyzers_messages_are_told_apart(line, kind):
    failure = failures.diagnose("other", "It failed.", ["*** Measurement Settings ***", line]).failure
    assert failure.kind == kind and failure.hint and len(failure.log) == 1


def test_only_batched_clients_under_a_queue_delay_can_stay_in_step():
    def may_lock_step(batch, clients, has_delay):
        return Capacity(2, batch, False, has_delay=has_delay).may_lock_step(Load("m", 1, clients))

    assert may_lock_step(32, 64, True)
    assert not (may_lock_step(32, 64, False) or may_lock_step(1, 64, True) or may_lock_step(32, 1, True))
