"""The sweep's state machine, whatever happens to it."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from table_readings import outcome_of

import machine
from replay import SpaceStudy, goal_of, replay
from tests.coordinator.test_search import SHAPES, model, space
from tests.support.simulated import hardware_of
from tritune.common import outcome
from tritune.common.outcome import Cause, Failure, Outcome
from tritune.common.points import CURVE, SEARCH, Proposal
from tritune.coordinator.checkpoint.contents import Contents, Journal
from tritune.coordinator.checkpoint.records import Measurement
from tritune.coordinator.config.options import Options
from tritune.coordinator.ranking.reading import Reading
from tritune.coordinator.search.space import Space
from tritune.coordinator.sweep import events
from tritune.coordinator.sweep.state import SweepState

GRID = space((1, 8), SHAPES[3:6], written=True)
SLOW_START = Failure(
    outcome.TIMEOUT, "Starting Triton did not end within 3 s.", whole_variant=True, cause=Cause.SLOW_SERVER
)
SLOW_LOAD = Failure(outcome.TIMEOUT, "Loading did not end within 6 s.", whole_variant=True, cause=Cause.SLOW_START)
FAULTS = [
    SLOW_START,
    SLOW_LOAD,
    Failure(outcome.CRASHED, "The stub died.", cause=Cause.DIED),
    Failure(outcome.MODEL_ERROR, "All requests failed.", cause=Cause.STAYS_BROKEN),
    Failure(outcome.HOST, "The disk is full."),
    Failure(outcome.OUT_OF_MEMORY, "It does not fit.", whole_variant=True),
    Failure(outcome.UNSTABLE, "It never settled."),
]


def study_of(journal, searched=GRID, **options):
    return SpaceStudy(searched, goal_of(latency_budget=100), Options(**options), journal)


def run(contents, fails=lambda start: None, **options):
    def answer(start, now):
        return (
            Outcome(fails(start), seconds=1) if fails(start) else outcome_of(model(start.proposal), start.proposal, 1)
        )

    journal = Journal(contents)
    return machine.drive([study_of(journal, confirm=0, slow_host_tolerance=0, **options)], journal, answer)


def failures(log):
    return sum(bool(reading.failure) for reading, _ in log.state.campaigns[0].searched())


@settings(max_examples=60)
@given(st.randoms(use_true_random=False), st.sampled_from([0, 1, None]), st.sampled_from([None, 20, 200]))
def test_any_storm_ends_with_each_result_saved_before_it_is_shown(chance, confirm, budget):
    chance, contents = random.Random(chance.random()), Contents()
    journal = Journal(contents)
    state = SweepState([study_of(journal, confirm=confirm)], journal, budget, 0.0)
    running, stale, present, stored, now = {}, [], set(), Contents(), 0.0

    ever_saved = set()

    def tell(event):
        for instruction in state.handle(event, now):
            if isinstance(instruction, events.Save):
                for record in instruction.records:
                    old = stored.measurements.get(record.key) if isinstance(record, Measurement) else None
                    assert old is None or old.outcome.failure, "A point was measured twice."
                    stored.add(record)
                    ever_saved.update(stored.measurements)
            elif isinstance(instruction, events.ShowReading):
                assert state.campaigns[0].key(instruction.proposal) in ever_saved
            elif isinstance(instruction, events.StartTrial):
                assert instruction.slot in present and instruction.slot not in running
                running[instruction.slot] = instruction

    for step in range(4000):
        is_storm, name = step < 150, chance.choice("abc")
        now += chance.uniform(0, 1)
        if name not in present:
            present.add(name), tell(events.SlotJoined(name, machine.HARDWARE))
        elif is_storm and chance.random() < 0.1:
            present.remove(name), running.pop(name, None), tell(events.SlotLeft(name, chance.random() < 0.5))
        elif start := running.pop(name, None):
            result = outcome_of(model(start.proposal), start.proposal, 1)
            if is_storm and chance.random() < 0.3:
                result = Outcome(chance.choice(FAULTS))
            elif is_storm and chance.random() < 0.3:
                (load,) = result.loads
                result = replace(result, loads=(replace(load, metrics={t: 3 * x for t, x in load.metrics.items()}),))
            stale.append(events.TrialEnded(name, start.attempt, result))
            tell(stale[-1])
        if stale and is_storm:
            tell(chance.choice(stale))
        tell(events.Tick())
        if state.is_over:
            break
    assert state.is_over and stored.measurements == contents.measurements and "model" in stored.endings
    assert budget or (len(state.campaigns[0].searched()) == 8 and not running)


def test_a_point_that_is_pending_under_another_role_is_measured_once_and_counts_for_both():
    journal = Journal(Contents())
    study = study_of(journal, confirm=0, slow_host_tolerance=0)
    proposer, point = study.proposer_on(machine.HARDWARE), GRID.first_point()
    # It proposes for as long as the point lacks a role, as every stage of a real course does.
    proposer.propose = lambda history, *_: [
        Proposal(point, role) for role in (CURVE, SEARCH) if not history.asked(point, role)
    ][:1]
    study.proposer_on = lambda _: proposer
    log = machine.drive(
        [study], journal, lambda start, _: outcome_of(model(start.proposal), start.proposal, 1), agents=2
    )
    assert len(log.started) == 1
    assert {proposal.role for proposal, _ in journal.contents.asked("scope")} == {CURVE, SEARCH}


@pytest.mark.parametrize("failure", [SLOW_START, SLOW_LOAD])
def test_one_slow_start_or_load_condemns_nothing(failure):
    assert failures(run(Contents(), lambda start: failure if start.attempt == 2 else None)) == 0


def test_a_variant_that_never_started_in_time_is_tried_again_by_the_next_run():
    contents = Contents()
    assert failures(run(contents, lambda start: None if start.proposal.point.variant.is_default else SLOW_START)) == 6
    assert failures(run(contents)) == 0


def test_the_search_counts_a_configs_instances_on_every_gpu():
    def on_four_gpus(proposal):
        model_variant, clients = proposal.point.variant.models[0], proposal.point.load
        instances = 4 * model_variant.instances
        batch = max(
            1.0, min(model_variant.max_batch_size if model_variant.batching else 1, clients / (instances + 0.7))
        )
        rate = 1000 * min(min(instances, clients) * batch / (14 + 1.5 * batch), 4 * batch / (8 + batch))
        return Reading(({"perf_throughput": rate, "perf_latency_p99": 1100 * clients / rate},))

    (member,), entries = space().members, space().entries
    placements = {
        model_variant.key: (0, model_variant.instances) for model_variant in (member.default, *member.variants)
    }
    searched = Space((type(member)("m", member.default, member.variants, False, placements),), entries)
    options, goal = Options(confirm=0, concurrency_sweep_disable=True), goal_of(latency_budget=77)
    found = replay(searched, goal, on_four_gpus, options=options, hardware=hardware_of(gpus=4))
    assert on_four_gpus(Proposal(found.pick, SEARCH)).throughput > 2550 and len(found.searched) <= 16
    assert (
        Space(searched.members, entries, gpus=4).instances(found.pick.variant)
        == 4 * found.pick.variant.models[0].instances
    )
