"""An edit of any file that a sweep names outdates its measurements. What the server writes does not."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import sleeper
from tritune.coordinator.config.load import load
from tritune.coordinator.plan import server_writes
from tritune.coordinator.plan.subjects import plan_for, subjects


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("checkpoints").mkdir()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def hashed(section, **options):
    options |= {"run_config_search_disable": True} | ({} if "engine" in section else {"model_repository": "models"})
    write("c.yaml", json.dumps({"profile_models": {"m": section}} | options).replace("HERE", str(Path.cwd())))
    subject = subjects(load("profile", {"config_file": "c.yaml"}, print), print)[0]
    subject.hash_files()
    return subject


def keys(section, **options):
    """Returns what each config's measurements are stored under."""
    subject = hashed(section, **options)
    return {(subject.context(), one.models[0].key) for one in plan_for(subject, None, print).space.variants()}


def own(*words, **section):
    return {"engine": "command", "command": ["server", "{port}", *words]} | section


@pytest.mark.parametrize(
    "section",
    [
        own("--config=HERE/in/x"),
        own("--config", "in/x"),
        own("--model", "HERE/in"),
        own("--model", "in"),
        own("--model", "."),
        own("--disable-log", "in/x"),
        own("--log-file", "server.log", "in/x"),
        own("--lora-modules", "a=./in,b=other"),
        own("--speculative-config", '{"model": "HERE/in"}'),
        own("--settings", "outer.json"),
        own("-min/x"),
        own("--prompt-cache", "in/x"),
        own("--kv-cache-path=in/x"),
        own("--trace-file", "in/x"),
        own(triton_server_environment={"WEIGHTS": "in/x"}),
        {"triton_server_flags": {"backend-config": "python,table=HERE/in/x"}},
        {"model_config_parameters": {"parameters": {"table": {"string_value": "HERE/in/x"}}}},
    ],
    ids=json.dumps,
)
def test_an_edit_of_what_the_default_names_outdates_everything(section):
    sleeper(Path("models")), write("in/x", "1"), write("outer.json", '{"model": "in"}')
    before = keys(section)
    write("in/x", "1"), write("checkpoints/any", "1")
    assert keys(section) == before
    write("in/x", "2")
    assert not keys(section) & before


@pytest.mark.parametrize(
    "section",
    [
        own(tune={"flag:draft": ["a/x", "b/x"]}),
        own(tune={"env:DRAFT": ["HERE/a", "HERE/b"]}),
        own(tune={"draft": {"small": {"flag:draft": {"model": "a"}}, "large": {"env:DRAFT": "b"}}}),
        {"tune": {"parameters.table": ["HERE/a/x", "HERE/b/x"]}},
        {"tune": {"parameters.table": ["../../a/x", "../../b/x"]}},
        {"tune": {"flag:backend-config": ["python,table=a/x", "python,table=b/x"]}},
        {"tune": {"size": {"one": {"max_batch_size": 2, "env:TABLE": "a/x"}, "other": {"env:TABLE": "b/x"}}}},
    ],
    ids=json.dumps,
)
def test_an_edit_of_what_a_tuned_value_names_outdates_only_that_value(section):
    sleeper(Path("models")), write("a/x", "1"), write("b/x", "1")
    before = keys(section)
    write("a/x", "2")
    assert len(before) == 3 and len(keys(section) & before) == 2


@pytest.mark.parametrize(
    ("word", "edited"),
    [
        ('{"name": "c", "path": "lora c"}', "lora c/x"),
        ("exec server --lora 'lora c' --slots 2", "lora c/x"),
        ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf"),
        ("sub/serve.yaml", "sub/x"),
    ],
)
def test_an_edit_of_what_a_word_leads_to_outdates_everything(word, edited):
    write("m-00001-of-00002.gguf", "1"), write("sub/serve.yaml", "table: x"), write(edited, "1")
    before = keys(own("--any", word))
    write(edited, "2")
    assert not keys(own("--any", word)) & before


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_named_like_an_output_is_the_servers_once_it_has_changed_during_a_sweep(exists):
    section = own("--trace-file", "./trace")
    if exists:
        write("trace", "old")
    before = keys(section)
    with server_writes.watching([hashed(section).server_writes]):
        write("trace", "the server's")
    write("trace", "later")
    assert keys(section) == before


def test_a_path_within_a_container_is_followed_through_its_mount():
    sleeper(Path("models")), write("in/x", "1")
    section = {"triton_server_environment": {"WEIGHTS": "/inner/x"}}
    options = {"triton_launch_mode": "docker", "triton_docker_mounts": ["HERE/in:/inner:ro"]}
    before = keys(section, **options)
    write("in/x", "2")
    assert not keys(section, **options) & before


def test_the_model_that_an_engine_under_triton_names_is_watched():
    sleeper(Path("models")), write("weights/x", "1")
    write("models/m/1/model.json", json.dumps({"model": str(Path("weights").resolve())}))
    before = keys({})
    write("weights/x", "2")
    assert not keys({}) & before


@pytest.mark.parametrize(
    "section",
    [
        own("--log-file", "./own/x"),
        own("--download-dir=own"),
        own("--compilation-config", '{"cache_dir": "own"}'),
        own(triton_server_environment={"HF_HOME": "own", "VLLM_CACHE_ROOT": "own"}),
        own(tune={"flag:slot-save-path": ["own"]}),
        {"triton_server_flags": {"log-file": "own/x"}},
    ],
    ids=json.dumps,
)
def test_what_is_named_as_a_log_or_a_cache_outdates_nothing(section):
    sleeper(Path("models"))
    before = keys(section)
    for text in "12":
        write("own/x", text)
        assert keys(section) == before


@pytest.mark.parametrize("model", [own("--model", "in"), own("{model_path}", model_path="in")])
def test_what_appears_during_a_sweep_is_the_servers_until_the_user_edits_it(model):
    section = model | {"command": [*model["command"], "--journal", "./sent.jsonl"]}
    write("in/weights", "1")
    before = keys(section)
    for text in ("1", "12"):
        with server_writes.watching([hashed(section).server_writes]):
            write("sent.jsonl", text), write("in/compiled", text)
        assert keys(section) == before
    write("in/compiled", "mine")
    assert keys(section) != before


def test_of_the_files_that_change_during_a_sweep_only_those_that_the_server_holds_are_its_own():
    section = own("--journal", "journal", "--script", "script")
    write("journal", "old"), write("script", "old")
    before, writes = keys(section), hashed(section).server_writes
    code = "file = open('journal', 'a'); print(1, file=file, flush=True); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        writes.look()
        server.communicate(b"\n")
    write("journal", "later")
    assert keys(section) == before
    with server_writes.watching([hashed(section).server_writes]):
        write("script", "old and new")
    assert keys(section) != before
