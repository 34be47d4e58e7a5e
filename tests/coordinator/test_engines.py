"""Engines' options, commands and search."""

import json

import numpy as np
import pytest

from bench_engine_search import sweep
from engine_surface import Padded, Paged, Slotted
from tritune.common.errors import InputError
from tritune.common.outcome import SHORT_CONTEXT
from tritune.common.points import SEARCH, Point, Proposal
from tritune.coordinator.config.load import load
from tritune.coordinator.plan import inputs
from tritune.coordinator.plan.subjects import plan_for, subjects
from tritune.coordinator.search.engine_model import running, start_bounds


def plan_of(folder, section, **options):
    (path := folder / "config.yaml").write_text(json.dumps({"profile_models": {"m": section}} | options))
    return plan_for(subjects(load("profile", {"config_file": str(path)}, print), print)[0], None, print)


def commands(plan):
    return [" ".join(plan.server(variant).command) for variant in plan.space.variants()]


def test_a_flag_in_the_command_is_not_searched_and_tune_adds_to_the_rest(tmp_path):
    section = {"engine": "vllm", "model_path": "a/b", "command": ["-tp", "2", "--max_num_seqs=8"]}
    plan = plan_of(tmp_path, section | {"tune": {"flag:enable-prefix-caching": [True, False]}})
    paths = {one.path.removeprefix("flag:") for one in plan.space.members[0].settings}
    assert paths == {"max-num-batched-tokens", "gpu-memory-utilization", "kv-cache-dtype", "enable-prefix-caching"}
    assert all(one.startswith("vllm serve {model_path} -tp 2 --max_num_seqs=8") for one in commands(plan))
    assert any(one.endswith("--no-enable-prefix-caching") for one in commands(plan))
    assert {plan.space.gpus_to_give(variant, 8) for variant in plan.space.variants()} == {2}


def test_the_slots_of_llama_cpp_share_the_defaults_context(tmp_path):
    plan = plan_of(tmp_path, {"engine": "llamacpp", "command": ["-hf", "a/b"]})
    default, *others = commands(plan)
    assert "--kv-unified" not in default and all("--kv-unified" in one and "--ctx-size" not in one for one in others)


def test_a_host_without_gpus_searches_nothing_of_theirs(tmp_path):
    plan = plan_of(tmp_path, {"engine": "vllm", "model_path": "a/b"})
    for gpus, objective in ((0, "output_token_throughput"), (2, "output_token_throughput_per_gpu")):
        strategy = plan.proposer_on(gpus).problem
        searched = {setting.path for setting in strategy.space.members[0].settings}
        assert ("flag:gpu-memory-utilization" in searched) == bool(gpus) and "flag:max-num-seqs" in searched
        assert [tag for _, tag, _ in strategy.goal.terms()] == [objective]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"engine": "vlm"}, "vllm"),
        ({"engine": "vllm"}, "names no model"),
        ({"engine": "openai"}, "has no address"),
        ({"url": "http://localhost:1"}, "engine: openai"),
        ({"engine": "command", "command": ["server"]}, "no command with {port}"),
        ({"engine": "command", "command": ["server", "{port}"], "tune": {"slots": [1, 2]}}, "flag:slots"),
        ({"engine": "vllm", "model_path": "a/b", "command": ["--api-key", "hunter2"]}, "environment"),
        ({"engine": "openai", "url": "http://me:hunter2@localhost:1"}, "environment"),
    ],
)
def test_a_mistake_is_named_with_its_mend(tmp_path, section, words):
    with pytest.raises(InputError) as raised:
        plan_of(tmp_path, section)
    assert words in str(raised.value) and "hunter2" not in str(raised.value)


@pytest.mark.parametrize("kind", [Paged, Slotted, Padded])
def test_few_starts_come_near_the_best_of_hundreds(kind):
    surface = kind(0)
    share, starts, _ = sweep(surface, surface.goals()[0])
    assert len(surface.variants) >= 500 and surface.failing > 0.05
    assert share > 0.85 and starts <= 15  # One table's luck varies. bench_engine_search.py has the mean.


def test_the_running_requests_follow_from_the_tokens_and_not_from_the_clients():
    surface = Slotted(0)
    default, entry = surface.space.default, surface.space.entries[0]
    points = [Point(default, (entry.demand(1, 1).at(clients),)) for clients in (1, 3, 32)]
    readings = [(point, surface.read(Proposal(point, SEARCH), noise=0)) for point in points]
    found = [running.seen(*pair, running.quickest_prefill_ms(readings)) for pair in readings]
    assert [one.is_full for one in found] == [False, False, True]
    assert [one.running for one in found] == pytest.approx([1, 3, 4], rel=0.03)


def test_a_context_that_was_too_small_for_its_slots_rules_out_smaller_shares(tmp_path):
    tune = {"flag:slots": [1, 4, 16], "flag:context": [1024, 4096, 16384]}
    plan = plan_of(tmp_path, {"engine": "command", "command": ["server", "{port}"], "tune": tune})
    settings, working, failed = plan.space.members[0].overlays, np.array([[0, 0], [1, 1]]), np.array([[2, 1]])
    worse, better = start_bounds.chance_within(SHORT_CONTEXT, settings, 0, working, failed, np.array([[2, 0], [1, 2]]))
    assert worse < 0.1 and better > 0.9


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "Café", "max_tokens": 20}\r\n\r\n{"messages": [{"role": "user", "content": "Hi"}]}',
        '\ufeff[\n{"Prompt": "Café", "max_tokens": "20"},\n"Hi"\n]',
    ],
)
def test_prompts_are_read_as_lines_or_as_a_list(tmp_path, text):
    (path := tmp_path / "prompts.jsonl").write_text(text, encoding="utf-8")
    rows = inputs.read_prompts(path).file.rows
    assert [(row.messages[0]["content"], row.output_length) for row in rows] == [("Café", 20), ("Hi", 0)]


@pytest.mark.parametrize(
    ("engine", "command", "start"),
    [
        ("vllm", ["/opt/bin/vllm", "--dtype", "half"], "/opt/bin/vllm serve {model_path} --dtype half"),
        ("vllm", ["/opt/bin/vllm", "serve", "--dtype", "half"], "/opt/bin/vllm serve {model_path} --dtype half"),
        ("vllm", ["numactl", "--localalloc", "vllm", "serve"], "numactl --localalloc vllm serve {model_path}"),
        ("sglang", ["/opt/bin/python", "--dtype", "half"], "/opt/bin/python -m sglang.launch_server --dtype half"),
    ],
)
def test_a_command_may_begin_with_the_programs_path(tmp_path, engine, command, start):
    assert commands(plan_of(tmp_path, {"engine": engine, "model_path": "a/b", "command": command}))[0].startswith(start)
