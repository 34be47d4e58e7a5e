"""Whether conversations are measured as a server meets them, against AIPerf sending the same turns unchanged.

python scripts/bench_chats.py [llamacpp|vllm]... [--clients 1 4] [--opening TEXT]

The server has one core and the tools the others. AIPerf needs much of a core, so the tools take turns, in an order in
which a drift of the host's speed cancels. The targets are 5 points for the cache's hits, and 5% for the other figures.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from tokenizers import Tokenizer

import aiperf_peer
import harness
from examples import chats, llama_cpp
from tests.support import engines, real_vllm

Figures = tuple[float, float, float]  # The share of hits, the first token's milliseconds, and the tokens a second.
SERVER_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))
TURN_S, CHATS = 25, 400  # AIPerf must never come round to a chat again.


def write_chats(folder: Path, opening: str) -> None:
    """Writes the same chats for both tools. For AIPerf each turn is a whole request, with its answer's true length."""
    chance, tokenizer = random.Random(folder.name), Tokenizer.from_pretrained(llama_cpp.SMOLLM)
    (folder / "turns").mkdir(parents=True)
    with (folder / "chats.jsonl").open("w") as file:
        for card in chance.sample(range(10_000, 100_000), CHATS):
            system, first, *rest = chance.choice(chats.conversations(96))
            messages = [system, first | {"content": opening.format(card=card, question=first["content"])}, *rest]
            print(json.dumps({"messages": messages}), file=file)
            with (folder / "turns" / f"{card}.jsonl").open("w") as turns:
                for place in range(2, len(messages), 2):
                    length = len(tokenizer.encode(messages[place]["content"]).ids)
                    body = {"model": "m", "messages": messages[:place], "max_tokens": length, "ignore_eos": True}
                    print(json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}), file=turns)


def ours(folder: Path, url: str, clients: int) -> Figures:
    config = {"profile_models": {"m": {"engine": "openai", "url": url}}, "conversations_file": "chats.jsonl"}
    config |= {"concurrency": clients, "min_duration": TURN_S, "confirm": 1, "skip_summary_reports": True}
    harness.profile(folder, config | {"skip_output_check": True, "slow_host_tolerance": 0})
    figures = harness.summary(folder)["models"]["m"]["best"]["metrics"]
    return figures["prefix_cache_hit_rate"], figures["time_to_first_token_avg"], figures["output_token_throughput"]


def theirs(folder: Path, url: str, clients: int, is_busy: Callable[[str], bool]) -> Figures:
    """Leaves out AIPerf's first seconds, in which every conversation is at its first turn."""
    flags = ["--model=m", f"--concurrency={clients}", "--input-file=turns", "--custom-dataset-type=raw_payload"]
    with aiperf_peer.running(url, folder, flags, is_busy):
        began = time.time() + TURN_S / 5
        time.sleep(1.4 * TURN_S)
    rows = aiperf_peer.requests_in(folder, [(began, TURN_S)])

    def total(name: str) -> float:
        return sum(row.get(name, 0) for row in rows)

    hits = total("usage_prompt_cache_read_tokens") / total("usage_prompt_tokens")
    return hits, total("time_to_first_token") / len(rows), total("output_sequence_length") / TURN_S


def run(engine: str, folder: Path, loads: list[int], opening: str) -> None:
    if engine == "vllm":
        command = [real_vllm.program(), "serve", real_vllm.model(), *real_vllm.FLAGS, "--served-model-name=m"]
        command += ["--enable-prompt-tokens-details", "--host=127.0.0.1", "--port={port}"]
    else:
        command = [llama_cpp.server(), "--model", llama_cpp.model(4), "--port", "{port}", "--threads", "1"]
    is_busy = real_vllm.is_busy if engine == "vllm" else engines.is_llama_cpp_busy
    variables = real_vllm.ENVIRONMENT | {"VLLM_CPU_OMP_THREADS_BIND": str(SERVER_CORE)}
    with engines.running(["taskset", "-c", SERVER_CORE, *command], variables) as url:
        for clients in loads:
            turns = []
            for turn, tool in enumerate(("AIPerf", "tritune", "tritune", "AIPerf")):
                write_chats(own := folder / f"{clients}-{turn}", opening)
                turns.append(ours(own, url, clients) if tool == "tritune" else theirs(own, url, clients, is_busy))
                print(f"  {tool}: {turns[-1][0]:.1%} hits, {turns[-1][1]:.0f} ms, {turns[-1][2]:.1f} tokens/s")
            found, truth = (list(map(fmean, zip(*own, strict=True))) for own in (turns[1:3], turns[::3]))
            print(
                f"{engine}, {clients} clients: hits {found[0]:.1%} against {truth[0]:.1%}, "
                f"first token {found[1] / truth[1] - 1:+.1%}, tokens/s {found[2] / truth[2] - 1:+.1%}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", default=["llamacpp", "vllm"])
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--opening", default="My card is {card}. {question}", help="A chat's first message.")
    given = parser.parse_args()
    os.sched_setaffinity(0, OTHER_CORES)
    for name in given.engines:
        with tempfile.TemporaryDirectory() as scratch:
            run(name, Path(scratch), given.clients, given.opening)
