"""Whether one command gives the same answer twice: python scripts/bench_repeatability.py [closed|open]...

closed  Sweeps of three staged models, again and again. Each winner is then served by a plain Triton, in separate runs
        of perf_analyzer. The best is the highest throughput of any of that model's winners that keeps the budget.
open    Sweeps under Poisson arrivals with a time budget, each checked by a minute of perf_analyzer's own arrivals.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from bench_traffic import NO_PDFS, poisson_p99

import harness

# Each model's timings, and its latency budget in ms.
MODELS = {
    "staged": (harness.models.STAGED, 90),
    "host-heavy": ({"own_ms": 14, "own_ms_per_item": 1.0, "device_ms": 4, "device_ms_per_item": 0.5}, 70),
    "device-heavy": ({"own_ms": 3, "own_ms_per_item": 0.2, "device_ms": 15, "device_ms_per_item": 1.5}, 150),
}
LATER_RUNS, LATER_S, TIME_BUDGET_S = 2, 8, 180


def sweep(folder: Path, name: str, **options: object) -> tuple[dict, float]:
    timings, budget_ms = MODELS[name]
    config = {"model_repository": harness.models.sleeper(folder / "models", **timings), "profile_models": "m"}
    seconds = harness.profile(folder, config | NO_PDFS | {"latency_budget": budget_ms} | options)
    return harness.summary(folder)["models"]["m"]["best"], seconds


def describe(best: dict, seconds: float) -> str:
    config = f"{best['instances']} x {best['batch_limit']}, {best['queue_delay_microseconds']} us"
    return f"{seconds:3.0f} s: {config}, {'confirmed' if best['confirmed'] else 'NOT CONFIRMED'}"


def closed(name: str, runs: int) -> None:
    budget_ms, served, errors, broken = MODELS[name][1], [], [], 0
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            best, seconds = sweep(Path(folder), name)
            clients, repository = best["load"]["concurrency"], Path(folder, "best_model_repository")
            later = [harness.long_run(repository, "m", clients, LATER_S) for _ in range(LATER_RUNS)]
        claim, p99_ms = best["metrics"]["perf_throughput"], max(p99 for _, p99 in later)
        served.append((fmean(throughput for throughput, _ in later), p99_ms <= budget_ms))
        errors += [abs(claim / throughput - 1) for throughput, _ in later]
        broken += p99_ms > budget_ms
        figures = ", ".join(f"{throughput:.0f} at {p99:.0f} ms" for throughput, p99 in later)
        claimed = f"{claim:.0f} at {best['metrics']['perf_latency_p99']:.0f} ms"
        print(f"  {describe(best, seconds)}; {clients} clients, claims {claimed}; later {figures}", flush=True)
    share = min(served)[0] / max(served, key=lambda one: one[::-1])[0]
    print(
        f"{name}: the worst winner has {share:.2f} of the best (target 0.93); claims are at most {max(errors):.1%} off "
        f"(target 5%); {broken} of {runs} break the budget (target 0)",
        flush=True,
    )


def open_loop(name: str, runs: int) -> None:
    confirmed = 0
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            best, seconds = sweep(Path(folder), name, arrivals="poisson", time_budget=TIME_BUDGET_S)
            rate = best["capacity"]["request_rate"]
            p99_ms = poisson_p99(Path(folder, "best_model_repository"), "m", rate, [])
        confirmed += best["confirmed"]
        print(f"  {describe(best, seconds)}; at {rate:g}/s a later p99 of {p99_ms:.0f} ms", flush=True)
    print(f"{name}: {confirmed} of {runs} end confirmed within {TIME_BUDGET_S} s (target 9 of 10)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["closed", "open"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    given = parser.parse_args()
    for model in given.models if "closed" in given.parts else ():
        closed(model, given.runs)
    if "open" in given.parts:
        open_loop(given.models[0], given.runs)
