"""A variant is the user's config with only the searched settings changed."""

import pytest

from tests.support.models import ensemble, sleeper, write_model
from tests.support.plans import configs_of, plan_of
from tritune.common import completion, model_config
from tritune.common.errors import InputError
from tritune.common.hardware import Gpu, Hardware
from tritune.common.model_config import KIND_CPU, KIND_GPU
from tritune.common.outcome import LOAD_REFUSED, Failure

BRUTE = {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 1}
FOUR_GPUS = Hardware(tuple(Gpu(f"GPU-{index}") for index in range(4)))
TENSORS = 'input { name: "IN" data_type: TYPE_FP32 dims: 4 } output { name: "OUT" data_type: TYPE_FP32 dims: 4 }'


def written(**parameters):
    return {"model_config_parameters": parameters}


def preferred_by_size(plan):
    return {one.max_batch_size: list(one.dynamic_batching.preferred_batch_size) for (one,) in configs_of(plan)}


def preferred_by_limit(plan):
    configs = (one for (one,) in configs_of(plan))
    return {model_config.batch_limit(one): list(one.dynamic_batching.preferred_batch_size) for one in configs}


def as_served(repository, additions):
    return {"m": model_config.parse((repository / "m/config.pbtxt").read_text() + additions)}


def with_groups(repository, groups):
    return write_model(repository, "m", "sleeper.py", f'backend: "python" {TENSORS} instance_group [{groups}]', {})


def test_a_preferred_size_that_triton_filled_in_is_not_the_users(user):
    sleeper(user.models, extra="dynamic_batching {}")
    served = as_served(user.models, "dynamic_batching { preferred_batch_size: 8 }")
    plan = plan_of(user.models, written(max_batch_size=[2, 4, 32]), served)
    assert preferred_by_size(plan) == {2: [], 4: [], 32: []} and not plan.skipped


def test_the_users_preferred_sizes_follow_an_automatic_size_and_a_written_one_is_told_its_cap(user):
    sleeper(user.models, extra="dynamic_batching { preferred_batch_size: [4, 8] }")
    found = preferred_by_limit(plan_of(user.models, BRUTE))
    assert (found[2], found[4], found[32]) == ([2], [4], [4, 8, 32])
    plan = plan_of(user.models, written(max_batch_size=[4, 32]))
    assert preferred_by_size(plan) == {4: [4], 32: [4, 8]}
    assert "batches of more than 8" in plan.skipped[0][0] and "preferred_batch_size" in plan.skipped[0][1]


def test_what_triton_fills_in_is_told_from_what_was_written():
    filled = """name: "m" max_batch_size: 8 version_policy { latest { num_versions: 1 } }
        dynamic_batching { preferred_batch_size: 8 } instance_group { name: "m_0" count: 1 }
        optimization { input_pinned_memory { enable: true } output_pinned_memory { enable: true } }"""
    served, bare = (
        model_config.parse(filled),
        'name: "m" max_batch_size: 8 dynamic_batching {} instance_group {count: 1}',
    )
    assert completion.as_written(served, model_config.parse()) == model_config.parse(bare)
    assert completion.as_written(served, served) == served


@pytest.mark.parametrize(("own", "among"), [(6, {4, 6, 8, 128}), (512, {1, 128, 512})])
def test_the_models_own_size_is_searched(user, own, among):
    sleeper(user.models, batch=own)
    assert preferred_by_limit(plan_of(user.models, BRUTE)).keys() >= among


def test_a_sequence_model_keeps_its_slots_unless_a_range_is_given(user):
    sleeper(user.models, batch=32, count=2, extra="sequence_batching { direct {} }")
    slots = {one.max_batch_size * one.instance_group[0].count for (one,) in configs_of(plan_of(user.models))}
    assert min(slots) >= 64 and max(slots) == 5 * 128
    assert min(preferred_by_size(plan_of(user.models, BRUTE | {"run_config_search_min_model_batch_size": 4}))) == 4


@pytest.mark.parametrize("members", [{"run_config_search_disable": True}, BRUTE])
def test_members_rise_with_their_ensemble(user, members):
    ensemble(ensemble(sleeper(user.models, "a"), "inner", ["a"], batch=4), "m", ["inner"], batch=4)
    plan = plan_of(user.models, written(max_batch_size=[2, 16]) | members)
    sizes = [[config.max_batch_size for config in configs] for configs in configs_of(plan)]
    assert {one[-1] for one in sizes} == {2, 16} and all(one == sorted(one, reverse=True) for one in sizes)
    assert [8, 4, 2] in sizes and (members == BRUTE or sorted(sizes) == [[8, 4, 2], [16, 16, 16]])
    larger = plan.space.default.with_model(2, plan.space.members[2].variants[1])
    assert [one.max_batch_size for one in plan.space.with_fitting_members(larger).models] == [16, 16, 16]


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        ({"count": 3}, [(KIND_GPU, 3, [1]), (KIND_CPU, 1, [])]),
        ({"name": "spare", "count": 3}, [(KIND_GPU, 1, [1]), (KIND_CPU, 3, [])]),
        ({"kind": "KIND_CPU", "count": 3}, [(KIND_GPU, 1, [1]), (KIND_CPU, 3, [])]),
        ({"name": "fast", "kind": "KIND_CPU"}, [(KIND_CPU, 1, []), (KIND_CPU, 1, [])]),
    ],
)
def test_a_written_group_changes_one_group_and_only_what_it_names(user, group, expected):
    fast = 'name: "fast" kind: KIND_GPU count: 1 gpus: 1 rate_limiter { priority: 2 }'
    with_groups(user.models, f'{{{fast}}}, {{name: "spare" kind: KIND_CPU count: 1}}')
    ((config,),) = configs_of(plan_of(user.models, written(instance_group=[group])))
    assert [(one.kind, one.count, list(one.gpus)) for one in config.instance_group] == expected
    assert [one.name for one in config.instance_group] == ["fast", "spare"]
    assert config.instance_group[0].rate_limiter.priority == 2


def placed_gpus(plan):
    trials = (plan.trial(plan.space.points(one, [[1]])[0], FOUR_GPUS)[0] for one in plan.space.variants())
    return {one.gpu_count: list(model_config.parse(one.models[0].config).instance_group[0].gpus) for one in trials}


def test_gpu_counts_leave_a_group_the_gpus_that_it_names(user):
    section = {"gpu_counts": [1, 2, 4], "run_config_search_disable": True}
    assert placed_gpus(plan_of(with_groups(user.models, "{kind: KIND_GPU}"), section))[2] == [0, 1]
    plan = plan_of(with_groups(user.models, "{kind: KIND_GPU gpus: 1}"), section)
    assert placed_gpus(plan) == {0: [1], 2: [1], 4: [1]} and "names GPU 1" in plan.skipped[0][1]
    with pytest.raises(InputError, match="names GPU 1"):
        plan_of(user.models, section | {"gpu_counts": 1})


@pytest.mark.parametrize("config", [f'backend: "openvino" max_batch_size: 4 {TENSORS}', ""])
def test_openvino_gets_cpu_instances(user, config):
    write_model(user.models, "m", None, config, {})
    (user.models / "m/1/model.xml").touch()
    plan = plan_of(user.models)
    kinds = {group.kind for one in plan.space.variants() for group in plan.render(one)[0].config.instance_group}
    assert kinds == {KIND_CPU}


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        (
            "for model 'm': configuration specified max-batch 32 but TensorRT engine only supports max-batch 6",
            {1, 2, 4, 6},
        ),
        ("unexpected configuration maximum batch size 32 for 'm_0', model maximum is 3", {1, 2, 3}),
        ("Triton serves another config of 'm': max_batch_size is 8, not 32.", {8}),
        ("it ran out of patience", {1, 2, 4, 8, 16, 32, 64, 128}),
    ],
)
def test_a_refusal_that_names_the_largest_batch_bounds_the_search(user, text, sizes):
    plan = plan_of(sleeper(user.models, batch=2), BRUTE)
    refused = next(one for one in plan.space.variants() if one.models[0].max_batch_size == 32)
    assert preferred_by_limit(plan.taught_by(refused, Failure(LOAD_REFUSED, "Refused.", (text,)))).keys() == sizes


@pytest.mark.parametrize(("path", "is_learnt"), [("optimization.cuda.graphs", True), ("parameters.engine", False)])
def test_a_limit_holds_for_all_tuned_values_only_if_they_share_an_engine(user, path, is_learnt):
    plan = plan_of(sleeper(user.models), {"tune": {path: ["false", "true"]}})
    refused = next(one for one in plan.space.variants() if one.models[0].max_batch_size == 32)
    assert bool(plan.taught_by(refused, Failure(LOAD_REFUSED, "engine only supports max-batch 12")).bounds) == is_learnt
