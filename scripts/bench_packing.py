"""How good `tritune pack`'s plans are.

python scripts/bench_packing.py sets [COUNT [FIRST_SEED]]   random sets of 12 simulated models, against all groupings
python scripts/bench_packing.py large [MODELS]              the time that planning takes
python scripts/bench_packing.py live FOLDER                 five sleeping models on a real Triton
"""

import functools
import itertools
import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple

import numpy as np

import harness
import simulated_packing
from simulated_gpu import IDLE_MB, Model, p99s
from tests.support.packings import exported_p99s
from tritune.common.trial import Purpose
from tritune.coordinator.packing.boards import Board
from tritune.coordinator.packing.groups import Config, Room, Workload
from tritune.coordinator.packing.planner import Planner
from tritune.coordinator.packing.queueing import QueueingPredictor
from tritune.coordinator.packing.rules import Rules
from tritune.coordinator.packing.timings import Batches, Timings
from tritune.coordinator.ranking.goal import Limit

HEADROOM, LONG_RUN_S = 1.2, 1800
INSTANCES, BATCHES = (1, 2, 3, 4, 5), (1, 2, 4, 8, 16, 32, 64, 128)


class Case(NamedTuple):
    model: Model
    rate: float
    limit_ms: float


def random_case(chance: random.Random) -> Case:
    def between(low: float, high: float) -> float:
        return math.exp(chance.uniform(math.log(low), math.log(high)))

    device_ms = between(2, 30)
    own_ms = device_ms * between(0.1, 1)
    model = Model(
        own_ms=own_ms,
        own_ms_per_item=own_ms * between(0.02, 0.2),
        device_ms=device_ms,
        device_ms_per_item=device_ms * between(0.05, 0.6),
        bend=chance.uniform(0.85, 1.15),
        switch_ms=device_ms * chance.uniform(0, 0.1),
        memory_mb=between(300, 5000),
        jitter=0.03,
    )
    lone_ms = own_ms + model.own_ms_per_item + model.on_device_ms(1)
    rate = 1000 * between(0.06, 0.6) / model.on_device_ms(1)
    return Case(model, round(rate, 1), round(lone_ms * between(4, 25)))


def strain(cases: Sequence[Case], configs: Sequence[tuple[int, int]], requests: int) -> float:
    """Returns the largest share that any model uses of its limit, with the headroom."""
    used_mb = IDLE_MB + sum(case.model.memory_mb * count for case, (count, _) in zip(cases, configs, strict=True))
    if used_mb > simulated_packing.MEMORY_MB:
        return math.inf
    rates = [HEADROOM * case.rate for case in cases]
    found = p99s([case.model for case in cases], configs, rates, requests / sum(rates))
    return max(p99 / case.limit_ms for p99, case in zip(found, cases, strict=True))


def can_share(cases: Sequence[Case]) -> bool:
    """Tries more instances and every batch limit of each model in turn, until no change helps."""
    configs = [(1, BATCHES[-1])] * len(cases)
    lowest = strain(cases, configs, 3000)
    while 0.8 < lowest < 2.5:
        before = lowest
        for index, (part, values) in itertools.product(range(len(cases)), enumerate((INSTANCES, BATCHES))):
            for value in values:
                own = (value, configs[index][1]) if part == 0 else (configs[index][0], value)
                other = [*configs[:index], own, *configs[index + 1 :]]
                if (found := strain(cases, other, 3000)) < lowest:
                    configs, lowest = other, found
                elif other != configs and (found == lowest or part == 0):  # Yet more would do no better.
                    break
        if lowest > 0.98 * before or lowest > 1.5:
            break
    return lowest < 0.7 or (lowest < 1.3 and strain(cases, configs, 60_000) <= 1)


def fewest_groups(count: int, fits: Callable[[tuple[int, ...]], bool], most: int = 12) -> list[tuple[int, ...]]:
    """Returns the best of all groupings into `most` groups or fewer, or nothing if there is none.

    A set is ruled out only if it, or a part of it, was tried and did not fit.
    """
    fits, sets = functools.cache(fits), np.arange(1 << count)
    is_ruled_out = np.zeros(len(sets), bool)

    def grouping(masks: list[int], item: int, ruled_out: list[bool]) -> list[int] | None:
        """Even groups come first, as they are likelier to fit."""
        for mask in sorted(set(masks), key=int.bit_count) if item < count else ():
            others = [*masks[: (place := masks.index(mask))], mask | 1 << item, *masks[place + 1 :]]
            if not ruled_out[others[place]] and (found := grouping(others, item + 1, ruled_out)):
                return found
        return masks if item == count else None

    best: list[tuple[int, ...]] = []
    while masks := grouping([0] * most, 0, is_ruled_out.tolist()):
        groups = [tuple(item for item in range(count) if mask >> item & 1) for mask in masks]
        if (bad := next((one for one in groups if one[1:] and not fits(one)), None)) is None:
            best, most = groups, most - 1
            continue
        for item in bad:  # The smaller a set that does not fit, the more it rules out.
            part = tuple(other for other in bad if other != item)
            bad = part if part[1:] and not fits(part) else bad
        is_ruled_out |= sets & (mask := sum(1 << item for item in bad)) == mask
    return best


def best_alone(case: Case) -> tuple[float, tuple[int, int]]:
    """Returns the highest rate that a model holds alone within its limit, and the config with which it does."""

    def capacity(config: tuple[int, int]) -> float:
        low, high = case.rate / 4, case.rate * 200
        for _ in range(8):
            rate = math.sqrt(low * high)
            low, high = (
                (rate, high) if p99s([case.model], [config], [rate], 3000 / rate)[0] <= case.limit_ms else (low, rate)
            )
        return low

    return max((capacity(config), config) for config in itertools.product(INSTANCES[:2], BATCHES[::2]))


def keeps_limits(groups: Sequence[Sequence[tuple[Case, tuple[int, int], float]]], factor: float) -> bool:
    """Each member of a group is a case, its config and its rate."""
    for group in groups:
        cases, configs, rates = zip(*group, strict=True)
        found = p99s([case.model for case in cases], configs, [factor * rate for rate in rates], LONG_RUN_S, seed=1)
        if any(p99 > case.limit_ms for p99, case in zip(found, cases, strict=True)):
            return False
    return True


def one_set(seed: int) -> dict[str, float]:
    chance = random.Random(seed)
    cases = {f"m{number:02}": random_case(chance) for number in range(12)}
    sections = {name: {"target_rate": one.rate, "latency_budget": one.limit_ms} for name, one in cases.items()}
    with tempfile.TemporaryDirectory() as folder:
        hosts = {simulated_packing.GPU: {name: case.model for name, case in cases.items()}}
        packed = simulated_packing.pack(simulated_packing.write_config(Path(folder), sections), hosts, seed=seed)
    ours = [
        [(cases[name], config[:2], written["models"][name]["request_rate"]) for name, _, config in group.members]
        for group, written in zip(packed.packer.plan.groups, packed.plan["groups"], strict=True)
    ]
    listed = list(cases.values())
    alone = list(map(best_alone, listed))

    def adds_up(group: tuple[int, ...]) -> bool:
        used_mb = IDLE_MB + sum(listed[index].model.memory_mb * alone[index][1][0] for index in group)
        return (
            used_mb <= simulated_packing.MEMORY_MB and sum(HEADROOM * listed[i].rate / alone[i][0] for i in group) <= 1
        )

    baseline = [[(listed[i], alone[i][1], listed[i].rate) for i in group] for group in fewest_groups(12, adds_up)]
    readings = [one for one in packed.started if one.proposal and one.proposal.point.is_open_loop]
    gpus = packed.plan["slots"] + len(packed.plan["left_out"])
    return {
        "seed": seed,
        "ours": gpus,
        "fewest": len(fewest_groups(12, lambda group: can_share([listed[x] for x in group]), gpus - 1)) or gpus,
        "bound": packed.plan["slots_lower_bound"],
        "confirmed": packed.plan["confirmed"],
        "kept": keeps_limits(ours, 1),
        "kept with headroom": keeps_limits(ours, HEADROOM),
        "groups measured": packed.plan["trials"]["measured"],
        "readings": sum(one.purpose in (Purpose.SEARCH, Purpose.REPEAT) for one in readings),
        "hold steps": sum(one.purpose is Purpose.HOLD for one in readings),
        "baseline": len(baseline),
        "baseline kept": keeps_limits(baseline, 1),
        "baseline kept with headroom": keeps_limits(baseline, HEADROOM),
    }


def sets(count: str = "20", first: str = "0") -> None:
    rows = []
    with Pool() as pool:
        for row in pool.imap(one_set, range(int(first), int(first) + int(count))):
            print(json.dumps(row), flush=True)
            rows.append(row)
    over = [row["ours"] - row["fewest"] for row in rows]
    print(f"No more GPUs than the best grouping in {sum(one <= 0 for one in over)}; at most {max(over)} over.")
    for key in list(rows[0])[1:]:
        print(f"{key}: {sum(row[key] for row in rows)} in all, at most {max(row[key] for row in rows)}")


def large(count: str = "200") -> None:
    chance = random.Random(0)
    cases = {f"m{number:03}": random_case(chance) for number in range(int(count))}
    limits = {name: (Limit("perf_latency_p99", case.limit_ms, True),) for name, case in cases.items()}
    began = time.monotonic()
    predictor = QueueingPredictor({name: Workload(HEADROOM * one.rate, limits[name]) for name, one in cases.items()})
    for name, (model, _, _) in cases.items():
        readings = []
        for instances, size in itertools.product((1, 4), (1, 4, 16, 64)):
            whole_ms = model.own_ms + size * model.own_ms_per_item + model.on_device_ms(size)
            memory = {"gpu_used_memory": instances * model.memory_mb}
            readings.append(Batches(instances, size, max(whole_ms, instances * model.on_device_ms(size)), memory))
        configs = list(itertools.starmap(Config, itertools.product(INSTANCES[:4], BATCHES[:-1])))
        rooms = {"gpu_used_memory": Room(IDLE_MB, simulated_packing.MEMORY_MB)}
        predictor.add(name, "gpu", Timings(readings, configs), rooms)
    planner = Planner(predictor, cases, boards := [Board(1.0, ((0, "gpu"),))], Rules())
    plan, apart, bound = planner.plan(), planner.apart(), planner.lower_bound(boards)
    print(f"{count} models: {time.monotonic() - began:.1f} s, {len(plan.placed)} GPUs, at least {bound:.0f}")
    print(f"{sum(len(one.placed) for one in apart)} GPUs apart, and {predictor.work:,} batches simulated")


def live(given: str) -> None:
    folder, sections = Path(given).resolve(), {}
    # The milliseconds on the host and on the device, for a batch and for each item. Then the rate and the limit.
    for name, (*times, rate, limit_ms) in {
        "search": (2, 0.1, 3, 0.3, 40, 45),
        "intent": (1, 0.1, 4, 0.5, 30, 50),
        "ranker": (6, 0.5, 8, 1, 40, 250),
        "vision": (5, 1, 40, 6, 8, 400),
        "speech": (4, 0.5, 15, 3, 15, 300),
    }.items():
        timings = dict(zip(harness.models.STAGED, times, strict=True))
        harness.models.sleeper(folder / "models", name, shares_device=1, **timings)
        sections[name] = {"target_rate": rate, "latency_budget": limit_ms}
    (folder / "config.yaml").write_text(json.dumps({"model_repository": "models", "profile_models": sections}))
    seconds = harness.timed([*harness.TRITUNE, "pack", "-f", "config.yaml"], folder)
    plan = json.loads((folder / "results/packing.json").read_text())
    print(f"{seconds:.0f} s: {plan['headline']}. Confirmed: {plan['confirmed']}. Trials: {plan['trials']}")
    for group in plan["groups"]:
        for name, p99_ms in exported_p99s(folder, group, seconds=60, factor=HEADROOM).items():
            print(f"{group['name']} {name}: p99 {p99_ms:.0f} ms, limit {sections[name]['latency_budget']}")


if __name__ == "__main__":
    {"sets": sets, "large": large, "live": live}[sys.argv[1]](*sys.argv[2:])
