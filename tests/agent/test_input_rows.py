"""Sampling the user's input files."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritune.agent.failures import TrialFailed
from tritune.agent.load.triton.input_rows import InputRows
from tritune.common import json_tokens
from tritune.common.row_order import row_order

ROWS = st.lists(st.dictionaries(st.text(), st.lists(st.text() | st.integers(), max_size=3), max_size=3), min_size=1)


def rows_of(folder, *documents, in_sequence=False):
    paths = [folder / f"{index}.json" for index in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(document if isinstance(document, str) else json.dumps(document))
    return InputRows(paths, in_sequence)


def sample(rows, numbers, folder):
    rows.write(numbers, folder / "sample.json")
    return json.loads((folder / "sample.json").read_text())


@pytest.mark.parametrize("count", [32, 64, 160])
def test_a_short_run_gets_its_share_of_costly_rows_wherever_they_are(count):
    for is_costly in (lambda row: row >= 1500, lambda row: row < 500, lambda row: row % 4 == 0):
        assert is_costly(row_order(2000, 0, 0, count)).mean() == pytest.approx(0.25, abs=0.05)


@given(st.integers(1, 300), st.integers(0, 1001), st.integers(0, 700))
def test_every_row_comes_once_in_each_round_and_any_stretch_is_the_same_again(rows, draw, first):
    order = row_order(rows, draw, 0, 3 * rows + first)
    assert all(sorted(one) == list(range(rows)) for one in np.split(order[: 3 * rows], 3))
    assert list(row_order(rows, draw, first, rows)) == list(order[first : first + rows])


@given(ROWS, st.integers(1, 40), st.sampled_from([None, 2]))
def test_rows_are_found_whatever_their_strings_hold(tmp_path_factory, data, chunk_bytes, indent):
    folder = tmp_path_factory.mktemp("rows")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_tokens, "CHUNK_BYTES", chunk_bytes)
        rows = rows_of(folder, json.dumps({"note": ["data", {"data": [{}]}], "data": data}, indent=indent))
    assert sample(rows, range(rows.count)[::-1], folder) == {"data": data[::-1]}


def test_expected_outputs_stay_with_their_rows_over_several_files_and_nan_stays(tmp_path):
    first = '{"validation_data": [{"OUT": [1]}, {"OUT": [2]}], "data": [{"IN": [1]}, {"IN": [NaN]}]}'
    rows = rows_of(tmp_path, first, {"data": [{"IN": [3]}], "validation_data": [{"OUT": [3]}]})
    found = sample(rows, [2, 1], tmp_path)
    assert found["validation_data"] == [{"OUT": [3]}, {"OUT": [2]}]
    assert found["data"][0] == {"IN": [3]} and np.isnan(found["data"][1]["IN"][0])


def test_the_steps_of_a_sequence_stay_in_their_order(tmp_path):
    steps = [{"IN": [number]} for number in range(4)]
    assert rows_of(tmp_path, {"data": steps}, in_sequence=True).count == 1
    rows = rows_of(tmp_path, {"data": [steps[:3], steps[3:]]}, in_sequence=True)
    assert sample(rows, [1, 0], tmp_path) == {"data": [steps[3:], steps[:3]]}
    assert rows.first_request(1) == steps[3]
    assert rows_of(tmp_path, {"data": [steps[:3], steps[3:]]}).count == 4


def test_a_large_file_is_sampled_in_little_memory(tmp_path):
    path = tmp_path / "large.json"
    path.write_text('{"data": [' + ",".join(['{"IN": [' + "0.123456," * 9000 + "1]}"] * 800) + "]}")
    tracemalloc.start()
    rows = InputRows([path], False)
    rows.write(chosen := rows.choose(0, 0, 500, 10**6), tmp_path / "sample.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.count == 800 and len(chosen) == 12 and max(chosen) > 600
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize(("text", "cause"), [('{"data": [{"IN": [1', "cut off"), ('{"rows": [{}]}', "no request")])
def test_a_broken_file_is_named_as_such(tmp_path, text, cause):
    with pytest.raises(TrialFailed, match=cause):
        rows_of(tmp_path, text)
