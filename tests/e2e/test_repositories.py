"""What plain Triton serves, tritune tunes: a model's surroundings, its completed config, and its inputs."""

import json
import os
import re
import shutil

import pytest

from tests.support.models import sleeper, write_model
from tests.support.triton import own_triton
from tests.support.user import ONE_POINT
from tritune.common import model_config
from tritune.common.about import cache_dir

QUICK = ONE_POINT | {"slow_host_tolerance": 0}
FOUR = 'input { name: "IN" data_type: TYPE_FP32 dims: 4 }'
OUT = 'output { name: "OUT" data_type: TYPE_FP32 dims: -1 }'
ANSWER = 'pb.InferenceResponse([pb.Tensor("OUT", np.ones(1, np.float32))])'


def python_model(repository, config, top="", body="", answer=ANSWER, name="m"):
    write_model(repository, name, None, f'backend: "python" {config} {OUT}', {})
    source = f"""import os, sys, time
import numpy as np
import triton_python_backend_utils as pb
HERE = os.path.dirname(os.path.abspath(__file__))
{top}
class TritonPythonModel:
    {body}
    def answer(self, request):
        time.sleep(0.002)
        tensors = {{one.name(): one.as_numpy() for one in request.inputs()}}
        return {answer}
    def execute(self, requests):
        return list(map(self.answer, requests))
"""
    (repository / name / "1/model.py").write_text(source)


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def kinds(user):
    return {one["kind"] for one in user.summary()["models"]["m"]["warnings"]}


@pytest.mark.long
def test_what_lies_beside_a_model_travels_is_watched_and_is_exported(user):
    top = """sys.path.insert(0, os.path.join(HERE, "..", ".."))
import steps
assert os.environ["ACTIVATED"] and steps.LABELS == "cat" and not os.path.exists(HERE + "/../../secret" + ".txt")
open(HERE + "/a", "w").write("changed")
assert open(HERE + "/b").read() == "same"
open(HERE + "/a", "w").write("same")"""
    environment = (
        'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/../../env" } }'
    )
    python_model(user.models, f"{FOUR} {environment}", top)
    put(user.models / "m/1/a", "same"), put(user.models / "m/1/b", "same"), put(user.models / "secret.txt")
    put(user.models / "steps.py", "import os\nLABELS = open(os.path.dirname(__file__) + '/labels.txt').read()")
    put(user.models / "labels.txt", "cat"), put(user.folder / "env/bin/activate", "export ACTIVATED=1")
    (user.folder / "env/bin/gone").symlink_to("nowhere")
    options = QUICK | {"agent": user.agent().address, "export_path": "out"}
    user.profile(**options)
    with own_triton(user.folder / "out/best_model_repository", environment=user.environment) as server:
        assert server.ask("models/m/ready") is not None

    put(user.models / "notes.md", "The model does not read this.")
    assert "0 measured, 1 from the checkpoint" in user.profile(**options)
    put(user.models / "labels.txt", "dog")
    assert "AssertionError" in user.profile(**options, status=1)


@pytest.mark.long
def test_on_this_host_a_model_has_the_working_folder_pythonpath_and_all_around_it_whatever_the_paths(user):
    cache, repository = user.folder / "cache é", user.folder / "modèles"
    cache.mkdir()
    (cache / "runtime").symlink_to((cache_dir() / "runtime").resolve())
    user.environment["TRITUNE_CACHE_DIR"] = str(cache)
    top = """import steps
assert open("here.txt").read() and os.listdir(HERE + "/../../../assets") == ["weights"]"""
    python_model(repository, FOUR, top)
    (
        put(user.folder / "here.txt", "yes"),
        put(user.folder / "assets/weights"),
        put(user.folder / "bibliothèque/steps.py"),
    )
    inside = {"export_path": "modèles", "checkpoint_directory": "modèles/checkpoints"}
    options = (
        QUICK | inside | {"model_repository": "modèles", "triton_server_environment": {"PYTHONPATH": "bibliothèque"}}
    )
    assert "Results go into the model repository" in user.profile(**options)
    assert "0 measured, 1 from the checkpoint" in user.profile(**options)
    put(user.folder / "bibliothèque/steps.py", "FASTER = True")
    assert "the checkpoint has 0 of them" in user.profile("--dry-run", **options)


def test_a_model_that_another_calls_is_found_without_being_named(user):
    sleeper(sleeper(sleeper(user.models, "unused"), "helper", own_ms=5), calls="helper")
    assert "'m' seems to call helper, so" in user.profile(**QUICK)
    assert user.column("Model Config Path") == ["m_config_default: helper_config_default"]


def test_a_named_config_is_the_default_the_base_and_what_is_exported(user):
    sleeper(user.models, batch=16, own_ms=30)
    (user.models / "m/configs").mkdir()
    shutil.move(user.models / "m/config.pbtxt", user.models / "m/configs/large.pbtxt")
    sleeper(user.models, batch=2)
    variants = {"m": {"model_config_parameters": {"instance_group": [{"count": 2}]}}}
    user.profile(**QUICK, profile_models=variants, concurrency=2, triton_server_flags={"model-config-name": "large"})
    assert (user.column("Max Batch Size"), user.column("Instance Group")) == (["16", "16"], ["2:CPU", "1:CPU"])
    for name in ("config.pbtxt", "configs/large.pbtxt"):
        best = model_config.parse((user.folder / "best_model_repository/m" / name).read_text())
        assert (best.max_batch_size, best.instance_group[0].count) == (16, 2)


def test_a_model_that_completes_and_overwrites_its_config_is_measured_as_triton_serves_it(user):
    body = """@staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "MASK", "data_type": "TYPE_FP16", "dims": [2, 2]})
        config.set_max_batch_size(8)
        return config"""
    right = 'tensors["MASK"][0].tolist() == [[1, 0], [0.5, 1]] and tensors["IN"][-1, -1] == 4'
    python_model(user.models, f"max_batch_size: 2 {FOUR}", body=body, answer=f"{ANSWER} if {right} else 1 / 0")
    put(user.folder / "d.json", json.dumps({"data": [{"IN": [1, 2, 3, "4"], "MASK": [[1, 0], [0.5, 1]]}]}))
    user.profile(**QUICK, batch_sizes=4, perf_analyzer_flags={"input-data": "d.json"})
    assert user.column("Max Batch Size") == ["8"] and "errors" not in kinds(user)


@pytest.mark.long
def test_a_remote_variant_does_not_inherit_the_preferred_size_that_triton_filled_in(user):
    sleeper(user.models, batch=2, extra="dynamic_batching {}", own_ms=40)
    with own_triton(
        user.models, "--model-control-mode=explicit", "--load-model=m", "--disable-auto-complete-config"
    ) as server:
        remote = {"triton_launch_mode": "remote", "triton_grpc_endpoint": server.grpc}
        variants = {"m": {"model_config_parameters": {"max_batch_size": [32]}}}
        user.profile(**QUICK, **remote, triton_metrics_url=server.metrics_url, profile_models=variants, concurrency=32)
    larger, default = map(float, user.column("Throughput (infer/sec)"))
    exported = (user.folder / "best_model_repository/m/config.pbtxt").read_text()
    assert larger > 4 * default and "preferred" not in exported and "pinned" not in exported


@pytest.mark.parametrize("rows", [1, 30522])
def test_made_up_inputs_suit_an_embedding_table_and_an_empty_answer_is_right(user, rows):
    config = (
        'input { name: "IN" data_type: TYPE_FP32 dims: 4096 } input { name: "ids" data_type: TYPE_INT64 dims: 512 }'
    )
    found = f'np.ones({rows}, np.float32)[tensors["ids"]][:0] * np.asarray_chkfinite(tensors["IN"])[0]'
    python_model(user.models, config, answer=f'pb.InferenceResponse([pb.Tensor("OUT", {found})])')
    assert "'ids' are all 1, or 0" in user.profile(**QUICK)
    assert kinds(user) >= {"made_up_inputs", "empty_outputs"} and "errors" not in kinds(user)


def test_a_stream_of_sound_has_no_token_figures(user):
    config = 'model_transaction_policy { decoupled: true } input { name: "WAVE" data_type: TYPE_FP32 dims: -1 }'
    answer = f"""(time.sleep(tensors["WAVE"].size / 1e5), request.get_response_sender().send({ANSWER}, flags=1))[1]"""
    python_model(user.models, config, answer=answer)
    path = user.models / "m/1/model.py"
    path.write_text(path.read_text().replace("return list(map", "list(map"))
    assert "token" not in user.profile(**QUICK, perf_analyzer_flags={"shape": "WAVE:8000"})
    metrics = user.best()["metrics"]
    assert metrics["perf_latency_p50"] >= 80 and not any("token" in tag for tag in metrics)


@pytest.mark.long
def test_an_engines_batch_limit_is_learnt_from_one_refusal(user):
    sleeper(user.models, batch=2, engine_limit=6, own_ms=10)
    options = {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 1, "concurrency": 12}
    options |= {"run_config_search_min_model_batch_size": 4, "skip_output_check": True, "slow_host_tolerance": 0}
    user.profile(**options)
    assert user.column("Max Batch Size") == ["6", "4", "2"] and user.counts() == (3, 0, 1)
    user.profile(**options)
    assert user.column("Max Batch Size") == ["6", "4", "2"] and user.counts() == (0, 3, 1)


def test_a_model_that_logs_without_end_leaves_a_bounded_log(user):
    python_model(user.models, FOUR, answer=f'(os.write(1, b"x" * 500_000), {ANSWER})[1]')
    user.profile(**QUICK, triton_output_path="triton.log")
    log = (user.folder / "triton.log").read_text()
    assert len(log) < 10e6 and int(re.search(r"left out ([\d,]+) bytes", log)[1].replace(",", "")) > 30e6


def test_an_empty_tensor_reaches_the_model_and_rows_of_two_shapes_make_no_client_batch(user):
    config = 'max_batch_size: 4 input { name: "IN" data_type: TYPE_INT32 dims: -1 }'
    python_model(
        user.models,
        config,
        answer=f'(os.mkdir("empty{{}}".format(time.time())) if not tensors["IN"].size else 0, {ANSWER})[1]',
    )
    put(user.folder / "d.json", json.dumps({"data": [{"IN": [1, 2]}, {"IN": []}]}))
    options = QUICK | {"perf_analyzer_flags": {"input-data": "d.json"}}
    assert "row 2 has 'IN' [0]" in user.profile(**options, batch_sizes=2, status=2)
    user.profile(**options)
    assert len(list(user.folder.glob("empty*"))) > user.best()["evidence"]["requests"] / 3


def test_a_stream_that_ends_without_a_response_counts_as_answered(user):
    config = f"model_transaction_policy {{ decoupled: true }} {FOUR}"
    answer = f"""request.get_response_sender().send({ANSWER} if tensors["IN"][0] else None, flags=1)"""
    python_model(user.models, config, answer=f"(time.sleep(0.02), {answer})[1]")
    path = user.models / "m/1/model.py"
    path.write_text(path.read_text().replace("return list(map", "list(map"))
    put(user.folder / "d.json", json.dumps({"data": [{"IN": [first, 0, 0, 0]} for first in (0, 0, 0, 1)]}))
    user.profile(**QUICK, perf_analyzer_flags={"input-data": "d.json"})
    metrics = user.best()["metrics"]
    assert metrics["perf_throughput"] * metrics["perf_latency_avg"] / 1000 == pytest.approx(1, rel=0.2)


@pytest.mark.long
def test_request_parameters_go_with_every_request_and_validation_data_is_checked(user):
    config = f'{FOUR} input {{ name: "ids" data_type: TYPE_INT32 dims: -1 optional: true }}'
    right = """request.parameters() == '{"beams":4}' and "ids" not in tensors"""
    python_model(user.models, config, answer=f"{ANSWER} if {right} else 1 / 0")
    flags = {"request-parameter": "beams:4:int"}
    assert "The optional input 'ids' of 'm' is left out" in user.profile(**QUICK, perf_analyzer_flags=flags)
    assert not kinds(user) & {"errors", "made_up_inputs"}
    put(user.folder / "d.json", json.dumps({"data": [{"IN": [1, 2, 3, 4]}], "validation_data": [{"OUT": [2]}]}))
    options = QUICK | {"perf_analyzer_flags": flags | {"input-data": "d.json"}}
    assert "cannot validate 'OUT', which has a size of -1" in user.profile(**options, status=2)
    put(path := user.models / "m/config.pbtxt", path.read_text().replace(OUT, OUT.replace("-1", "1")))
    assert "that of validation_data" in user.profile(**options, status=1)


def test_files_named_in_settings_or_by_a_pattern_are_exported_and_others_are_warned_of(user):
    python_model(user.models, FOUR, 'ROOT, SHARDS = os.path.join(HERE, "..", ".."), "shard-*.bin"')
    put(user.models / "m/1/settings.json", '{"vocabulary": "words.txt"}')
    for name in ("words.txt", "shard-1.bin", "unknown.bin"):
        put(user.models / name)
    assert "such as unknown.bin, do not go" in " ".join(user.profile(**QUICK).split())
    assert {path.name for path in (user.folder / "best_model_repository").glob("[!.]*")} == {
        "m",
        "words.txt",
        "shard-1.bin",
    }


def test_an_environment_on_which_triton_would_hang_is_refused_at_once(user):
    put(user.folder / "my env/bin/activate")
    environment = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{user.folder}/my env" }} }}'
    python_model(user.models, f"{FOUR} {environment}")
    assert "Pack it as a .tar.gz" in user.profile(**QUICK, status=1)


def test_a_packed_environment_is_not_left_unpacked(user):
    put(user.folder / "env/bin/activate")
    packed, note = shutil.make_archive(user.folder / "env", "gztar", user.folder / "env"), user.folder / "variables"
    environment = f'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{packed}" }} }}'
    python_model(user.models, f"{FOUR} {environment}", f"open('{note}', 'w').write(open('/proc/self/environ').read())")
    user.profile(**QUICK)
    assert not os.path.exists(re.search(r"/tmp/python_env_\w+", note.read_text())[0])
