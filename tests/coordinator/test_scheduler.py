import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tritune.coordinator.fleet import scheduler as s

SLOTS = {"a1": "a", "a2": "a", "a3": "a", "b1": "b"}


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.integers(0, 300))
def test_each_task_ends_exactly_once_whatever_happens(seed, steps):
    chance, scheduler = random.Random(seed), s.Scheduler()
    submitted, ended, starts, failures = {}, Counter(), [], Counter()

    def tell(event):
        for instruction in scheduler.handle(event):
            if isinstance(instruction, s.Start):
                task = instruction.task
                assert (
                    SLOTS[instruction.slot] == task.pool
                    and task.pinned in ("", instruction.slot)
                    and not ended[task.id]
                )
                starts.append(instruction)
            else:
                ended[instruction.task.id] += 1
                failures[instruction.task.id] = getattr(instruction, "tries", 0)
        scheduler.validate()

    for number in range(steps):
        slot, old = chance.choice(list(SLOTS)), chance.choice(starts[-6:] or [s.Start("a1", None, -1)])
        task = s.Task(str(number), SLOTS[slot], chance.randrange(4), slot if chance.random() < 0.1 else "")
        still_open = [one for one in submitted.values() if not ended[one.id]]
        event = chance.choice([
            s.Joined(slot, SLOTS[slot]),
            s.Left(slot, chance.random() < 0.7),
            s.Barred(slot, chance.random() < 0.3),
            s.Withdrawn(str(chance.randrange(number + 1))),
            s.Submitted(chance.choice(still_open or [task])),
            *[s.Submitted(task), s.Finished(old.slot, old.attempt, chance.random() < 0.3)] * 3,
            *[s.Ready(slot, chance.choice([None, 1]))] * 5,
        ])  # fmt: skip
        if isinstance(event, s.Submitted):
            submitted[event.task.id] = event.task
        tell(event)

    # Once the fleet is healthy, nothing may go on waiting.
    for slot, pool in SLOTS.items():
        tell(s.Joined(slot, pool))
    for _ in submitted:
        for slot in SLOTS:
            tell(s.Ready(slot, 1))
        for start in starts[-len(SLOTS) :]:
            tell(s.Finished(start.slot, start.attempt, False))
    assert ended == Counter(submitted.keys()) and max(failures.values(), default=0) <= 3


def test_a_variant_stays_with_its_slot_and_is_split_only_for_an_idle_one():
    scheduler = s.Scheduler()
    for event in (
        s.Joined("x", "p"),
        s.Joined("y", "p"),
        *(s.Submitted(s.Task(name, "p", name[0])) for name in ("a1", "b1", "a2", "a3")),
    ):
        scheduler.handle(event)

    def take(slot, may_split=False):
        starts = scheduler.handle(s.Ready(slot, 1 if may_split else None))
        for start in starts:
            scheduler.handle(s.Finished(slot, start.attempt, False))
        return [start.task.id for start in starts]

    assert [take("x"), take("y"), take("x"), take("y"), take("y", True)] == [["a1"], ["b1"], ["a2"], [], ["a3"]]


def test_a_hosts_fault_is_tried_elsewhere():
    scheduler = s.Scheduler()
    for event in (s.Joined("x", "p"), s.Joined("y", "p"), s.Submitted(s.Task("t", "p", "g"))):
        scheduler.handle(event)
    (first,) = scheduler.handle(s.Ready("x", 1))
    scheduler.handle(s.Finished("x", first.attempt, True))
    assert not scheduler.handle(s.Ready("x", 1)) and scheduler.handle(s.Ready("y"))
