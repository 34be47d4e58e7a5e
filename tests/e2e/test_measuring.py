"""The traps of Triton, perf_analyzer and NVML, met for real."""

import signal

import pytest

from tests.support.models import STAGED, sleeper, write_model
from tests.support.processes import wait_for
from tests.support.user import ONE_POINT


def variants(**parameters):
    return {"m": {"model_config_parameters": {"parameters": {k: {"string_value": v} for k, v in parameters.items()}}}}


def failures(user):
    return {entry["variant"]: entry for entry in user.summary()["models"]["m"]["failed"]}


@pytest.mark.long
def test_each_failure_is_recorded_with_its_cause_and_the_sweep_goes_on(user):
    sleeper(user.models, own_ms=5)
    faults = [{"fault": "import"}, {"fault": "empty"}, {"fault": "raise"}, {"fault": "raise", "healthy_runs": "20"}]
    faults += [{"memory": "1"}, {"engine_limit": "4"}, {"own_ms": "2"}]
    options = {"profile_models": {"m": {"model_config_parameters": {"parameters": faults}}}, "concurrency": [1, 2]}
    user.profile(**options)

    found = [failures(user)[f"m_config_{index}"] for index in range(6)]
    kinds = ["load_refused", "bad_output", "model_error", "model_error", "out_of_memory", "load_refused"]
    assert [entry["kind"] for entry in found] == kinds
    texts = [" ".join([entry["message"], *entry["log"]]) for entry in found]
    assert "No module named 'no_such_package'" in texts[0]
    assert "woke up angry" in texts[2] and "woke up angry" in texts[3]
    assert "only supports max-batch 4" in texts[5]
    assert user.best()["variant"] == "m_config_6"
    assert user.counts() == (4, 0, 12)
    assert set(user.column("parameters.own_ms")) == {"5", "2"}

    user.profile(**options)
    assert user.counts() == (0, 4, 12)


@pytest.mark.long
def test_hangs_end_at_their_deadlines(user):
    sleeper(user.models, own_ms=5, healthy_runs=20)
    user.profile(
        **ONE_POINT,
        profile_models=variants(fault=["hang_at_load", "hang"]),
        model_load_timeout=6,
        perf_analyzer_timeout=8,
    )
    assert "Loading did not end within 6 s" in failures(user)["m_config_0"]["message"]
    assert "Measuring did not end within 8 s" in failures(user)["m_config_1"]["message"]
    wait_for(lambda: not user.marked.alive())


@pytest.mark.long
def test_a_stub_that_dies_is_tried_three_times(user):
    sleeper(user.models, own_ms=5, healthy_runs=20)
    output = user.profile("-v", **ONE_POINT, profile_models=variants(fault=["die"]))
    assert failures(user)["m_config_0"]["kind"] == "crashed"
    assert output.count("loading m_config_0") == 3


def test_a_model_that_does_not_load_shows_why(user):
    sleeper(user.models, extra="dynamic_batching { preferred_batch_size: 99 }")
    output = user.profile(status=1)
    assert "preferred size must be <= max batch size" in output
    (user.models / "m/config.pbtxt").write_text('backend: "onnxruntime"')
    assert "only the Python backend" in user.profile(status=1)


@pytest.mark.parametrize(("victim", "number"), [("perf_analyzer", signal.SIGINT), ("tritonserver", signal.SIGSTOP)])
@pytest.mark.long
def test_a_point_that_is_disturbed_is_measured_again(user, victim, number):
    """After SIGINT perf_analyzer exits 0 with no report, and a frozen Triton would cost a whole deadline."""
    sleeper(user.models, own_ms=10)
    sweep = user.start_profile("-v", **ONE_POINT)
    sweep.wait_for_text("warming up")
    wait_for(lambda: user.marked.alive(victim))[0].send_signal(number)
    sweep.finish()
    assert user.counts() == (1, 0, 0)
    assert user.best()["metrics"]["perf_latency_p50"] < 20


@pytest.mark.long
def test_a_slow_start_and_first_batches_are_not_measured(user):
    sleeper(user.models, own_ms=20, slow_start_s=1.3, compile_ms=400, extra="dynamic_batching {}")
    user.profile(**ONE_POINT, concurrency=[1, 2, 6], profile_models=variants(own_ms=["20.0"]))
    for row in user.rows():
        assert float(row["p99 Latency (ms)"]) < (70 if row["Concurrency"] == "1" else 140), row


@pytest.mark.long
def test_a_slow_model_gets_the_window_that_it_needs(user):
    sleeper(user.models, own_ms=450)
    user.profile(**ONE_POINT)
    assert user.best()["metrics"]["perf_throughput"] == pytest.approx(1000 / 450, rel=0.04)


def test_a_window_that_the_user_sets_is_kept_and_its_failure_explained(user):
    sleeper(user.models, own_ms=200)
    output = user.profile(**ONE_POINT, perf_analyzer_flags={"measurement-interval": 10, "max-trials": 3}, status=1)
    assert "No valid requests recorded" in output and "measurement-interval" in output


@pytest.mark.long
def test_triton_completes_a_model_without_a_config(user):
    write_model(user.models, "m", "sleeper.py", "", {})
    (user.models / "m/config.pbtxt").unlink()
    source = user.models / "m/1/model.py"
    source.write_text(
        source.read_text()
        + """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "IN", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": "OUT", "data_type": "TYPE_FP32", "dims": [-1]})
        return config
"""
    )
    options = {"run_config_search_mode": "brute", "concurrency": 1, "run_config_search_min_instance_count": 2}
    options["run_config_search_max_instance_count"] = 2
    assert "shape: IN:16" in user.profile(**options, status=2)
    user.profile(**options, perf_analyzer_flags={"shape": "IN:4"})
    assert sorted(zip(user.column("Instance Group"), user.column("Max Batch Size"), strict=True)) == [
        ("1:CPU", "0"),
        ("2:CPU", "0"),
    ]


@pytest.mark.long
def test_sequences_strings_optional_inputs_and_own_placement_are_served_as_written(user):
    sleeper(user.models, "sequence", batch=2, extra="sequence_batching {}")
    sleeper(user.models, "strings", batch=0, data="STRING", dims="1", kind="KIND_MODEL")
    sleeper(user.models, "optional", extra='input { name: "MAYBE" data_type: TYPE_INT32 dims: [1] optional: true }')
    sizes = {"run_config_search_min_model_batch_size": 4, "run_config_search_max_model_batch_size": 4}
    counts = {"run_config_search_min_instance_count": 2, "run_config_search_max_instance_count": 2}
    user.profile(
        profile_models="sequence,strings,optional", run_config_search_mode="brute", concurrency=2, **sizes, **counts
    )
    assert user.counts() == (6, 0, 0)
    configs = {
        path.parent.name: path.read_text() for path in user.folder.glob("output_model_repository/*_0/config.pbtxt")
    }
    assert "sequence_batching" in configs["sequence_config_0"] and "dynamic" not in configs["sequence_config_0"]
    assert "KIND_MODEL" in configs["strings_config_0"] and "batch" not in configs["strings_config_0"]


def test_gpu_readings_are_per_gpu_and_only_from_the_measured_window(user, gpus):
    first, second = gpus.add(used=500, utilization=0, watts=40), gpus.add(used=2000, utilization=30, watts=-1)
    sleeper(user.models)
    sweep = user.start_profile(
        "-v", **ONE_POINT, always_report_gpu_metrics=True, duration_seconds=0.3, skip_detailed_reports=None
    )
    sweep.wait_for_text("checking")
    gpus.set(0, used=9000, utilization=100, watts=300)
    sweep.wait_for_text("measuring m_config")
    gpus.set(0, used=1000, utilization=70, watts=120)
    sweep.finish()

    columns = ("GPU UUID", "GPU Memory Usage (MB)", "GPU Utilization (%)", "GPU Power Usage (W)")
    busy, idle = (
        [tuple(map(row.get, columns)) for row in user.rows(f"metrics-{name}.csv")]
        for name in ("model-gpu", "server-only")
    )
    assert busy == [(first, "1000.0", "70.0", "120.0"), (second, "2000.0", "30.0", "")]
    assert idle[0] == (first, "500.0", "0.0", "40.0")
    metrics = user.best()["metrics"]
    assert (metrics["gpu_used_memory"], metrics["gpu_utilization"]) == (3000, 50)
    assert "gpu_power_usage" not in metrics and metrics["cpu_used_ram"] > 20
    assert (user.folder / "plots/simple/m_config_default/gpu_utilization_v_time.png").exists()
    detail = " ".join(user.detailed_pdf("m_config_default"))
    assert "GPU utilization" in detail and "Time into the measurement" in detail


def test_a_cpu_model_has_no_gpu_metrics_so_nothing_rests_on_them(user, gpus):
    gpus.add()
    sleeper(user.models)
    output = user.profile(**ONE_POINT, duration_seconds=0, constraints={"gpu_used_memory": {"max": 1e6}})
    assert user.best() is None and "was not measured, so it does not keep the limit" in output
    assert "'gpu_utilization' was not measured" in user.profile(**ONE_POINT, objectives=["gpu_utilization"], status=2)


def test_the_number_of_gpus_is_swept(user, gpus):
    gpus.add(used=1000), gpus.add(used=1000)
    sleeper(user.models)
    user.profile(**ONE_POINT, gpu_counts=[1, 2], always_report_gpu_metrics=True, duration_seconds=0)
    rows = {row["Model Config Path"]: row for row in user.rows()}
    assert [rows[f"m_config_{index}"]["GPUs"] for index in (0, 1)] == ["1", "2"]
    both = rows["m_config_1"]
    assert float(both["Throughput per GPU (infer/sec)"]) == pytest.approx(
        float(both["Throughput (infer/sec)"]) / 2, abs=0.1
    )
    assert user.column("Model Config Path", "metrics-model-gpu.csv").count("m_config_0") == 1


def test_mig_instances_are_slots_with_their_own_cores_and_only_memory(user, gpus):
    gpus.add(utilization=-1)
    instances = {gpus.add("MIG-1g", 5000, used, -1, 250, parent=0): used for used in (700, 900)}
    sleeper(user.models)
    options = {"always_report_gpu_metrics": True, "duration_seconds": 0, "slow_host_tolerance": 0}
    sweep = user.start_profile(**ONE_POINT, **options, concurrency=[1, 2], slots=2)
    servers = wait_for(lambda: len(found := user.marked.alive("tritonserver")) == 2 and found)
    assert {server.environ()["CUDA_VISIBLE_DEVICES"] for server in servers} == set(instances)
    assert not set(servers[0].cpu_affinity()) & set(servers[1].cpu_affinity())
    sweep.finish()
    rows = user.rows("metrics-model-gpu.csv")
    assert {row["GPU UUID"]: float(row["GPU Memory Usage (MB)"]) for row in rows} == instances
    assert {row["GPU Utilization (%)"] + row["GPU Power Usage (W)"] for row in rows} == {""}


def test_clients_that_a_queue_delay_would_keep_in_step_are_measured_out_of_step(user):
    """In step, two full batches would take turns on the device and serve 800 a second, until some clients are late."""
    delay = "dynamic_batching { max_queue_delay_microseconds: 16000 }"
    sleeper(user.models, batch=32, count=2, extra=delay, **STAGED)
    limits = {"perf_client_send_recv": {"max": 50}, "perf_client_response_wait": {"max": 5000}}
    user.profile(**ONE_POINT, concurrency=64, constraints=limits, confirm=2, min_duration=2, slow_host_tolerance=0)
    assert user.best()["metrics"]["perf_throughput"] < 760
    assert user.best()["confirmed"]  # Our client has the metrics that perf_analyzer would have given.
