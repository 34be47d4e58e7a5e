"""An automatic variant takes every request that the default takes, and limits its batches by a preferred size."""

import pytest
from msgspec.structs import replace

from tests.support.models import ensemble, sleeper, write_model
from tests.support.plans import configs_of, plan_of
from tritune.common import model_config
from tritune.common.outcome import LOAD_REFUSED, Failure
from tritune.common.points import Variant
from tritune.coordinator.checkpoint.contents import Contents
from tritune.coordinator.checkpoint.records import NamedVariant, OutputCheck
from tritune.coordinator.ranking.outputs import TOGETHER, Check

BRUTE = {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 1}
UP_TO_16 = {"run_config_search_max_model_batch_size": 16}
KEPT = {(8, 1), (8, 2), (8, 4), (8, 8), (16, 16)}
DELAY = "dynamic_batching.max_queue_delay_microseconds"


def sizes(plan, member=0):
    """Returns each max_batch_size with its batch limit, as the configs that Triton would be given have them."""
    return {(configs[member].max_batch_size, model_config.batch_limit(configs[member])) for configs in configs_of(plan)}


@pytest.mark.parametrize(
    "section",
    [
        {},
        BRUTE,
        {"run_config_search_mode": "optuna"},
        {"arrivals": "poisson", "request_rate": 10},
        {"run_config_search_min_model_batch_size": 1},
        {"tune": {DELAY: [0, 500]}},
        {"tune": {"instance_group.count": [2], "parameters.own_ms": [1, 2]}},
    ],
)
@pytest.mark.parametrize(
    "batcher", ["", "max_queue_delay_microseconds: 300", "preferred_batch_size: 4", "preferred_batch_size: [2, 8]"]
)
def test_every_search_keeps_the_defaults_size_and_tries_every_limit(user, section, batcher):
    sleeper(user.models, extra=f"dynamic_batching {{ {batcher} }}" if batcher else "")
    plan = plan_of(user.models, UP_TO_16 | section)
    assert sizes(plan) == KEPT and not plan.skipped
    assert {(one.max_batch_size, one.batch_limit) for one in plan.space.members[0].variants} == KEPT


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"run_config_search_max_model_batch_size": 4}, {(4, 1), (4, 2), (4, 4)}),
        ({"run_config_search_max_model_batch_size": 3}, {(3, 1), (3, 2), (3, 3)}),
        (UP_TO_16 | {"run_config_search_min_model_batch_size": 16}, {(16, 16)}),
        ({"tune": {"max_batch_size": [2, 16]}}, {(2, 2), (16, 16)}),
        ({"model_config_parameters": {"max_batch_size": [2], "dynamic_batching": {}}}, {(2, 2)}),
        # No preferred size limits the batches of a config with a queue delay.
        (UP_TO_16 | {"run_config_search_min_queue_delay_microseconds": 100}, {(8, 8), (16, 16)}),
        (UP_TO_16 | {"tune": {DELAY: [100, 500]}}, {(8, 8), (16, 16)}),
    ],
)
def test_the_users_own_range_or_list_holds(user, section, expected):
    assert sizes(plan_of(sleeper(user.models), section)) == expected


def test_a_size_that_triton_filled_in_is_kept(user):
    tensors = 'input { name: "IN" data_type: TYPE_FP32 dims: 4 } output { name: "OUT" data_type: TYPE_FP32 dims: 4 }'
    write_model(user.models, "m", "sleeper.py", f'backend: "python" {tensors}', {})
    served = model_config.parse(f"{tensors} max_batch_size: 8 dynamic_batching {{ preferred_batch_size: 8 }}")
    assert sizes(plan_of(user.models, UP_TO_16, {"m": served})) == KEPT


def test_a_model_that_insists_on_its_size_still_gets_smaller_batches(user):
    plan = plan_of(sleeper(user.models), UP_TO_16)
    refused = next(one for one in plan.space.variants() if one.models[0].max_batch_size == 16)
    failure = Failure(LOAD_REFUSED, "Triton serves another config of 'm': max_batch_size is 8, not 16.")
    assert sizes(plan.taught_by(refused, failure)) == KEPT - {(16, 16)}


def test_a_range_that_ends_above_a_sequence_models_own_takes_none_of_its_slots(user):
    sleeper(user.models, count=2, extra="sequence_batching { direct {} }")
    plan = plan_of(user.models, UP_TO_16 | {"run_config_search_max_instance_count": 3})
    found = {(one.instances, one.max_batch_size) for one in plan.space.members[0].variants}
    assert found == {(2, 8), (2, 16), (3, 8), (3, 16)}


def test_a_member_keeps_its_own_size_and_may_batch_below_its_ensembles(user):
    ensemble(sleeper(user.models, "a"), "m", ["a"], batch=4)
    assert sizes(plan_of(user.models, BRUTE | UP_TO_16)) == KEPT
    assert sizes(plan_of(user.models, BRUTE | {"run_config_search_max_model_batch_size": 2})) == {
        (4, 1),
        (4, 2),
        (4, 4),
    }


@pytest.mark.parametrize("names", [{}, {"bls_composing_models": "inner"}])
def test_a_bls_model_gathers_no_batch_that_its_member_would_refuse(user, names):
    sleeper(sleeper(user.models, "inner"), calls="inner")
    plan = plan_of(user.models, BRUTE | UP_TO_16 | names)
    pairs = {(model_config.batch_limit(caller), inner.max_batch_size) for inner, caller in configs_of(plan)}
    assert pairs == {(limit, size) for limit in (1, 2, 4, 8, 16) for size in (8, 16)} - {(16, 8)}
    larger = plan.space.default.with_model(1, plan.space.members[1].variants[-1])
    assert [one.max_batch_size for one in plan.space.with_fitting_members(larger).models] == [16, 16]


def test_a_bls_model_that_is_larger_than_its_member_already_is_not_held_to_it(user):
    sleeper(sleeper(user.models, "inner", batch=1), calls="inner")
    configs = configs_of(plan_of(user.models, BRUTE | UP_TO_16))
    assert (1, 16) in {(inner.max_batch_size, caller.max_batch_size) for inner, caller in configs}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("max_batch_size: 64", {8192, 16384}),
        ("max_num_tokens: 3000", {3000, 4096, 8192, 16384}),
        ("max_num_tokens: 32768", {32768}),
        ("enable_chunked_prefill: true", {1024, 2048, 4096, 8192, 16384}),
    ],
)
def test_tensorrt_llm_takes_prompts_as_long_as_its_default_does(user, written, expected):
    config = """backend: "python" model_transaction_policy { decoupled: true }
        input { name: "text_input" data_type: TYPE_STRING dims: 1 }
        input { name: "sampling_param_max_tokens" data_type: TYPE_INT32 dims: 1 optional: true }
        output { name: "text_output" data_type: TYPE_STRING dims: -1 }"""
    write_model(user.models, "m", "streamer.py", config, {})
    (user.models / "m/1/model.yaml").write_text(written)
    (setting,) = (one for one in plan_of(user.models).space.members[0].settings if "max_num_tokens" in one.path)
    assert set(map(int, setting.labels)) == expected


def test_a_variant_that_was_stored_without_its_preferred_size_is_the_plans_and_keeps_its_output_check(user):
    plan = plan_of(sleeper(user.models, extra="dynamic_batching { preferred_batch_size: 4 }"))
    default, check = plan.space.default, Check(TOGETHER, "outputs", (8,), largest_batch=4)
    stored = Variant((replace(default.models[0], preferred_size=0),))
    configs = (model_config.render(plan.render(default)[0].config),)
    contents = Contents()
    contents.add(NamedVariant("id", "m", "m_config_default", stored, ("m",), configs, ({},), output_key="outputs"))
    contents.add(OutputCheck(context="context", hardware="cpu", default="id", check=check))
    assert contents.variants["id"].variant == default and default.models[0].batch_limit == 4
    assert replace(check, batch_limits=(4,)) in contents.output_checks["context", "cpu", "id"]
