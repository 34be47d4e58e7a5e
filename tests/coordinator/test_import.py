"""Checkpoints of Triton Model Analyzer."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from msgspec.structs import replace

from tests.support.strategies import damaged, json_values
from tritune.common.digest import digest
from tritune.common.errors import InputError
from tritune.coordinator.checkpoint.contents import Checkpoint
from tritune.coordinator.checkpoint.model_analyzer import reader
from tritune.coordinator.checkpoint.records import Measurement, NamedVariant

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


def config_of(label):
    """Variant n has n + 2 instances and a max batch size of 8 (n + 1), so that a row shows whose config it got."""
    model, _, number = label.rpartition("_config_")
    number = -1 if number == "default" else int(number)
    group = {"count": number + 2, "kind": "KIND_CPU"}
    return {"name": model, "backend": "python", "max_batch_size": 8 * (number + 1) or 4, "instance_group": [group]}


class Peer:
    """Files rows as the peer does: under the variants that take requests, beside the configs of the first row alone.

    `members_field` is where a release keeps a run's members, and tells the layout of that release.
    """

    def __init__(self, members_field="_composing_config_variants"):
        self.field, self.is_new = members_field, members_field == "_composing_config_variants"
        self.results, self.listed = {}, {}

    def stored(self, label):
        if not label.endswith("_default"):
            self.listed[label] = config_of(label)
        if self.is_new:
            return {"model_config": config_of(label), "variant_name": label, "cpu_only": True}
        return config_of(label) | {"name": label, "cpu_only": True}

    def add(self, throughput, *models, load=1, flags=""):
        """Each model is its variant's name, followed by its members' with spaces between."""
        key, runs, parts = "", [], []
        for label, *members in map(str.split, models):
            name = label.rpartition("_config_")[0]
            key += f"{label} -m {name}" if self.is_new else f"-m {label}"
            key += f" -b 1 -i grpc -f {label}-results.csv" + f" --concurrency-range={load}" * bool(load)
            key += f" {flags}" * bool(flags) + " --metrics-interval=1000"
            key += f" {','.join(members)}" * bool(members and self.field != "_ensemble_subconfigs")
            own = "_model_config_variant" if self.is_new else "_model_config"
            runs.append({"_model_name": name, own: self.stored(label), self.field: list(map(self.stored, members))})
            figures = [["perf_throughput", {"_value": throughput}], ["perf_latency_p99", {"_value": 12.5}]]
            parameters = {"batch-size": 1, "concurrency-range": load}
            parts.append({"_model_specific_pa_params": parameters, "_non_gpu_data": figures})
        variants = self.results.setdefault(",".join(run["_model_name"] for run in runs), {})
        pair = variants.setdefault(",".join(one.split()[0] for one in models), [{"_model_run_configs": runs}, {}])
        pair[1][key] = {"_gpu_data": {}, "_model_config_measurements": parts}
        return self

    def document(self):
        return {
            "ResultManager.results": {"_results": self.results},
            "ModelManager.model_variant_name_manager": {"_model_config_dicts": self.listed},
        }

    def save(self, user, folder="theirs"):
        (user.folder / folder).mkdir()
        (user.folder / folder / "0.ckpt").write_text(json.dumps(self.document()))
        return user.folder / folder / "0.ckpt"


def bls(*layout):
    made = Peer(*layout).add(100, "bls_config_default add_config_default sub_config_default")
    made.add(200, "bls_config_0 add_config_0 sub_config_0")
    made.add(400, "bls_config_0 add_config_4 sub_config_1")
    return made.add(300, "bls_config_0 add_config_default sub_config_1", load=2)


BLS_TABLE = [
    ("bls_config_0.2: add_config_4, sub_config_1", "2:CPU,6:CPU,3:CPU", "8,40,16", "400.0"),
    ("bls_config_0.3: add_config_default, sub_config_1", "2:CPU,1:CPU,3:CPU", "8,4,16", "300.0"),
    ("bls_config_0: add_config_0, sub_config_0", "2:CPU,2:CPU,2:CPU", "8,8,8", "200.0"),
    ("bls_config_default: add_config_default, sub_config_default", "1:CPU,1:CPU,1:CPU", "4,4,4", "100.0"),
]
PATH, THROUGHPUT = "Model Config Path", "Throughput (infer/sec)"


def table(user, headers=(PATH, "Instance Group", "Max Batch Size", THROUGHPUT)):
    return [tuple(row[header] for header in headers) for row in user.rows()]


@pytest.mark.parametrize("name", ["single-model", "multi-model", "ensemble"])
def test_real_checkpoints_give_their_golden_tables(user, tritune, shared, name):
    source = shared / "data/peer-checkpoints" / name
    assert "warning" not in tritune("import", source / "0.ckpt", "-s", "kept")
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


@pytest.mark.parametrize("layout", ["_composing_config_variants", "_composing_configs"])
def test_rows_that_differ_only_in_members_keep_their_own_configs(user, tritune, layout):
    output = tritune("import", bls(layout).save(user), "-s", "kept")
    assert "Imported 4 measurements" in output and "left out" not in output
    assert "different members, such as bls_config_0." in output and "does not reload members" in output
    for folder in ("kept", "theirs"):
        tritune("report", "-s", folder, *NO_PDFS)
        assert table(user) == BLS_TABLE
    assert user.best("bls")["variant"] == "bls_config_0.2"
    assert (user.folder / "output_model_repository/bls_config_0.2/config.pbtxt").exists()
    assert "count: 6" in (user.folder / "best_model_config/add/config.pbtxt").read_text()


def test_members_are_found_where_keys_do_not_name_them(user, tritune):
    made = Peer("_ensemble_subconfigs").add(100, "e_config_default a_config_default").add(200, "e_config_0 a_config_3")
    tritune("report", "-s", made.save(user).parent, *NO_PDFS)
    assert table(user)[0] == ("e_config_0: a_config_3", "2:CPU,5:CPU", "8,32", "200.0")


@pytest.mark.parametrize("layout", ["_composing_config_variants", "_composing_configs"])
def test_the_keys_of_concurrent_models_are_taken_apart(user, tritune, layout):
    made = Peer(layout).add(100, "b2_config_0 a_config_1", "2_config_0 c_config_0")
    made.add(200, "b2_config_0 a_config_12", "2_config_0 c_config_2")
    tritune("report", "-s", made.save(user).parent, *NO_PDFS)
    assert table(user, ("Model", PATH, "Max Batch Size")) == [
        ("b2,2", "b2_config_0.2,2_config_0.2: a_config_12, c_config_2", "8,8,104,24"),
        ("b2,2", "b2_config_0,2_config_0: a_config_1, c_config_0", "8,8,16,8"),
    ]


def test_every_row_that_is_left_out_is_named_with_its_reason(user, tritune):
    made, variant = bls(), "bls_config_0 add_config_0 sub_config_0"
    made.add(900, "bls_config_0 add_config_9 sub_config_0").listed.pop("add_config_9")
    made.add(0, variant, load=2).add(900, variant, load="4:16:4")
    made.add(900, variant, load=8).add(150, variant, load=8, flags="--measurement-interval=6000")
    path = made.save(user)
    outputs = [tritune("import", path, "-s", "kept") for _ in range(2)] + [tritune("report", "-s", "theirs", *NO_PDFS)]
    for output in outputs:
        assert "4 of 9 rows are left out" in output
        assert "add_config_9, sub_config_0 at batch size 1, concurrency 1: the checkpoint lacks the config" in output
        assert "concurrency 2: it has no throughput" in output
        assert "concurrency 4:16:4: its load is not one whole number" in output
        assert "concurrency 8: a later row measured the same again" in output
    assert user.column(THROUGHPUT) == ["400.0", "300.0", "200.0", "150.0", "100.0"]


def test_a_file_without_a_usable_row_says_why(user, tritune):
    path = Peer().add(0, "m_config_0").save(user)
    assert "m_config_0 at batch size 1, concurrency 1: it has no throughput" in tritune("import", path, status=2)
    assert not (user.folder / "checkpoints").exists()


@pytest.mark.parametrize(
    ("other", "flags", "load", "shown"),
    [
        ("m_config_0", "--shape=IN:1,4", 1, "--shape=IN:1,4"),
        ("m_config_0", "--request-intervals=gaps.txt", None, "--request-intervals=gaps.txt"),
        ("m_config_0", "-H Authorization: Bearer secret", 1, "-H ..."),
        ("m_config_0 add_config_0", "", 1, "the member add"),
    ],
)
def test_rows_of_another_workload_are_ranked_apart(user, tritune, other, flags, load, shown):
    made = Peer().add(100, "m_config_default").add(200, "m_config_0").add(900, other, flags=flags, load=load)
    output = tritune("import", made.save(user), "-s", "kept")
    assert f"m@2 (1 of them) has {shown}" in output and "Imported 3" in output and "secret" not in output
    tritune("report", "-s", "kept", *NO_PDFS[:1])
    assert table(user, ("Model", THROUGHPUT)) == [("m", "200.0"), ("m", "100.0"), ("m@2", "900.0")]
    assert len(list(user.folder.glob("reports/detailed/*/*.pdf"))) == 3


def test_a_rate_that_only_the_key_holds_comes_through(user, tritune):
    made = Peer("_ensemble_subconfigs")
    for rate in (50, 80):
        made.add(rate, "m_config_0", load=None, flags=f"--request-rate-range={rate}")
    tritune("report", "-s", made.save(user).parent, *NO_PDFS)
    assert user.column("Request Rate") == ["80", "50"]


def test_importing_again_repairs_what_an_earlier_release_imported(user, tritune):
    path = bls().save(user)
    records = reader.translate(path).records
    first = next(one.id for one in records if isinstance(one, NamedVariant) and one.name == "bls_config_0")
    with contextlib.closing(Checkpoint(user.folder / "kept", pytest.fail)) as old:
        for record in records:  # They put every row under the members of its variant's first.
            if isinstance(record, Measurement) and record.outcome.loads[0].metrics["perf_throughput"] > 200:
                old.save([replace(record, variant=first, key=digest(first, record.key))])
            elif "." not in getattr(record, "name", ""):
                old.save([record])
    assert "hides 1 of them" in tritune("report", "-s", "kept", *NO_PDFS)

    assert "repairs an earlier import" in tritune("import", path, "-s", "kept")
    assert "warning" not in tritune("report", "-s", "kept", *NO_PDFS)
    assert table(user) == BLS_TABLE and ": 4 measurements" in tritune("status", "-s", "kept")
    path.touch()
    assert "already holds the 4" in tritune("import", path, "-s", "kept")


def test_an_import_says_when_it_hides_another_sweep_or_is_hidden(user, tritune):
    first, second = bls().save(user), Peer().add(50, "bls_config_default").save(user, "others")
    tritune("import", first)
    assert "not the earlier ones" in tritune("import", second)
    assert "Reports show a later sweep of bls" in tritune("import", first)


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
        file.truncate((reader.MOST_MB + 1) << 20)
    assert "limit of 500 MB" in tritune("import", "0.ckpt", status=2)


@settings(max_examples=300)
@given(
    data=damaged(json.dumps(document((100,))).encode()) | json_values(document((100,))) | json_values(bls().document())
)
def test_any_file_gives_records_or_a_clear_error(tmp_path, data):
    (tmp_path / "0.ckpt").write_bytes(data)
    try:
        assert reader.translate(tmp_path / "0.ckpt").measurements
    except InputError as error:
        assert "0.ckpt" in str(error)
