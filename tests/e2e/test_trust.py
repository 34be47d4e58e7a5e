"""Models and hosts that misbehave, on a real Triton."""

import json
import subprocess
import sys

import pytest

from tests.support.models import sleeper
from tests.support.user import ONE_POINT
from tritune.agent.host import toolchain

HELD = {"confirm": 1, "min_duration": 3, "slow_host_tolerance": 0}  # Other tests share these cores.
BATCHING = "dynamic_batching {}"


def warnings(user):
    return {one["kind"]: one["text"] for one in user.summary()["models"]["m"]["warnings"]}


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_rare_errors_are_counted_with_the_servers_message(user, protocol):
    sleeper(user.models, own_ms=10, fail_every=50, extra=BATCHING)
    output = user.profile(**ONE_POINT, concurrency=8, client_protocol=protocol, skip_summary_reports=None)
    metrics = user.best()["metrics"]
    assert metrics["error_rate"] == pytest.approx(0.02, rel=0.35) and 9 < metrics["perf_server_compute_infer"] < 25
    assert metrics["perf_throughput"] * metrics["perf_latency_avg"] == pytest.approx(8000, rel=0.1)
    assert all("the sleeper overslept" in text for text in (warnings(user)["errors"], output, user.summary_pdf()[0]))
    assert float(user.column("Error Rate (of requests)")[0]) == pytest.approx(metrics["error_rate"], abs=1e-6)


@pytest.mark.long
def test_the_hold_meets_the_stalls_and_every_part_of_the_input_file(user):
    sleeper(user.models, own_ms=3, input_is_ms=1)
    rows = [{"IN": [60 if number >= 1940 else 0] * 4} for number in range(2000)]
    (user.folder / "rows.json").write_text(json.dumps({"data": rows}))
    user.profile(**ONE_POINT, **HELD, perf_analyzer_flags={"input-data": "rows.json"}, latency_budget=50)
    nearest = user.summary()["models"]["m"]["nearest"]
    assert user.best() is None and nearest["metrics"]["perf_latency_p99"] > 60 and "stalls" in warnings(user)
    assert nearest["evidence"]["file_rows"] == 2000 and 100 < nearest["evidence"]["input_rows"] <= 2000


@pytest.mark.long
def test_a_percentile_is_proved_where_perf_analyzer_cannot_export_and_a_leak_is_seen(user):
    """Its random floats hold a NaN, which leaves its export empty."""
    sleeper(user.models, dims="3000", own_ms=2, leak_kb=100)
    user.profile(**ONE_POINT, **HELD | {"min_duration": 6}, latency_budget=500)
    best = user.best()
    assert (
        best["confirmed"] and best["evidence"]["held_seconds"] >= 6 and best["evidence"]["independent_batches"] >= 459
    )
    assert "RAM use rose" in warnings(user)["degrades"]


@pytest.mark.long
def test_a_config_that_only_a_burst_would_crash_does_not_win(user):
    sleeper(user.models, own_ms=10, crash_above=12)
    models = {"m": {"model_config_parameters": {"max_batch_size": [16], "dynamic_batching": {}}}}
    options = {"run_config_search_mode": "brute", "run_config_search_min_concurrency": 8}
    user.profile(**HELD | {"min_duration": 0}, **options, profile_models=models, run_config_search_max_concurrency=8)
    assert user.best()["variant"] == "m_config_default" and user.best()["confirmed"]
    assert "m_config_0" in warnings(user)["crashes"] and "full batch of 16" in warnings(user)["crashes"]


@pytest.mark.long
def test_a_model_that_wears_out_has_crashed_and_a_rejected_first_row_ends_no_sweep(user):
    sleeper(user.models, own_ms=10, fail_after=450, rejects=7)
    (user.folder / "rows.json").write_text(json.dumps({"data": [{"IN": [7] * 4}, *[{"IN": [0] * 4}] * 999]}))
    output = user.profile(**ONE_POINT, **HELD | {"min_duration": 6}, perf_analyzer_flags={"input-data": "rows.json"})
    assert "No config is safe to deploy" in output and user.best() is None
    assert "run out of sheep" in warnings(user)["crashes"]


def test_answers_of_the_response_cache_are_named(user):
    sleeper(user.models, own_ms=50, extra="response_cache { enable: true }")
    user.profile(**ONE_POINT, triton_server_flags={"cache-config": "local,size=1048576"})
    assert "answered 100% of the requests" in warnings(user)["cached"]


@pytest.mark.long
def test_a_slow_spell_on_a_lone_host_is_waited_out_and_its_readings_are_taken_again(user):
    flag = user.folder / "slow"
    sleeper(user.models, own_ms=30, slow_while=flag)
    sweep = user.start_profile(**ONE_POINT, concurrency=[1, 2, 3], slow_host_tolerance=100, skip_summary_reports=None)
    sweep.wait_for_text("at concurrency 1:")
    flag.touch()
    sweep.wait_for_text("times slower than at its best. Waiting")
    flag.unlink()
    sweep.finish()
    assert all(float(value) > 20 for value in user.column("Throughput (infer/sec)"))
    assert "drift" in warnings(user) and "The host had a slow spell" in user.summary_pdf()[0]


def test_other_programs_on_the_cores_are_seen(user):
    sleeper(user.models, cpu_ms=10)
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        agent = user.agent()
        for pid in (agent.pid, *(hog.pid for hog in hogs)):
            subprocess.run(["taskset", "--all-tasks", "--pid", "--cpu-list", "0", str(pid)], capture_output=True)
        user.profile(**ONE_POINT, agent=agent.address)
    finally:
        for hog in hogs:
            hog.kill(), hog.wait()
    assert "short of cores" in warnings(user)["drift"]


def test_a_throttled_gpu_and_another_process_on_it_are_named(user, gpus):
    gpus.add()
    gpus.set(0, throttle=0x21, pid=4242)
    sleeper(user.models)
    user.profile(**ONE_POINT, always_report_gpu_metrics=True, duration_seconds=0)
    assert "because of heat." in warnings(user)["throttled"]
    assert "process 4242" in warnings(user)["shared_gpu"] and "700 MB" in warnings(user)["shared_gpu"]


def test_one_slow_start_of_the_server_costs_no_variant(user):
    sleeper(user.models)
    triton, wrapper = toolchain.tritonserver(""), user.folder / "tritonserver"
    wrapper.write_text(f"""#!/bin/sh
echo >> {user.folder}/starts
[ $(wc -l < {user.folder}/starts) = 2 ] && sleep 30
exec {triton.path} {" ".join(triton.arguments)} "$@"
""")
    wrapper.chmod(0o755)
    user.environment |= triton.environment
    output = user.profile("-v", **ONE_POINT, client_max_retries=4, triton_server_path=wrapper)
    assert "Starting Triton did not end within 4 s" in output and user.counts() == (1, 0, 0)
