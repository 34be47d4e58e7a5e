"""Can the answer be trusted? Sweeps of unruly models, whose winners are then held against the truth.

python scripts/bench_trust.py [replay|live|calm]...

replay  Hundreds of simulated models through the real state machine. The truth is a simulated run of half an hour.
live    A dozen sleeping models on a real Triton. The truth is a long run of perf_analyzer.
calm    A calm model's sweep against the same sweep by another release: --release PATH/TO/ITS/tritune.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import harness
import simulated_sweep
from simulated_host import Crash, SimulatedHost, Unruly

THROUGHPUT, P99 = "perf_throughput", "perf_latency_p99"
FAULTS = (
    "calm",
    "noisy",
    "stalls",
    "rare stalls",
    "crash above",
    "crash spell",
    "errors",
    "slow spell",
    "rows",
    "budget",
    "two",
)
NO_PDFS = {"skip_summary_reports": True, "skip_detailed_reports": True}


@dataclass
class Case:
    fault: str
    budget_ms: float
    best: dict[str, Any] | None
    truth: tuple[float, float] | None  # Throughput and p99. None if the winner crashes in the long run.
    seconds: float
    warnings: list[str]
    stolen_s: tuple[float, float] | None = None  # What a hypervisor kept back in a live sweep, and in its long run.

    @property
    def is_confirmed(self) -> bool:
        return bool(self.best and self.best["confirmed"])

    @property
    def is_broken(self) -> bool:
        return self.best is not None and (self.truth is None or self.truth[1] > self.budget_ms)

    def covers(self, tag: str) -> bool | None:
        interval = self.best and self.truth and self.best["intervals"].get(tag)
        return interval[0] <= self.truth[tag == P99] <= interval[1] if interval else None


def made_up(fault: str, chance: random.Random) -> tuple[dict[str, Any], dict[str, Any]]:
    """A model's faults, and the options that go with them."""
    start = chance.uniform(0, 110)
    costly = chance.choice([20, 100, 400])
    if fault == "two":
        first, second = (made_up(name, chance) for name in chance.sample(FAULTS[1:-1], 2))
        return first[0] | second[0], first[1] | second[1]
    faults = {
        "noisy": {"jitter": chance.uniform(0.05, 0.25), "load_scatter": chance.uniform(0.01, 0.05)},
        "stalls": {"stall_share": chance.uniform(0.008, 0.03), "stall_ms": chance.uniform(30, 250)},
        "rare stalls": {"stall_share": chance.uniform(0.001, 0.008), "stall_ms": chance.uniform(50, 400)},
        "crash above": {"crash_above": chance.choice([3, 6, 12, 24])},
        "crash spell": {"crash_during": (start, start + chance.uniform(1, 8))},
        "errors": {"fail_every": chance.choice([100, 500, 2000])},
        "slow spell": {"slow_during": (start, start + chance.uniform(5, 45)), "slowdown": chance.uniform(1.4, 3)},
        "rows": {"row_ms": (0.0,) * (2000 - costly) + (chance.uniform(3, 30),) * costly},
    }
    return faults.get(fault, {}), {"time_budget": chance.uniform(60, 150)} if fault == "budget" else {}


def replayed(seed: int, long_s: int = 1800) -> Case:
    chance, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    has_device = chance.random() < 0.6
    timings = {"own_ms": chance.uniform(3, 20), "own_ms_per_item": chance.uniform(0.1, 1)}
    timings |= {
        "device_ms": has_device * chance.uniform(2, 12),
        "device_ms_per_item": has_device * chance.uniform(0.2, 1),
    }
    faults, options = made_up(fault, chance)
    model = Unruly(**timings, **faults, stalls_on_device=chance.random() < 0.5)
    budget_ms = round(sum(timings.values()) * chance.uniform(2.5, 7) + model.stall_ms * chance.choice([0, 0.5, 1, 1.2]))
    swept = simulated_sweep.sweep(model, seed, latency_budget=budget_ms, **options)
    best, truth = swept.summary["best"] if swept.results[0].rankings else None, None
    if best:
        try:
            host = SimulatedHost(Unruly(**vars(model) | {"crash_during": (0, 0)}), -seed)
            truth = host.long_run(swept.winning_config, best["load"]["concurrency"], long_s)
            truth = None if best["batch_limit"] > model.crash_above else truth
        except Crash:
            pass
    kinds = [one["kind"] for one in swept.summary["warnings"]] if swept.results[0].rankings else []
    return Case(fault, budget_ms, best, truth, swept.log.seconds, kinds)


UNRULY = {"own_ms": 12, "own_ms_per_item": 0.5}
LIVE = {
    "calm": (UNRULY, 80),
    "calm, one device": (harness.models.STAGED, 100),
    "1.5% stall 200 ms": (UNRULY | {"stall_share": 0.015, "stall_ms": 200}, 300),
    "2% stall 150 ms": (UNRULY | {"stall_share": 0.02, "stall_ms": 150}, 110),
    "0.2% stall 200 ms": (UNRULY | {"stall_share": 0.002, "stall_ms": 200}, 80),
    "5% stall 30 ms": (harness.models.STAGED | {"stall_share": 0.05, "stall_ms": 30}, 120),
    "costly rows last": (UNRULY | {"input_is_ms": 1}, 150),
    "crash above 24": (UNRULY | {"crash_above": 24}, 100),
    "1 in 500 fails": (UNRULY | {"fail_every": 500}, 80),
    "slow for 30 s": (UNRULY | {"slow_while": "FLAG"}, 80),
    "crashes for 6 s": (UNRULY | {"crash_while": "FLAG"}, 80),
    "time budget": (UNRULY | {"stall_share": 0.03, "stall_ms": 25}, 100),
}
SPELLS = {"slow for 30 s": (40, 70), "crashes for 6 s": (35, 41)}  # In seconds. Each must begin within its sweep.


def live(fault: str, folder: Path, long_s: int) -> Case:
    parameters, budget_ms = LIVE[fault]
    flag, rows = folder / "flag", folder / "rows.json"
    parameters = {name: flag if value == "FLAG" else value for name, value in parameters.items()}
    config = {"model_repository": harness.models.sleeper(folder / "models", **parameters), "profile_models": "m"}
    config |= NO_PDFS | {"latency_budget": budget_ms, "run_config_search_max_instance_count": 3}
    config |= {"time_budget": 90} if fault == "time budget" else {}
    costs = [0.0] * 1800 + [10.0] * 200
    if "input_is_ms" in parameters:
        rows.write_text(json.dumps({"data": [{"IN": [ms] * 4} for ms in costs]}))
        config["perf_analyzer_flags"] = {"input-data": rows}
    spell = [threading.Timer(*pair) for pair in zip(SPELLS.get(fault, ()), (flag.touch, flag.unlink), strict=False)]
    for timer in spell:
        timer.start()
    stolen_before = psutil.cpu_times().steal
    seconds = harness.profile(folder, config)
    stolen_after = psutil.cpu_times().steal
    if spell and spell[0].is_alive():
        sys.exit(f"The sweep for '{fault}' ended before its spell began, so it shows nothing. Move the spell forward.")
    for timer in spell:  # The truth is that of the model after its spell.
        timer.join()
    found = harness.summary(folder)["models"]["m"]
    best, truth = found["best"], None
    if best:
        # perf_analyzer cannot bear errors, and sends a file in its order. Real traffic mixes the rows.
        served = folder / "best_model_repository/m/config.pbtxt"
        served.write_text(served.read_text().replace("fail_every", "unused"))
        rows.write_text(json.dumps({"data": [{"IN": [ms] * 4} for ms in random.Random(1).choices(costs, k=100_000)]}))
        flags = [f"--input-data={rows}"] if "input_is_ms" in parameters else []
        truth = harness.long_run(served.parents[1], "m", best["load"]["concurrency"], long_s, *flags)
    stolen_s = (stolen_after - stolen_before, psutil.cpu_times().steal - stolen_after)
    return Case(fault, budget_ms, best, truth, seconds, [one["kind"] for one in found["warnings"]], stolen_s)


def describe(case: Case) -> str:
    text = f"{case.fault:20}{case.seconds:4.0f} s, budget {case.budget_ms} ms: "
    if best := case.best:
        text += f"{best['instances']} x {best['max_batch_size']} at {best['load']['concurrency']}, "
        text += "confirmed" if case.is_confirmed else "not confirmed"
        for tag, truth in zip((THROUGHPUT, P99), case.truth or (0, 0), strict=True):
            ends = " to ".join(f"{end:.1f}" for end in best["intervals"].get(tag, ()))
            text += f"; {best['metrics'][tag]:.1f} ({ends}), truly {truth:.1f}{'!' * (case.covers(tag) is False)}"
    text += f"{'' if best else 'nothing passes'}{' BROKEN' * case.is_broken} {sorted(set(case.warnings))}"
    return text + (" stolen: {:.1f} s, and {:.1f} s in the long run".format(*case.stolen_s) if case.stolen_s else "")


def score(cases: list[Case]) -> str:
    confirmed = [case for case in cases if case.is_confirmed]
    others = [case for case in cases if case.best and not case.is_confirmed]
    covered = [[hit for case in cases if (hit := case.covers(tag)) is not None] for tag in (THROUGHPUT, P99)]
    served = statistics.fmean(case.truth[0] if case.best and not case.is_broken else 0 for case in cases)
    return (
        f"{len(cases):3} sweeps of {statistics.median(case.seconds for case in cases):3.0f} s; "
        f"{sum(case.is_broken for case in confirmed)} of {len(confirmed):3} confirmed winners break the budget, and "
        f"{sum(case.is_broken for case in others)} of {len(others)} unconfirmed; the truth is in "
        f"{sum(covered[0])} of {len(covered[0])} intervals of throughput, "
        f"and {sum(covered[1])} of {len(covered[1])} of p99; winners truly serve "
        f"{served:.0f} inferences/s"
    )


def calm(release: str, runs: int) -> None:
    seconds = defaultdict(list)
    for index in range(runs):
        for name, command in [("release", [release]), ("this", harness.TRITUNE)][:: 1 if index % 2 else -1]:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                arguments = ["-m", harness.staged_repository(folder), "--profile-models=staged", "--latency-budget=100"]
                seconds[name].append(harness.timed([*command, "profile", *arguments], folder))
                best = harness.summary(folder)["models"]["staged"]["best"]
            found = f"{best['metrics'][THROUGHPUT]:.0f} inferences/s, confirmed: {best['confirmed']}"
            print(f"{name}: {seconds[name][-1]:.0f} s, {found}", flush=True)
    ours, theirs = (statistics.fmean(seconds[name]) for name in ("this", "release"))
    print(
        f"A calm sweep takes {ours:.0f} s, and {theirs:.0f} s in the release: {ours / theirs:.2f} times (target 1.20)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["replay", "live"])
    parser.add_argument("--seeds", type=int, default=330)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the live cases whose names hold this")
    parser.add_argument("--long-run", type=int, default=90, metavar="SECONDS")
    parser.add_argument("--release", default="tritune")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--verbose", action="store_true", help="print each replayed case")
    given = parser.parse_args()
    print("Targets: at most 2 in 100 confirmed winners break the budget, and 93% of intervals hold the truth.")
    if "replay" in given.parts:
        with ProcessPoolExecutor() as pool:
            seeds = range(given.first_seed, given.first_seed + given.seeds)
            cases = list(pool.map(replayed, seeds))
        for seed, case in zip(seeds, cases, strict=True) if given.verbose else ():
            print(seed, describe(case))
        for fault in FAULTS[: given.seeds]:
            print(f"{fault:12} {score([case for case in cases if case.fault == fault])}")
        print(f"{'Replayed':12} {score(cases)}", flush=True)
    if "live" in given.parts:
        cases = []
        for fault in (fault for fault in LIVE if given.only in fault):
            with tempfile.TemporaryDirectory() as scratch:
                cases.append(live(fault, Path(scratch), given.long_run))
            print(describe(cases[-1]), flush=True)
        print(f"Live: {score(cases)}")
    if "calm" in given.parts:
        calm(given.release, given.runs)


if __name__ == "__main__":
    main()
