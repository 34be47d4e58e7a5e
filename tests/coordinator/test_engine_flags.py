"""How flags are spelt for each engine, and what its config file sets."""

import json
import shutil
import subprocess

import pytest

from examples import llama_cpp
from tests.coordinator.test_engines import commands, plan_of
from tritune.common.errors import InputError
from tritune.common.points import Variant
from tritune.coordinator.engines import ollama

VLLM = {"engine": "vllm", "model_path": "a/b"}
SGLANG = VLLM | {"engine": "sglang"}
LLAMA = VLLM | {"engine": "llamacpp"}
TRTLLM = VLLM | {"engine": "trtllm"}
OLLAMA = VLLM | {"engine": "ollama"}
ONLY_TUNED = {"run_config_search_disable": True}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def searched(plan):
    return {one.path.removeprefix("flag:") for one in plan.space.members[0].settings}


def gpu_counts(plan):
    return {plan.space.gpus_to_give(variant, 16) for variant in plan.space.variants()}


@pytest.mark.parametrize(
    ("engine", "flag", "value", "words"),
    [
        (VLLM, "compilation_config.cudagraph_mode", "NONE", "--compilation-config.cudagraph_mode NONE"),
        (VLLM, "-cc.pass_config.fuse_norm", True, "--compilation-config.pass_config.fuse_norm true"),
        (VLLM, "compilation-config.use_inductor", False, "--compilation-config.use_inductor false"),
        (VLLM, "enforce_eager", False, "--no-enforce-eager"),
        (VLLM, "no-enable-prefix-caching", False, "--enable-prefix-caching"),
        (VLLM, "disable-log-stats", False, ""),
        (SGLANG, "disable_radix_cache", False, ""),
        (TRTLLM, "max-seq-len", 9, "--max_seq_len 9"),
        (TRTLLM, "tensor_parallel_size", 2, "--tp_size 2"),
        (TRTLLM, "generation_config", "auto", "--generation-config auto"),
        (TRTLLM, "telemetry", False, "--no-telemetry"),
        (LLAMA, "-ngl", 9, "--n-gpu-layers 9"),
        (LLAMA, "ngl", 9, "--n-gpu-layers 9"),
        (LLAMA, "-sps", 0.5, "-sps 0.5"),
        (LLAMA, "mmap", False, "--no-mmap"),
        (LLAMA, "fa", False, "--flash-attn false"),
    ],
)
def test_a_tuned_flag_is_spelt_as_its_engine_takes_it(tmp_path, engine, flag, value, words):
    default, *others = commands(plan_of(tmp_path, engine | {"tune": {f"flag:{flag}": [value]}}, **ONLY_TUNED))
    assert (others or [default])[-1] == f"{default} {words}".strip()


def test_a_tuned_flag_replaces_every_spelling_of_it_in_the_command(tmp_path):
    section = {"command": ["--no-enforce-eager", "-cc.mode=3"]}
    section["tune"] = {"flag:enforce-eager": [False, True], "flag:compilation-config.mode": [3, 0]}
    found = set(commands(plan_of(tmp_path, VLLM | section, **ONLY_TUNED)))
    assert len(found) == 4 and all(one.count("enforce-eager") == one.count(".mode") == 1 for one in found)


def test_llama_cpp_gets_one_type_for_keys_and_values_and_a_hubs_name_as_such(tmp_path):
    found = commands(plan_of(tmp_path, LLAMA | {"model_path": "some/model-GGUF:Q4_K_M"}))
    assert all(one.startswith("llama-server -hf {model_path}") for one in found)
    quantized = [one for one in found if "q8_0" in one]
    assert quantized and all("--flash-attn on --cache-type-k q8_0 --cache-type-v q8_0" in one for one in quantized)
    for own in (["-fa", "off"], ["-ctk", "f16"]):
        assert not [one for one in commands(plan_of(tmp_path, LLAMA | {"command": own})) if "q8_0" in one]
    (tmp_path / "a").mkdir(), (tmp_path / "a/b").touch()
    assert commands(plan_of(tmp_path, LLAMA))[0].startswith("llama-server --model {model_path}")


def test_a_real_llama_cpp_takes_each_flag_that_we_spell(tmp_path):
    switches = ["cb", "kvo", "kvu", "op-offload", "mmap", "repack", "cache-prompt", "context-shift", "warmup", "fa"]
    changes = {f"flag:{name}": False for name in switches} | {"flag:-ngl": 0, "flag:-sps": 0.5, "flag:tb": 1}
    words = commands(plan_of(tmp_path, LLAMA | {"tune": {"all": {"off": changes}}}, **ONLY_TUNED))[-1].split()
    ours = words[words.index("{port}") + 1 :]
    done = subprocess.run([llama_cpp.server(), *ours, "--version"], capture_output=True, text=True)
    assert len(ours) > len(changes) and done.returncode == 0, done.stderr


def test_sequences_are_searched_past_vllms_largest_default_but_not_past_the_batched_tokens(tmp_path):
    def most(*command):
        settings = plan_of(tmp_path, VLLM | {"command": command}).space.members[0].settings
        return next(one.labels[-1] for one in settings if one.path == "flag:max-num-seqs")

    assert (most("--seed=1"), most("--max-num-batched-tokens=512")) == ("2048", "512")


def test_prefill_context_parallelism_takes_gpus_and_that_of_decoding_does_not(tmp_path):
    assert gpu_counts(plan_of(tmp_path, VLLM | {"command": ["-tp", "2", "-pcp", "2", "-dcp", "2"]})) == {4}


def test_the_field_case_gets_four_gpus_and_keeps_its_settings(tmp_path, shared, tritune):
    shutil.copytree(shared / "field/engine-config-file", tmp_path, dirs_exist_ok=True)
    output = tritune("profile", "-f", "config.yaml", "--dry-run")
    assert "gpu-memory-utilization" in output
    assert not [name for name in ("tensor-parallel", "max-num-seqs", "kv-cache-dtype") if name in output]


@pytest.mark.parametrize("spelling", [["--config", "serve"], ["--config=serve"]])
@pytest.mark.parametrize("write", [json.dumps, lambda flags: "".join(f"{k}: {v}\r\n" for k, v in flags.items())])
@pytest.mark.parametrize(("engine", "own"), [(VLLM, "max_num_seqs"), (SGLANG, "max-running-requests")])
def test_what_a_config_file_sets_is_the_users(tmp_path, spelling, write, engine, own):
    flags = {"tensor-parallel-size": 2, "dp": 2, own: 8, "kv-cache-dtype": "fp8", "enable-dp-attention": False}
    (tmp_path / "serve").write_text(write(flags))
    plan = plan_of(tmp_path, engine | {"command": spelling})
    assert gpu_counts(plan) == {4} and len(searched(plan)) == 2
    assert all(f"--config {tmp_path}/serve " in one for one in commands(plan))
    assert gpu_counts(plan_of(tmp_path, engine | {"command": [*spelling, "--tp", "4"]})) == {8}


def test_each_tuned_config_file_gets_its_own_gpus(tmp_path):
    (tmp_path / "a.yaml").write_text("tensor-parallel-size: 2")
    (tmp_path / "b.yaml").write_text("tensor-parallel-size: 4\nmax-num-seqs: 8")
    plan = plan_of(tmp_path, VLLM | {"tune": {"flag:config": ["a.yaml", "b.yaml"]}})
    assert gpu_counts(plan) == {1, 2, 4} and not searched(plan) & {"max-num-seqs", "tensor-parallel-size"}


def test_a_config_file_that_only_the_agents_have_is_never_overridden(tmp_path, capsys):
    plan = plan_of(tmp_path, VLLM | {"command": ["--config", "/theirs/serve.yaml"]}, agent=["127.0.0.1:1"])
    assert not searched(plan) and plan.space.members[0].gpus_needed is None
    assert "Only the agents have /theirs/serve.yaml" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "section", "words"),
    [
        (None, VLLM, "no file on this host"),
        ("a: [", VLLM, "serve.yaml, line"),
        ("- a", VLLM, "name: value"),
        ("disable-radix-cache: true", SGLANG | {"tune": {"flag:disable-radix-cache": [False]}}, "no flag undoes"),
        ("compilation-config: {mode: 3}", VLLM | {"tune": {"flag:-cc.backend": ["eager"]}}, "would drop"),
    ],
)
def test_a_config_file_that_cannot_be_followed_is_refused(tmp_path, text, section, words):
    if text:
        (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        plan_of(tmp_path, section | {"command": ["--config", "serve.yaml"]})


@pytest.mark.parametrize(
    ("engine", "command", "theirs"),
    [
        (VLLM, "--max-num-seq 8", {"max-num-seqs"}),
        (VLLM, "--max_num_b=4096 --gpu-mem 0.5", {"max-num-batched-tokens", "gpu-memory-utilization"}),
        (VLLM, "--tensor 2", {"tensor-parallel-size"}),
        (VLLM, "-t 2", {"tensor-parallel-size"}),
        (SGLANG, "--mem-fraction 0.5", {"mem-fraction-static"}),
        (SGLANG, "srun --mem 9G python3 -m sglang.launch_server", set()),
        (LLAMA, "--par 2", set()),
    ],
)
def test_an_abbreviated_flag_is_the_users_where_the_engine_takes_it(tmp_path, engine, command, theirs):
    usual = searched(plan_of(tmp_path, engine))
    assert usual - searched(plan_of(tmp_path, engine | {"command": command.split()})) == theirs


@pytest.mark.parametrize("own", [[], ["--max-num-seqs", "2048"]])
def test_vllm_allows_no_more_sequences_than_batched_tokens(tmp_path, own):
    plan = plan_of(tmp_path, VLLM | {"command": own})
    (member,) = plan.space.members
    for variant in member.all_variants():
        words = " ".join(plan.server(Variant((variant,))).command)
        assert member.allows(variant) != ("-seqs 2048" in words and "-tokens 1024" in words)
    assert not all(map(member.allows, member.all_variants()))


def test_what_the_options_file_of_trtllm_sets_is_the_users(tmp_path):
    def budgets(plan):
        return next(one.labels for one in plan.space.members[0].settings if one.path == "flag:max-num-tokens")

    assert budgets(plan_of(tmp_path, TRTLLM)) == ["8192", "16384"]
    options = {"tensor_parallel_size": 2, "context_parallel_size": 2, "enable_chunked_prefill": True}
    (tmp_path / "llm.yaml").write_text(json.dumps(options | {"kv_cache_config": {"dtype": "fp8"}}))
    section = TRTLLM | {"command": ["--extra_llm_api_options", "llm.yaml"]}
    plan = plan_of(tmp_path, section)
    assert searched(plan) == {"max-batch-size", "max-num-tokens"} and gpu_counts(plan) == {4}
    assert budgets(plan)[0] == "1024"
    with pytest.raises(InputError, match="may overrule --tp_size"):
        plan_of(tmp_path, section | {"tune": {"flag:tp_size": [1, 4]}})


def test_a_variable_that_the_user_gives_ollama_is_not_searched(tmp_path):
    assert searched(plan_of(tmp_path, OLLAMA)) == {"env:OLLAMA_NUM_PARALLEL", "attention"}
    own = {"triton_server_environment": {"OLLAMA_KV_CACHE_TYPE": "q4_0", "OLLAMA_FLASH_ATTENTION": 1}}
    assert searched(plan_of(tmp_path, OLLAMA | own)) == {"env:OLLAMA_NUM_PARALLEL"}


@pytest.mark.parametrize(
    "given",
    [
        {"triton_server_environment": {"OLLAMA_KV_CACHE_TYPE": "q4_0"}},
        {"tune": {"env:OLLAMA_KV_CACHE_TYPE": ["f16", "q4_0"]}},
    ],
)
def test_a_cache_type_that_ollama_would_ignore_is_refused(tmp_path, given):
    with pytest.raises(InputError, match="ignores OLLAMA_KV_CACHE_TYPE=q4_0 without flash attention"):
        plan_of(tmp_path, OLLAMA | given)


@pytest.mark.parametrize(("engine", "command"), [("vllm", "vllm serve a/b"), ("trtllm", "trtllm-serve a/b")])
def test_a_model_that_the_command_names_too_is_given_once(tmp_path, engine, command):
    plan = plan_of(tmp_path, {"engine": engine, "model_path": "a/b", "command": command})
    assert commands(plan)[0].count("a/b") + commands(plan)[0].count("{model_path}") == 1


def test_ollama_finds_a_model_that_only_its_service_has(tmp_path, monkeypatch):
    monkeypatch.setattr(ollama, "_SERVICES_STORE", str(tmp_path / "service"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    for store, is_named in (("service", True), (".ollama/models", False)):
        (folder := tmp_path / store / "manifests/registry.ollama.ai/a/b").mkdir(parents=True)
        (folder / "latest").touch()
        assert (f"OLLAMA_MODELS={tmp_path}/service" in commands(plan_of(tmp_path, OLLAMA))[0]) == is_named


def test_of_ollamas_store_only_the_models_own_manifest_decides_a_measurement(tmp_path):
    def context():
        subject = plan_of(tmp_path, OLLAMA | {"triton_server_environment": {"OLLAMA_MODELS": "store"}}).subject
        subject.hash_files()
        return subject.context()

    (folder := tmp_path / "store/manifests/registry.ollama.ai/a/b").mkdir(parents=True)
    (folder / "latest").write_text("one")
    first = context()
    (folder / "other").write_text("another model")
    assert context() == first
    (folder / "latest").write_text("pulled again")
    assert context() != first


@pytest.mark.parametrize(
    ("section", "words"),
    [
        (OLLAMA | {"command": ["--verbose"]}, "takes no flags"),
        (OLLAMA | {"tune": {"flag:parallel": [1, 2]}}, "has no flags"),
        (OLLAMA | {"tune": {"env:OLLAMA_HOST": ["a", "b"]}}, "an agent sets its address"),
        (OLLAMA | {"triton_server_environment": {"OLLAMA_HOST": "a"}}, "Take OLLAMA_HOST out"),
        (OLLAMA | {"model_path": "."}, "one whole GGUF file"),
        (TRTLLM | {"command": ["--set", "max_batch_size=8"]}, "would overrule"),
    ],
)
def test_what_an_engine_would_pass_over_is_refused(tmp_path, section, words):
    with pytest.raises(InputError, match=words):
        plan_of(tmp_path, section)
