"""Where a run's time goes: for each agent, the seconds of each activity. Pure."""

from collections import defaultdict

from tritune.common.outcome import Outcome
from tritune.coordinator.checkpoint.records import TimeSpent
from tritune.coordinator.sweep.job import Job

_SAVE_INTERVAL_S = 60.0  # A run that is killed loses no more of its record than this.


class Timesheet:
    """Adds up each slot's seconds by activity."""

    def __init__(self, now: float) -> None:
        self._began = self._saved_at = now
        self._spent: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._at_work: dict[str, tuple[Job, float]] = {}
        self._has_news = False

    def join(self, slot: str, now: float) -> None:
        if slot not in self._spent:
            self._spent[slot]["starting"] = now - self._began

    def begin(self, slot: str, job: Job, now: float) -> None:
        self._at_work[slot] = job, now

    def end(self, slot: str, result: Outcome, now: float, sending_s: float = 0.0) -> None:
        """Books a trial. One that was cut short has an empty outcome."""
        if slot not in self._at_work:
            return
        job, began = self._at_work.pop(slot)
        spent, left_s = self._spent[slot], now - began
        own_s = (result.seconds or left_s) - result.load_s - result.warm_up_s
        parts = (("loading", result.load_s), ("warming_up", result.warm_up_s), (_activity(job), own_s))
        for activity, seconds in (*parts, ("starting", sending_s)):
            spent[activity] += min(seconds, left_s)
            left_s -= min(seconds, left_s)
        self._has_news = True

    def due(self, scopes: tuple[str, ...], now: float, is_last: bool) -> list[TimeSpent]:
        """Returns the record, if it is time to save it. A run that measured nothing has none."""
        for slot in list(self._at_work) if is_last else ():
            self.end(slot, Outcome(), now)
        if not (self._has_news and (is_last or now - self._saved_at > _SAVE_INTERVAL_S)):
            return []
        self._saved_at, seconds = now, now - self._began
        agents = {
            slot: spent
            | {"idle": max(0.0, self._at_work.get(slot, (None, now))[1] - self._began - sum(spent.values()))}
            for slot, spent in self._spent.items()
        }
        return [TimeSpent(self._began, seconds, scopes, {slot: dict(spent) for slot, spent in agents.items()})]


def _activity(job: Job) -> str:
    if job.proposal is None:
        return "starting"
    if job.check or job.is_control:
        return "checking"
    return "repeating" if job.proposal.repeat else "measuring"
