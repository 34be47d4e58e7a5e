"""The sweep as it runs: a live view on a terminal, plain lines in a pipe."""

import contextlib
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from tritune.common.errors import printable
from tritune.common.metrics import GPU_MEMORY, GPU_POWER, GPU_UTILIZATION, RAM
from tritune.common.outcome import Event, Log, Phase, Sample
from tritune.common.points import HOLD, Proposal
from tritune.coordinator import words
from tritune.coordinator.config.options import Options
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.history import Reading
from tritune.coordinator.ranking.verdict import judge
from tritune.coordinator.sweep.budget import REPEAT_COST
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.terminal import Terminal, despite_hang_up

USUAL_POINT_S = 2.5
_REFRESH_S = 0.5
_PAUSE_PER_REFRESH = 50  # Times what a refresh takes, so that refreshing costs about 2% of the time at most.
_RECENT_POINTS = 30  # Costs change as the search moves on, so only the latest tell the time that is left.
_MOST_ROWS = 20
_MOST_LOGGED = 256 << 20


@dataclass
class _Row:
    point: str = ""
    phase: str = "idle"
    readings: str = ""
    count: int = 0


class Progress:
    def __init__(self, options: Options, terminal: Terminal) -> None:
        self._options, self._terminal = options, terminal
        self.note, self.warn, self.detail = terminal.note, terminal.warn, terminal.detail
        self._rows: dict[str, _Row] = {}
        self._seconds: deque[float] = deque(maxlen=_RECENT_POINTS)
        self._explained: set[str] = set()
        self._unprinted: list[str] = []
        self._headline, self._best = "Starting", dict[object, str]()
        self._count = ""
        self._logged: Counter[str] = Counter()
        self._next_refresh = 0.0
        self._costs_s: deque[float] = deque([0.0], maxlen=2)
        self._live: Any = None

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        try:
            with self._terminal.live() as self._live:
                yield
        finally:
            self._live = None
            self._flush()

    def joined(self, slot: str) -> None:
        self._rows.setdefault(slot, _Row()).phase = "idle"

    def left(self, slot: str) -> None:
        self._rows[slot] = _Row(phase="lost", count=self._rows[slot].count)

    def resting(self, slot: str) -> None:
        self._rows[slot] = _Row(count=self._rows[slot].count)

    def started(self, slot: str, point: str) -> None:
        self._rows[slot].point, self._rows[slot].phase = point, "starting"

    def watcher(self, slot: str) -> Callable[[Event], None]:
        def show(event: Event) -> None:
            row = self._rows[slot]
            if isinstance(event, Phase):
                row.phase = event.name
                if not event.name.startswith("receiving"):
                    self.detail(f"{slot}: {event.name} {row.point}")
            elif isinstance(event, Sample) and self._live:
                row.readings = _readings(event)
            elif isinstance(event, Log):
                self._keep_log(event)

        return show

    def result(self, slot: str, point: str, reading: Reading, proposal: Proposal, seconds: float) -> None:
        self._rows[slot].count += 1
        if seconds and proposal.role != HOLD:
            self._seconds.append(seconds / (REPEAT_COST if proposal.repeat else 1))
        where = f" on {slot}" if len(self._rows) > 1 else ""
        if failure := reading.failure:
            # The log lines of one cause are shown once.
            is_new = self._options.verbose or failure.message not in self._explained
            self._explained.add(failure.message)
            self._unprinted.append(f"{point}{where} failed: {failure.explain() if is_new else failure.message}")
        elif not self._live or self._options.verbose:
            self._unprinted.append(f"{point}{where}: {words.describe_figures(reading.figures, reading.overloaded)}")

    def tick(self, campaigns: Sequence[Campaign], slots: int, budget_left: float | None) -> None:
        now = time.monotonic()
        if (self._live or self._unprinted) and (now >= self._next_refresh):
            self._summarise(campaigns, slots, budget_left)
            # In a huge sweep, looking at everything must stay a small share of the time.
            # One slow look, such as the one that imports a library, says nothing about the next.
            self._costs_s.append(time.monotonic() - now)
            self._next_refresh = now + max(_REFRESH_S, _PAUSE_PER_REFRESH * min(self._costs_s))
            if self._live:
                with despite_hang_up():
                    self._live.update(self._view(), refresh=True)
        self._flush()

    def _flush(self) -> None:
        for line in self._unprinted:
            self.note(f"[{self._count}] {line}" if self._count else line)
        self._unprinted.clear()

    def _summarise(self, campaigns: Sequence[Campaign], slots: int, budget_left: float | None) -> None:
        done, total, work, holds_s = 0, 0, 0.0, 0.0
        best: dict[object, str] = {}
        for campaign in campaigns:
            records = campaign.history.records.values()
            firsts = sum(0 in record.readings for record in records)
            repeats = sum(len(record.readings) for record in records) - firsts
            queued = [repeat > 0 for _, repeat in campaign.history.pending]
            expected = campaign.proposer.expected(campaign.history)
            left = (max(expected[0] - firsts, queued.count(False)), max(expected[1] - repeats, queued.count(True)))
            done, total = done + firsts + repeats, total + firsts + repeats + sum(left)
            work += left[0] + REPEAT_COST * left[1]
            row = _best_so_far(campaign, is_confirming=repeats > 0)
            if confirmation := campaign.proposer.confirmation:
                holds_s += confirmation.hold.seconds_left(row) if row else confirmation.hold.least_s * (not repeats)
            if row:
                name = words.describe_variant(campaign.study.named(row.point.variant))
                best[campaign, row.point] = f"Best so far: {words.describe_row(name, row)}"
        seconds = work * (median(self._seconds) if self._seconds else USUAL_POINT_S) / max(1, slots) + holds_s
        remaining = words.duration(min(seconds, seconds if budget_left is None else max(budget_left, 0)))
        if campaigns:
            self._headline = f"{done} of about {total} measurements, about {remaining} left"
            self._count = f"{done}/{total}, {remaining} left"
        if not self._live:
            self._unprinted += [line for key, line in best.items() if key not in self._best]
        self._best = best

    def _view(self) -> Any:
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        table = Table("Agent", "Point", "Step", "Readings", "Done", box=None, header_style="dim", pad_edge=False)
        for slot, row in list(self._rows.items())[:_MOST_ROWS]:
            table.add_row(
                *(Text(printable(cell)) for cell in (slot, row.point, row.phase, row.readings, str(row.count)))
            )
        more = [f"and {len(self._rows) - _MOST_ROWS} more agents"] if len(self._rows) > _MOST_ROWS else []
        lines = (Text(printable(line)) for line in (*more, *self._best.values()))
        return Group(Text(self._headline, "bold"), table, *lines)

    def _keep_log(self, log: Log) -> None:
        path = self._options.triton_output_path if log.source == "triton" else self._options.perf_output_path
        if path and self._logged[path] > _MOST_LOGGED:
            self.warn(
                f"This run has added {_MOST_LOGGED >> 20} MB to {path}, and adds no more. Make the model log less."
            )
        elif path:
            self._logged[path] += len(log.text)
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with open(path, "a", encoding="utf-8") as file:
                file.write(log.text)
        else:
            with despite_hang_up():
                print(printable(log.text), file=sys.stdout, flush=True)


def _best_so_far(campaign: Campaign, is_confirming: bool) -> Estimate | None:
    """Returns the best passing point so far, or None.

    Until there are repeats, a glance at the first readings does as well as the ranking, and costs far less.
    """
    goal = campaign.proposer.strategy.goal
    if is_confirming:
        winner = judge(campaign.history, goal).winner
        return winner if winner and winner.standing != Standing.CRASHES else None
    passing = [
        (goal.score(reading.figures), point, reading)
        for point, record in campaign.history.records.items()
        if record.is_ranked and (reading := record.first) and reading.figures and not reading.overloaded
        if goal.passes(campaign.history.outputs.annotate(point.variant, reading.figures, is_final=True))
        if point.variant not in campaign.history.crashes
    ]
    if not passing:
        return None
    _, point, reading = max(passing, key=lambda entry: entry[0])
    return Estimate(point, reading.figures, (), ())


def _readings(sample: Sample) -> str:
    formats = ((GPU_UTILIZATION, "{:.0f}%"), (GPU_MEMORY, "{:.0f} MB"), (GPU_POWER, "{:.0f} W"))
    gpus = [
        " ".join(text.format(gpu.metrics[tag]) for tag, text in formats if tag in gpu.metrics) for gpu in sample.gpus
    ]
    return "GPU " + "; ".join(gpus) if gpus else f"RAM {sample.host[RAM]:.0f} MB" if RAM in sample.host else ""
