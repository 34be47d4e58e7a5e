"""Counts the starts of one subject's server on one hardware class in this run, and what each slot has running. Pure."""

from tritune.common.outcome import Outcome
from tritune.common.points import Variant


class Starts:
    """Counts a server's starts, and tracks the variant that each slot is running."""

    def __init__(self) -> None:
        self.made = 0
        self._running: dict[str, Variant | None] = {}  # By slot. None is the default, which an inspection starts.
        self._starting: set[str] = set()

    def slots_with(self, variant: Variant) -> list[str]:
        """Returns the slots on which a variant is running."""
        wanted = None if variant.is_default else variant
        return [slot for slot, running in self._running.items() if running == wanted]

    def begin(self, slot: str, variant: Variant | None, is_fresh: bool) -> None:
        """Notes that a slot begins a trial. It counts as a start at once, as it may never report back."""
        wanted = None if variant is None or variant.is_default else variant
        if is_fresh or slot not in self._running or self._running[slot] != wanted:
            self.made += 1
            self._starting.add(slot)
        self._running[slot] = wanted

    def end(self, slot: str, result: Outcome) -> None:
        """Notes how a trial ended. An agent may have started or ended the server for reasons of its own."""
        if result.load_s and slot not in self._starting:
            self.made += 1
        self._starting.discard(slot)
        if result.ended_server:
            self.forget(slot)

    def forget(self, slot: str) -> None:
        """Notes that a slot no longer runs this subject's server."""
        self._running.pop(slot, None)
        self._starting.discard(slot)
