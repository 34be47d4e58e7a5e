"""Sweeps ResNet-50 in PyTorch on a real GPU, and checks each winner against a long run on a plain Triton.

It needs torch and torchvision beside tritune. Each sweep's results stay in a folder of its own under FOLDER.
"""

import argparse
from pathlib import Path

import harness

CONFIG = """backend: "python"
max_batch_size: 8
input [ { name: "image" data_type: TYPE_UINT8 dims: [ 224, 224, 3 ] } ]
output [ { name: "logits" data_type: TYPE_FP32 dims: [ 1000 ] } ]
instance_group [ { kind: KIND_GPU count: 1 } ]"""


def check(folder: Path, budget_ms: float, long_run_s: float) -> None:
    repository = harness.models.write_model(folder / "models", "resnet", "resnet.py", CONFIG, {})
    config = {"model_repository": repository, "profile_models": "resnet", "latency_budget": budget_ms}
    seconds = harness.profile(folder, config)
    best = harness.summary(folder)["models"]["resnet"]["best"]
    clients, claimed = best["load"]["concurrency"], best["metrics"]
    print(
        f"{seconds:.0f} s: {best['instances']} x {best['batch_limit']} at {clients} clients, "
        f"{'confirmed' if best['confirmed'] else 'NOT CONFIRMED'}; claims {claimed['perf_throughput']:.0f}/s "
        f"at a p99 of {claimed['perf_latency_p99']:.1f} ms",
        flush=True,
    )
    later = harness.long_run(folder / "best_model_repository", "resnet", clients, long_run_s)
    print(f"  later {later[0]:.0f}/s at {later[1]:.1f} ms" if later else "  the long run failed", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--latency-budget", type=float, default=30, metavar="MS")
    parser.add_argument("--long-run", type=float, default=30, metavar="SECONDS")
    given = parser.parse_args()
    for run in range(given.runs):
        check(given.folder.resolve() / str(run), given.latency_budget, given.long_run)
