"""Input data is encoded against the served config, and a refusal names the file, the row and the tensor."""

import base64
import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import sleeper, streamer, write_model
from tests.support.plans import plan_of
from tests.support.strategies import json_values
from tritune.agent.load.triton import tensors
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.trial import Load
from tritune.coordinator.plan.triton import input_encoding, inputs, tensor_values


def b64(raw):
    return {"b64": base64.b64encode(raw).decode()}


def sent(user, data, dims, document, **flags):
    """Returns each row's tensor as the agent reads it, without the batch."""
    sleeper(user.models, data=data, dims=dims)
    if document is not None:
        (user.folder / "d").write_text(json.dumps(document))
    plan = plan_of(user.models, perf_analyzer_flags={"input-data": str(user.folder / "d"), **flags})
    _, bundle = plan.trial(plan.space.first_point(), Hardware())
    contents = (one if isinstance(one, bytes) else one.read_bytes() for _, one in bundle.blobs.values())
    rows = json.loads(next(one for one in contents if one.startswith(b'{"data"')))["data"]
    return [tensors.request_of(Load("m"), plan.models[0].served, row)[0][2][0].tolist() for row in rows]


@pytest.mark.parametrize(
    ("data", "dims", "value", "expected"),
    [
        ("FP16", "2", [0.5, 3], [0.5, 3.0]),
        ("BF16", "2", [1.0, 3.14159], [1.0, 3.140625]),
        ("FP32", "2, 2", [[1, 2], [3, "4.5"]], [[1.0, 2.0], [3.0, 4.5]]),
        ("FP32", "-1, -1", [[1, 2, 3], [4, 5, 6]], [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]),
        ("FP32", "-1, 2", [1, 2, 3, 4], [[1.0, 2.0], [3.0, 4.0]]),
        ("FP32", "2", [[1, 2]], [1.0, 2.0]),
        ("FP32", "-1", {"content": [1, 2], "shape": [1, "2"]}, [1.0, 2.0]),
        ("FP32", "-1", [], []),
        ("INT64", "3", [12.0, " 7", 2**62 + 1], [12, 7, 2**62 + 1]),
        ("UINT64", "2", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("INT32", "1", 5, [5]),
        ("INT32", "-1", {"content": "5"}, [5]),
        ("INT16", "2", b64(struct.pack("<2h", -1, 9)), [-1, 9]),
        ("UINT8", "-1", {"content": b64(b"abc"), "shape": [3]}, [97, 98, 99]),
        ("BOOL", "4", [True, 0, "false", "1"], [True, False, False, True]),
        ("STRING", "1", "café", ["café".encode()]),
        ("STRING", "-1", ["", 12, b64(b"\xff")], [b"", b"12", b"\xff"]),
        ("STRING", "2", b64(b"\1\0\0\0a\2\0\0\0bc"), [b"a", b"bc"]),
        ("STRING", "1", b64(b"\xff\xd8\xff\xe0 a JPEG"), [b"\xff\xd8\xff\xe0 a JPEG"]),
    ],
)
def test_each_form_gives_the_tensor_that_was_meant(user, data, dims, value, expected):
    assert sent(user, data, dims, {"data": [{"IN": value}]}) == [expected]


@pytest.mark.parametrize(
    ("data", "dims", "value", "cause"),
    [
        ("INT32", "2", [1, 2.5], "2.5 is no whole number"),
        ("INT64", "2", [1, 1e17], "lost its last digits"),
        ("UINT8", "2", [1, 256], "256 is beyond the range of UINT8"),
        ("FP16", "2", [1, 70000], "beyond the range of FP16"),
        ("FP32", "2", [1, "0,5"], '"0,5" is not a number'),
        ("FP32", "2", [1, None], "null is not a number"),
        ("FP32", "2", [1, 2, 3], "it has 3 values, and its shape [2] takes 2"),
        ("FP32", "2", [[1, 2], [3, 4]], "one request in each row"),
        ("FP32", "2, 1, 3", [[1, 2], [3, 4], [5, 6]], "nest as [3, 2]"),
        ("FP32", "-1, -1", [1, 2, 3, 4], "many shapes"),
        ("FP32", "-1, -1", [[1, 2], [3]], "differ in length"),
        ("FP32", "2", {"content": [1, 2], "shape": [-1]}, "none of them -1"),
        ("FP32", "2", {"data": [1, 2]}, "it has the keys"),
        ("FP32", "2", {"b64": "not base64!"}, "not Base64"),
        ("STRING", "1", [None], "where text belongs"),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_refusal_names_the_file_the_row_and_the_tensor(user, monkeypatch, data, dims, value, cause, is_large):
    if is_large:
        monkeypatch.setattr(inputs, "_LOADED_MB", 0)
    good = np.ones([abs(int(size)) for size in dims.split(",")], int).tolist()
    with pytest.raises(InputError) as raised:
        sent(user, data, dims, {"data": [{"IN": good}, {"IN": value}]})
    assert f"{user.folder}/d, row 2, input 'IN': " in str(raised.value) and cause in str(raised.value)


def test_a_large_file_is_encoded_row_by_row(user, monkeypatch):
    monkeypatch.setattr(inputs, "_LOADED_MB", 0)
    monkeypatch.setattr(input_encoding, "_MOST_BYTES_IN_MEMORY", 0)
    document = {"about": {"data": [{"x": 1}]}, "data": [{"IN": [[1], [2]]}, {"IN": [3, "4"]}]}
    assert sent(user, "FP16", "2", document) == [[1.0, 2.0], [3.0, 4.0]]


def test_a_folder_is_one_request(user):
    (user.folder / "d").mkdir()
    (user.folder / "d/.DS_Store").touch()
    (user.folder / "d/IN").write_bytes(b"one\r\ntwo\r\n")
    assert sent(user, "STRING", "-1", None) == [[b"one", b"two"]]
    (user.folder / "d/IN").write_bytes(struct.pack("<2f", 1, 2))
    assert sent(user, "FP32", "-1, -1", None, shape="IN:2,1") == [[[1.0], [2.0]]]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (
            {"data": [[{"IN": 1}], [{"IN": 1}, {"INN": 1}]]},
            "row 2, step 2: 'INN' is no input of 'm'. Did you mean 'IN'",
        ),
        ({"data": [{"IN": 1}, {}]}, "row 2: there are no values for the input 'IN'"),
        ({"data": [{"IN": 1}] * 2, "validation_data": [{"OUT": 1}]}, "one row for each of the 2"),
        ({"data": [{"IN": 1}], "validation_data": [{"OUT": "x"}]}, "row 1 of validation_data, output 'OUT'"),
    ],
)
def test_rows_that_do_not_name_the_models_tensors(user, document, cause):
    with pytest.raises(InputError, match=cause):
        sent(user, "FP32", "1", document)


@given(
    json_values({"content": [[1, 2.0], ["3", 4]], "shape": [2, 2], "b64": "AAAA"}),
    st.sampled_from(["FP16", "BF16", "INT8", "UINT64", "BOOL", "BYTES"]),
    st.lists(st.sampled_from([-1, 1, 2]), min_size=1, max_size=3),
)
def test_any_value_gives_a_tensor_of_the_models_dims_or_a_clear_error(text, data_type, dims):
    try:
        shape, _ = tensor_values.encode(json.loads(text), data_type, dims, None)
    except tensor_values.Misfit:
        return
    assert all(dim in (-1, size) for dim, size in zip(dims, shape, strict=True))


@pytest.mark.parametrize(
    ("given", "gives", "lengths", "has_tokens"),
    [
        ("STRING", "STRING", (128, 0), True),
        ("STRING", "FP32", (128, 0), False),
        ("INT16", "STRING", (0, 0), False),
        ("FP32", "INT16", (0, 0), False),
    ],
)
def test_a_stream_has_prompts_and_tokens_only_where_it_has_text(user, given, gives, lengths, has_tokens):
    config = f"""backend: "python" model_transaction_policy {{ decoupled: true }}
        input {{ name: "IN" data_type: TYPE_{given} dims: -1 }}
        output {{ name: "OUT" data_type: TYPE_{gives} dims: -1 }}"""
    write_model(user.models, "m", "streamer.py", config, {})
    if not lengths[0]:
        with pytest.raises(InputError, match="Add `shape: IN:"):
            plan_of(user.models)
    plan = plan_of(user.models, perf_analyzer_flags={"shape": "IN:1"})
    prompts = plan.trial(plan.space.first_point(), Hardware())[0].loads[0].prompts
    assert ((prompts.input_length, prompts.output_length), not prompts.without_tokens) == (lengths, has_tokens)


def test_requests_of_the_users_own_are_not_said_to_have_the_usual_lengths(user):
    (user.folder / "d").write_text('{"data": [{"text_input": "Hello"}]}')
    plan = plan_of(streamer(user.models, "m"), perf_analyzer_flags={"input-data": str(user.folder / "d")})
    assert plan.space.entries[0].lengths == ((0, 0),)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("depth", [600, 990, 100_000])
def test_input_data_that_nests_too_deeply_is_refused(user, monkeypatch, is_large, depth):
    if is_large:
        monkeypatch.setattr(inputs, "_LOADED_MB", 0)
    (user.folder / "d").write_text('{"data": [{"IN": ' + '{"a":' * depth + "1" + "}" * depth + "}]}")
    with pytest.raises(InputError, match="nests more than 100 levels"):
        sent(user, "FP32", "1", None)
