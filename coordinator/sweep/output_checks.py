"""A campaign's output checks: which are due, what they send, and what is learnt from their answers. Pure.

A variant is checked just after its first reading, on the slot that still has it loaded. Only one that was measured in
an earlier run, or before the default had answered, costs a load of its own.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tritune.common.answers import Answers, OutputRequest
from tritune.common.outcome import Outcome
from tritune.common.points import FIRST_HOLD, SEARCH, Point, Proposal, Variant
from tritune.coordinator.checkpoint.contents import Journal
from tritune.coordinator.checkpoint.records import OutputCheck
from tritune.coordinator.ranking import outputs
from tritune.coordinator.ranking.differences import ROUNDING, compare
from tritune.coordinator.ranking.estimates import Standing
from tritune.coordinator.ranking.forgone import best_forgone
from tritune.coordinator.ranking.goal import MUST_BE_ADMITTED, unmarked
from tritune.coordinator.ranking.history import History, Reading
from tritune.coordinator.ranking.outputs import ALONE, IMPOSSIBLE, NOISE, TOGETHER, Check, batch_limits
from tritune.coordinator.ranking.verdict import judge
from tritune.coordinator.search.strategy import Strategy
from tritune.coordinator.sweep.reference_outputs import Reference, request_for_reference
from tritune.coordinator.sweep.study import Study

OLD_AGENT = "an agent of tritune 0.1.0 cannot collect outputs"
_MOST_TRIES = 2
_THOROUGH_FROM_REPEAT = 2  # A finalist that is clearly beaten gets no second repeat.
_BEYOND_WRITTEN_LOADS = 4  # So many, beside one for each instance, are sure to share a batch.

_NEAR_THE_BEST = 0.05  # Of the score.

# What an order is for.
_REFERENCE, _SECOND_LOOK, _VARIANT = "reference", "second look", "variant"


@dataclass(frozen=True)
class Order:
    purpose: str
    point: Point  # Its loads say how requests are made, and are not run.
    requests: tuple[OutputRequest, ...]
    identity: tuple[object, ...]  # Equal for orders that would tell the same.
    is_thorough: bool = False

    @property
    def needs_fresh_load(self) -> bool:
        return self.purpose == _SECOND_LOOK


class OutputChecker:
    def __init__(self, study: Study, hardware: str, strategy: Strategy, history: History, journal: Journal) -> None:
        self._study, self._hardware, self._journal = study, hardware, journal
        self._space, self._goal, self._history, self._findings = strategy.space, strategy.goal, history, history.outputs
        self._references: list[Reference] = []
        self._running: set[tuple[object, ...]] = set()
        self._tries: Counter[tuple[object, ...]] = Counter()
        self._unable: set[str] = set()  # Slots.
        self._is_stale = True  # Whether the ranking may hold a variant that was never checked.
        self._is_done = False  # Nothing was overdue at the end, and nothing has happened since.

    def note_reading(self, slot: str, result: Outcome) -> None:
        self._is_done = False
        if self._findings.is_on and not result.failure and result.conditions is None:
            self._give_up_on(slot)

    def must_wait(self, slot: str, proposal: Proposal) -> bool:
        """Returns whether the slot should keep its variant loaded for the default's answers, which are on their way."""
        is_coming = not self._references and (_REFERENCE,) in self._running
        return is_coming and slot not in self._unable and self._lacks(proposal.point.variant, is_thorough=False)

    def after_reading(self, slot: str, proposal: Proposal) -> Order | None:
        """Returns what a slot can check without a load, now that it has measured that point."""
        point = proposal.point
        if not self._can_check(slot) or not all(demand.batch_size for demand in point.demands):
            return None
        is_thorough = _THOROUGH_FROM_REPEAT <= proposal.repeat < FIRST_HOLD or self._leads_on_a_quick_check(point)
        if not self._lacks(point.variant, is_thorough):
            return None
        if self._references:
            return self._variant_order(point, is_thorough)
        self._is_stale = True
        is_coming = any(one.point.variant.is_default for one in self._history.pending.values())
        return None if is_coming and not point.variant.is_default else self._reference_order()

    def overdue(self, slot: str, is_ending: bool) -> Order | None:
        """Returns a check that is worth a load of its own."""
        if not self._can_check(slot) or self._running or not self._history.has_result:
            return None
        has_looked_twice = any(check.is_thorough for check in self._findings.noise)
        if self._findings.any_differs and not has_looked_twice and self._references and (order := self._second_look()):
            return order
        if self._is_done if is_ending else not self._is_stale or self._history.waiting(SEARCH):
            return None
        for point, is_thorough in self._unchecked(is_ending):
            if order := self._variant_order(point, is_thorough) if self._references else self._reference_order():
                return order
        self._is_stale, self._is_done = False, is_ending
        return None

    def begin(self, order: Order) -> None:
        self._running.add(order.identity)
        self._findings.running = len(self._running)

    def drop(self, order: Order) -> None:
        self._running.discard(order.identity)
        self._findings.running, self._is_stale, self._is_done = len(self._running), True, False

    def record(self, order: Order, result: Outcome, slot: str) -> None:
        was_stale = self._is_stale
        self.drop(order)
        if not result.failure and not result.answers:
            self._give_up_on(slot)
            return
        self._tries[order.identity] += 1
        seconds = result.seconds
        if order.purpose == _REFERENCE:
            self._take_reference(order, result)
        elif result.failure:
            settings = self._findings.keys[order.point.variant]
            reason = f"collecting them failed: {result.failure.message}"
            self._save(Check(IMPOSSIBLE, settings, reason=reason, seconds=seconds))
        elif order.purpose == _SECOND_LOOK:
            noise = self._differences(result.answers, "alone", "again")
            self._save(Check(NOISE, differences=noise, is_thorough=True, seconds=seconds))
        else:
            self._take_variant(order, result)
            self._is_stale = was_stale

    def _can_check(self, slot: str) -> bool:
        is_hopeless = not self._references and self._tries[_REFERENCE,] >= _MOST_TRIES
        return self._findings.is_on and slot not in self._unable and not is_hopeless

    def _leads_on_a_quick_check(self, point: Point) -> bool:
        """A search must not settle on outputs that only a handful of requests have admitted."""
        if not self._findings.is_provisional(point.variant) or (own := self._history.first(point)) is None:
            return False

        def score(variant: Variant, reading: Reading) -> float:
            figures = self._findings.annotate(variant, reading.figures)
            return self._goal.score(figures) if figures and self._goal.passes(figures) else -math.inf

        best = max((score(one.variant, reading) for one, reading in self._history.firsts(SEARCH)), default=-math.inf)
        return any(self._goal.output_limits()) and score(point.variant, own) > best - _NEAR_THE_BEST

    def _lacks(self, variant: Variant, is_thorough: bool) -> bool:
        if variant in self._history.crashes:
            return False
        kinds = (ALONE, TOGETHER) if self._findings.has_own_settings(variant) else (TOGETHER,)
        return any(self._lacks_kind(kind, variant, is_thorough) for kind in kinds)

    def _lacks_kind(self, kind: str, variant: Variant, is_thorough: bool) -> bool:
        return not any(check.is_thorough or not is_thorough for check in self._findings.of(kind, variant))

    def _unchecked(self, is_ending: bool) -> Iterator[tuple[Point, bool]]:
        """Yields what may win once it is checked, and each set of settings of which nothing is known."""
        verdict = judge(self._history, self._goal)
        best = verdict.winner.score if verdict.winner else -math.inf
        forgone = best_forgone(self._history, self._goal) if is_ending else None
        quoted = forgone.point if forgone and forgone.score > best else None
        for row in sorted(verdict.rows, key=lambda row: -row.score):
            variant = row.point.variant
            if row is verdict.winner:
                # The default that wins needs no check, unless it has batches of its own to mix up.
                is_wanted = not variant.is_default or max(batch_limits(variant)) > 1
            else:
                is_held_back = MUST_BE_ADMITTED in row.figures[0] or any(self._goal.output_limits())
                could_win = is_held_back and row.standing == Standing.FAILS and row.score > best and not row.overloaded
                is_unknown = self._findings.has_own_settings(variant) and not self._findings.of(ALONE, variant)
                is_wanted = is_unknown or (could_win and not self._goal.excess(unmarked(row.expected)))
            # The report quotes the best variant that differs, and a constraint may admit it later.
            is_contender = row.point == quoted or (
                row.passes and row.score > best and self._findings.is_provisional(variant)
            )
            is_thorough = is_ending and (row is verdict.winner or is_contender)
            is_wanted |= is_ending and is_contender
            if is_wanted and self._lacks(variant, is_thorough):
                yield row.point, is_thorough

    def _reference_order(self) -> Order | None:
        point, identity = self._space.control_point(), (_REFERENCE,)
        if point is None:  # No written load fits the default, but any tells how requests are made.
            point = Point(self._space.default, tuple(entry.demand(1, 1) for entry in self._space.entries))
        is_thorough = self._space.is_tuned or any(self._goal.output_limits())
        # Derived requests may be what the model could not bear, so a second try has none.
        may_vary = not self._tries[identity]
        requests = tuple(request_for_reference(name, is_thorough, may_vary) for name in self._study.sweep.entries)
        return self._if_new(Order(_REFERENCE, point, requests, identity))

    def _second_look(self) -> Order | None:
        """Before a variant is blamed, the default is loaded afresh, as it may differ from load to load too."""
        checks = [check for same in self._findings.checks.values() for check in same if check.kind in (ALONE, TOGETHER)]
        requests = []
        for entry, reference in enumerate(self._references):
            differences = (one for check in checks for one in check.differences[entry])
            pairs = (pair for one in differences for pair in zip(one.numbers, one.distances, strict=True))
            requests.append(reference.second_look([number for number, distance in pairs if distance > ROUNDING]))
        point = self._space.control_point()
        return self._if_new(Order(_SECOND_LOOK, point, tuple(requests), (_SECOND_LOOK,))) if point else None

    def _variant_order(self, point: Point, is_thorough: bool) -> Order | None:
        variant, findings = point.variant, self._findings
        alone = findings.has_own_settings(variant) and self._lacks_kind(ALONE, variant, is_thorough)
        together = self._lacks_kind(TOGETHER, variant, is_thorough)
        bursts = self._bursts(variant, is_thorough)
        requests = tuple(
            reference.request(alone, is_thorough, burst * together)
            for reference, burst in zip(self._references, bursts, strict=True)
        )
        identity = (findings.keys[variant], batch_limits(variant), is_thorough)
        return self._if_new(Order(_VARIANT, point, requests, identity, is_thorough))

    def _bursts(self, variant: Variant, is_thorough: bool) -> list[int]:
        """No burst is much larger than the loads that the user allows, which may be all that the model bears."""
        instances = max(self._space.instances(variant, index) for index in range(len(variant.models)))
        bursts = []
        for reference, entry in zip(self._references, self._space.entries, strict=True):
            heaviest = round(entry.loads[-1]) if not (entry.is_rate and entry.loads_written) else 0
            wanted = reference.burst(instances, max(batch_limits(variant)), is_thorough)
            bursts.append(min(wanted, max(heaviest, instances + _BEYOND_WRITTEN_LOADS)))
        return bursts

    def _if_new(self, order: Order) -> Order | None:
        return None if order.identity in self._running or self._tries[order.identity] >= _MOST_TRIES else order

    def _take_reference(self, order: Order, result: Outcome) -> None:
        references = [Reference(answers, order.requests[0].may_vary) for answers in result.answers]
        if references and all(reference.by_number for reference in references):
            self._references = references
            weaknesses = (text for one in references for text in one.weaknesses(self._study.has_made_up_inputs))
            noise = tuple(reference.noise for reference in references)
            self._save(Check(NOISE, "", (), noise, weaknesses=tuple(dict.fromkeys(weaknesses)), seconds=result.seconds))
        elif self._tries[order.identity] >= _MOST_TRIES:
            errors = (answer.error for answers in result.answers for answer in answers.alone)
            message = result.failure.message if result.failure else next(filter(None, errors), "it took no request")
            self._save(
                Check(IMPOSSIBLE, NOISE, reason=f"the default config gave no outputs to compare with: {message}")
            )

    def _take_variant(self, order: Order, result: Outcome) -> None:
        variant, seconds = order.point.variant, result.seconds
        settings, checks = self._findings.keys[variant], []
        if any(request.alone for request in order.requests):
            is_all = order.is_thorough or not any(one.has_more_than_quick() for one in self._references)
            checks.append(
                Check(ALONE, settings, (), self._differences(result.answers, "alone"), is_all, seconds=seconds)
            )
        if any(request.together for request in order.requests):
            differences = self._differences(result.answers, "together")
            is_full = order.is_thorough or self._bursts(variant, False) == self._bursts(variant, True)
            largest = max(answers.largest_batch for answers in result.answers)
            own_s = 0.0 if checks else seconds
            checks.append(
                Check(TOGETHER, settings, batch_limits(variant), differences, is_full, largest, seconds=own_s)
            )
        self._save(*checks)

    def _differences(self, answers: tuple[Answers, ...], *ways: str) -> outputs.ByEntry:
        return tuple(
            compare(reference.by_number, (one for way in ways for one in getattr(own, way)), ways == ("alone",))
            for reference, own in zip(self._references, answers, strict=True)
        )

    def _give_up_on(self, slot: str) -> None:
        self._unable.add(slot)
        self._is_stale = True
        if (IMPOSSIBLE, "", ()) not in self._findings.checks:
            self._save(Check(IMPOSSIBLE, reason=OLD_AGENT))

    def _save(self, *checks: Check) -> None:
        context, default = self._study.sweep.context, self._study.named(self._space.default).id
        self._journal.save([OutputCheck(context, self._hardware, default, check) for check in checks])
        self._findings.add(checks)
