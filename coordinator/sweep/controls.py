"""What a campaign does about slow hosts: when they measure the control, when they wait, and what is taken back."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tritune.common.metrics import AVERAGE_LATENCY, P99
from tritune.common.outcome import Conditions, Outcome
from tritune.common.points import ASIDE, FIRST_HOLD, REFERENCE, SEARCH, Point, Proposal, Variant
from tritune.coordinator.sweep.budget import Budget
from tritune.coordinator.sweep.host_watch import HostSignal, HostWatch, Spell

_LONGEST_WAIT_S = 60.0  # For a spell to pass, where no other host can take over.
_WAITING_SHARE = 0.25  # Of a time budget.
_PAUSE_S = 2.0  # Between controls while the sweep waits.
_RECHECK_S, _LONGEST_RECHECK_S = 15.0, 120.0  # For a host whose work the others do.
_MOST_DOUBLINGS = 8  # Of the pause between rechecks, which is at its longest well before that.
_TOTAL_PATIENCE = 1.5  # Times the wait for one spell. It bounds all of a campaign's waits together.
_MOST_SPELLS = 2  # A host that has more is unsteady by nature, and its slow readings are part of the truth.
_ENGINE_START_S = 120.0  # Its controls are spaced as for starts this long, however quick they are here.
_MOST_RETAKES = 2
_MOST_FAILURES = 2
BRIEF_S = 4.0  # A spell that is shorter is put right, but says nothing about the host.


@dataclass
class Finding:
    """Reports a slow spell that is new, or that has changed."""

    host: str
    spell: Spell
    is_new: bool
    is_outlier: bool  # Other hosts of its class are doing well.
    retaken: list[str]  # The keys to take back now.
    retaken_in_all: int
    kept: int


@dataclass
class _Trouble:
    spell: Spell
    found_at: float
    controls_before: int
    is_exception: bool  # Rather than what this host is like.


class Controls:
    """Decides when each host measures the control, and what to do about the slow spells that this shows.

    The control is one fixed point, usually the default at its lightest load. A change in its timings is the host's.
    """

    def __init__(
        self,
        point: Point | None,
        tolerance: float,
        budget: Budget,
        may_run: Callable[[str, Variant], bool],
        has_start_left: Callable[[], bool] | None = None,
    ) -> None:
        """`may_run` says whether a host has a variant running, or may start it.

        `has_start_left` is for an engine, whose routine controls get only the starts that its search leaves over.
        """
        self._may_run = may_run
        self.point, self._tolerance, self._budget, self._has_start_left = point, tolerance, budget, has_start_left
        self._patience_s = min(_LONGEST_WAIT_S, _WAITING_SHARE * budget.share_s)
        self._watch = HostWatch(tolerance)
        self._troubles: dict[str, dict[str, _Trouble]] = {}  # By host, then by the spell's kind and start.
        self._retakes: Counter[str] = Counter()
        self._retaken: set[HostSignal] = set()
        self._failures = 0
        self._retry_at: dict[str, float] = {}
        self._waited_s = 0.0

    def recall(self, stored: list[tuple[Proposal, Outcome]]) -> None:
        """Takes in the controls among the stored measurements of earlier runs."""
        signals = (self._signal(proposal, result, "", 0.0) for proposal, result in stored)
        self._watch.recall([signal for signal in signals if signal and signal.is_control])

    def add(self, host: str, proposal: Proposal, result: Outcome, key: str, now: float) -> None:
        """Takes in what a trial shows of its host's speed."""
        if not self._tolerance:
            return
        if result.failure and proposal.point == self.point and proposal.role in (SEARCH, REFERENCE):
            self._failures += 1 if result.failure.worth_retrying else _MOST_FAILURES
            self._retry_at[host] = now + _RECHECK_S
        elif self._failures >= _MOST_FAILURES and not result.failure and proposal.role == SEARCH:
            # The default does not work, so a point that does takes its place.
            self.point, self._watch, self._failures = proposal.point, HostWatch(self._tolerance), 0
            self._troubles.clear()
        if signal := self._signal(proposal, result, key, now):
            self._failures = 0 if signal.is_control else self._failures
            self._watch.add(host, signal)

    def findings(self, host: str, present: Collection[str], now: float) -> list[Finding]:
        """Returns the spells that are new or have changed after a trial on `host`.

        A control can move the standard, and so show that any host was slow.
        """
        was_control = any(signal.ended == now for signal in self._watch.controls_of(host)[-1:])
        names = self._watch.hosts if was_control else [host]
        changed = [(name, *change) for name in names for change in self._update(name, now)]
        found = []
        for name, trouble, is_new in changed:
            spell, is_outlier = trouble.spell, not trouble.spell.is_over and self._has_relief(name, present)
            signals = [x for x in spell.spoilt if x not in self._retaken and self._retakes[x.key] < _MOST_RETAKES]
            is_affordable = sum(x.ended - x.began for x in signals if x.is_reading) <= self._budget.spare_s(now)
            if not (is_outlier or (spell.is_over and trouble.is_exception and is_affordable)):
                signals = []
            self._retaken.update(signals)
            self._retakes.update(signal.key for signal in signals)
            readings = {signal for signal in spell.spoilt if signal.is_reading}
            counts = len(readings & self._retaken), len(readings - self._retaken)
            found.append(Finding(name, spell, is_new, is_outlier, [signal.key for signal in signals], *counts))
        return found

    def is_barred(self, host: str, present: Collection[str], now: float) -> bool:
        """Returns whether a host gets no work for now: it is slow, and others take over or the campaign waits."""
        return self._ongoing(host) is not None and (self._has_relief(host, present) or self.is_waiting(host, now))

    def is_awaited(self, host: str, present: Collection[str], now: float) -> bool:
        """Returns whether a campaign that has nothing else to do must still hear from this host."""
        if self._ongoing(host) and self._has_relief(host, present):
            return False
        return self.is_waiting(host, now) or self.is_urgent(host, now) or self.is_due(host, present, now, True)

    def is_waiting(self, host: str, now: float) -> bool:
        """Returns whether the campaign waits for this host to recover."""
        trouble = self._ongoing(host)
        if (
            trouble is None
            or not trouble.spell.follows_calm
            or not (trouble.is_exception and self._budget.may_wait(now))
        ):
            return False
        return now - trouble.found_at < min(self._patience_s, _TOTAL_PATIENCE * self._patience_s - self._waited_s)

    def is_urgent(self, host: str, now: float) -> bool:
        """Returns whether a host must measure the control before any other work."""
        return self._can_measure(host, now) and self._watch.is_urgent(host, now)

    def is_due(
        self, host: str, present: Collection[str], now: float, is_last_chance: bool, start_s: float = 0.0
    ) -> bool:
        """Returns whether it is time for a host's next routine control, or for another look at a slow host."""
        if not self._can_measure(host, now):
            return False
        controls, trouble = self._watch.controls_of(host), self._ongoing(host)
        if trouble and self.is_barred(host, present, now):
            rechecks = min(_MOST_DOUBLINGS, len(controls) - trouble.controls_before)
            pause_s = min(_LONGEST_RECHECK_S, _RECHECK_S * 2**rechecks) if self._has_relief(host, present) else _PAUSE_S
            return now - max([trouble.found_at, *(signal.ended for signal in controls[-1:])]) > pause_s
        # Where hosts are ranked together, each shows its speed before it gets any work.
        is_newcomer = not controls and len(present) > 1 and not is_last_chance
        if self._has_start_left:
            start_s = max(start_s, _ENGINE_START_S)
            return is_newcomer or (self._has_start_left() and self._watch.is_due(host, now, is_last_chance, start_s))
        return is_newcomer or self._watch.is_due(host, now, is_last_chance, start_s)

    def needs_fresh_start(self, host: str) -> bool:
        """Returns whether the host's next control needs a freshly started model.

        A server that has grown slow with use must not be taken for a slow host.
        """
        return self._watch.is_suspect(host)

    def _can_measure(self, host: str, now: float) -> bool:
        if not self._tolerance or self.point is None or self._failures >= _MOST_FAILURES:
            return False
        return now >= self._retry_at.get(host, 0.0) and self._may_run(host, self.point.variant)

    def _update(self, host: str, now: float) -> list[tuple[_Trouble, bool]]:
        known, changed = self._troubles.setdefault(host, {}), []
        spells = {f"{bool(one.other_cores)} {one.spoilt[0].began}": one for one in self._watch.spells(host)}
        for name in known.keys() - spells.keys():  # A new standard has joined it to another.
            del known[name]
        for name, spell in spells.items():
            if (trouble := known.get(name)) is None:
                others = (one.spell for one in known.values() if one.spell.is_over)
                is_exception = sum(one.ended - one.began > BRIEF_S for one in others) < _MOST_SPELLS
                known[name] = _Trouble(spell, now, len(self._watch.controls_of(host)), is_exception)
                changed.append((known[name], True))
            elif trouble.spell != spell:
                if spell.is_over and not trouble.spell.is_over:
                    self._waited_s += min(self._patience_s, now - trouble.found_at)
                trouble.spell = spell
                changed.append((trouble, False))
        return changed

    def _ongoing(self, host: str) -> _Trouble | None:
        return next((one for one in self._troubles.get(host, {}).values() if not one.spell.is_over), None)

    def _has_relief(self, host: str, present: Collection[str]) -> bool:
        """Returns whether another host that is not slow can take over this one's work."""
        return any(other != host and self._ongoing(other) is None for other in present)

    def _signal(self, proposal: Proposal, result: Outcome, key: str, now: float) -> HostSignal | None:
        if result.failure:
            return None
        point, conditions = proposal.point, result.conditions or Conditions()
        delay_ms = (
            sum(model_variant.delay_us for model_variant in point.variant.models if model_variant.max_batch_size > 1)
            / 1000
        )
        is_comparable = conditions.lone_ms > delay_ms and proposal.role != ASIDE
        is_the_point = point == self.point and (proposal.role == REFERENCE or not proposal.repeat)
        is_its_config = self.point is not None and point.variant == self.point.variant
        # Latency shows a slow host under a fixed rate too, where throughput would not.
        latencies = (load.metrics.get(AVERAGE_LATENCY) or load.metrics.get(P99, 0.0) for load in result.loads)
        return HostSignal(
            began=now - result.seconds,
            ended=now,
            key=key,
            # Tuned settings change how long a lone request takes far more than instances and batching do.
            setup=tuple(model.settings for model in point.variant.models) if point.variant.is_tuned else point.variant,
            is_tuned=point.variant.is_tuned,
            is_control=is_the_point or (is_its_config and is_comparable and 0 < proposal.repeat < FIRST_HOLD),
            is_reading=proposal.role != REFERENCE,
            lone_ms=conditions.lone_ms - delay_ms if is_comparable else 0.0,
            latency_ms=sum(latencies) if is_the_point else 0.0,
            other_cores=conditions.other_cores,
            starved=conditions.starved,
        )
