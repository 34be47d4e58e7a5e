"""A limit is replaced only by one on the same metric, or by null, wherever each of them is given."""

import itertools
import json

import pytest

import tritune as library
from simulated_host import Unruly
from tests.support.models import sleeper
from tests.support.simulated_profile import use_hosts
from tritune.coordinator.config.load import load
from tritune.coordinator.plan.goal import model_goal_of

P99, AVG, RATE = "perf_latency_p99", "perf_latency_avg", "perf_throughput"
EARLIER = [
    {"latency_budget": 100, "min_throughput": 5},
    {"constraints": {P99: {"max": 100}, RATE: {"min": 5}}},
]
LATER = [
    ({"constraints": {AVG: {"max": 70}}}, {P99: 100, RATE: 5, AVG: 70}),
    ({"constraints": {}}, {P99: 100, RATE: 5}),
    ({"constraints": {P99: {"max": 200}}}, {P99: 200, RATE: 5}),
    ({"latency_budget": 50}, {P99: 50, RATE: 5}),
    ({"min_throughput": 1}, {P99: 100, RATE: 1}),
    ({"latency_budget": None}, {RATE: 5}),
    ({"min_throughput": None}, {P99: 100}),
    ({"constraints": {P99: None}}, {RATE: 5}),
    ({"constraints": {P99: {"max": None}, RATE: {"max": None}}}, {RATE: 5}),
    ({"constraints": None}, {}),
    ({"constraints": {P99: {"max": 60}}, "latency_budget": None}, {P99: 60, RATE: 5}),
    ({"constraints": None, "latency_budget": 60}, {P99: 60}),
]


def as_flags(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", json.dumps(value))]


@pytest.mark.parametrize(("later", "expected"), LATER)
def test_the_top_level_a_section_and_flags_combine(tmp_path, later, expected):
    for earlier, places in itertools.product(EARLIER, itertools.combinations(("top", "section", "flags"), 2)):
        given = {"top": {}, "section": {}, "flags": {}} | dict(zip(places, (earlier, later), strict=True))
        config = {"model_repository": str(tmp_path / "models"), "profile_models": {"m": given["section"]}}
        (tmp_path / "c.yaml").write_text(json.dumps(config | given["top"]))
        flags = {name: json.dumps(value) for name, value in given["flags"].items()}
        options = load("profile", flags | {"config_file": str(tmp_path / "c.yaml")}, pytest.fail)
        assert {one.tag: one.bound for one in model_goal_of(options.profile_models["m"]).limits} == expected, places


@pytest.fixture
def reported(user, tritune, monkeypatch):
    sleeper(user.models)
    use_hosts(monkeypatch, Unruly())
    quick = ["--skip-summary-reports", "--skip-detailed-reports"]
    sweep = ["-m", "models", "--profile-models", "m", "--run-config-search-disable", "--confirm", 0]
    tritune("profile", *sweep, *quick, *as_flags(EARLIER[0]))

    def run(*flags, status=0):
        printed = tritune("report", *quick, *flags, status=status)
        return printed if status else limits_in(user.summary())

    return run


def limits_in(summary):
    return {one["metric"]: one.get("max", one.get("min")) for one in summary["models"]["m"]["best"]["margins"]}


def test_a_report_keeps_the_limits_of_its_sweep(user, reported):
    for later, expected in LATER:
        assert reported(*as_flags(later)) == expected
        assert limits_in(library.load().summary(**later)) == expected
        for config in (later, {"profile_models": {"m": later}}):
            (user.folder / "c.yaml").write_text(json.dumps(config))
            assert reported("-f", "c.yaml") == expected


def test_every_constraints_flag_holds(reported):
    flags = ["--constraints", f"{{{AVG}: {{max: 70}}}}", "--constraints", f"{{{RATE}: {{min: 9}}}}"]
    assert reported(*flags) == {P99: 100, RATE: 9, AVG: 70}


def test_a_value_that_is_only_left_out_lifts_nothing(user, reported):
    (user.folder / "c.yaml").write_text("latency_budget:\nconstraints:\n")
    assert reported("-f", "c.yaml") == reported("--constraints", "") == {P99: 100, RATE: 5}
    for text in (P99, f"{P99}:", f"{P99}: {{}}"):
        assert "has no bound" in reported("--constraints", text, status=2)
    assert "found nothing" in reported("--constraints", f"{P99}: {{max: }}", status=2)


def test_a_new_bound_that_contradicts_a_kept_one_is_refused(reported):
    assert "a min of 5 and a max of 2" in reported("--constraints", f"{RATE}: {{max: 2}}", status=2)
