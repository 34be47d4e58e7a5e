import asyncio
import subprocess
import sys
import threading
import time

import pytest

from tests.support.gpus import Gpus
from tests.support.models import sleeper
from tests.support.triton import own_triton
from tritune.agent.host import model_python, runtime
from tritune.agent.host.slot import Slot
from tritune.agent.servers import launchers, local, readback
from tritune.common import model_config
from tritune.common.errors import RunError
from tritune.common.trial import Server


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITUNE_CACHE_DIR", str(tmp_path))
    return tmp_path / "runtime"


def test_an_install_happens_once_among_rivals_and_after_one_that_was_killed(empty_cache):
    killed = "import os; from tritune.agent.host import runtime; runtime._install_once('x', lambda folder: os._exit(9))"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "whole").touch()

    rivals = [threading.Thread(target=runtime._install_once, args=("x", build)) for _ in range(4)]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
    assert len(builds) == 1 and (empty_cache / "x/whole").exists()
    assert not list(empty_cache.glob("*partial*"))


def test_a_wheel_with_another_hash_is_not_used(empty_cache, tmp_path, monkeypatch):
    (tmp_path / "nvidia_pytriton-0.7.0-py3-none-any.whl").write_bytes(b"not NVIDIA's")
    monkeypatch.setattr(runtime, "_download", lambda *_: next(tmp_path.glob("*.whl")))
    with pytest.raises(RunError, match="expected hash"):
        runtime.binaries(print)
    assert not (empty_cache / f"triton-{runtime.TRITON_VERSION}").exists()


def test_a_python_without_numpy_1_is_explained(monkeypatch):
    monkeypatch.setenv(model_python.VARIABLE, sys.executable)
    with pytest.raises(RunError, match=r"no numpy 1.*TRITUNE_MODEL_PYTHON"):
        model_python.find(["3.9"])


def test_a_port_that_another_triton_has_taken_is_left_to_it(user, monkeypatch):
    async def start():
        launcher = await launchers.create(Server(), Slot(user.folder / "slot"), ())
        await launcher.start(())
        try:
            return launcher.endpoint, (await launcher.client.metadata())["name"]
        finally:
            await launcher.stop()

    with own_triton(sleeper(user.models), "--model-control-mode=explicit") as other:
        http, metrics, *free = local.free_ports(5)
        offers = [free, [http, int(other.grpc.split(":")[1]), metrics]]
        monkeypatch.setattr(local, "free_ports", lambda _: offers.pop())
        endpoint, name = asyncio.run(start())
    assert not offers and endpoint != other.grpc and name.startswith("tritune-")


def test_a_config_that_triton_did_not_take_is_noticed():
    asked = model_config.parse(
        "max_batch_size: 16 instance_group { count: 2 } dynamic_batching { preferred_batch_size: [8, 4] }"
    )
    served = """name: "m" max_batch_size: 16 instance_group { name: "m_0" count: 2 kind: KIND_CPU }
        dynamic_batching { preferred_batch_size: [4, 8] }"""
    assert readback.difference(asked, model_config.parse(served)) == ""
    assert readback.difference(asked, model_config.parse(served.replace("16", "8"))) == "max_batch_size is 8, not 16"
    assert "count is 1" in readback.difference(asked, model_config.parse(served.replace("count: 2", "count: 1")))
    assert "dynamic_batching is unset" in readback.difference(asked, model_config.parse(served.split("dynamic")[0]))


def test_a_driver_without_mig_calls_and_a_lost_gpu(user, gpus):
    old = Gpus(user.folder / "old-driver", "-DWITHOUT_MIG")
    old.add(watts=-1), old.add(used=-2, utilization=-2, watts=-2)
    script = (
        "from tritune.agent.host.nvml import Nvml; n = Nvml(); print([(sorted(n.read(g.uuid).metrics), "
        "n.is_lost(g.uuid)) for g in n.select([])])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=user.environment | old.environment, text=True)
    assert output.strip() == str(
        [(["gpu_free_memory", "gpu_total_memory", "gpu_used_memory", "gpu_utilization"], False), ([], True)]
    )


@pytest.mark.long
def test_the_gpu_check_fails_when_nvidia_smi_disagrees(user, gpus):
    gpus.add(total=16777, used=1049, utilization=50, watts=100)
    smi = user.folder / "nvml/nvidia-smi"
    smi.write_text("#!/bin/sh\necho '16000, 1000, 50, 250.0'")
    smi.chmod(0o755)
    environment = user.environment | {"PATH": f"{smi.parent}:{user.environment['PATH']}"}
    done = subprocess.run(
        [sys.executable, "scripts/check_gpu.py", "KIND_CPU"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stdout.count("DIFFERENT") == 1 and "4 measured" in done.stdout, done
