"""SmolLM2-135M under a real vLLM on the CPU. It needs a quiet machine, and about a quarter of an hour."""

import json
import os
import time
import urllib.request
from statistics import fmean, median

import pytest

from tests.support import engines, real_vllm
from tritune.coordinator.checkpoint import contents

pytestmark = [pytest.mark.long, pytest.mark.skipif(not real_vllm.can_run(), reason="vLLM's CPU build needs AVX-512")]
MAX_STARTS, CLIENTS, PROMPT, ANSWER = 5, 8, 64, 32
THEIR_REQUESTS = 130  # Enough to outlast our measurement beside them.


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
        ours, theirs = measured_by_both(user, url)
    print(ours, theirs)
    assert ours == pytest.approx(theirs, rel=0.05)


def measured_by_both(user, url):
    """A shared host's speed changes by a fifth within minutes. So both tools run at once, each with one client."""
    options = {"model_repository": None, "concurrency": 1, "input_length": PROMPT, "output_length": ANSWER}
    options |= {"confirm": 1, "min_duration": 90, "checkpoint_directory": "beside", "slow_host_tolerance": 0}
    # With answers of one length, one client could stay just behind the other, and wait for each of its prompts.
    with real_vllm.bench(url, os.environ | user.environment, THEIR_REQUESTS, PROMPT, ANSWER + 1) as requests:
        user.profile(profile_models={"m": {"engine": "openai", "url": url}}, **options)
        ended = time.time()
    assert requests[-1].began > ended - 5
    readings = (one for one in contents.read(user.folder / "beside", print).measurements.values() if one.repeat)
    spans = [(one.time - one.outcome.seconds, one.time) for one in readings]
    beside = [one for one in requests if any(began < one.began < end - 2 * one.whole_s for began, end in spans)]
    first_ms = 1000 * fmean(one.first_token_s for one in beside)
    between_ms = 1000 * fmean((one.whole_s - one.first_token_s) / (one.tokens - 1) for one in beside)
    whole_ms = first_ms + (ANSWER - 1) * between_ms
    theirs = {
        "output_token_throughput": 1000 * ANSWER / whole_ms,
        "perf_latency_avg": whole_ms,
        # The other client's prompt delays a first token or a later one, by the clients' phase. That moves the mean.
        "time_to_first_token_p50": 1000 * median(one.first_token_s for one in beside),
        "inter_token_latency_avg": between_ms,
    }
    return {tag: user.best()["metrics"][tag] for tag in theirs}, theirs
