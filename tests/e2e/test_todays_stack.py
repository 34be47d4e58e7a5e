"""perf_analyzer as pip has it, shared memory, and the GPUs that a model gets."""

import json
import subprocess
import sys

import pytest

from tests.support import todays_perf_analyzer
from tests.support.models import sleeper
from tests.support.plans import plan_of
from tests.support.processes import wait_for
from tests.support.user import ONE_POINT
from tritune.agent.host import toolchain
from tritune.common.hardware import Hardware
from tritune.common.trial import Flag

QUICK = ONE_POINT | {"slow_host_tolerance": 0, "duration_seconds": 0}
CUDA = """#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { return *count = 2, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, device ? 0x11 : 0x22, 16), 0; }"""


def embedded_behind_a_wrapper(folder):
    """A shim, such as pyenv's, hides where the real program is, and that it failed."""
    program = toolchain.perf_analyzer("")
    libraries = program.environment.get("LD_LIBRARY_PATH", "")
    (folder / "shim").write_text(f'#!/bin/sh\nLD_LIBRARY_PATH="{libraries}" "{program.path}" "$@"\nexit 0\n')
    (folder / "shim").chmod(0o755)
    return folder / "shim"


def test_a_sweep_runs_with_perf_analyzer_from_pip(user):
    sleeper(user.models, extra="dynamic_batching {}", own_ms=20)
    (user.folder / "gaps").write_text("\ufeff" + "10000\r\n" * 10 + "\r\n400000\r\n")
    models = {
        "m": {"concurrency": 4, "perf_analyzer_flags": {"warmup-request-count": 10}},
        "replayed": {"perf_analyzer_flags": {"request-intervals": "gaps"}},
        "refused": {"perf_analyzer_flags": {"percentile": 500}},
    }
    sleeper(sleeper(user.models, "replayed", own_ms=2), "refused")
    output = user.profile(**QUICK, profile_models=models, perf_analyzer_path=todays_perf_analyzer.install(), status=1)
    assert "No point of 'refused'" in output and "Error: Failed to parse --percentile" in output
    assert next(iter(user.summary()["models"]["m"]["hardware"].values()))["perf_analyzer"] == "2.60.0"
    # One request at a time gives 50 a second at most, and all four at once 200. The host's speed decides the rest.
    assert 50 < user.best()["metrics"]["perf_throughput"] <= 200
    assert user.best("replayed")["metrics"]["perf_throughput"] == pytest.approx(11 / 0.5, rel=0.12)


@pytest.mark.long
def test_a_wrapper_that_always_exits_with_0_hides_no_failure_and_intervals_are_replayed(user):
    sleeper(user.models, own_ms=2, fail_every=150)
    sleeper(user.models, "replayed", own_ms=2)
    (user.folder / "gaps").write_text("20000\n30000\n")
    models = {"m": None, "replayed": {"perf_analyzer_flags": {"request-intervals": "gaps"}}}
    output = user.profile(**QUICK, profile_models=models, perf_analyzer_path=embedded_behind_a_wrapper(user.folder))
    assert "warning (errors)" in output and "crash" not in output
    assert user.best("replayed")["metrics"]["perf_throughput"] == pytest.approx(40, rel=0.12)


@pytest.mark.parametrize(("version", "is_allowed"), [("2.68.0", False), ("2.69.0", True), ("3.0.0dev", True)])
def test_shared_memory_gets_what_that_triton_and_docker_need(user, version, is_allowed):
    plan = plan_of(sleeper(user.models), perf_analyzer_flags={"shared-memory": "cuda"}, triton_launch_mode="docker")
    server = plan.trial(plan.space.first_point(), Hardware(triton=version))[0].server
    assert (Flag("allow-client-shm", "true") in server.flags) == is_allowed
    assert json.loads(server.docker.arguments_json) == {"ipc_mode": "host", "pid_mode": "host"}


@pytest.mark.long
def test_a_fallback_to_the_cpu_stops_the_sweep_unless_the_model_asks_for_it(user, gpus):
    gpus.add()
    sleeper(user.models, kind="KIND_AUTO")
    output = user.profile(**QUICK, status=1)
    assert "on the CPU, though this host has a GPU" in output and "cpu_only" in output
    assert not (user.folder / "results").exists()
    user.profile(**QUICK, cpu_only=True)
    assert user.column("Instance Group") == ["1:CPU"]


@pytest.mark.long
def test_the_users_visible_devices_are_those_of_triton_and_perf_analyzer(user, gpus):
    gpus.add(), gpus.add(), gpus.add()
    sleeper(user.models)
    user.environment["CUDA_VISIBLE_DEVICES"] = "1"
    sweep = user.start_profile(**QUICK, triton_server_environment={"CUDA_VISIBLE_DEVICES": "2,0"})
    for name in ("tritonserver", "perf_analyzer"):
        found = wait_for(
            lambda name=name: [one for one in user.marked.alive(name) if "--version" not in one.info["cmdline"]]
        )
        assert found[0].info["environ"]["CUDA_VISIBLE_DEVICES"] == "2,0"
        assert found[0].info["environ"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    sweep.finish()
    assert "no GPU '7'" in user.profile(**QUICK, triton_server_environment={"CUDA_VISIBLE_DEVICES": "0,7"}, status=2)


def test_a_group_that_names_a_gpu_which_the_slot_lacks_is_explained(user, gpus):
    gpus.add()
    sleeper(user.models, kind="KIND_GPU gpus: 1")
    assert "names GPU 1, and its server gets only 1" in user.profile(**QUICK, status=1)


def test_visible_devices_are_counted_in_cudas_order(user, gpus):
    slow, fast = (f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "12")
    gpus.add("T4"), gpus.add("H100")
    gpus.set(0, uuid=slow), gpus.set(1, uuid=fast)

    def visible(value, **variables):
        script = "from tritune.agent.host.nvml import Nvml; print(*(gpu.uuid for gpu in Nvml().select([])))"
        environment = user.environment | {"CUDA_VISIBLE_DEVICES": value} | variables
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        return done.stderr if done.returncode else done.stdout.split()

    assert "Name them by UUID" in visible("0") and visible(fast) == [fast]
    library = user.folder / "nvml/libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=CUDA, text=True, check=True)
    assert visible("0,-1,1") == [fast] and visible("0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [slow]


@pytest.mark.long
def test_the_drivers_reserve_is_left_out_and_never_ranked_with_readings_that_count_it(user, gpus):
    gpus.add(total=16000, used=1500)
    sleeper(user.models)
    user.profile(**QUICK, always_report_gpu_metrics=True)
    user.environment["NVML_STUB_RESERVED_MB"] = "500"
    fields = ["gpu_used_memory", "gpu_free_memory"]
    assert "measured afresh" in user.profile(**QUICK, always_report_gpu_metrics=True, gpu_output_fields=fields)
    rows = {tuple(row.values()) for row in user.rows("metrics-model-gpu.csv")}
    assert rows == {("1500.0", "14500.0", "1x-test-gpu"), ("1000.0", "14500.0", "1x-test-gpu-v2")}
