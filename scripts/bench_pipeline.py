"""The search on nested ensembles of five sleeping members, whose best throughput follows from their timings."""

import tempfile
from pathlib import Path

import harness

MOST_INSTANCES, LARGEST_BATCH = 5, 128  # The default ranges.
# Each member's own_ms, own_ms_per_item, device_ms and device_ms_per_item. Every member has a device of its own.
PIPELINES = {
    "one slow device": [(2, 3, 0, 0), (1, 0.2, 12, 3.5), (8, 1, 0, 0), (3, 9, 0, 0), (2, 0.1, 4, 0.5)],
    "instances decide": [(1, 18, 0, 0), (20, 0.5, 0, 0), (2, 0.2, 6, 1), (1, 12, 0, 0), (3, 0.5, 0, 0)],
}


def capacity(own: float, own_each: float, device: float, device_each: float) -> float:
    def at(batch: int) -> float:
        on_device = device + batch * device_each
        overlapped = MOST_INSTANCES * batch / (own + batch * own_each + on_device)
        return 1000 * min(overlapped, batch / on_device if on_device else overlapped)

    return max(at(batch) for batch in range(1, LARGEST_BATCH + 1))


if __name__ == "__main__":
    for title, members in PIPELINES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for name, timings in zip("abcde", members, strict=True):
                harness.models.sleeper(
                    folder / "models", name, **dict(zip(harness.models.STAGED, timings, strict=True))
                )
            harness.models.ensemble(folder / "models", "inner", ["b", "c", "d"])
            harness.models.ensemble(folder / "models", "outer", ["a", "inner", "e"])
            seconds = harness.profile(
                folder / "out", {"model_repository": folder / "models", "profile_models": "outer"}
            )
            result = harness.summary(folder / "out")
            reached, best = (
                result["models"]["outer"]["best"]["metrics"]["perf_throughput"],
                min(capacity(*m) for m in members),
            )
            print(
                f"{title}: {reached:.0f} of {best:.0f} inferences/s, a share of {reached / best:.2f} (target 0.9), "
                f"in {result['run']['measured']} measurements (at most 60) and {seconds:.0f} s; "
                + harness.time_spent(folder / "out"),
                flush=True,
            )
