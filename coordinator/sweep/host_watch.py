"""Finds the spells in which a host was slow, and the readings that they spoilt. Pure.

Nothing here looks at a reading's own figures. The signs are a control point, which is the default config at its
lightest load; a lone request after each reading, which costs nothing and says when a control is worth a restart;
and the time for which other programs kept the server off its cores.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from statistics import median_low

from tritune.coordinator.ranking.history import JITTER_MS

_INTERVAL_S, _STARTS_PER_INTERVAL = 120.0, 30  # A control costs up to two starts: its own, and the next point's.
# A real model's lone requests scatter by themselves. Only what is this many of their usual steps apart is a change.
_STEPS_OF_NOISE = 6
_SPOILT_BY_FEWEST_CORES = 0.25  # Less is the coordinator and the system.
_QUIET_AFTER_FALSE_ALARM = 10  # Times the control's own seconds, so that false alarms cost a tenth at most.
_RECENT_STEPS = 60  # The usual step comes from the latest ones, so that it follows the sweep.
_LEAST_RUNNING_SHARE = 0.1  # Keeps the slowdown finite, at tenfold, for a server that waited all the time.


@dataclass(frozen=True)
class HostSignal:
    """Records what one trial showed of its host."""

    began: float
    ended: float
    key: str
    setup: Hashable  # Equal where lone requests should take equally long.
    is_control: bool
    is_reading: bool  # The default config's fresh readings are controls too.
    lone_ms: float  # Without the queue delay. 0 where the agent could not time one.
    latency_ms: float  # At the control point, for agents that time no lone request. 0 at any other point.
    other_cores: float = 0.0
    starved: float = 0.0
    is_tuned: bool = False  # Its lone requests need not take as long as the control's.


@dataclass(frozen=True)
class Spell:
    """A stretch of time in which one host was slow, with the trials that it spoilt."""

    began: float
    ended: float
    is_over: bool
    slowdown: float
    other_cores: float  # Set where other programs were the cause.
    spoilt: tuple[HostSignal, ...]
    follows_calm: bool  # The host is usually better, so waiting may help.


@dataclass
class _Host:
    signals: list[HostSignal] = field(default_factory=list)
    controls: list[HostSignal] = field(default_factory=list)
    quickest: dict[Hashable, float] = field(default_factory=dict)  # Lone requests, by setup.
    latest: dict[Hashable, float] = field(default_factory=dict)
    is_suspect: bool = False
    is_starved: bool = False  # At any time.
    quiet_until: float = 0.0


class HostWatch:
    """Collects each host's signals, and finds its slow spells by comparing them with the best that any host did."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._hosts: dict[str, _Host] = defaultdict(_Host)
        self._earlier: list[HostSignal] = []
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)  # Between one lone request and the next of its setup.
        self._lone_tolerance = tolerance
        self._lone_ms = self._latency_ms = 0.0  # What the control takes on a host at its best.

    @property
    def hosts(self) -> list[str]:
        return [name for name, host in self._hosts.items() if host.signals]

    def recall(self, controls: list[HostSignal]) -> None:
        """Takes in the controls of earlier runs, whose hosts may be gone."""
        self._earlier = controls
        self._find_standard()

    def add(self, name: str, signal: HostSignal) -> None:
        host = self._hosts[name]
        host.signals.append(signal)
        if signal.lone_ms:
            self._learn_noise(host, signal)
        host.is_starved |= self._is_starved(signal)
        if signal.is_control:
            host.controls.append(signal)
            self._find_standard()
            if host.is_suspect and not self._is_slow(signal):
                host.quiet_until = signal.ended + _QUIET_AFTER_FALSE_ALARM * (signal.ended - signal.began)
            host.is_suspect = False
        elif signal.lone_ms and self._lone_ms and host.controls:
            is_as_control = self._are_alike(signal.lone_ms, self._lone_ms)
            expected_ms = host.quickest.get(signal.setup, signal.lone_ms if signal.is_tuned else self._lone_ms)
            is_usual = self._are_alike(signal.lone_ms, expected_ms)
            # In a slow spell it is the usual time that is news.
            host.is_suspect |= is_as_control if self._is_slow(host.controls[-1]) else not is_usual
        if signal.lone_ms:
            host.quickest[signal.setup] = min(signal.lone_ms, host.quickest.get(signal.setup, signal.lone_ms))

    def is_urgent(self, name: str, now: float) -> bool:
        """Returns whether a control must come before any other work."""
        host = self._hosts[name]
        is_slow = bool(host.controls) and self._is_slow(host.controls[-1])
        was_slow = len(host.controls) > 1 and self._is_slow(host.controls[-2])
        is_unsure = is_slow and not was_slow  # One slow control may be chance.
        return is_unsure or (host.is_suspect and now >= host.quiet_until)

    def is_due(self, name: str, now: float, is_last_chance: bool, start_s: float = 0.0) -> bool:
        """Returns whether a routine control is due. `is_last_chance` says that the campaign is about to end."""
        host = self._hosts[name]
        if not host.signals or host.signals[-1].is_control:
            return False
        if not host.controls:
            return True
        if not is_last_chance:
            return now - host.controls[-1].ended > max(_INTERVAL_S, _STARTS_PER_INTERVAL * start_s)
        # The last lone request is as good as a closing control, where it took as long as the control does.
        is_calm = self._are_alike(host.signals[-1].lone_ms, self._lone_ms) and not self._is_slow(host.controls[-1])
        # One host's second control is enough to say how steady the sweep was, and the first to be through gives it.
        return host.is_suspect or not (is_calm and any(one.controls[1:] for one in self._hosts.values()))

    def controls_of(self, name: str) -> list[HostSignal]:
        return self._hosts[name].controls

    def is_suspect(self, name: str) -> bool:
        """Returns whether a lone request since the host's last control suggests that its speed has changed."""
        return self._hosts[name].is_suspect

    def spells(self, name: str) -> list[Spell]:
        host = self._hosts[name]
        slow = self._slow_spells(host.signals) if any(map(self._is_slow, host.controls)) else ()
        return [*slow, *(self._crowded_spells(host.signals) if host.is_starved else ())]

    def _slow_spells(self, signals: list[HostSignal]) -> Iterator[Spell]:
        """Yields a spell for each stretch between two good controls that holds a slow one."""
        stretches = [
            list(group)
            for is_good, group in itertools.groupby(signals, lambda x: x.is_control and not self._is_slow(x))
            if not is_good
        ]
        stretches = [stretch for stretch in stretches if any(signal.is_control for signal in stretch)]
        inside = {signal.key for stretch in stretches for signal in stretch}
        calm: dict[Hashable, float] = {}
        for signal in (signal for signal in signals if signal.lone_ms and signal.key not in inside):
            calm[signal.setup] = min(signal.lone_ms, calm.get(signal.setup, signal.lone_ms))
        for stretch in stretches:
            is_calm = [self._are_alike(signal.lone_ms, calm.get(signal.setup, self._lone_ms)) for signal in stretch]
            # A reading is cleared by calm lone requests on both sides of it.
            pairs = zip(stretch, [True, *is_calm], is_calm, strict=False)
            spoilt = [signal for signal, before, after in pairs if signal.is_control or not (before and after)]
            controls, is_over = [signal for signal in stretch if signal.is_control], stretch[-1] is not signals[-1]
            witnesses = [signal for signal, after in zip(stretch, is_calm, strict=True) if signal.lone_ms and not after]
            if len(controls) > 1 or (is_over and len(witnesses) > 1):
                slowdown = median_low(map(self._slowdown, controls))
                yield Spell(spoilt[0].began, spoilt[-1].ended, is_over, slowdown, 0.0, tuple(spoilt), True)

    def _crowded_spells(self, signals: list[HostSignal]) -> Iterator[Spell]:
        """Yields a spell for each stretch in which other programs used the cores and kept the server waiting.

        One wait in the stretch is enough.
        """
        # A large host is never idle, so what counts as crowded follows from the readings that were starved.
        crowd = max(_SPOILT_BY_FEWEST_CORES, median_low(x.other_cores for x in signals if self._is_starved(x)) / 2)
        calm_lead_s = 0.0
        for is_crowded, group in itertools.groupby(signals, lambda x: x.other_cores >= crowd or self._is_starved(x)):
            stretch = list(group)
            if spoilt := tuple(filter(self._is_starved, stretch)):
                slowdown = 1 / max(_LEAST_RUNNING_SHARE, 1 - median_low(signal.starved for signal in spoilt))
                cores, is_over = median_low(signal.other_cores for signal in stretch), stretch[-1] is not signals[-1]
                yield Spell(stretch[0].began, stretch[-1].ended, is_over, slowdown, cores, spoilt, calm_lead_s > 0)
            calm_lead_s += (stretch[-1].ended - stretch[0].began) * (-1 if is_crowded else 1)

    def _learn_noise(self, host: _Host, signal: HostSignal) -> None:
        if before_ms := host.latest.get(signal.setup):
            self._steps.append(abs(math.log(signal.lone_ms / before_ms)))
        host.latest[signal.setup] = signal.lone_ms
        if len(self._steps) > 2:  # Or the start and the end of a spell would be the usual step.
            self._lone_tolerance = max(self._tolerance, math.expm1(_STEPS_OF_NOISE * median_low(self._steps)))

    def _find_standard(self) -> None:
        """Works out what the control takes on a host at its best.

        A disturbance only ever slows, so the quickest lone request is the standard: it is itself the quickest of
        several. A mean can be lucky, so latency goes by each host's median.
        """
        series = [self._earlier, *(host.controls for host in self._hosts.values())]
        self._lone_ms = min((signal.lone_ms for signals in series for signal in signals if signal.lone_ms), default=0.0)
        means = ([signal.latency_ms for signal in signals if signal.latency_ms] for signals in series)
        self._latency_ms = min(map(median_low, filter(None, means)), default=0.0)

    def _slowdown(self, control: HostSignal) -> float:
        return control.lone_ms / self._lone_ms if control.lone_ms else control.latency_ms / self._latency_ms

    def _is_slow(self, control: HostSignal) -> bool:
        value, standard = (
            (control.lone_ms, self._lone_ms) if control.lone_ms else (control.latency_ms, self._latency_ms)
        )
        return value > standard and not self._are_alike(value, standard)

    def _is_starved(self, signal: HostSignal) -> bool:
        return signal.other_cores >= _SPOILT_BY_FEWEST_CORES and (1 - signal.starved) * (1 + self._tolerance) < 1

    def _are_alike(self, first_ms: float, second_ms: float) -> bool:
        quicker, slower = sorted((first_ms, second_ms))
        return quicker > 0 and slower <= quicker * (1 + self._lone_tolerance) + JITTER_MS
