"""Whether the check of a language model's answers tells damage from rounding.

python scripts/bench_quality.py [planted|weights|harmless]...

planted   A simulated model with a fault on one kind of request, on 20 files each. The target is 19 caught.
weights   SmolLM2-135M on a real llama.cpp, against f16. q8_0 must be accepted, and q4_0 rejected.
harmless  The same in q8_0, with 20 other batch sizes and kernels. At most 1 may be rejected.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import harness  # noqa: F401
from examples import chats, llama_cpp
from tests.support import chat_engine, engines, quality_gate
from tests.support.quality_gate import Gate
from tritune.common.prompts import PromptFile
from tritune.coordinator.plan.prompts.sets import read_prompts
from tritune.coordinator.ranking.outputs import Finding

FILES, FIRST_SEED = 20, 1000  # The tests use the seeds from 0.
BATCHES = ("--parallel=1", "--parallel=2", "--parallel=8 --kv-unified", "--ubatch-size=7", "--ubatch-size=32")
KERNELS = ("--flash-attn=on", "--flash-attn=off", "--no-repack --no-cache-prompt", "--spec-type=ngram-simple")


def planted(folder: Path) -> None:
    rejected = dict.fromkeys(("none", *chat_engine.FAULTS), 0)
    for seed, damage in zip(range(FIRST_SEED, FIRST_SEED + FILES), itertools.cycle(chat_engine.DAMAGES)):
        file = read_prompts(quality_gate.write(folder / "requests.jsonl", quality_gate.mixed_requests(seed))).file
        gate = Gate(quality_gate.simulated(file))
        for fault in rejected:
            other = quality_gate.simulated(file, f"--kernel={seed}", f"--fault={fault}", f"--damage={damage}")
            rejected[fault] += any(gate.finding(other).differs)
    for fault, count in rejected.items():
        print(f"Another kernel, and the fault '{fault}': {count} of {FILES} rejected", flush=True)


def weights(folder: Path) -> None:
    for name, file in (("chats", _chats(folder)), ("made-up prompts", PromptFile())):
        gate = _gate(file, "f16")
        for precision in ("q8_0", "q4_0"):
            _show(f"{precision} on {name}", _finding(gate, file, precision))


def harmless(folder: Path) -> None:
    gate, rejected = _gate(file := _chats(folder), "q8_0"), 0
    for flags in map(" ".join, itertools.product(BATCHES, KERNELS)):
        _show(flags, finding := _finding(gate, file, "q8_0", flags))
        rejected += any(finding.differs)
    print(f"{rejected} of {len(BATCHES) * len(KERNELS)} harmless changes rejected")


def _chats(folder: Path) -> PromptFile:
    return read_prompts(chats.write(folder / "chats.jsonl"), are_conversations=True).file


def _command(precision: str, flags: str = "") -> list[object]:
    words = flags.replace("=", " ").split()
    return [llama_cpp.server(), "--model", llama_cpp.model(precision=precision), "--port", "{port}", *words]


def _gate(file: PromptFile, precision: str) -> Gate:
    with engines.running(_command(precision)) as url:
        return Gate(quality_gate.served(file, url))


def _finding(gate: Gate, file: PromptFile, precision: str, flags: str = "") -> Finding:
    with engines.running(_command(precision, flags)) as url:
        return gate.finding(quality_gate.served(file, url))


def _show(case: str, finding: Finding) -> None:
    verdict = "rejected" if any(finding.differs) else "accepted"
    print(f"{case}: {verdict}, {finding.agreement:.0%} of {finding.requests} answers as good", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["planted", "weights", "harmless"])
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            {"planted": planted, "weights": weights, "harmless": harmless}[part](Path(scratch))
