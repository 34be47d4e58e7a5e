"""Engines and weights as named alternatives, the settings that real prompts add, and `init` on a language model."""

import json

import gguf
import numpy as np
import pytest
import yaml

from tests.support import engines
from tests.support.plans import plan_of
from tritune.common.errors import InputError
from tritune.coordinator.engines.servers import discovery, weights
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.engine_model.next_start import NextStart
from tritune.coordinator.search.engine_model.starts import Start


def write_gguf(path, kind="Q8_0", context=8192, file_type=None):
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    if file_type:
        writer.add_file_type(file_type)
    writer.add_block_count(32)
    writer.add_context_length(context)
    writer.add_embedding_length(4096)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_token_list(["a", "b"])
    writer.add_tensor("blk.0.ffn_up.weight", gguf.quants.quantize(np.ones((2, 32), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def write_folder(folder, gigabytes, **config):
    folder.mkdir()
    usual = {"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "max_position_embeddings": 131072}
    usual |= {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(usual | config))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(int(gigabytes * 1e9))
    return folder


def commands(plan):
    return [" ".join(plan.server(variant).command) for variant in plan.space.variants()]


def test_each_build_gets_only_its_own_engines_settings(user):
    q8 = {"engine": "llamacpp", "model_path": write_gguf(user.folder / "small.gguf"), "flag:threads": 3}
    builds = {"vllm": {"engine": "vllm", "model_path": "org/model-AWQ"}, "q8": q8}
    plan = plan_of(user.models, {"tune": {"build": builds, "flag:max-num-seqs": [8, 16]}})
    every = commands(plan)
    assert len(set(every)) == len(every) == plan.space.count_variants() and every[0].startswith("vllm serve")
    for command in every[1:]:
        is_vllm = command.startswith("vllm")
        assert ("--max-num-seqs" in command) == is_vllm and ("--threads 3" in command) == (
            "--parallel" in command
        ) != is_vllm
    assert [one.precision for one in plan.subject.builds.values()] == ["AWQ", "Q8_0"]
    assert [one.engine for one in plan.subject.other_servers()] == ["llamacpp"]


def test_the_models_own_section_is_the_default_and_an_edited_file_is_measured_again(user):
    first, second = write_gguf(user.folder / "a.gguf", "F16"), write_gguf(user.folder / "b.gguf")
    builds = {"q8": {"model_path": second}, "f16": {"model_path": first}}
    section = {"engine": "llamacpp", "model_path": first, "tune": {"weights": builds}}

    def keys():
        plan = plan_of(user.models, section, run_config_search_disable=True)
        variants = list(plan.space.variants())
        assert [plan.server(one).model_path for one in variants] == [first, second]
        return plan.subject.context(), variants[1], plan.describe(variants[1]).output_key

    before = keys()
    write_gguf(user.folder / "b.gguf", "Q4_0")
    assert [one == other for one, other in zip(before, keys(), strict=True)] == [True, False, False]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"tune": {"build": {"a": {"model_path": "a/b"}}}}, "needs an engine that agents start"),
        ({"tune": {"build": {"a": {"engine": "vllm"}}}}, "names no model"),
        ({"engine": "vllm", "model_path": "a/b", "tune": {"engine": ["vllm", "sglang"]}}, "named alternatives"),
        ({"engine": "vllm", "model_path": "a/b", "tune": {"b": {"x": {"model_path": "no.gguf"}}}}, "does not exist"),
        ({"engine": "vllm", "model_path": "a/b", "constraints": {"quality": {"min": 1}}}, "quality_command"),
        ({"engine": "vllm", "model_path": "a/b", "constraints": {"output_cosine": {"min": 1}}}, "output_agreement"),
        ({"engine": "vllm", "model_path": "a/b", "quality_command": ["eval"]}, "where the server is"),
        ({"endpoint": "embeddings"}, "needs a server with OpenAI's API"),
    ],
)
def test_what_cannot_work_is_refused(user, section, words):
    with pytest.raises(InputError, match=words):
        plan_of(user.models, section)


@pytest.mark.parametrize(
    ("engine", "cache", "draft"),
    [
        ("vllm", "--no-enable-prefix-caching", "--speculative-config.model org/tiny"),
        ("sglang", "--disable-radix-cache", "--speculative-draft-model-path org/tiny"),
        ("llamacpp", "--no-cache-prompt", "--hf-repo-draft org/tiny"),
    ],
)
def test_caching_and_speculation_are_searched_only_on_real_prompts(user, engine, cache, draft):
    (user.folder / "p.txt").write_text("Hello\nGoodbye\n")
    section = {"engine": engine, "model_path": "org/model", "draft_model": "org/tiny"}

    def searched(**more):
        plan = plan_of(user.models, section | more)
        member, default = plan.space.members[0], plan.space.default
        pairs = ((one.path, label) for one in member.overlays for label in one.labels)
        variants = (default.with_model(0, member.with_labels(default.models[0], dict([pair]))) for pair in pairs)
        text = " ".join(word for variant in variants for word in plan.server(variant).command)
        return cache in text, "ngram" in text.lower(), draft in text

    assert searched() == (False, False, False)
    assert searched(prompts_file=str(user.folder / "p.txt")) == (True, True, True)
    assert searched(prompts_file=str(user.folder / "p.txt"), command=["--spec-type=x"]) == (True, False, False)


@pytest.mark.parametrize("name", ["Q4_K_M", "Q8_0", "IQ4_XS", "BF16", "TQ2_0"])
def test_a_file_of_mixed_tensors_has_the_precision_that_it_was_made_as(tmp_path, name):
    write_gguf(tmp_path / "m.gguf", "Q5_0", file_type=gguf.LlamaFileType[f"MOSTLY_{name}"])
    assert weights.read(tmp_path / "m.gguf").precision == name


def test_a_config_may_have_a_number_for_each_layer_and_weights_in_a_container():
    groups = {"group_0": {"weights": {"num_bits": 8, "type": "float"}}}
    config = {"num_attention_heads": 4, "num_key_value_heads": [1, 2], "head_dim": 8, "n_layer": 2, "n_positions": "64"}
    found = weights.of_config(config | {"quantization_config": {"config_groups": groups}}, {})
    assert (found.precision, found.context, found.cache_bytes_per_token) == ("FP8", 64, 128)


def test_a_gguf_file_tells_its_precision_and_what_a_token_takes(tmp_path):
    write_gguf(tmp_path / "m.gguf", "Q4_0")
    found = weights.read(tmp_path / "m.gguf")
    assert (found.precision, found.context, found.cache_bytes_per_token) == ("Q4_0", 8192, 131072)
    (tmp_path / "m-Q5_K_M.gguf").write_bytes((tmp_path / "m.gguf").read_bytes()[:200])
    assert weights.precision_of(tmp_path / "m-Q5_K_M.gguf", "m-Q5_K_M.gguf", {}) == "Q5_K_M"


@pytest.fixture
def init(user, tritune, monkeypatch):
    """Runs `init` on a host with those GPUs, and with stand-ins for vLLM, SGLang and TensorRT-LLM."""

    def run(model, gpus=1, gigabytes=24, status=0):
        for name, value in engines.environment(user.folder).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(discovery, "memory", lambda: discovery.Memory(gpus, int(gigabytes * 1e9)))
        said = tritune("init", model, status=status)
        if status:
            return said
        (section,) = yaml.safe_load((user.folder / "tritune.yaml").read_text())["profile_models"].values()
        return section, said + tritune("profile", "-f", "tritune.yaml", "--dry-run")

    return run


def test_init_compares_the_installed_engines_within_the_memory(user, init):
    section, said = init(write_folder(user.folder / "llama", 16))
    assert list(section["tune"]["build"]) == ["vllm", "sglang", "trtllm"]
    assert section["tune"]["build"]["vllm"]["command"] == ["--max-model-len", "33792"]
    assert section["tune"]["flag:max-num-seqs"][-1] == 256
    assert "flag:max-running-requests" in said


def test_init_begins_with_as_many_gpus_as_the_weights_need(user, init):
    section, _ = init(write_folder(user.folder / "llama", 40, max_position_embeddings=4096), gpus=4)
    assert section["tune"]["flag:tensor-parallel-size"] == [2, 4, 8]
    assert section["tune"]["build"]["vllm"]["command"] == ["--tensor-parallel-size", "2"]


def test_init_refuses_weights_that_cannot_fit(user, init):
    assert "do not fit" in init(write_folder(user.folder / "llama", 40), status=2)
    assert not (user.folder / "tritune.yaml").exists()


def test_init_knows_a_model_that_embeds(user, init):
    section, _ = init(write_folder(user.folder / "small", 0.1, architectures=["BertModel"]))
    assert section["endpoint"] == "embeddings" and "trtllm" not in section["tune"]["build"]


def test_init_on_a_gguf_file_says_if_no_engine_is_installed(user, init, monkeypatch):
    monkeypatch.setattr(discovery, "installed", lambda _: [])
    section, said = init(write_gguf(user.folder / "my model.gguf"))
    assert section["engine"] == "llamacpp" and "None of llama-server, ollama is installed" in said


def test_init_on_a_hubs_name_works_without_the_hub(user, init, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.model_info", unreachable)
    section, said = init("org/model")
    assert section["model_path"] == "org/model" and "no network" in said


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize(("hits", "values"), [(0.9, 1), (0.05, 2)])
def test_no_start_goes_into_switching_off_a_prefix_cache_that_hits(user, engine, hits, values):
    (user.folder / "p.txt").write_text("Hello\nGoodbye\n")
    plan = plan_of(
        user.models, {"engine": engine, "model_path": "org/model", "prompts_file": str(user.folder / "p.txt")}
    )
    problem = plan.proposer_on(0).problem
    space, starts = problem.space, {}
    (switch,) = (one.path for one in space.members[0].overlays if one.is_prefix_cache)
    variant, seen = space.default, set()
    for _ in range(6):
        (point,) = space.points(variant, [[8]])
        figures = {"perf_throughput": 8.0, "output_token_throughput": 80.0, "perf_latency_avg": 1000.0}
        starts[variant] = Start(variant, [point], {point: Reading((figures | {"prefix_cache_hit_rate": hits},))})
        seen.add(space.members[0].labels(variant.models[0])[switch])
        variant = NextStart(problem, problem.goal).choose(starts, [])
    assert min(2, len(seen)) == values
