"""Open loops on a real Triton. The models are slow, so that a busy host's jitter is small beside their latency."""

import json
import re
import urllib.request

import numpy as np
import pytest
import yaml

from tests.support import todays_perf_analyzer, traffic
from tests.support.models import ensemble, sleeper, streamer
from tests.support.triton import own_triton
from tests.support.user import ONE_POINT

QUICK = ONE_POINT | {"slow_host_tolerance": 0}
SECRET = 987_654


@pytest.mark.parametrize("data", ["FP32", "FP16"], ids=["perf_analyzer", "our own client"])
def test_a_log_is_replayed_with_its_bursts_and_inputs(user, data):
    sleeper(user.models, data=data, count=1, own_ms=30, journal=user.folder / "journal")
    times = traffic.bursts(2, 12, 0.8)
    traffic.write_log(user.folder / "log.jsonl", times, lambda number: {"IN": [number, 0, 0, 0]})
    output = user.profile(**QUICK, traffic="log.jsonl", traffic_scale=1)
    best = user.best()
    assert 0.98 < best["metrics"]["perf_latency_p99"] / traffic.latencies_ms(times, 30).max() < 1.5
    assert best["load"] == {"request_rate": 15, "traffic_scale": 1} and "It was replayed whole" in output
    assert best["capacity"]["bound"] == "lower" and best["capacity"]["replicas"] == 2
    assert set(np.loadtxt(user.folder / "journal")[:, 1]) == set(range(24))


def test_no_payload_of_a_log_is_kept_even_where_the_server_quotes_it(user):
    sleeper(user.models, own_ms=50, rejects=5)
    traffic.write_log(user.folder / "log.jsonl", np.arange(24) / 12, lambda n: {"IN": [n, SECRET, 0, 0]})
    output = user.profile(**QUICK, traffic="log.jsonl", traffic_scale=1, skip_summary_reports=None)
    assert f"rejects this row: [[5.0, {SECRET}.0" in output and user.best()["metrics"]["error_rate"] > 0
    kept = [path.read_bytes() for name in ("checkpoints", "results") for path in (user.folder / name).iterdir()]
    assert not any(str(SECRET).encode() in one for one in [*kept, " ".join(user.summary_pdf()).encode()])


@pytest.mark.long
def test_overload_is_told_from_a_generator_that_fell_behind(user):
    """Twenty a second is the model's most. No generator sends a million a second."""
    sleeper(sleeper(user.models, own_ms=50), "quick", batch=512, extra="dynamic_batching {}", own_ms=0)
    log = traffic.write_log(user.folder / "log.jsonl", [*traffic.bursts(1, 3000, 1, 1e-7), 1.0])
    models = {
        "m": {"arrivals": "constant", "request_rate": [10, 24, 120]},
        "quick": {"traffic": log, "traffic_scale": 1},
    }
    output = user.profile(**QUICK, profile_models=models, status=1)
    rows = {row["Request Rate"]: row for row in user.rows()}
    assert [rows[rate]["Overloaded"] for rate in ("10", "24", "120")] == ["No", "Yes", "Yes"]
    assert 15 < float(rows["120"]["Throughput (infer/sec)"]) < 20.5
    assert "No point of 'quick' could be measured. The load generator fell behind" in output


@pytest.mark.long
def test_a_pipeline_gets_a_plan_whose_manifest_uses_what_triton_exports(user):
    ensemble(sleeper(sleeper(user.models, "a", own_ms=5), "b", own_ms=25), "m", ["a", "b"])
    user.profile(**QUICK, concurrency=1, target_rate=400, latency_budget=250, skip_summary_reports=None)
    best, page = user.best(), user.summary_pdf()[0]
    capacity = best["capacity"]
    assert (
        best["load"] == {"concurrency": 1} and 15 < capacity["request_rate"] < 39 and capacity["arrivals"] == "poisson"
    )
    assert (
        f"{capacity['replicas']} replicas" in page
        and "One replica holds" in page
        and "Each replica in the plan" in page
    )
    spec = yaml.safe_load((user.folder / "autoscaling/m-keda.yaml").read_text())["spec"]
    trigger = spec["triggers"][0]["metadata"]
    assert spec["maxReplicaCount"] * float(trigger["threshold"]) >= 400
    with own_triton(user.folder / "best_model_repository") as server:
        request = {"inputs": [{"name": "IN", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4]}]}
        assert server.ask("models/m/infer", request)
        exported = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.metrics_url).read().decode()
    assert (
        "".join(re.search(r'rate\((\w+\{)namespace="default",(.*)\}\[', trigger["query"]).groups()) + ',version="1"} 1'
        in exported
    )


@pytest.mark.long
def test_no_more_sequences_are_opened_than_the_model_has_slots_for(user):
    sleeper(user.models, batch=2, extra="sequence_batching { max_sequence_idle_microseconds: 5000000 }", own_ms=50)
    user.profile(**QUICK, arrivals="constant", request_rate=10)
    assert 50 < user.best()["metrics"]["perf_latency_p99"] < 300


@pytest.mark.long
def test_streams_and_models_that_share_a_host_are_measured_by_todays_perf_analyzer(user):
    sleeper(streamer(user.models, first_ms=80, next_ms=5), own_ms=60)
    user.profile(
        **QUICK,
        profile_models={"m": {"request_rate": 8}, "llm": {"request_rate": 6, "output_length": 4}},
        run_config_profile_models_concurrently_enable=True,
        arrivals="constant",
        perf_analyzer_path=todays_perf_analyzer.install(),
    )
    plain, tokens = (user.best("m,llm")["by_model"][name]["metrics"] for name in ("m", "llm"))
    assert plain["perf_throughput"] == pytest.approx(8) and 60 < plain["perf_latency_p50"] < 100
    assert tokens["output_token_throughput"] == pytest.approx(24) and 80 < tokens["time_to_first_token_p50"] < 130


@pytest.mark.parametrize(("lengths", "is_named"), [(range(1, 41), True), ([7] * 40, False)])
def test_requests_of_differing_shapes_are_named_as_what_keeps_batches_small(user, lengths, is_named):
    sleeper(user.models, dims="-1", extra="dynamic_batching {}", own_ms=10)
    (user.folder / "data.json").write_text(json.dumps({"data": [{"IN": [1.0] * length} for length in lengths]}))
    user.profile(**QUICK, concurrency=32, perf_analyzer_flags={"input-data": "data.json"})
    found = {one["kind"]: one["next"] for one in user.best()["limited_by"]}
    assert ("differing_shapes" in found) == is_named
    assert not is_named or all(word in found["differing_shapes"] for word in ("padding", "buckets", "ragged"))


def test_a_language_model_on_triton_gets_a_logs_lengths(user):
    streamer(user.models, "m", first_ms=5, next_ms=1)
    rows = [f"{traffic.START + 0.11 * number},2000,{5 + 20 * (number % 2)}" for number in range(10)]
    (user.folder / "log.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    output = user.profile(**QUICK, traffic="log.csv", traffic_scale=1)
    assert user.best()["metrics"]["output_sequence_length"] == pytest.approx(15, abs=1)
    assert "made-up prompts, with the lengths of those in log.csv" in output and "were asked for" not in output


def test_a_model_on_triton_that_ends_its_answers_early_is_warned_of(user):
    streamer(user.models, "m", first_ms=5, next_ms=1)
    code = user.models / "m/1/model.py"
    code.write_text(code.read_text().replace('inputs.get("max_tokens", 8)', "4"))
    assert "Answers of 12 tokens were asked for, and they had 4" in user.profile(
        **QUICK, concurrency=1, output_length=12
    )
