"""Checks the GPU path on a real GPU: NVML's readings against nvidia-smi, then a short sweep on GPU instances."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
from tritune.agent.host.nvml import Nvml
from tritune.common.hardware import Gpu

# nvidia-smi's name for each reading, its unit in ours, and how far two readings a moment apart may differ.
READINGS = {
    "gpu_total_memory": ("memory.total", 1.048576, 5),
    "gpu_used_memory": ("memory.used", 1.048576, 100),
    "gpu_utilization": ("utilization.gpu", 1, 25),
    "gpu_power_usage": ("power.draw", 1, 30),
}


def compare_readings(nvml: Nvml, gpu: Gpu) -> Iterator[bool]:
    query = ["nvidia-smi", f"--id={gpu.uuid}", f"--query-gpu={','.join(name for name, _, _ in READINGS.values())}"]
    cells = subprocess.check_output([*query, "--format=csv,noheader,nounits"], text=True).split(",")
    ours = nvml.read(gpu.uuid).metrics
    for (tag, (_, scale, tolerance)), cell in zip(READINGS.items(), cells, strict=True):
        theirs = None if "[" in cell else float(cell) * scale
        agree = (tag not in ours) if theirs is None else tag in ours and abs(ours[tag] - theirs) <= tolerance
        print(f"{gpu.name} {tag}: NVML {ours.get(tag)}, nvidia-smi {theirs}: {'ok' if agree else 'DIFFERENT'}")
        yield agree


def short_sweep(folder: Path, kind: str) -> bool:
    repository = harness.models.sleeper(folder / "models", kind=kind, **harness.models.STAGED)
    config = {"model_repository": repository, "profile_models": "m", "gpus": "0", "always_report_gpu_metrics": True}
    harness.profile(folder, config | harness.grid(1, 8, 8, (1, 8)) | {"confirm": 0})
    print((folder / "log.txt").read_text(), (folder / "results/metrics-model-gpu.csv").read_text())
    result = harness.summary(folder)
    placed = all(row["Instance Group"] == f"1:{kind[5:]}" for row in harness.inference_rows(folder))
    return (
        placed
        and result["run"]["measured"] == 4
        and result["models"]["m"]["best"]["metrics"].get("gpu_used_memory", 0) > 0
    )


if __name__ == "__main__":
    library = Nvml()
    if not (gpus := library.select([])):
        sys.exit(f"error: there is no GPU to check ({library.absence or 'none is visible'}).")
    checks = [agree for gpu in gpus if not gpu.uuid.startswith("MIG-") for agree in compare_readings(library, gpu)]
    with tempfile.TemporaryDirectory() as scratch:
        checks.append(short_sweep(Path(scratch), sys.argv[1] if sys.argv[1:] else "KIND_GPU"))
    print("The GPU path works." if all(checks) else "The GPU path is broken: see above.")
    sys.exit(not all(checks))
