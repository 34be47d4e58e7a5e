"""Config files as people write and save them."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import ensemble, sleeper
from tests.support.strategies import damaged, json_values
from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.coordinator.cli import build_parser
from tritune.coordinator.config.load import load
from tritune.coordinator.config.options import DECLARED
from tritune.coordinator.config.options.declaration import MODEL, flag_of
from tritune.coordinator.plan.subjects import plan_for, subjects

ROOT = Path(__file__).parents[2]
HEAD = "model_repository: models\n"
RICH = """model_repository: models
objectives: {perf_throughput: 3, perf_latency_p99: 1}
constraints:
  perf_latency_p99: {max: 100}
triton_server_flags: {log_verbose: True}
plots: {p: {title: T, x_axis: concurrency, y_axis: perf_throughput}}
profile_models:
  m:
    cpu_only: true
    parameters:
      concurrency: {start: 2, stop: 6, step: 2}
      batch_sizes: 1, 2
    perf_analyzer_flags:
      shape: ["IN:4"]
    model_config_parameters:
      max_batch_size: [4, 8]
      dynamic_batching: {preferred_batch_size: [[2], [2, 4]]}
      instance_group:
        - kind: KIND_CPU
          count: [1, 2]
"""
# Every option of Model Analyzer 1.58, from its --help and its config docs.
PEER_PROFILE = """config_file:f checkpoint_directory:s monitoring_interval:i duration_seconds:d collect_cpu_metrics gpus
always_report_gpu_metrics dcgm_disable skip_summary_reports skip_detailed_reports model_type model_repository:m
output_model_repository_path override_output_model_repository client_max_retries:r client_protocol perf_analyzer_flags
genai_perf_flags triton_server_flags triton_server_environment triton_docker_args objectives constraints weighting
profile_models batch_sizes:b concurrency:c request_rate reload_model_disable bls_composing_models
ensemble_composing_models cpu_only_composing_models perf_analyzer_timeout perf_analyzer_cpu_util perf_analyzer_path
perf_output perf_output_path perf_analyzer_max_auto_adjusts triton_launch_mode triton_docker_image triton_http_endpoint
triton_grpc_endpoint triton_metrics_url triton_server_path triton_output_path triton_docker_mounts triton_docker_labels
triton_docker_shm_size triton_install_path early_exit_enable run_config_search_max_concurrency
run_config_search_min_concurrency run_config_search_max_request_rate run_config_search_min_request_rate
run_config_search_max_instance_count run_config_search_min_instance_count run_config_search_max_model_batch_size
run_config_search_min_model_batch_size run_config_search_max_binary_search_steps min_percentage_of_search_space
max_percentage_of_search_space optuna_min_trials optuna_max_trials optuna_early_exit_threshold use_concurrency_formula
run_config_search_mode run_config_search_disable run_config_profile_models_concurrently_enable
request_rate_search_enable concurrency_sweep_disable export_path:e filename_model_inference filename_model_gpu
filename_server_only num_configs_per_model num_top_model_configs inference_output_fields gpu_output_fields
server_output_fields latency_budget min_throughput plots quiet:q verbose:v"""
PEER_REPORT = """config_file:f checkpoint_directory:s export_path:e plots report_model_configs:n output_formats:o
always_report_gpu_metrics quiet:q verbose:v"""
PEER_MODEL = """cpu_only objectives constraints weighting model_config_parameters perf_analyzer_flags genai_perf_flags
triton_server_flags triton_server_environment triton_docker_args batch_sizes concurrency request_rate"""


@pytest.fixture
def read(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    sleeper(user.models)

    def run(text, **flags):
        (user.folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        run.warnings = []
        return load("profile", {"config_file": "c.yaml", **flags}, run.warnings.append)

    return run


@pytest.fixture
def plan(read):
    def run(text, **flags):
        options = read(text, **flags)
        return plan_for(subjects(options, read.warnings.append)[0], None, read.warnings.append)

    return run


def model(text):
    return HEAD + "profile_models:\n  m:\n" + "".join(f"    {line}\n" for line in text.splitlines())


def configs(plan):
    return [model_config.render(plan.render(variant)[-1].config) for variant in plan.space.variants()][1:]


@pytest.mark.parametrize(("command", "names"), [("profile", PEER_PROFILE), ("report", PEER_REPORT)])
def test_every_option_of_the_peer_is_a_flag_and_a_key(command, names):
    flags = {flag: action.dest for action in build_parser()[1][command]._actions for flag in action.option_strings}
    for name, _, short in (word.partition(":") for word in names.split()):
        assert flags[flag_of(name)] == name and command in DECLARED[name].places
        assert not short or flags[f"-{short}"] == name
    assert all(MODEL in DECLARED[name].places for name in PEER_MODEL.split())


def test_no_option_is_silently_ignored():
    files = [path for path in ROOT.glob("coordinator/**/*.py") if path.match("config/options.py") is False]
    source = "".join(path.read_text() for path in files)
    built_from_parts = ("run_config_search_min_", "run_config_search_max_")
    for name, declared in DECLARED.items():
        assert declared.unused or name in source or name.startswith(built_from_parts), name


def test_an_option_without_effect_gets_one_line(read, plan):
    plan(HEAD + "profile_models: m\ndcgm_disable: true\ntriton_http_endpoint: x:1\nperf_analyzer_flags: {url: x}")
    assert len({warning for warning in read.warnings if "has no effect here" in warning}) == 3


def test_dash_m_is_the_mode_before_the_subcommand_and_the_repository_after():
    given = build_parser()[0].parse_args(
        ["-m", "offline", "-v", "profile", "-m", "repo", "--agent", "a:1", "--agent", "b:1"]
    )
    assert (given.mode, given.model_repository, given.verbose, given.agent) == ("offline", "repo", "true", "a:1,b:1")


@pytest.mark.parametrize(
    "form",
    ["1, 2, 3", '"1,2,3"', "[1, 2, 3]", '["1", 2.0, 3]', "{start: 1, stop: 3}", '"1:3:1"', "1:3", "[3, 2, 1, 1]"],
)
def test_lists_in_every_form(read, form):
    assert read(model(f"parameters:\n  batch_sizes: {form}")).profile_models["m"].batch_sizes == (1, 2, 3)


@pytest.mark.parametrize(
    "form", ["a:1,16 b:2", '["a:1,16", "b:2"]', "[a:1,16, b:2]", "a:1, 16 b:2", "{a: [1, 16], b: 2}", '"a:1,16,b:2"']
)
def test_shapes_in_every_form(read, form):
    flags = read(model(f"perf_analyzer_flags:\n  shape: {form}")).profile_models["m"].perf_analyzer_flags
    assert [(flag.name, flag.value) for flag in flags] == [("shape", "a:1,16"), ("shape", "b:2")]


def test_server_flags_take_either_spelling_and_booleans_as_triton_wants_them(read):
    text = (
        "triton_server_flags: "
        "{log_verbose: True, exit-timeout-secs: 5, strict_model_config: no, disable-auto-complete-config: false}"
    )
    flags = read(model(text)).profile_models["m"].triton_server_flags
    assert {flag.name: flag.value for flag in flags} == {
        "log-verbose": "1",
        "exit-timeout-secs": "5",
        "strict-model-config": "false",
    }


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: (
            text.replace("\n  ", "\n\t")
            .replace("\t  ", "\t\t")
            .replace("\t  ", "\t\t")
            .replace("\t  ", "\t\t")
            .encode()
        ),
        lambda text: (
            "---\n" + text.replace("true", "yes").replace("100", '"100"') + "gpus:\ntriton_docker_labels:\n"
        ).encode(),
        lambda text: ("x-base: &base {cpu_only: On}\n" + text.replace("cpu_only: true", "<<: *base")).encode(),
    ],
)
def test_files_as_people_save_them_give_the_clean_files_sweep(plan, save):
    assert plan(save(RICH)).sweep("context") == plan(RICH).sweep("context")


def test_a_config_pbtxt_and_input_data_as_people_save_them(user, plan):
    text = model("perf_analyzer_flags: {input-data: ~/in put.json}")
    pbtxt, data = user.models / "m/config.pbtxt", user.folder / "in put.json"
    original, sources = pbtxt.read_text(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(user.folder))
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            pbtxt.write_text(f"# é\r\n{original}".replace(" ", "\t", 3), encoding=encoding, newline="\r\n")
            data.write_text('{"data":\n [{"IN": [1, 2, 3, 4]}]}', encoding=encoding, newline="\r\n")
            made = plan(text)
            sources.append((made.space, made.subject.inputs["m"].sources))
    assert sources[0] == sources[1] == sources[2]


@pytest.mark.parametrize("name", ["007", "1.50", "yes", "a.b", "my-model", "модель"])
def test_model_names_stay_as_written(user, read, name):
    sleeper(user.models, name)
    for form in (name, f"[{name}]", f"\n  {name}:\n    cpu_only: true", f"\n  - {name}:"):
        assert subjects(read(f"{HEAD}profile_models: {form}"), print)[0].name == name


def test_lists_sweep_and_lists_of_lists_sweep_lists(plan):
    made = plan(RICH)
    assert len(configs(made)) == 8 and made.space.entries[0].loads == (2, 4, 6)
    assert "preferred_batch_size: [2, 4]" in configs(made)[-1]
    both = "model_config_parameters:\n  instance_group: [{kind: KIND_CPU, count: 1}, {kind: KIND_MODEL}]"
    assert [text.count("instance_group") for text in configs(plan(model(both)))] == [2]
    either = "model_config_parameters:\n  instance_group: [[{count: 1}], [{count: 3}]]"
    assert [text.count("KIND_CPU") for text in configs(plan(model(either)))] == [1, 1]


def test_a_swept_parameter_keeps_the_others(plan):
    texts = configs(plan(model('model_config_parameters:\n  parameters: {host_ms: {string_value: ["2", "6"]}}')))
    assert len(texts) == 2 and all("own_ms" in text and "host_ms" in text for text in texts)


def test_automatic_variants_follow_the_peers_ranges(plan):
    space = plan(HEAD + "profile_models: m\nrun_config_search_mode: brute").space
    shapes = space.members[0].variants
    assert {(s.instances, s.batch_limit, s.batching) for s in shapes} == {
        (n, 2**p, True) for n in range(1, 6) for p in range(8)
    }
    assert space.entries[0].ladder == tuple(2**power for power in range(11))
    rates = plan(HEAD + "profile_models: m\nrequest_rate_search_enable: true").space.entries[0]
    assert (rates.is_rate, rates.ladder[0], rates.ladder[-1]) == (True, 16, 8192)
    assert plan(HEAD + "profile_models: m\nmode: offline").space.entries[0].batch_sizes[-1] == 128


def test_sizes_over_the_maximum_are_listed_as_skipped(plan):
    made = plan(
        model("batch_sizes: 4, 64\nmodel_config_parameters:\n  dynamic_batching: {preferred_batch_size: [[4], [16]]}")
    )
    assert [reason for _, reason in made.skipped] == [
        "the preferred batch size 16 is above the max_batch_size 8",
        "no config of 'm' takes a batch of more than 8",
    ]


def test_members_stay_at_or_above_their_ensemble_and_take_their_own_ranges(user, plan):
    ensemble(sleeper(user.models, "gpu", kind="KIND_GPU"), "e", ["m", "gpu", "m"], batch=4)
    made = plan(
        HEAD + "profile_models: e\ncpu_only_composing_models: gpu\n"
        "ensemble_composing_models:\n  m:\n    run_config_search_max_instance_count: 2"
    )
    first, second, _ = made.space.members
    assert min(shape.max_batch_size for shape in first.variants) == 8
    assert [max(shape.instances for shape in one.variants) for one in (first, second)] == [2, 5]
    assert "KIND_CPU" in model_config.render(made.render(made.space.default)[1].config)


def test_old_names_and_doubled_keys_get_one_warning_each(user, tritune):
    sleeper(user.models)
    text = (
        HEAD + "analysis_models: m\nsummarize: true\nconcurrency: 1\nconcurrency: 2\n"
        "objectives: [perf_latency]\nconstraints: {perf_latency: {max: 5}}"
    )
    (user.folder / "c.yaml").write_text(text)
    output = tritune("analyze", "-f", "c.yaml", "--dry-run")
    assert output.count("warning:") == 5
    assert "line 5: 'concurrency' was already given at line 4" in output
    assert "concurrency 2;" in output and "a p99 latency of at most 5 ms" in output and "Likely time" in output
    assert not (user.folder / "checkpoints").exists()


@pytest.mark.parametrize(
    ("profiled", "flags"),
    [
        ("profile_models: [m]", ()),
        ("profile_models: {m: {constraints: {perf_throughput: {min: 7}}}}", ()),
        ("", ("--profile-models", "m")),
    ],
)
def test_a_goal_under_analysis_models_applies_beside_profile_models(user, tritune, profiled, flags):
    sleeper(user.models)
    analysed = "analysis_models: {m: {objectives: [perf_latency_p90], constraints: {perf_latency_p99: {max: 5}}}}"
    for lines in ((profiled, analysed), (analysed, profiled)):
        (user.folder / "c.yaml").write_text(HEAD + "\n".join(lines))
        goal = tritune("profile", "-f", "c.yaml", "--dry-run", *flags).split("Goal:")[1].splitlines()[0]
        assert "p90" in goal and "a p99 latency of at most 5 ms" in goal and ("at least 7" in goal) == ("7" in profiled)


def test_models_cannot_ask_for_different_gpus_in_one_sweep(user, tritune):
    sleeper(sleeper(user.models), "n")
    models = "{m: {triton_server_environment: {CUDA_VISIBLE_DEVICES: 1}}, n: {}}"
    (user.folder / "c.yaml").write_text(f"{HEAD}profile_models: {models}")
    assert "the models differ in CUDA_VISIBLE_DEVICES" in tritune("profile", "-f", "c.yaml", status=2)


BAD = [
    (HEAD + "profile_models: mm", ["line 2", "no model 'mm'", "Did you mean 'm'"]),
    ("model_repository: nowhere\nprofile_models: m", ["line 1", "nowhere is not a folder"]),
    ("model_repository: models/m\nprofile_models: m", ["model's own folder"]),
    (HEAD + "profile_models: m\nlatency_budgit: 5", ["line 3", "Did you mean 'latency_budget'"]),
    (HEAD + "profile_models: m\nobjectives:\n  - perf_thruput", ["line 4", "Did you mean 'perf_throughput'"]),
    (HEAD + "profile_models: m\nconstraints:\n  perf_throughput: 5", ["line 4", "min or max"]),
    (HEAD + "profile_models: [m\nconcurrency: 1", ["line 3", "broken YAML"]),
    (HEAD + "profile_models:\n\tm:\n    cpu_only: true", ["line 3", "tab"]),
    (HEAD + "profile_models: m\nmodel_config_parameters: {max_batch_size: 4}", ["line 3", "under that model's name"]),
    (HEAD + "profile_models:\n  m:\n  cpu_only: true", ["line 4", "Indent it under a model's name"]),
    (HEAD + "profile_models:\n  m:\n  export_path: out", ["line 4", "top level"]),
    (model("max_batch_size: 4"), ["line 4", "under model_config_parameters"]),
    (model("model_config_parameters: {max_batchsize: 4}"), ["line 4", "Did you mean 'max_batch_size'"]),
    (model("perf_analyzer_flags: {input_dat: zero}"), ["line 4", "Did you mean 'input-data'"]),
    (model("perf_analyzer_flags: {input-data: gone.json}"), ["line 4", "gone.json does not exist"]),
    (model("perf_analyzer_flags: {shape: 'IN:5'}"), ["line 4", "has dims [4]"]),
    (model("latency_budget: 100ms"), ["line 4", "without a unit"]),
    (model("parameters: {concurrency: 1, request_rate: 5}"), ["line 4", "Keep one"]),
    (model("batch_sizes: 1000"), ["line 4", "more than 128"]),
    (model("objectives: [inter_token_latency_avg]"), ["'m' is not decoupled"]),
    (model("genai_perf_flags: {tokenizer: gpt2}"), ["line 4", "'tokenizer' has no counterpart"]),
    (HEAD + "profile_models: dynamic", ["line 2", "dynamic shape", "shape: IN:16"]),
    (HEAD + "profile_models: broken", ["config.pbtxt, line 6", "Did you mean 'dynamic_batching'"]),
    (HEAD + "profile_models: lacking", ["ensemble 'lacking'", "no model 'absent'"]),
    (HEAD + "profile_models: ring", ["ring -> round -> ring"]),
    (HEAD + "profile_models: wide", ["'m' has a max_batch_size of 8, below the 16"]),
    (HEAD + "profile_models: dangling", ["does not exist. Mend or remove it"]),
    (HEAD + "profile_models: m\nexport_path: models/m/out", ["never written to"]),
    (HEAD + "profile_models: m\nfilename_model_gpu: ../x.csv", ["line 3", "plain file name"]),
    (HEAD + "profile_models: m\ndiscover: true", ["--key"]),
]


@pytest.mark.parametrize(("text", "parts"), BAD)
def test_bad_input_gets_one_message_with_cause_line_and_mend(user, tritune, text, parts):
    sleeper(sleeper(sleeper(user.models), "dynamic", dims="-1"), "broken", extra="dynamic_batchin {}")
    for name, steps, batch in (
        ("lacking", ["absent"], 1),
        ("ring", ["round"], 1),
        ("round", ["ring"], 1),
        ("wide", ["m"], 16),
    ):
        ensemble(user.models, name, steps, batch)
    (sleeper(user.models, "dangling") / "dangling/1/weights").symlink_to("nowhere")
    (user.folder / "c.yaml").write_text(text)
    output = tritune("profile", "-f", "c.yaml", status=2)
    assert len(output.splitlines()) == 1 and all(part in output for part in parts), output
    assert not (user.folder / "checkpoints").exists()


@pytest.mark.parametrize("name", ["two words", "m;reboot", "$(m)"])
def test_a_name_that_the_python_backend_would_hand_to_a_shell_is_refused(user, tritune, name):
    output = tritune("profile", "-m", sleeper(user.models, name), "--profile-models", name, status=2)
    assert f"cannot start '{name}'" in output and "Rename" in output


def test_bad_flags(user, tritune):
    (user.folder / "c.yaml").write_text(HEAD + "profile_models: m")
    assert "also given as a flag" in tritune("profile", "-f", "c.yaml", "--profile-models", "m", status=2)
    assert "Did you mean '--latency-budget'" in tritune("profile", "--latency-bugdet", "5", status=2)
    assert "--confirm: expected a whole number" in tritune("profile", "--confirm", "many", status=2)


LAUGHS = "x-0: &a0 [1, 1]\n" + "".join(f"x-{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))
TOO_MUCH = {
    "aliases": (LAUGHS, "aliases expanded"),
    "long aliases": (f"x-a: &a {'x' * 1_000_000}\nx-b: [{'*a, ' * 5000}]", "8 MB of text"),
    "long keys": (f"x-a: &a {{? {'x' * 1_000_000} : 1}}\nx-b: [{'*a, ' * 5000}]", "8 MB of text"),
    "a loop": ("x-a: &a [*a]", "levels deep"),
    "nesting": ("concurrency: " + "[" * 200_000, "nest"),
    "size": ("#" * 3_000_000, "limit of 2 MB"),
    "a range": ("concurrency: {start: 1, stop: 1000000000}", "10,000 values"),
    "variants": (
        model("model_config_parameters: {max_batch_size: '1:5000', instance_group: {count: '1:5000'}}"),
        "5,000 configs",
    ),
    "points": (model("concurrency: '1:9000'\nbatch_sizes: '1:8'"), "limit is 100,000"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_past_a_limit_the_refusal_needs_little_time_and_memory(user, case):
    text, message = TOO_MUCH[case]
    sleeper(user.models)
    (user.folder / "c.yaml").write_text(text)
    capped = f"ulimit -d 600000 -t 10; exec {sys.executable} -m tritune.coordinator profile -f c.yaml"
    done = subprocess.run(["bash", "-c", capped], cwd=user.folder, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr, done.stderr


@settings(max_examples=300)
@given(data=damaged(RICH.encode()) | json_values(yaml.safe_load(RICH)) | st.binary(max_size=40))
def test_any_config_gives_a_plan_or_a_clear_error(plan, data):
    try:
        assert plan(data).space.count_variants() >= 1
    except InputError as error:
        assert len(str(error)) > 20


def test_the_schema_takes_our_examples_and_finds_a_misspelt_key():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/config.schema.json").read_text()))
    for text in (RICH, *(path.read_text() for path in ROOT.glob("examples/*.yaml"))):
        validator.validate(yaml.safe_load(text))
    assert not validator.is_valid(yaml.safe_load(RICH.replace("cpu_only", "cpu_onyl")))
