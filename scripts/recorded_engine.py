"""A table of a real llama.cpp's settings, for replays. To record it again: python scripts/recorded_engine.py

It serves two layers of SmolLM2-135M on one thread of the CPU. Recording takes about 15 minutes.
"""

import csv
import functools
import tempfile
from pathlib import Path

import harness
from engine_surface import BETWEEN_TOKENS, FIRST_TOKEN, EngineSurface
from tritune.common import metrics, outcome
from tritune.common.outcome import Failure
from tritune.common.points import SEARCH, Variant
from tritune.coordinator.checkpoint import contents

TABLE = Path(__file__).parent / "engine-tables/llama-cpp.csv"
TUNE = {
    "flag:parallel": [1, 2, 4, 8, 16],
    "flag:ubatch-size": [16, 64, 512],
    "flag:flash-attn": ["on", "off"],
    "flag:cache-type-k": ["f16", "q8_0"],
    "flag:cache-type-v": ["f16", "q8_0"],
}
LOADS = [1, 4, 16]
TAGS = (
    metrics.THROUGHPUT,
    metrics.TOKEN_THROUGHPUT,
    metrics.P99,
    FIRST_TOKEN,
    BETWEEN_TOKENS,
    "time_to_first_token_avg",
    "inter_token_latency_avg",
)


class LlamaCpp(EngineSurface):
    """Its seed draws only the noise."""

    section = {"engine": "command", "command": ["server", "--port", "{port}"], "concurrency": LOADS, "tune": TUNE}  # noqa: RUF012

    def draw(self) -> None:
        pass

    def labels(self, variant: Variant) -> tuple[str, ...]:
        return tuple(self.member.labels(variant.models[0])[path] for path in TUNE)

    @functools.cached_property
    def _table(self) -> dict[tuple[tuple[str, ...], float], dict[str, float]]:
        with TABLE.open(newline="") as file:
            return {
                (tuple(row[path] for path in TUNE), float(row["clients"])): {tag: float(row[tag]) for tag in TAGS}
                for row in csv.DictReader(file)
            }

    def figures(self, variant: Variant, clients: float) -> dict[str, float] | Failure:
        missing = Failure(outcome.LOAD_REFUSED, "It did not start.", whole_variant=True)
        return self._table.get((self.labels(variant), clients), missing)


def record(folder: Path) -> None:
    from examples import llama_cpp

    command = [llama_cpp.server(), "--model", llama_cpp.model(2), "--port", "{port}", "--threads", "1"]
    command += ["--kv-unified", "--ctx-size", "4096", "--cache-ram", "0"]
    config = {"profile_models": {"m": LlamaCpp.section | {"command": command}}, "input_length": 64, "output_length": 16}
    config |= {"run_config_search_mode": "brute", "confirm": 0, "slow_host_tolerance": 0, "skip_output_check": True}
    harness.profile(folder, config | {"skip_summary_reports": True, "skip_detailed_reports": True})
    found, surface = contents.read(folder / "checkpoints", print), LlamaCpp(0)
    TABLE.parent.mkdir(exist_ok=True)
    with TABLE.open("w") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow([*TUNE, "clients", *TAGS])
        for one in found.measurements.values():
            if one.outcome.loads and one.role == SEARCH:
                figures = (f"{one.outcome.loads[0].metrics[tag]:.3f}" for tag in TAGS)
                table.writerow([*surface.labels(found.variants[one.variant].variant), one.demands[0].load, *figures])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
