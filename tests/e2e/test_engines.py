"""Language-model servers: a sleeping one with known timings, stand-ins for vLLM and SGLang, and a real llama.cpp."""

import json

import pytest

from examples import llama_cpp
from tests.support import engines
from tests.support.models import write_model
from tests.support.user import ONE_POINT

KEY = "sk-very-secret-0123456789"
SHORT = {"input_length": 64, "output_length": 13}


def sweep(user, section, *arguments, knobs=None, status=0, **options):
    user.environment |= engines.environment(user.folder, **knobs or {})
    options = {"model_repository": None, "profile_models": {"m": section}, "slow_host_tolerance": 0} | SHORT | options
    return user.profile(*arguments, status=status, **options)


def own(*flags, **section):
    return {"engine": "command", "command": [*engines.COMMAND, *flags]} | section


def count_errors(output):
    return sum(line.startswith("error:") for line in output.splitlines())


def warned(user):
    return {one["kind"]: one["text"] for one in user.summary()["models"]["m"]["warnings"]}


def test_token_figures_are_true_where_tokens_are_joined_and_prefixes_cached(user):
    knobs = {"first_ms": 50, "ms_per_input": 1, "next_ms": 20, "join": 4}
    sweep(user, own("--slots=4"), knobs=knobs, concurrency=3, input_length=200)
    figures = user.best()["metrics"]
    assert (figures["input_sequence_length"], figures["output_sequence_length"]) == (200, 13)
    assert figures["time_to_first_token_p50"] == pytest.approx(250, rel=0.15)
    assert figures["inter_token_latency_p50"] == pytest.approx(20, rel=0.1)
    assert figures["output_token_throughput"] == pytest.approx(3 * 13 / 0.49, rel=0.15)
    assert figures["prefix_cache_hit_rate"] == 0 and not {"lengths", "prefix_cache"} & set(warned(user))

    output = sweep(user, own("--slots=4"), knobs=knobs, concurrency=3, input_length=200, shared_prefix_length=160)
    assert user.best()["metrics"]["prefix_cache_hit_rate"] == pytest.approx(0.8)
    assert user.best()["metrics"]["time_to_first_token_p50"] < 150 and "had 80% of the input" in output


def test_the_search_learns_from_failures_and_its_command_starts_the_winner(user):
    note = "a b; touch $HOME/no"
    tune = {
        "flag:slots": [4, 64],
        "flag:turbo": [1, 2],
        "flag:precision": ["auto", "low"],
    }
    limits = {"constraints": {"time_to_first_token_avg": {"max": 45}}, "min_duration": 1, "confirm": None}
    options = limits | {"skip_summary_reports": False, "skip_detailed_reports": False, "max_starts": 9}
    section, knobs = own("--note", note, tune=tune), {"most_slots": 8, "next_ms": 8}
    sweep(user, section, knobs=knobs, **options)
    best, starts = user.best(), [one["start"] for one in engines.journal(user.folder, "start")]
    assert (best["settings"]["flag:slots"], best["load"]["concurrency"], best["confirmed"]) == (4, 4, True)
    assert best["settings"]["flag:precision"] != "low" and all(note in words for words in starts)
    kinds = [one["kind"] for one in user.summary()["models"]["m"]["failed"]]
    assert kinds.count("unknown_flag") == 1 and "--turbo" in warned(user)["refused_flags"]
    page = user.summary_pdf()[0]
    assert "This command starts it" in page and "each user reads" in page and "Triton" not in page
    assert not (user.folder / "best_model_repository").exists()
    with engines.running([user.folder / "best_model_command/m.sh", "--port", "{port}"], user.environment):
        assert engines.journal(user.folder, "start")[-1]["start"].count("4") == 1

    before = len(engines.journal(user.folder, "start"))
    sweep(user, section, knobs=knobs, **options)
    assert user.counts()[0] == 0 and len(engines.journal(user.folder, "start")) == before


def test_failures_at_start_are_told_apart(user):
    kinds = {"large": {"flag:slots": 64}, "short": {"flag:context": 32}}
    tune = {"kind": kinds | {"wrong": {"flag:turbo": 1}, "worse": {"flag:turbo": 2}}}
    sweep(user, own(tune=tune), knobs={"most_slots": 8}, concurrency=1, run_config_search_mode="brute")
    kinds = {one["kind"] for one in user.summary()["models"]["m"]["failed"]}
    assert kinds == {"out_of_memory", "context_too_small", "unknown_flag"}


def test_a_value_that_no_start_was_left_for_is_named(user):
    tune = {"flag:note": ["a", "b", "c"]}
    sweep(user, own(tune=tune), concurrency=1, max_starts=4)
    assert warned(user)["not_measured"].count("flag:note") == 2 and "--max-starts" in warned(user)["not_measured"]


@pytest.mark.parametrize(
    ("engine", "flag"),
    [
        ("vllm", "--tensor-parallel-size"),
        pytest.param("sglang", "--tp-size", marks=pytest.mark.long),
        pytest.param("trtllm", "--tp_size", marks=pytest.mark.long),
    ],
)
def test_a_model_that_needs_two_gpus_gets_them(user, gpus, engine, flag):
    gpus.add(), gpus.add()
    section = {"engine": engine, "model_path": "some/model"}
    options = {"concurrency": 4, "max_starts": 7, "prices_per_hour": {"2x-test-gpu": 3.6}}
    sweep(user, section, knobs={"like": engine, "fewest_gpus": 2, "join": 3, "start_s": 0.3}, **options)
    best, starts = user.best(), engines.journal(user.folder, "start")
    assert f"{flag} 2" in best["command"] and "some/model" in best["command"] and best["gpu_count"] == 2
    assert starts[0]["gpus"] == "0" and starts[-1]["gpus"] in ("0", "0,1")
    tokens = best["metrics"]["output_token_throughput"]
    assert best["metrics"]["output_token_throughput_per_gpu"] == pytest.approx(tokens / 2)
    assert best["metrics"]["prefix_cache_hit_rate"] == 0 and best["metrics"]["gpu_used_memory"] > 0
    (hardware,) = user.summary()["models"]["m"]["hardware"].values()
    assert hardware["cost_per_million_tokens"] == pytest.approx(1000 / tokens)


def test_trtllm_is_tuned_beside_its_options_file_and_a_small_token_budget_is_a_short_context(user):
    (user.folder / "llm.yaml").write_text("max_batch_size: 4")
    section = {"engine": "trtllm", "model_path": "some/model", "command": ["--config=llm.yaml"]}
    section["tune"] = {"flag:max_num_tokens": [32, 8192]}
    sweep(user, section, knobs={"like": "trtllm"}, concurrency=1)
    summary = user.summary()["models"]["m"]
    assert [one["kind"] for one in summary["failed"]] == ["context_too_small"]
    assert "TensorRT-LLM 1.2.1" in json.dumps(user.summary()) and "--extra_llm_api_options" in user.best()["command"]


def test_a_running_server_gets_its_capacity_and_the_key_is_kept_nowhere(user):
    user.environment["OPENAI_API_KEY"] = KEY
    with engines.running([*engines.COMMAND, "--slots=2"], engines.environment(user.folder, key=KEY)) as url:
        limits = {"constraints": {"time_to_first_token_p99": {"max": 200}}, "target_rate": 100}
        output = sweep(user, {"engine": "openai", "url": url}, "--arrivals=poisson", "--verbose", **limits)
        capacity = user.best()["capacity"]
        assert 8 < capacity["request_rate"] < 27 and capacity["replicas"] >= 4 and user.best()["command"] is None
        user.environment["OPENAI_API_KEY"] = f"{KEY}-wrong"
        output += sweep(user, {"engine": "openai", "url": url}, status=2)
    assert "401" in output and "OPENAI_API_KEY" in output and KEY not in output
    written = (path for path in user.folder.rglob("*") if path.is_file())
    assert not [path for path in written if KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("knobs", "path", "words"),
    [({"status": 429}, "", "limits the rate"), ({}, "/api/v2", "404"), ({"key": KEY}, "", "Put its API key into")],
)
def test_a_server_that_refuses_gets_one_clear_error(user, knobs, path, words):
    status = 1 if "status" in knobs else 2
    with engines.running(engines.COMMAND, engines.environment(user.folder, **knobs)) as url:
        output = sweep(user, {"engine": "openai", "url": url + path}, status=status)
    assert count_errors(output) == 1 and words in output


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"engine": "command", "command": ["no-such-server", "{port}"]}, "'no-such-server' was not found"),
        ({"engine": "llamacpp", "model_path": "gone.gguf"}, "gone.gguf does not exist"),
        (own("--turbo"), "does not know the flag --turbo"),
        ({"engine": "openai", "url": "http://127.0.0.1:{port}"}, "No answer from"),
    ],
)
def test_what_is_missing_gets_one_clear_error(user, section, words):
    section |= {"url": section["url"].format(port=engines.free_port())} if "url" in section else {}
    output = sweep(user, section, status=2)
    assert count_errors(output) == 1 and words in output


def test_a_server_that_holds_no_length_and_gives_no_counts_is_warned_of(user):
    sweep(user, own(), knobs={"is_strict": True}, concurrency=1)
    assert "13 tokens were asked for, and they had 5" in warned(user)["lengths"]
    sweep(user, own("--slots=3"), knobs={"has_usage": False}, concurrency=1)
    assert "no counts of tokens" in warned(user)["lengths"]


def test_a_request_log_gives_times_and_lengths(user):
    rows = [f"{0.1 * number:.1f},{40 + 60 * (number % 2)},{6 + 4 * (number % 2)}" for number in range(30)]
    (user.folder / "log.csv").write_text("\n".join(["TIMESTAMP,Context Tokens,GeneratedTokens", *rows]))
    sweep(user, own(), "--traffic=log.csv", traffic_scale=1, input_length=None, output_length=None)
    assert user.best()["metrics"]["input_sequence_length"] == pytest.approx(70, abs=3)
    assert {(40, 6), (100, 10)} <= {(one["prompt"], one["tokens"]) for one in engines.journal(user.folder, "prompt")}


@pytest.mark.long
def test_under_triton_an_engines_own_settings_are_searched(user):
    inputs = {"text_input": "STRING", "sampling_parameters": "STRING", "stream": "BOOL"}
    inputs |= {"return_num_output_tokens": "BOOL", "return_num_input_tokens": "BOOL"}
    outputs = {"text_output": "STRING", "num_output_tokens": "UINT32", "num_input_tokens": "UINT32"}
    lines = ['backend: "python"', "model_transaction_policy { decoupled: true }", "instance_group { kind: KIND_MODEL }"]
    for side, tensors in (("input", inputs), ("output", outputs)):
        for name, kind in tensors.items():
            optional = "optional: true" * (side == "input" and name != "text_input")
            lines.append(f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: 1 {optional} }}')
    write_model(user.models, "m", "vllm_like.py", "\n".join(lines), {})
    (user.models / "m/1/model.json").write_text('{"model": "some/model", "max_num_seqs": 16}')
    user.profile(concurrency=8, max_starts=7, **SHORT)
    best = user.best()
    assert best["instances"] == 1 and best["limited_by"] == [] and best["metrics"]["output_sequence_length"] == 13
    assert best["metrics"]["inter_token_latency_p50"] == pytest.approx(5, rel=0.2)
    assert best["metrics"]["time_to_first_token_min"] > 55  # No prompt came twice.
    assert json.loads((user.folder / "best_model_repository/m/1/model.json").read_text())["max_num_seqs"] in (32, 64)


def test_llama_cpp_is_tuned_on_two_agents(user):
    section = {
        "engine": "llamacpp",
        "command": [llama_cpp.server(), "--threads", "1"],
        "model_path": llama_cpp.model(2),
    }
    addresses = [user.agent(name).address for name in ("left", "right")]
    options = {"concurrency": 2, "agent": addresses, "skip_summary_reports": False}
    sweep(user, section | {"tune": {"flag:parallel": [1, 2]}}, **ONE_POINT | options)
    figures = user.best()["metrics"]
    assert figures["output_sequence_length"] == 13 and 64 < figures["input_sequence_length"] < 110
    assert figures["prefix_cache_hit_rate"] < 0.4 and "llama.cpp" in user.summary_pdf()[0]
    with engines.running([user.folder / "best_model_command/m.sh", "--port", "{port}"]) as url:
        body = {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
        assert engines.ask(url, "/v1/completions", body)["usage"]["completion_tokens"] == 3
