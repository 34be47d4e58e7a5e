"""Reading `tune`, and what its variants are rendered and exported as."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import ensemble, tunable, write_model
from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.common.points import Variant
from tritune.common.trial import Flag
from tritune.coordinator.config.load import load
from tritune.coordinator.engines.triton.config_text import edited
from tritune.coordinator.engines.triton.settings import suggest
from tritune.coordinator.plan.subjects import plan_for, subjects

ENGINE = {"max_num_seqs": 64, "share": 1, "eager": False, "dtype": "auto", "cache": {"blocks": [4, 8]}}


@pytest.fixture
def plan(user):
    tunable(user.models, threads=1)
    (user.models / "m/1/model.json").write_text(json.dumps(ENGINE, indent=4))

    def make(tune, top="", model="m"):
        lines = "".join(f"      {line}\n" for line in tune.splitlines())
        text = f"model_repository: {user.models}\nprofile_models:\n  {model}:\n    tune:\n{lines}{top}"
        (user.folder / "c.yaml").write_text(text)
        make.warnings = []
        options = load("profile", {"config_file": str(user.folder / "c.yaml")}, make.warnings.append)
        return plan_for(subjects(options, print)[0], None, make.warnings.append)

    return make


def launch(plan, **labels):
    member = plan.space.members[0]
    labels = dict(zip((one.path for one in member.settings), labels.values(), strict=True))
    return plan.render(Variant((member.with_labels(member.bases[0], labels),)))[0]


@pytest.mark.parametrize(
    "tune, told",
    [
        ("optimization.cuda.graph: [true]", "Did you mean 'optimization.cuda.graphs'?"),
        ("max_batchsize: [1]", "Did you mean 'max_batch_size'?"),
        ("threads: [1]", "Did you mean 'parameters.threads'?"),
        ("parameters.thread: [1]", "Did you mean 'parameters.threads'?"),
        ("paramters: {threads: [1]}", "Did you mean 'parameters.threads'?"),
        ("evn:A: [1]", "Did you mean 'env:A'?"),
        ("env.A: [1]", "Did you mean 'env:A'?"),
        ("flag:pinned-memory-pool-size: [1]", "Did you mean 'pinned-memory-pool-byte-size'?"),
        ("flag:http-port: [1]", "cannot be tuned"),
        ("flag:pinned-memory-pool-byte-size: [1GB]", "a whole number"),
        ("env:CUDA_VISIBLE_DEVICES: [0]", "gpu_counts"),
        ("env:A: [[1]]", "found a list"),
        ("max_batch_size: [many]", "a whole number"),
        ("optimization.cuda.graphs: [maybe]", "true or false"),
        ("optimization.priority: [MAX]", "PRIORITY_MAX"),
        ("parameters.threads: [1, two]", "takes a number"),
        ("parameters.threads: []", "has no values"),
        ("parameters.threads:", "has no values"),
        ("instance_group[1].count: [1]", "beyond the end"),
        ("name: [other]", "cannot be tuned"),
        ("default_model_filename: [modle.py]", "Did you mean 'model.py'?"),
        ("file:../other/model.json:a: [1]", "outside the model"),
        ("file:/etc/model.json:a: [1]", "outside the model"),
        ("file:1/modle.json:a: [1]", "Did you mean '1/model.json'?"),
        ("file:1/model.py:a: [1]", "not a JSON or YAML file"),
        ("file:1/model.json:max_num_seq: [1]", "Did you mean 'max_num_seqs'?"),
        ("file:1/model.json:max_num_seqs: [1.5]", "a whole number"),
        ("file:1/model.json:eager: [3]", "true or false"),
        ("file:1/model.json:cache.blocks[2]: [3]", "a list of 2"),
        ("file:1/model.json:blocks: [[3]]", "Did you mean 'cache.blocks'?"),
        ("file:1/model.json: [3]", "no key"),
        ("group: {a: {optimization.cuda.graph: true}}", "Did you mean 'optimization.cuda.graphs'?"),
        ("group: {a: {optimization.cuda.graphs: }}", "a value is missing"),
        ("group: {a: {max_batch_size: [1, 2]}}", "one value"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line_and_its_mend(plan, tune, told):
    with pytest.raises(InputError) as error:
        plan(tune)
    assert "c.yaml, line 5: " in str(error.value) and told in str(error.value)


@pytest.mark.parametrize(
    "tune, top, told",
    [
        ("env:A: [1]", "triton_launch_mode: remote", "launch mode remote cannot apply"),
        ("file:1/model.json:eager: [true]", "triton_launch_mode: remote", "launch mode remote cannot apply"),
        ("flag:log-verbose: [1]", "triton_launch_mode: c_api", "launch mode c_api cannot apply"),
        ("parameters.threads: [2]", "triton_launch_mode: remote\nreload_model_disable: true", "needs a reload"),
        ("env:A: [1]\ngroup: {a: {env:A: 2}}", "", "changes what 'env:A' changes"),
        ("parameters.threads: [2]", "    model_config_parameters: {parameters: {threads: [3]}}", "in one of the two"),
        ("env:A: [1]", "skip_output_check: true\nconstraints: {output_error: {max: 1}}", "needs the output check"),
        ("env:A: [1]", "constraints: {output_error: {min: 0.1}}", "Write `max`"),
        ("env:A: [1]", "constraints: {output_agreement: {min: 99}}", "0.99 for 99%"),
        ("env:A: [1]", "tune: {}", "belongs to one model"),
    ],
)
def test_settings_that_cannot_go_with_other_options_are_refused(plan, tune, top, told):
    with pytest.raises(InputError, match=told):
        plan(tune, top)


def test_an_ensemble_has_no_parameters_of_its_own(plan, user):
    ensemble(user.models, "e", ["m"])
    with pytest.raises(InputError, match="ensemble_composing_models"):
        plan("parameters.threads: [1, 2]", model="e")


@pytest.mark.parametrize(
    "tune",
    [
        "parameters.threads: 1, 2",
        "parameters.threads: 1:2",
        "parameters: {threads: [1, 2]}",
        "parameters.threads: {start: 1, stop: 2}",
    ],
)
def test_the_ways_to_write_a_list_mean_the_same(plan, tune):
    assert plan(tune).space.members[0].settings == plan("parameters.threads: [1, 2]").space.members[0].settings


def test_commas_part_text_unless_it_is_quoted_or_sets_something(plan):
    made = plan("env:A: a, b\nenv:B: 'a, b'\nflag:backend-config: python,x=1\nflag:cuda-memory-pool-byte-size: 0:64")
    assert [one.labels for one in made.space.members[0].settings] == [["a", "b"], ["a, b"], ["python,x=1"], ["0:64"]]


def test_a_goal_in_a_members_section_gets_a_warning(plan, user):
    ensemble(user.models, "e", ["m"])
    plan("", "ensemble_composing_models: {m: {constraints: {output_cosine: {min: 0.9}}}}", model="e")
    assert "no effect in a member's section" in plan.warnings[0]


def test_values_reach_the_model_as_they_were_typed(plan):
    made = plan(
        "env:A: [007, 'x y']\nparameters.answer: [no, 1.10]\nflag:backend-config: ['python,a=2']\n"
        "file:1/model.json:share: [0.5]\nfile:1/model.json:dtype: [16]\nfile:1/model.json:cache.blocks[1]: ['32']",
        "triton_server_flags: {backend-config: ['python,a=1', 'python,b=1']}",
    )
    result = launch(made, a="007", b="1.10", c="python,a=2", d="0.5", e="16", f="32")
    assert result.server.environment == {"A": "007"} and result.config.parameters["answer"].string_value == "1.10"
    assert result.server.flags == (Flag("backend-config", "python,b=1"), Flag("backend-config", "python,a=2"))
    changed = ENGINE | {"share": 0.5, "dtype": "16", "cache": {"blocks": [4, 32]}}
    assert result.files["1/model.json"].decode() == json.dumps(changed, indent=4) + "\n"


def test_a_value_that_the_model_has_keeps_the_variant_and_so_its_measurements(plan):
    member = plan("parameters.threads: [1, 2]\ngraphs: {off: {}, on: {optimization.cuda.graphs: true}}").space.members[
        0
    ]
    untuned = plan("").space.members[0]
    assert member.count == 4 * untuned.count and set(untuned.variants) < set(member.all_variants())


def test_a_tuned_role_takes_the_place_of_the_automatic_one(plan):
    member = plan("max_batch_size: [3, 8]\ninstance_group.count: [6]").space.members[0]
    assert {(one.instances, one.max_batch_size) for one in member.variants} == {(6, 3), (6, 8)}
    assert len({one.delay_us for one in member.variants}) == 3


def test_millions_of_variants_are_not_listed(plan):
    many = "\n".join(f"env:V{number}: [1, 2, 3, 4]" for number in range(10))
    assert plan(many).space.count_variants() > 50_000_000
    with pytest.raises(InputError, match="use the quick search"):
        plan(many, "run_config_search_mode: brute")


@pytest.mark.parametrize(
    ("backend", "file", "path"),
    [
        ("vllm", "model.json", "file:1/model.json:max_num_seqs"),
        ("tensorrtllm", "rank0.engine", "parameters.kv_cache_free_gpu_mem_fraction"),
    ],
)
def test_a_whole_engine_has_its_own_settings_searched_and_keeps_its_one_instance(plan, user, backend, file, path):
    write_model(user.models, "b", None, f'backend: "{backend}"', {})
    (user.models / "b/1" / file).write_text("{}")
    space = plan("", model="b").space
    assert space.is_one_engine and path in [one.path for one in space.members[0].settings]
    assert {variant.models[0].instances for variant in space.variants()} == {1}


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt", "pytorch", "openvino", "tensorflow"])
def test_every_suggestion_is_a_setting_that_can_be_tuned(plan, user, backend):
    write_model(user.models, "b", None, f'backend: "{backend}"', {})
    for name in ("a.onnx", "b.onnx"):
        (user.models / "b/1" / name).write_text("{}")
    bare = plan("", model="b")
    lines = "\n".join(suggest(bare.models[0]))
    tuned = plan(lines, model="b")
    assert [one.path for one in tuned.space.members[0].settings] == list(yaml.safe_load(lines)) and not plan.warnings
    assert ("default_model_filename" in lines) == (backend == "onnxruntime") and not suggest(tuned.models[0])


WRITTEN = """# Top.
max_batch_size: 4  # Why four.
instance_group [
  {
    # One is enough.
    count: 1
    kind: KIND_CPU
  }
]
dynamic_batching {
  preferred_batch_size: [ 2,  # Two.
    4 ]
}
parameters [ { key: "a" value: { string_value: "#1" } }, { key: 'b' value < string_value: "x" "y" > } ]
backend: "python"  # Last."""


def test_an_export_changes_only_what_it_must():
    wanted = model_config.parse(WRITTEN)
    wanted.max_batch_size, wanted.instance_group[0].count, wanted.parameters["a"].string_value = 16, 3, "2"
    wanted.dynamic_batching.max_queue_delay_microseconds = 5
    expected = WRITTEN.replace(": 4 ", ": 16 ").replace("count: 1", "count: 3").replace("#1", "2")
    assert edited(WRITTEN, wanted) == expected.replace("4 ]\n", "4 ]\n  max_queue_delay_microseconds: 5\n") + "\n"


@given(
    st.lists(st.integers(1, 9), max_size=3),
    st.dictionaries(st.sampled_from("abc"), st.text(max_size=4)),
    st.lists(st.integers(0, 3), max_size=2),
    st.booleans(),
)
def test_an_edited_config_is_the_wanted_one_and_keeps_every_comment(sizes, parameters, counts, batches):
    wanted = model_config.parse('backend: "python"')
    wanted.dynamic_batching.preferred_batch_size[:] = sizes * batches
    for key, value in parameters.items():
        wanted.parameters[key].string_value = value
    for count in counts:
        wanted.instance_group.add(count=count)
    text = edited(WRITTEN, wanted)
    assert model_config.parse(text) == wanted
    assert all(f"# {comment}." in text for comment in ("Top", "Why four", "One is enough", "Two", "Last"))
