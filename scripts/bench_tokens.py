"""Whether the token figures are true. The target is 5%.

python scripts/bench_tokens.py [sleeping|client|chunks|aiperf]...

sleeping  A server with known timings, which joins tokens and caches prefixes.
client    A server without a limit, at ever more streams. A reading must be true, or else be rejected.
chunks    The chunks of streams that our client reads in a second of CPU time. The target is 60,000.
aiperf    A real llama-server, measured at once by tritune and by AIPerf, which gets a virtual environment of its own.
"""

import argparse
import asyncio
import gc
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import aiperf_peer
import harness
import tritune
from examples import llama_cpp
from tests.support import engines
from tritune.agent.servers.openai_client import OpenAiClient, Reply
from tritune.agent.servers.openai_request import Api, Request
from tritune.coordinator.checkpoint import contents

Figures = tuple[float, ...]
TAGS = ("time_to_first_token_avg", "inter_token_latency_avg", "output_token_throughput", "input_sequence_length")
PROMPT, ANSWER, HOLD_S = 128, 17, 100
_SETTING_OUT_S = 2.0  # From the start of one of tritune's readings to its first request that counts.
LENGTHS = {"input_length": PROMPT, "output_length": ANSWER}


def ours(folder: Path, url: str, clients: int, **options: object) -> Figures:
    config = {"profile_models": {"m": {"engine": "openai", "url": url}}, "concurrency": clients} | LENGTHS | options
    harness.profile(
        folder, {"min_duration": 10, "confirm": 1, "skip_output_check": True, "slow_host_tolerance": 0} | config
    )
    figures = harness.summary(folder)["models"]["m"]["best"]["metrics"]
    return tuple(figures[tag] for tag in TAGS)


def show(case: str, found: Figures, truth: Figures) -> None:
    triples = zip(("first token", "between tokens", "tokens/s", "input"), found, truth, strict=True)
    print(
        f"{case}: " + "; ".join(f"{name} {a:.1f} against {b:.1f} ({a / b - 1:+.1%})" for name, a, b in triples),
        flush=True,
    )


def sleeping(folder: Path) -> None:
    first_ms, ms_per_input, next_ms = 60, 1, 15
    for like, join, clients, prefix in (
        ("plain", 1, 1, 0),
        ("plain", 4, 8, 0),
        ("plain", 8, 16, 96),
        ("vllm", 4, 8, 0),
    ):
        knobs = {"first_ms": first_ms, "ms_per_input": ms_per_input, "next_ms": next_ms, "join": join, "like": like}
        command = [*engines.COMMAND, *(["serve", "m"] if like == "vllm" else ["--slots=16"])]
        with engines.running(command, engines.environment(folder, **knobs)) as url:
            found = ours(Path(tempfile.mkdtemp(dir=folder)), url, clients, shared_prefix_length=prefix)
        first = first_ms + ms_per_input * (PROMPT - prefix)
        truth = (first, next_ms, 1000 * clients * ANSWER / (first + next_ms * (ANSWER - 1)), PROMPT)
        show(f"{like}, {join} to a chunk, {clients} clients, {prefix} shared", found, truth)


def client(folder: Path) -> None:
    first_ms, next_ms, tokens = 20, 25, 64
    command = [sys.executable, harness.ROOT / "tests/support/tireless_engine.py", "{port}", first_ms, next_ms]
    with engines.running(command) as url:
        config = {"profile_models": {"m": {"engine": "openai", "url": url}}, "output_length": tokens, "confirm": 0}
        harness.profile(folder, config | {"concurrency": [16, 64, 128, 256, 512, 1024], "slow_host_tolerance": 0})
    for row in sorted(tritune.load(folder / "checkpoints").rows(), key=lambda row: row["concurrency"]):
        truth = 1000 * row["concurrency"] * tokens / (first_ms + next_ms * (tokens - 1))
        if row["failure"]:
            print(f"{row['concurrency']} streams: rejected, as {row['failure']}")
        else:
            rate, first = row["output_token_throughput"], row["time_to_first_token_avg"]
            print(f"{row['concurrency']} streams: {rate / truth:.3f} of the true tokens/s, first token {first:.1f} ms")


def chunks(_: Path) -> None:
    """A client that waits for a core gets several chunks in one read, which flatters it. So that is shown too."""
    streams, turns, tokens, next_ms = 512, 2, 64, 25
    command = [sys.executable, harness.ROOT / "tests/support/tireless_engine.py", "{port}", 20, next_ms]

    async def read(url: str) -> None:
        async with OpenAiClient("") as reader:

            async def ask(number: int) -> list[Reply]:
                await asyncio.sleep(number * next_ms / 1000 / streams)
                return [await reader.generate(Api(f"{url}/v1", ""), Request.of("Go on.", tokens)) for _ in range(turns)]

            gc.freeze()  # As a worker does.
            before = time.process_time()
            replies = await asyncio.gather(*map(ask, range(streams)))
            used_s = time.process_time() - before
        moments = [reply.generated.moments for own in replies for reply in own]
        count, reads = sum(map(len, moments)), sum(len(set(own)) for own in moments)
        if count != streams * turns * tokens:
            sys.exit(f"error: only {count:,} of {streams * turns * tokens:,} chunks were read.")
        print(f"{count / used_s:,.0f} chunks a second on one core, with {count / reads:.2f} to a read")

    with engines.running(command) as url:
        asyncio.run(read(url))


def theirs(folder: Path) -> Figures:
    """Returns the means of AIPerf's figures for its requests in the times that tritune's answer counts."""
    counted = (one for one in contents.read(folder / "checkpoints", print).measurements.values() if one.repeat)
    spans = [(one.time - one.outcome.seconds + _SETTING_OUT_S, one.outcome.loads[0].seconds - 1) for one in counted]
    rows = aiperf_peer.requests_in(folder, spans)
    names = ("time_to_first_token", "inter_token_latency", "request_latency", "input_sequence_length")
    first_ms, between_ms, request_ms, prompt = (fmean(row[name] for row in rows) for name in names)
    return first_ms, between_ms, 1000 * fmean(row["output_sequence_length"] for row in rows) / request_ms, prompt


def aiperf(folder: Path) -> None:
    """A shared host's speed changes by a fifth within minutes. So both tools run at once, each with one client."""
    command = [llama_cpp.server(), "--model", llama_cpp.model(4), "--port", "{port}", "--threads", "1"]
    flags = ["--model=m", "--concurrency=1", "--num-dataset-entries=2000", f"--isl={PROMPT}", f"--osl={ANSWER}"]
    # With answers of one length, one client could stay just behind the other, and wait for each of its prompts.
    flags += ["--osl-stddev=2", "--extra-inputs=ignore_eos:true"]
    for slots in (1, 2):
        (own := folder / str(slots)).mkdir()
        with (
            engines.running([*command, "--parallel", slots]) as url,
            aiperf_peer.running(url, own, flags, engines.is_llama_cpp_busy),
        ):
            found = ours(own, url, 1, min_duration=HOLD_S)
        show(f"llama.cpp with {slots} slots", found, theirs(own))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["sleeping", "client", "chunks", "aiperf"])
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            {"sleeping": sleeping, "client": client, "chunks": chunks, "aiperf": aiperf}[part](Path(scratch))
