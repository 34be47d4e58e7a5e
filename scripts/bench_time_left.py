"""How far the live view's time left is from the truth, in simulated sweeps."""

from statistics import median, quantiles
from typing import Any

import simulated_sweep
from machine import Log
from simulated_host import Unruly
from tritune.coordinator.sweep.progress import forecast_of

SEEDS = range(3)
SHARES = (0.1, 0.25, 0.5, 0.75)  # Of a sweep's whole time.
CASES: dict[str, tuple[list[Unruly], dict[str, Any]]] = {
    "the most throughput": ([Unruly()], {}),
    "a latency budget": ([Unruly()], {"latency_budget": 100}),
    "loads of 30 s": ([Unruly(load_s=30)], {"latency_budget": 100}),
    "three agents": ([Unruly()] * 3, {"latency_budget": 100}),
    "two models": ([Unruly()], {"profile_models": "m,other"}),
    "a grid": ([Unruly()], {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 2}),
    "Poisson arrivals": ([Unruly()], {"latency_budget": 100, "arrivals": "poisson"}),
    "a capacity plan": ([Unruly()], {"latency_budget": 100, "target_rate": 2000}),
    "stalls": ([Unruly(stall_share=0.005, stall_ms=150)], {"latency_budget": 100}),
}


def ratios(hosts: list[Unruly], seed: int, options: dict[str, Any]) -> list[float]:
    """Returns the forecast over the time that was really left, at each share of one sweep."""
    forecasts: dict[float, float] = {}

    def watch(log: Log) -> None:
        if log.shown and log.shown[-1][0] == log.seconds:
            forecasts[log.seconds] = forecast_of(log.state)[0].seconds

    whole_s = simulated_sweep.sweep(hosts, seed, watch=watch, **options).log.seconds

    def shown_at(now: float) -> float:
        """The view counts down from the latest forecast."""
        made = max((moment for moment in forecasts if moment <= now), default=min(forecasts))
        return max(1.0, forecasts[made] - (now - made))

    return [shown_at(share * whole_s) / ((1 - share) * whole_s) for share in SHARES]


if __name__ == "__main__":
    print(f"{'Forecast over truth, median':28}", *(f"{f'at {share:.0%}':>7}" for share in SHARES))
    every = []
    for name, (hosts, options) in CASES.items():
        found = [ratios(hosts, seed, options) for seed in SEEDS]
        every += [ratio for sweep in found for ratio in sweep]
        print(f"{name:28}", *(f"{median(column):7.2f}" for column in zip(*found, strict=True)), flush=True)
    low, *_, high = quantiles(every, n=10)
    print(f"Of {len(every)} forecasts the median is {median(every):.2f}, and 8 in 10 lie from {low:.2f} to {high:.2f}.")
