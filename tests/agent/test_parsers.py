"""perf_analyzer's CSV and export."""

import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import damaged, json_values
from tritune.agent.load.perf_analyzer.export import read_stream, read_timeline
from tritune.agent.load.perf_analyzer.report import BadReport, read_row

CSV = """p99 latency,Concurrency,Inferences/Second,Avg GPU Utilization,Max GPU Memory Usage,Total GPU Memory
9000,8,400,GPU-a:0.5;GPU-b:0.25;,GPU-a:2000000000;,GPU-a:8000000000;
5000,7,300,,,
"""
MS = 10**6


def export(outputs, requests=3, ends_empty=True):
    """Each request starts a second after the last; responses come after 50 ms, then every 10."""
    responses = [*outputs, *([dict.fromkeys(outputs[0], 12345)] if ends_empty else [])]
    made = [
        {
            "timestamp": start,
            "response_timestamps": [start + (50 + 10 * index) * MS for index in range(len(responses))],
            "response_outputs": responses,
        }
        for start in range(0, requests * 1000 * MS, 1000 * MS)
    ]
    boundaries = [0, 500 * MS, 600 * MS, requests * 1000 * MS]
    return json.dumps({"experiments": [{"requests": made, "window_boundaries": boundaries}]}).encode()


def tokens_per_request(file, responses):
    return read_stream(file, responses, "").tokens.counts.mean()


def test_columns_are_read_by_name_and_rows_by_load():
    row = read_row(CSV, 8)
    assert row.metrics == {"perf_throughput": 400, "perf_latency_p99": 9}
    first = {"gpu_used_memory": 2000, "gpu_total_memory": 8000, "gpu_free_memory": 6000, "gpu_utilization": 50}
    assert {gpu.uuid: gpu.metrics for gpu in row.gpus} == {"GPU-a": first, "GPU-b": {"gpu_utilization": 25}}
    assert read_row(CSV, 7).gpus == ()


def test_a_partial_report_is_no_result():
    with pytest.raises(BadReport, match="lacks the row"):
        read_row(CSV, 9)


def test_the_recorded_samples(shared):
    def row(name, load=1):
        return read_row((shared / "data/perf-analyzer" / f"{name}.csv").read_text(), load)

    assert [gpu.metrics["gpu_power_usage"] for gpu in row("gpu-metrics-full").gpus] == [123.456, 70.5]
    assert row("gpu-metrics-full").gpus[0].metrics["gpu_used_memory"] == pytest.approx(1234.56789)
    assert all("gpu_power_usage" not in gpu.metrics for gpu in row("gpu-metrics-nopower").gpus)
    assert row("gpu-metrics-endpoint-down").gpus == ()
    assert "perf_latency_avg" not in row("percentile-75-verbose").metrics
    assert row("rate-above-capacity", 200).metrics["perf_throughput"] == 44.8534
    assert row("decoupled-streaming").responses_per_s == 375.518


@pytest.mark.parametrize("ends_empty", [True, False])
@pytest.mark.parametrize(
    ("response", "tokens"),
    [
        ({"text_output": "a"}, 1),
        ({"text_output": "a\x02\0\0\0bc"}, 2),
        ({"text": "x", "output_ids": [4, 5]}, 2),
        ({"y": [0.5, 0.1]}, 1),
    ],
)
def test_tokens_are_counted_from_each_response(response, tokens, ends_empty):
    timeline = read_stream(io.BytesIO(export([response] * 4, ends_empty=ends_empty)), 4, "")
    assert list(timeline.tokens.counts) == [4 * tokens] * 3
    timings = timeline.between(0.5, 3).timings()
    assert list(timings["perf_latency"]) == pytest.approx([80, 80])
    assert list(timings["time_to_first_token"]) == [50, 50]
    assert list(timings["inter_token_latency"]) == [10 / tokens] * 6 * tokens


def test_the_timeline_is_that_of_the_last_experiment_whatever_the_tensors_hold():
    lead_in, real = (json.loads(export([{"OUT": "?"}], count, False))["experiments"][0] for count in (5, 3))
    timeline = read_timeline(json.dumps({"experiments": [lead_in, real]}).encode().replace(b"?", b"\xff"))
    assert timeline.seconds == 3 and list(timeline.latencies_ms) == pytest.approx([50] * 3)
    with pytest.raises(BadReport):
        read_timeline(b"")  # What perf_analyzer leaves when a tensor holds a NaN.


def test_a_large_export_with_raw_bytes_is_read_in_little_memory(tmp_path):
    path = tmp_path / "export.json"
    path.write_bytes(export([{"text_output": "?" * 5000}] * 4, requests=1500).replace(b"?", b"\xff"))
    tracemalloc.start()
    with path.open("rb") as file:
        assert tokens_per_request(file, 4) == 4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10


@given(damaged(CSV.encode()) | st.binary())
def test_any_report_gives_a_row_or_a_clear_error(data):
    try:
        assert read_row(data.decode(errors="replace"), 8).metrics["perf_throughput"] > 0
    except BadReport as error:
        assert "report" in str(error)


@given(damaged(export([{"text_output": "a"}] * 2)) | json_values(json.loads(export([{"ids": [1]}] * 2))))
def test_any_export_gives_metrics_or_a_clear_error(data):
    try:
        assert tokens_per_request(io.BytesIO(data), 2) > 0
        assert read_timeline(data).seconds > 0
    except BadReport as error:
        assert "export" in str(error)
