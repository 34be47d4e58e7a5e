"""Tunes SmolLM2-135M on a real llama.cpp with PolyServe, and then with tritune in half of that time.

python scripts/bench_polyserve.py FOLDER

Both get the same weights and prompts, and ask for the most tokens a second with 8 clients. Their winners and the
default then take turns under a plain client, on prompts that neither has seen. Steps that are done are not run again.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from huggingface_hub import snapshot_download

import harness
from examples import chats, llama_cpp
from tests.support import engines

CLIENTS, PROMPTS, ROUNDS, ANSWER = 8, 48, 4, 32


def prompts() -> list[str]:
    """PolyServe sends bare text, so each has the chat template in it."""
    starts = (chat[:2] for chat in chats.conversations(96))
    turns = ("".join(f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in start) for start in starts)
    return [f"{text}<|im_start|>assistant\n" for text in turns]


def theirs(folder: Path) -> tuple[list[str], float]:
    """Returns the command of PolyServe's winner, and its seconds. It finds our files where it keeps its own."""
    name = llama_cpp.SMOLLM.replace("/", "__")
    if not (converted := folder / "gguf/converted" / name).exists():
        converted.mkdir(parents=True)
        for precision in ("F16", "Q8_0"):
            (converted / f"{name}-{precision}.gguf").symlink_to(llama_cpp.model(precision=precision.lower()))
        (folder / "convert_hf_to_gguf.py").touch()
    if not (folder / "seconds").exists():
        snapshot_download(llama_cpp.SMOLLM)
        variables = {"POLYSERVE_HOME": folder, "LLAMA_CPP_DIR": folder, "LLAMA_SERVER": llama_cpp.server()}
        command = [harness.peer_program("polyserve"), "bench", llama_cpp.SMOLLM, "--workload-file=../prompts.jsonl"]
        command += ["--objective=throughput", "--quant=Q8_0", "--save"]
        environment = os.environ | {key: str(value) for key, value in variables.items()} | {"HF_HUB_OFFLINE": "1"}
        (folder / "seconds").write_text(str(harness.timed(command, folder, environment)))
    command = json.loads(next(folder.glob("profiles/**/*.json")).read_text())["launch_args"]
    return [*command, "--port", "{port}"], float((folder / "seconds").read_text())


def ours(folder: Path, budget_s: float) -> tuple[list[str], float]:
    if not (folder / "seconds").exists():
        model = {"engine": "llamacpp", "model_path": llama_cpp.model(), "command": [llama_cpp.server()]}
        config = {"profile_models": {"m": model}, "endpoint": "completions", "prompts_file": "../prompts.jsonl"}
        config |= {"concurrency": CLIENTS, "output_length": ANSWER, "time_budget": round(budget_s)}
        seconds = harness.profile(folder, config)
        (folder / "seconds").write_text(str(seconds))
    print(harness.summary(folder)["models"]["m"]["headline"])
    return [str(folder / "best_model_command/m.sh"), "--port", "{port}"], float((folder / "seconds").read_text())


def tokens_a_second(command: list[str], texts: list[str]) -> float:
    with engines.running(command) as url, ThreadPoolExecutor(CLIENTS) as pool:

        def tokens(text: str) -> int:
            body = {"prompt": text, "max_tokens": 4 * ANSWER, "temperature": 0}
            return engines.ask(url, "/v1/completions", body)["usage"]["completion_tokens"]

        list(pool.map(tokens, texts[:CLIENTS]))  # Every slot then has the system prompt.
        began = time.monotonic()
        return sum(pool.map(tokens, texts[CLIENTS:])) / (time.monotonic() - began)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": one}) + "\n" for one in prompts()[:PROMPTS]))
    found = {"PolyServe": theirs(folder / "polyserve")}
    found["tritune"] = ours(folder / "tritune", found["PolyServe"][1] / 2)
    found["The default"] = [str(llama_cpp.server()), "--model", str(llama_cpp.model()), "--port", "{port}"], 0
    texts = prompts()[PROMPTS : PROMPTS + 3 * CLIENTS]
    rounds = [{name: tokens_a_second(command, texts) for name, (command, _) in found.items()} for _ in range(ROUNDS)]
    for name, (_, seconds) in found.items():
        rates = [one[name] for one in rounds]
        print(f"{name}: {seconds:.0f} s, {fmean(rates):.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
