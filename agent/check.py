"""Says whether this host can measure, by measuring a tiny model; and what to mend if it cannot."""

import hashlib
import shutil

from tritune.agent.service.host import Host
from tritune.common.errors import RunError
from tritune.common.metrics import METRICS, THROUGHPUT
from tritune.common.tree import File, Tree
from tritune.common.trial import Load, ModelSetup, Server, Settings, Trial

_SHM_PER_INSTANCE_MB = 64
_CONFIG = """backend: "python"
input [{name: "IN" data_type: TYPE_FP32 dims: [1]}]
output [{name: "OUT" data_type: TYPE_FP32 dims: [1]}]
instance_group [{kind: KIND_CPU}]"""
_MODEL = b"""import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        tensors = [pb.get_input_tensor_by_name(request, "IN").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("OUT", tensor.copy())]) for tensor in tensors]
"""


async def check(host: Host, server: Server) -> None:
    hardware, notes = await host.prepare(server)
    first = next(iter(hardware.values()))
    print(f"Triton {first.triton}, perf_analyzer {first.perf_analyzer}")
    print(f"{first.cores} cores of {first.cpu}; {first.describe_gpus()}")
    for gpu in first.gpus:
        readings = host.nvml.read(gpu.uuid).metrics
        gpu_metrics = (metric for metric in METRICS.values() if metric.source == "gpu")
        parts = (
            f"{m.name} {readings[m.tag]:.0f} {m.unit}" if m.tag in readings else f"no {m.name}" for m in gpu_metrics
        )
        print(f"{gpu.uuid}: {', '.join(parts)}")
    if (shm_mb := shutil.disk_usage("/dev/shm").free >> 20) < 4 * _SHM_PER_INSTANCE_MB:
        notes.append(f"/dev/shm has only {shm_mb} MB free, and Python models need it. In Docker, add --shm-size=1g.")
    for note in notes:
        print(f"note: {note}")
    tree = Tree((File("1/model.py", hashlib.sha256(_MODEL).hexdigest(), len(_MODEL)),)).encode()
    blobs = {hashlib.sha256(data).hexdigest(): data for data in (_MODEL, tree)}
    for name in host.store.reserve(0, {name: len(data) for name, data in blobs.items()}):
        host.store.write(name, 0, blobs[name])
    model = ModelSetup("echo", _CONFIG, hashlib.sha256(tree).hexdigest())
    trial = Trial((model,), (Load("echo", concurrency=1),), server=server, settings=Settings(perf_timeout_s=60))
    try:
        result = await host.runners[0].run(trial, lambda _: None)
    finally:
        await host.release()
    if result.failure:
        raise RunError(f"This host cannot measure a Python model. {result.failure.explain()}")
    print(f"This host can measure: a tiny model ran at {result.loads[0].metrics[THROUGHPUT]:.0f} inferences/s.")
