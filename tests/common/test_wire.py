import inspect

import msgspec
import pytest

from tests.support.simulated import hardware_of, work_out
from tritune.common import hardware, model_config, outcome, trial, wire
from tritune.common.errors import InputError
from tritune.common.metrics import METRICS, combine
from tritune.proto import agent_pb2 as pb

CLASSES = [
    kind
    for module in (trial, outcome, hardware)
    for _, kind in inspect.getmembers(module, inspect.isclass)
    if issubclass(kind, msgspec.Struct) and kind.__module__ == module.__name__
]


@pytest.mark.parametrize("kind", CLASSES)
def test_each_class_mirrors_its_message(kind):
    fields = getattr(pb, kind.__name__).DESCRIPTOR.fields
    assert set(kind.__struct_fields__) == {one.name for one in fields if not one.GetOptions().deprecated}


def test_an_outcome_crosses_the_wire_whole():
    result = work_out(model_config.parse(), trial.Load("m", 1, 4), hardware_of(gpus=2))
    assert wire.event_from_wire(pb.Event.FromString(wire.event_to_wire(result).SerializeToString())) == result


def test_addresses():
    assert wire.split_address("[::1]:5") == ("::1", 5)
    assert wire.split_address("gpu-a") == ("gpu-a", 7710)
    for bad in ("host:port", ":1", "http://host:1", "host:70000"):
        with pytest.raises(InputError):
            wire.split_address(bad)


def test_a_class_is_split_by_tritons_version_but_not_by_the_drivers():
    one = hardware_of()
    assert (
        one.class_id == msgspec.structs.replace(one, driver="1", gpus=(hardware.Gpu("other", "Sim A", 16010),)).class_id
    )
    assert len({one.class_id, hardware_of(triton="3").class_id, hardware_of(gpus=2).class_id}) == 3


def test_memory_adds_the_rest_averages_and_what_one_lacks_stays_absent():
    parts = [
        {"gpu_used_memory": 1, "gpu_utilization": 10, "gpu_power_usage": 5},
        {"gpu_used_memory": 2, "gpu_utilization": 30},
    ]
    assert combine(parts) == {"gpu_used_memory": 3, "gpu_utilization": 20}
    assert METRICS["time_to_first_token_p99"].header == "p99 Time To First Token (ms)"
