"""SmolLM2-135M under a real vLLM on the CPU. It needs a quiet machine, and about a quarter of an hour."""

import json
import os
import urllib.request

import pytest

from tests.support import engines, real_vllm

pytestmark = [pytest.mark.long, pytest.mark.skipif(not real_vllm.can_run(), reason="vLLM's CPU build needs AVX-512")]
MAX_STARTS, CLIENTS, PROMPT, ANSWER = 5, 8, 64, 32


def test_it_is_tuned_to_a_confirmed_winner_whose_figures_vllms_own_benchmark_repeats(user):
    user.environment |= real_vllm.ENVIRONMENT
    section = {
        "engine": "vllm",
        "model_path": real_vllm.model(),
        "command": [real_vllm.program(), *real_vllm.FLAGS],
    }
    options = {"model_repository": None, "confirm": None, "skip_summary_reports": False, "min_duration": 60}
    options |= {"concurrency": CLIENTS, "input_length": PROMPT, "output_length": ANSWER, "max_starts": MAX_STARTS}
    sweep = user.start_profile(profile_models={"m": section}, triton_output_path="vllm.log", **options)
    output = sweep.finish(seconds=3600)
    print(output)
    best = user.best()
    assert best["confirmed"] and best["metrics"]["output_sequence_length"] == ANSWER
    assert 2 < (user.folder / "vllm.log").read_text().count("Application startup complete") <= MAX_STARTS
    assert "gpu-memory-utilization" not in output and "per GPU" not in output + " ".join(user.summary_pdf())

    with engines.running([user.folder / "best_model_command/m.sh", "--port", "{port}"], user.environment) as url:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = json.dumps({"messages": question, "max_tokens": 12, "temperature": 0}).encode()
        request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
        assert "Paris" in answer["choices"][0]["message"]["content"]
        environment = os.environ | user.environment
        real_vllm.bench(url, environment, CLIENTS, CLIENTS, PROMPT, ANSWER)  # The first batches are slow.
        theirs = real_vllm.bench(url, environment, CLIENTS, 12 * CLIENTS, PROMPT, ANSWER)
    names = {
        "output_token_throughput": "output_throughput",
        "perf_latency_avg": "mean_e2el_ms",
        "time_to_first_token_avg": "mean_ttft_ms",
        "inter_token_latency_avg": "mean_tpot_ms",
    }
    ratios = {tag: best["metrics"][tag] / theirs[name] for tag, name in names.items()}
    print({tag: (best["metrics"][tag], theirs[name]) for tag, name in names.items()})
    assert ratios == pytest.approx(dict.fromkeys(names, 1), abs=0.05)
