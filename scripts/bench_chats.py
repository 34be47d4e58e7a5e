"""Whether conversations are measured as a server meets them, against AIPerf sending the same turns unchanged.

python scripts/bench_chats.py [llamacpp|vllm]...

Each tool gets a server of its own on one core, and both run at once. The targets are 5 points for the cache's hits, and
5% for the first token and the tokens a second.
"""

import argparse
import json
import os
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from tokenizers import Tokenizer

import aiperf_peer
import harness
from examples import chats, llama_cpp
from tests.support import engines, real_vllm

CHATS, HOLD_S = 1500, 100  # AIPerf must never come round to a chat again.


def write_chats(folder: Path) -> None:
    """Writes the same chats for both tools. For AIPerf each turn is a whole request, with its answer's true length."""
    chance, tokenizer = random.Random(folder.name), Tokenizer.from_pretrained(llama_cpp.SMOLLM)
    (folder / "turns").mkdir(parents=True)
    with (folder / "chats.jsonl").open("w") as file:
        for card in chance.sample(range(10_000, 100_000), CHATS):
            system, first, *rest = chance.choice(chats.conversations(96))
            messages = [system, first | {"content": f"My card is {card}. {first['content']}"}, *rest]
            print(json.dumps({"messages": messages}), file=file)
            with (folder / "turns" / f"{card}.jsonl").open("w") as turns:
                for place in range(2, len(messages), 2):
                    length = len(tokenizer.encode(messages[place]["content"]).ids)
                    body = {"model": "m", "messages": messages[:place], "max_tokens": length, "ignore_eos": True}
                    print(json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}), file=turns)


def compare(case: str, folder: Path, urls: list[str], clients: int, is_busy: Callable[[str], bool]) -> None:
    write_chats(folder)
    config = {"profile_models": {"m": {"engine": "openai", "url": urls[0]}}, "conversations_file": "chats.jsonl"}
    config |= {"concurrency": clients, "min_duration": HOLD_S, "confirm": 1}
    flags = ["--model=m", f"--concurrency={clients}", "--input-file=turns", "--custom-dataset-type=raw_payload"]
    with aiperf_peer.running(urls[1], folder, flags, is_busy):
        harness.profile(folder, config | {"skip_output_check": True, "slow_host_tolerance": 0})
    ours, (rows, seconds) = harness.summary(folder)["models"]["m"]["best"]["metrics"], aiperf_peer.counted(folder)

    def total(name: str) -> float:
        return sum(row.get(name, 0) for row in rows)

    hits = total("usage_prompt_cache_read_tokens") / total("usage_prompt_tokens")
    first_ms, rate = fmean(row["time_to_first_token"] for row in rows), total("output_sequence_length") / seconds
    print(
        f"{case}, {clients} clients, {len(rows)} turns: hits {ours['prefix_cache_hit_rate']:.1%} against {hits:.1%} "
        f"(ideal {ours['prefix_cache_ideal_hit_rate']:.1%}); "
        f"first token {ours['time_to_first_token_avg'] / first_ms - 1:+.1%} of {first_ms:.0f} ms; "
        f"tokens/s {ours['output_token_throughput'] / rate - 1:+.1%} of {rate:.1f}",
        flush=True,
    )


def run(engine: str, folder: Path) -> None:
    if engine == "vllm":
        command = [real_vllm.program(), "serve", real_vllm.model(), *real_vllm.FLAGS, "--served-model-name=m"]
        command += ["--enable-prompt-tokens-details", "--host=127.0.0.1", "--port={port}"]
    else:
        command = [llama_cpp.server(), "--model", llama_cpp.model(4), "--port", "{port}", "--threads", "1"]
    is_busy = real_vllm.is_busy if engine == "vllm" else engines.is_llama_cpp_busy
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(core: int) -> str:
            variables = real_vllm.ENVIRONMENT | {"VLLM_CPU_OMP_THREADS_BIND": str(core)}
            return stack.enter_context(engines.running(["taskset", "-c", core, *command], variables))

        urls = list(pool.map(start, sorted(os.sched_getaffinity(0))[:2]))
        for clients in (1, 4):
            compare(engine, folder / str(clients), urls, clients, is_busy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", default=["llamacpp", "vllm"])
    for name in parser.parse_args().engines:
        with tempfile.TemporaryDirectory() as scratch:
            run(name, Path(scratch))
