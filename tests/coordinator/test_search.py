"""The search, on recorded tables and on worked-out models."""

import json
import random
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

import bench_surfaces
from replay import Surface, goal_of, replay
from tritune.common.metrics import METRICS
from tritune.common.outcome import Failure
from tritune.common.points import (
    CONFIRM,
    CURVE,
    FIRST_HOLD,
    HOLD,
    SEARCH,
    Demand,
    ModelVariant,
    Point,
    Proposal,
    Variant,
)
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.ranges import doubling, fine_steps
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan.stages import SAMPLERS, proposer_of
from tritune.coordinator.ranking.estimates import estimates
from tritune.coordinator.ranking.goal import Goal, Limit, ModelGoal
from tritune.coordinator.ranking.history import History
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.ranking.verdict import judge
from tritune.coordinator.search.space import Entry, Space

SCRIPTS = Path(__file__).parents[2] / "scripts"
DEFAULT = ModelVariant(1, 8, False, 0, "default")
SHAPES = tuple(ModelVariant(n, size, True, 0, f"{n}x{size}") for n in range(1, 5) for size in doubling(1, 64))


def space(loads=None, model_variants=SHAPES, written=False, **entry):
    low, high = (16, 8192) if entry.get("is_rate") else (1, 512)
    ladder = loads or doubling(low, high)
    return Space(
        (Member("m", DEFAULT, model_variants, written),),
        (Entry(0, loads or fine_steps(low, high), ladder, loads_written=bool(loads), **entry),),
    )


def figures(model_variant, clients, size=1):
    batch = size * max(
        1.0,
        min(
            model_variant.max_batch_size // size if model_variant.batching else 1,
            clients / (model_variant.instances + 0.7),
        ),
    )
    throughput = 1000 * min(min(model_variant.instances, clients) * batch / (14 + 1.5 * batch), batch / (8 + batch))
    mean = 1000 * clients * size / throughput
    memory = 500 + model_variant.instances * (300 + 10 * model_variant.max_batch_size)
    return {
        "perf_throughput": throughput,
        "perf_latency_avg": mean,
        "perf_latency_p99": 1.1 * mean,
        "gpu_used_memory": memory,
    }


def model(proposal):
    model_variant, demand = proposal.point.variant.models[0], proposal.point.demands[0]
    if not demand.request_rate:
        return Reading((figures(model_variant, demand.concurrency, demand.batch_size),))
    curve = (figures(model_variant, 0.05 * 1.05**step) for step in range(190))
    served = next((one for one in curve if one["perf_throughput"] >= demand.request_rate), None)
    return Reading(
        (served | {"perf_throughput": demand.request_rate} if served else figures(model_variant, 512),), not served
    )


def best_score(searched, goal, read=model):
    points = (
        point for variant in searched.variants() for point in searched.points(variant, [searched.entries[0].loads])
    )
    readings = [read(Proposal(point, SEARCH)) for point in points]
    return max(
        goal.score(one.figures)
        for one in readings
        if one.figures
        and not one.overloaded
        and not goal.excess(one.figures, lambda limit, _: 0.05 * METRICS[limit.tag].is_timing)
    )


def searched_points(run):
    return [point for _, point in run.searched]


def history_of(readings):
    """From variants' instance counts and loads to their readings, the first reading first."""
    history = History()
    for (instances, load), series in readings.items():
        point = Point(Variant((ModelVariant(instances, 8, True, 0, str(instances)),)), (Demand(1, load),))
        for repeat, (throughput, p99) in enumerate(series):
            history.add(
                Proposal(point, CONFIRM if repeat else SEARCH, repeat),
                Reading(({"perf_throughput": throughput, "perf_latency_p99": p99},)),
            )
    return history


@pytest.mark.parametrize("noise", [0, 0.03])
def test_recorded_surfaces_are_searched_well_in_few_measurements(noise):
    surfaces = [Surface(SCRIPTS / f"surfaces/surface-{name}.csv") for name in ("cliff", "host-bound")]
    shares, counts, broke = zip(
        *(one for surface in surfaces for one in bench_surfaces.trials(surface, noise, 1)), strict=True
    )
    assert fmean(shares) >= 0.97 and fmean(counts) <= 20 and not any(broke)


@pytest.mark.parametrize("seed", [1, 3])
def test_a_search_with_slow_loads_goes_on_while_nothing_meets_the_goal(seed):
    surface = Surface(SCRIPTS / "surfaces/surface-cliff.csv")
    goal = goal_of(min_throughput=0.75 * max(row["perf_throughput"] for row in surface.rows.values()))
    run = replay(surface.space, goal, lambda proposal: surface.read(proposal, 0.03, seed), load_s=20)
    assert bench_surfaces.share(surface, goal, run.pick) > 0.9


def test_the_replay_script_prints_one_json_line_for_each_seed():
    table = SCRIPTS / "surfaces/surface-linear.csv"
    command = [
        sys.executable,
        SCRIPTS / "bench_search.py",
        table,
        "--latency-budget=40",
        "--noise=0.03",
        "--seeds=2",
        "--parallel=4",
    ]
    lines = list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))
    assert len(lines) == 2 and all(f"{line['variant']}," in table.read_text() for line in lines)
    assert all(line["rounds"] < line["measurements"] and line["concurrency"] for line in lines)


@pytest.mark.parametrize(
    ("searched", "goal"),
    [
        (space(), goal_of(latency_budget=77)),
        (space(), goal_of(latency_budget=150, max_gpu_memory=1500)),
        (space(), goal_of(min_throughput=500)),
        (space(), Goal((ModelGoal((("perf_throughput", 2.0), ("gpu_used_memory", 1.0))),))),
        (space(is_rate=True), goal_of(latency_budget=90)),
        (space((300,), is_rate=True), Goal((ModelGoal((("perf_latency_p99", 1.0),)),))),
        (space((24,)), Goal((ModelGoal((("gpu_used_memory", 1.0),), (Limit("perf_latency_p99", 60, True),)),))),
        (space((2,), batch_sizes=doubling(1, 64), batches_written=False), goal_of()),
    ],
    ids=["budget", "memory", "least p99", "weights", "rate", "my rate", "smallest at my load", "offline"],
)
def test_each_kind_of_question_is_answered(searched, goal):
    run = replay(searched, goal, model)
    reading = model(Proposal(run.pick, SEARCH))
    assert goal.passes(reading.figures) and not reading.overloaded
    assert goal.score(reading.figures) > best_score(searched, goal) - 0.06 and len(run.searched) <= 30


def test_the_best_load_need_not_be_a_power_of_two_and_finalists_get_curves():
    run = replay(space(), goal_of(latency_budget=77), model)
    assert run.pick.load not in doubling(1, 512)
    assert len(run.history.by_variant[run.pick.variant]) >= 4
    assert any(point.variant.is_default and len(record.readings) >= 3 for point, record in run.history.records.items())


def test_out_of_memory_teaches_the_search():
    def cramped(proposal):
        model_variant = proposal.point.variant.models[0]
        return (
            model(proposal)
            if model_variant.instances * model_variant.max_batch_size <= 32
            else Reading(failure=Failure("out_of_memory", "", whole_variant=True))
        )

    run = replay(space(), goal_of(), cramped)
    assert sum(bool(reading.failure) for _, reading in run.history.firsts(SEARCH)) <= 7
    assert goal_of().score(model(Proposal(run.pick, SEARCH)).figures) > best_score(space(), goal_of(), cramped) - 0.03


def test_the_same_results_give_the_same_proposals_from_any_point_on():
    goal = goal_of(latency_budget=100)
    points = searched_points(replay(space(), goal, model))
    history = History()
    for point in points[:5]:
        history.add(proposal := Proposal(point, SEARCH), model(proposal))
    assert proposer_of(space(), goal, Options()).propose(history, points[4].variant) == [Proposal(points[5], SEARCH)]


def test_what_the_user_wrote_is_measured_whole():
    run = replay(space((3, 30, 300)), goal_of(), model)
    assert all({point.load for point in points} == {3, 30, 300} for points in run.history.by_variant.values())
    assert len(run.history.by_variant) < len(SHAPES)
    run = replay(space(model_variants=SHAPES[:9], written=True, batch_sizes=(1, 2)), goal_of(), model)
    had = {(point.variant.models[0], point.demands[0].batch_size) for point in searched_points(run)}
    assert had == {
        (model_variant, size)
        for model_variant in (DEFAULT, *SHAPES[:9])
        for size in (1, 2)
        if size <= model_variant.max_batch_size
    }


def test_brute_stops_automatic_loads_on_a_plateau_but_written_ones_only_when_told():
    def loads(searched, **options):
        run = replay(searched, goal_of(), model, options=Options(run_config_search_mode="brute", confirm=0, **options))
        return [point.load for point in searched_points(run) if point.variant.is_default]

    assert loads(space(model_variants=())) == [1, 2, 4, 8]
    assert loads(space(doubling(1, 64), ())) == list(doubling(1, 64))
    assert loads(space(doubling(1, 64), ()), early_exit_enable=True) == [1, 2, 4, 8]


def test_brute_narrows_in_on_the_budget_before_it_confirms():
    run = replay(
        space(model_variants=SHAPES[-1:]),
        goal_of(latency_budget=77),
        model,
        options=Options(run_config_search_mode="brute"),
    )
    assert CURVE in run.history.records[run.pick].roles and run.pick.load not in doubling(1, 512)


def test_a_finalist_that_does_not_hold_has_its_load_stepped_back():
    def lucky_at_first(proposal):
        one = model(proposal).figures[0]
        return Reading(
            (one | {"perf_latency_p99": one["perf_latency_p99"] * (1.1 if proposal.role in (CONFIRM, HOLD) else 1)},)
        )

    run = replay(space(), goal_of(latency_budget=100), lucky_at_first)
    assert 85 < lucky_at_first(Proposal(run.pick, CONFIRM)).figures[0]["perf_latency_p99"] <= 97


@pytest.mark.parametrize(("confirm", "expected"), [(None, [2, 2]), (3, [3, 3, 3, 3])])
def test_a_beaten_finalist_gets_no_repeat_unless_a_number_was_given(confirm, expected):
    def by_instances(proposal):
        return Reading(({"perf_throughput": 100 * 1.04 ** proposal.point.variant.models[0].instances},))

    grid = space((8,), [model_variant for model_variant in SHAPES if model_variant.max_batch_size == 8], written=True)
    run = replay(grid, goal_of(), by_instances, options=Options(confirm=confirm))
    repeats = {
        point: sum(0 < one < FIRST_HOLD for one in record.readings) for point, record in run.history.records.items()
    }
    assert repeats[run.pick] and list(filter(None, repeats.values())) == expected  # The default is one of them.


def test_figures_come_from_the_repeats_and_a_tie_goes_to_the_one_that_needs_less():
    history = history_of(
        {
            (4, 8): [(900, 9), (505, 9), (515, 9), (495, 9)],
            (2, 8): [(480, 9), (490, 9), (510, 9), (500, 9)],
            (1, 8): [(300, 9)] * 4,
        }
    )
    verdict = judge(history, goal_of())
    assert verdict.winner.figures[0]["perf_throughput"] == 500
    assert [row.figures[0]["perf_throughput"] for row in verdict.tied] == [505]


def test_a_variant_with_the_defaults_config_does_not_win_by_noise():
    history = History()
    for key, throughput in (("default-same", 100), ("same", 108)):
        point = Point(Variant((ModelVariant(1, 8, False, 0, key),)), (Demand(1, 4),))
        history.add(Proposal(point, SEARCH), Reading(({"perf_throughput": throughput},)))
    assert judge(history, goal_of()).winner.point.variant.is_default


def test_a_constraint_must_hold_with_its_margin():
    history = history_of({(2, 16): [(600, 90), (600, 91), (600, 104), (600, 93)], (2, 8): [(500, 70)] * 4})
    assert judge(history, goal_of(latency_budget=100)).winner.point.load == 8
    verdict = judge(history, goal_of(latency_budget=50))
    assert verdict.winner is None and verdict.nearest.point.load == 8


def test_intervals_cover_the_truth_nineteen_times_in_twenty():
    chance, covered = random.Random(1), []
    for _ in range(400):
        history = history_of({(n, 8): [(chance.gauss(100, 3), 9) for _ in range(4)] for n in (1, 2, 3)})
        covered += [
            row.intervals[0]["perf_throughput"][0] <= 100 <= row.intervals[0]["perf_throughput"][1]
            for row in estimates(history, goal_of())
        ]
    assert 0.93 < fmean(covered) < 0.97


def test_weights_of_objectives_and_of_models_are_normalised():
    latency, throughput = ModelGoal((("perf_latency_p99", 5.0),), weight=3), ModelGoal((("perf_throughput", 1.0),))
    base = {"perf_throughput": 100, "perf_latency_p99": 100}
    gain = Goal((latency, throughput)).score([base | {"perf_latency_p99": 99}, base]) - Goal(
        (latency, throughput)
    ).score([base, base])
    assert gain == pytest.approx(0.0075, abs=1e-4)


def test_the_sampler_in_the_manual_works_as_it_is_printed(monkeypatch):
    text = (SCRIPTS.parent / "docs/contributing.md").read_text()
    names = {}
    exec(text[text.index("from tritune.common.points import SEARCH") :].partition("```")[0], names)
    monkeypatch.setitem(SAMPLERS, "sixteen", lambda problem, options: names["AtSixteen"](problem))
    goal = goal_of(latency_budget=77)
    run = replay(space(), goal, model, options=Options(run_config_search_mode="sixteen"))
    assert {point.load for point in searched_points(run)} == {1, 16} and run.pick.load > 16
    assert goal.passes(model(Proposal(run.pick, SEARCH)).figures)
