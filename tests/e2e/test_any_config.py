"""When the real Triton loads a config, it loads each of its variants, and they differ only in what is searched."""

import itertools
import random
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import tritonclient.grpc as grpc_client
from google.protobuf import json_format
from tritonclient.utils import InferenceServerException

from tests.support.plans import configs_of, plan_of
from tests.support.triton import own_triton
from tritune.agent.servers import readback
from tritune.common import model_config
from tritune.coordinator.engines.triton.configs import as_plain, flatten, from_plain

FIXED = {
    "name": "m",
    "backend": "idle",
    "input": [{"name": "IN", "data_type": "TYPE_FP32", "dims": [4]}],
    "output": [{"name": "OUT", "data_type": "TYPE_FP32", "dims": [4]}],
}
FIXED_NAMES = {f"inference.ModelConfig.{name}" for name in FIXED}
# These name files, tensors, agents or GPUs that are not there, so no config with them would load.
ABSENT = {
    *("platform", "runtime", "ensemble_scheduling", "model_repository_agents", "batch_input", "batch_output"),
    *(
        "gpus",
        "secondary_devices",
        "profile",
        "control_input",
        "state",
        "version_policy",
        "response_cache",
        "model_metrics",
    ),
}
SIZES = [1, 2, 3, 4, 6, 8, 8]
LIKELY_VALID = {
    "max_batch_size": [0, 3, 8, 8, 8, 8, 24],
    "kind": ["KIND_AUTO", "KIND_CPU", "KIND_MODEL"],
    "count": [1, 2],
    "priority_levels": [0, 0, 8],
    "priority_queue_policy": [{}],
    "inputs": [{"IN": {"data_type": "TYPE_FP32", "dims": [4], "zero_data": True}}],
    "max_sequence_idle_microseconds": [10**5, 10**6],
}
ALWAYS = {"max_batch_size", "inputs", "batch_size", "max_candidate_sequences", "default_priority_level"}
SEARCHED = ("max_batch_size", "instance_group[0].count", "dynamic_batching.max_queue_delay_microseconds")
TIED = ("preferred_batch_size", "max_candidate_sequences", "].batch_size", "graph_spec")
SECTIONS = [
    {"run_config_search_mode": "brute", "run_config_search_max_instance_count": 2}
    | {"run_config_search_min_model_batch_size": 2, "run_config_search_max_model_batch_size": 32},
    {"model_config_parameters": {"max_batch_size": [2, 16], "instance_group": [{"count": 3}]}},
    {"run_config_search_disable": True, "tune": {"max_batch_size": [1, 5, 64]}},
]


def draw_value(field, chance):
    if field.name in LIKELY_VALID:
        return chance.choice(LIKELY_VALID[field.name])
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, value = field.message_type.fields
        return {draw_value(key, chance): draw_value(value, chance)}
    draw = {
        field.CPPTYPE_MESSAGE: lambda: draw_message(field.message_type, chance),
        field.CPPTYPE_ENUM: lambda: chance.choice(field.enum_type.values).name,
        field.CPPTYPE_BOOL: lambda: chance.random() < 0.5,
        field.CPPTYPE_STRING: lambda: "".join(chance.choices("abcdef", k=4)),
        field.CPPTYPE_FLOAT: lambda: chance.choice([0.25, 1.0]),
    }.get(field.cpp_type, lambda: chance.choice(SIZES))
    return [draw() for _ in range(chance.randint(1, 2))] if field.is_repeated else draw()


def draw_message(descriptor, chance):
    fields = [field for field in descriptor.fields if field.name not in ABSENT and field.full_name not in FIXED_NAMES]
    chosen = [
        field for field in fields if not field.containing_oneof and (field.name in ALWAYS or chance.random() < 0.6)
    ]
    for choice in descriptor.oneofs:
        rivals = [field for field in fields if field in choice.fields]
        chosen += chance.sample(rivals, 1) if rivals and chance.random() < 0.85 else []
    return {field.name: draw_value(field, chance) for field in chosen}


@pytest.fixture
def load(user):
    if not shutil.which("gcc"):
        pytest.skip("the idle backend needs gcc")
    backend = user.folder / "backends/idle/libtriton_idle.so"
    backend.parent.mkdir(parents=True)
    source = Path(__file__).parents[1] / "support/idle_backend.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", backend, source], check=True)
    (user.folder / "served/m/1").mkdir(parents=True)
    (user.models / "m/1").mkdir(parents=True)
    flags = ("--model-control-mode=explicit", f"--backend-directory={backend.parents[1]}")
    with own_triton(user.folder / "served", *flags, environment=user.environment) as server:
        client, numbers = grpc_client.InferenceServerClient(server.grpc), itertools.count()

        def load(config):
            # Triton would keep the instances of a config that differs only in their number.
            plain = as_plain(config) | {"metric_tags": {"load": str(next(numbers))}}
            client.load_model(
                "m", config=json_format.MessageToJson(from_plain(plain), preserving_proto_field_name=True)
            )
            served = client.get_model_config("m").config
            served.ClearField("metric_tags")
            served.metric_tags.update(config.metric_tags)
            return served

        yield load


@pytest.mark.long
def test_triton_loads_every_variant_of_a_config_that_it_loads(user, load):
    seen = Counter()
    for seed in range(100):
        original = from_plain(draw_message(model_config.parse().DESCRIPTOR, random.Random(seed)) | FIXED)
        try:
            served = load(original)
        except InferenceServerException:
            continue
        (user.models / "m/config.pbtxt").write_text(model_config.render(original))
        seen["originals"] += 1
        for section in SECTIONS if original.max_batch_size else SECTIONS[:1]:
            plan = plan_of(user.models, section, {"m": served})
            assert all("batches of more than" in what for what, _ in plan.skipped), seed
            for (config,) in configs_of(plan):
                assert readback.difference(config, load(config)) == "", seed
                changed = changed_paths(original, config)
                tied = {tie for tie in TIED for path in changed if tie in path}
                is_resized = config.max_batch_size != original.max_batch_size
                assert is_resized or tied <= {"preferred_batch_size"}, seed  # That one also limits batches.
                assert {path for path in changed if not any(tie in path for tie in TIED)} <= set(SEARCHED), seed
                seen.update(["variants", *tied, *["groups"] * (len(config.instance_group) > 1)])
    assert seen["originals"] >= 50 and seen["variants"] >= 700 and all(seen[tie] for tie in (*TIED, "groups")), seen


def changed_paths(original, config):
    before, after = flatten(original), flatten(config)
    # An empty section shows as a path of its own, until it gets a field.
    pairs = {path: (before.get(path), after.get(path)) for path in before | after}
    return {path for path, (was, now) in pairs.items() if was != now and "{}" not in (was, now)}
