"""Cost against size: python scripts/bench_scale.py [agents|checkpoint|endurance|transfer]...

Each case also runs at a tenth of its size, to show that cost grows no faster than the work.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

import harness
from tests.support import simulated
from tests.support.processes import Agent
from tritune.coordinator.checkpoint import contents, records

QUIET = {"confirm": 0, "skip_summary_reports": True, "skip_detailed_reports": True}
OPEN = """
import pathlib, resource, sys, time
started = time.monotonic()
from tritune.coordinator.checkpoint.contents import Checkpoint
count = len(Checkpoint(pathlib.Path(sys.argv[1]), print).measurements)
print(count, time.monotonic() - started, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1000)
"""


def agents(folder: Path, count: int) -> None:
    """Simulated agents over real gRPC: 2 s a point, with a sample five times a second, and 30 points each."""
    repository = harness.models.sleeper(folder / "models")
    variants = {"parameters": {"own_ms": {"string_value": [str(10 + index / 1000) for index in range(3 * count)]}}}
    config = {"model_repository": repository, "profile_models": {"m": {"model_config_parameters": variants}}}
    with simulated.fleet(folder, [{"gpus": 1}] * count, point_s=2.0) as (addresses, busy):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = harness.profile(folder, config | QUIET | {"agent": addresses, "concurrency": list(range(1, 11))})
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        spans = [(start, end) for start, end, _ in busy()]
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    working, measuring = sum(end - start for start, end in spans), max(e for _, e in spans) - min(s for s, _ in spans)
    points = harness.summary(folder)["run"]["measured"]
    print(
        f"{count} agents, {points} points: busy {working / count / measuring:.0%} from the first point to the last "
        f"(target 85%), {working / count / seconds:.0%} of the whole command's {seconds:.0f} s; the coordinator "
        f"takes {1000 * cpu / points:.1f} ms of CPU a point, or {cpu / seconds:.0%} of a core"
    )


def checkpoint(folder: Path, count: int) -> None:
    def append_ms(path: Path) -> float:
        opened, times = contents.Checkpoint(path, print), []
        one = next(iter(opened.measurements.values()))
        one = replace(one, packed_evidence=records.pack(opened.measurements.evidence(one)))
        for index in range(300):
            started = time.perf_counter()
            opened.save([replace(one, key=f"extra-{index}")])
            times.append(time.perf_counter() - started)
        opened.close()
        return 1000 * statistics.median(times)

    simulated.write_checkpoint(folder / "empty", variants=1, loads=1)
    simulated.write_checkpoint(folder / "full", variants=count // 50, loads=50)
    held, seconds, megabytes = subprocess.check_output([sys.executable, "-c", OPEN, folder / "full"], text=True).split()
    size = (folder / "full/tritune.msgpack").stat().st_size / 1e6
    print(
        f"{held} measurements ({size:.0f} MB): opens in {float(seconds):.1f} s (target 3) and "
        f"{float(megabytes):.0f} MB "
        f"(target 300); an append takes {append_ms(folder / 'full'):.2f} ms, and "
        f"{append_ms(folder / 'empty'):.2f} ms when empty"
    )


def endurance(folder: Path, count: int) -> None:
    """One real agent and a real Triton, with a new variant every ten points."""
    variants = {"parameters": {"own_ms": {"string_value": [str(1 + index / 1e4) for index in range(count // 10 - 1)]}}}
    config = {
        "model_repository": harness.models.sleeper(folder / "models", own_ms=1),
        "concurrency": list(range(1, 11)),
    }
    config |= {
        "profile_models": {"m": {"model_config_parameters": variants}},
        "perf_analyzer_flags": {"measurement-interval": 40, "stability-percentage": 1000},
    }
    with Agent(folder / "state") as agent:
        watched, samples = psutil.Process(agent.pid), []

        def sample() -> None:
            disk = sum(
                os.lstat(Path(root, name)).st_size for root, _, names in os.walk(folder / "state") for name in names
            )
            samples.append(
                (watched.memory_info().rss / 1e6, watched.num_fds(), disk / 1e3, len(os.listdir("/dev/shm")))
            )

        with harness.watching(sample, 1.0):
            harness.profile(folder, config | QUIET | {"agent": agent.address})
    tenth = len(samples) // 10
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[tenth : 2 * tenth], samples[-2 * tenth : -tenth])
    )
    names = ("MB of memory", "descriptors", "kB on disk", "files in /dev/shm")
    changes = ", ".join(f"{a:.0f} to {b:.0f} {name}" for a, b, name in zip(early, late, names, strict=True))
    print(f"{harness.summary(folder)['run']['measured']} points on one agent, early to late: {changes}")


def transfer(folder: Path, megabytes: int) -> None:
    def peaks(name: str, size: int) -> tuple[float, float, float]:
        repository = harness.models.sleeper(folder / name / "models")
        with (repository / "m/1/weights").open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(size))
        config = {"model_repository": repository, "profile_models": "m", "run_config_search_disable": True} | QUIET
        with Agent(folder / name / "state") as agent:
            highest = {}

            def sample() -> None:
                for child in psutil.Process().children():
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    highest[child.pid == agent.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1000

            with harness.watching(sample, 0.2):
                seconds = harness.profile(folder / name, config | {"agent": agent.address})
        return highest[False], highest[True], seconds

    ours, theirs, seconds = (
        large - small for small, large in zip(peaks("small", 0), peaks("large", megabytes), strict=True)
    )
    print(
        f"{megabytes} MB moved: {ours:+.0f} MB on the coordinator, {theirs:+.0f} MB on the agent (target 150), "
        f"{seconds:+.0f} s"
    )


CASES = {
    "agents": (agents, 256),
    "checkpoint": (checkpoint, 100_000),
    "endurance": (endurance, 2000),
    "transfer": (transfer, 2000),
}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for chosen in sys.argv[1:] or CASES:
        case, full = CASES[chosen]
        for size in (round(full / 10), full):
            with tempfile.TemporaryDirectory() as scratch:
                case(Path(scratch), size)
