"""Checkpoints of Triton Model Analyzer."""

import json

import pytest
from hypothesis import given, settings

from tests.support.strategies import damaged, json_values
from tritune.common.errors import InputError
from tritune.coordinator.checkpoint import peer

NO_PDFS = ("--skip-summary-reports", "--skip-detailed-reports")


def document(rates=(100, 400)):
    """A BLS model swept over request rates, in the layout that the peer writes."""

    def variant(name, count):
        config = {
            "name": name,
            "backend": "python",
            "maxBatchSize": 4,
            "instanceGroup": [{"count": count, "kind": "KIND_CPU"}],
        }
        return {
            "model_config": config,
            "variant_name": f"{name}_config_{'default' if count == 1 else 0}",
            "cpu_only": True,
        }

    def measurement(rate, capacity):
        figures = [["perf_throughput", {"_value": min(rate, capacity)}], ["perf_latency_p99", {"_value": 12.5}]]
        load = {"batch-size": 1, "concurrency-range": None, "request-rate-range": rate}
        return {
            "_gpu_data": {},
            "_model_config_measurements": [{"_model_specific_pa_params": load, "_non_gpu_data": figures}],
        }

    results = {
        str(count): [
            {
                "_model_run_configs": [
                    {
                        "_model_name": "bls",
                        "_model_config_variant": variant("bls", count),
                        "_composing_config_variants": [variant("add", count)],
                    }
                ]
            },
            {str(rate): measurement(rate, 160 * count) for rate in rates},
        ]
        for count in (1, 2)
    }
    return {
        "ResultManager.results": {"_results": {"bls": results}},
        "ResultManager.server_only_data": {},
        "MetricsManager.gpus": {},
    }


@pytest.mark.parametrize("name", ["single-model", "multi-model", "ensemble"])
def test_real_checkpoints_give_their_golden_tables(user, tritune, shared, name):
    source = shared / "data/peer-checkpoints" / name
    tritune("import", source / "0.ckpt", "-s", "kept")
    assert "already holds" in tritune("import", source, "-s", "kept")
    tritune("report", "-s", "kept", "-e", "out")
    for golden in source.glob("golden-*.csv"):
        ours = user.folder / "out/results" / golden.name.removeprefix("golden-")
        assert ours.read_text().splitlines() == golden.read_text().strip().splitlines()
    assert len(list(user.folder.rglob("*.pdf"))) == 4


def test_request_rates_and_bls_members_come_through(user, tritune):
    (user.folder / "checkpoints").mkdir()
    (user.folder / "checkpoints/0.ckpt").write_text(json.dumps(document()))
    assert "Reading Model Analyzer's" in tritune("report", *NO_PDFS)
    rows = [(row["Model Config Path"], row["Request Rate"], row["Overloaded"]) for row in user.rows()]
    assert rows[:2] == [
        ("bls_config_default: add_config_default", "100", "No"),
        ("bls_config_default: add_config_default", "400", "Yes"),
    ]
    assert user.best("bls")["load"] == {"request_rate": 100}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (json.dumps(document()).encode()[:500], "cut off"),
        (b'{"a": 1}', "has no"),
        (b"\x80\x04.", "pickle"),
        (b"[" * 10**5, "not JSON"),
    ],
    ids=["cut", "foreign", "pickle", "deep"],
)
def test_a_bad_file_changes_nothing(user, tritune, data, message):
    (user.folder / "0.ckpt").write_bytes(data)
    assert message in tritune("import", "0.ckpt", "-s", "kept", status=2)
    assert not (user.folder / "kept").exists()


def test_a_file_past_the_limit_is_refused_unread(user, tritune):
    with (user.folder / "0.ckpt").open("wb") as file:
        file.truncate((peer.MOST_MB + 1) << 20)
    assert "limit of 500 MB" in tritune("import", "0.ckpt", status=2)


@settings(max_examples=300)
@given(data=damaged(json.dumps(document((100,))).encode()) | json_values(document((100,))))
def test_any_file_gives_records_or_a_clear_error(tmp_path, data):
    (tmp_path / "0.ckpt").write_bytes(data)
    try:
        assert peer.translate(tmp_path / "0.ckpt")
    except InputError as error:
        assert "0.ckpt" in str(error)
