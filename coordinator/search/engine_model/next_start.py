"""Which variant of an engine to start next: the one whose gain, times the chance that it works, is largest."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tritune.common.points import Variant
from tritune.coordinator.ranking.goal import Goal
from tritune.coordinator.search import start_failures
from tritune.coordinator.search.engine_model import first_looks, running, start_bounds, start_model
from tritune.coordinator.search.engine_model.starts import Start, not_worth_a_start
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.surrogate import blas, feasibility
from tritune.coordinator.search.surrogate.columns import Array, Columns, Indices, choice_numbers
from tritune.coordinator.search.surrogate.shortlist import varied

_MOST_CANDIDATES, _LEADERS = 2000, 3
_HOPELESS = 0.03  # A variant that is less likely than this to work is not started.
_LEAST_GAIN = 1e-9  # Where none gains anything, the likeliest to work is chosen.


class NextStart:
    """Chooses the next variant of an engine to start."""

    def __init__(self, timings: Problem, goal: Goal) -> None:
        """`timings` ranks by the goal without its limits on outputs."""
        self._timings, self._goal, self._space = timings, goal, timings.space
        self._member = self._space.members[0]
        self._variants: dict[tuple[int, ...], Variant] = {}
        self._gpu_counts: dict[tuple[int, ...], int] = {}

    @blas.on_one_thread()
    def choose(self, starts: dict[Variant, Start], busy: Sequence[Variant]) -> Variant | None:
        """Returns the untried variant that promises most, or None if none is likely to work.

        The `busy` variants have yet to show their best.
        """
        if not self._member.overlays:
            return None
        done = [start for start in starts.values() if start.working and start.variant not in busy]
        done.sort(key=lambda start: max(map(self._timings.merit, start.working.values())), reverse=True)
        pending, at = self._choices(busy), self._candidates(starts, self._choices([one.variant for one in done]))
        if not len(at):
            return None
        tried = self._tried(done)
        slots = running.slots_setting(self._member.overlays, tried)
        chance = self._chance(starts, slots, at)
        at, chance = at[chance >= _HOPELESS], chance[chance >= _HOPELESS]
        if not len(at):
            return None
        rows = np.vstack([pending, at])
        gpus = np.array([self._gpus(row) or 1 for row in map(tuple, rows.tolist())], float)
        if tried:
            gain = start_model.expected_gains(self._timings, tried, slots, rows, gpus, len(pending))
        else:
            gain = self._unlike(at, pending)
        return self._variant(tuple(at[np.argmax((gain + _LEAST_GAIN) * chance)].tolist()))

    def _tried(self, done: Sequence[Start]) -> list[running.Tried]:
        prefill_ms = running.quickest_prefill_ms([pair for start in done for pair in start.working.items()])
        tried = []
        for start, row in zip(done, self._choices([one.variant for one in done]).tolist(), strict=True):
            readings = [running.seen(*pair, prefill_ms) for pair in start.working.items()]
            tried.append(running.Tried(tuple(row), self._gpus(tuple(row)) or 1, readings))
        return tried

    def _unlike(self, at: Indices, pending: Indices) -> Array:
        """Returns a gain for each row while there is no score: most for middle values that no other agent tries."""
        middles = np.array([(len(setting.choices) - 1) / 2 for setting in self._member.overlays])
        shared = (at[:, None] == pending[None]).sum((1, 2))
        return np.asarray(1 / (1 + shared + np.abs(at - middles).mean(1)))

    def _candidates(self, starts: dict[Variant, Start], ranked: Indices) -> Indices:
        """Returns rows of choices that are untried, that fit the slot, and that nothing so far rules out."""
        settings = self._member.overlays
        refused = not_worth_a_start(self._member, self._goal, starts.values())
        # Where all its values are refused, a setting stays as the default has it.
        allowed = [
            [number for number, label in enumerate(one.labels) if (one.path, label) not in refused] or [len(one.labels)]
            for one in settings
        ]
        if math.prod(map(len, allowed)) <= _MOST_CANDIDATES:
            rows = np.array(list(itertools.product(*allowed)))
        else:
            chance = np.random.default_rng(len(starts))
            if len(ranked):
                near = chance.choice(ranked[:_LEADERS], _MOST_CANDIDATES)
            else:
                near = np.full((_MOST_CANDIDATES, len(settings)), -1)
            rows = np.unique(varied(near, allowed, chance), axis=0)
        rows = self._within_builds(rows, starts)
        kept = [row for row in map(tuple, rows.tolist()) if self._variant(row) not in starts]
        kept = [row for row in kept if self._gpus(row) <= self._space.gpus]
        kept = [row for row in kept if self._member.allows(self._variant(row).models[0])]
        return np.array(kept, np.intp).reshape(-1, len(settings))

    def _within_builds(self, rows: Indices, starts: dict[Variant, Start]) -> Indices:
        """Returns the rows without settings that their builds lack, and without builds whose answers are refused."""
        settings = self._member.overlays
        if not settings[0].chooses_build:
            return rows
        for number, label in enumerate(settings[0].labels):
            for place, setting in enumerate(settings):
                if not setting.is_for(label):
                    rows[rows[:, 0] == number, place] = len(setting.labels)
            plain = starts.get(first_looks.of_build(self._space, label))
            if plain and number and not all(self._goal.admits_outputs(one.figures) for one in plain.working.values()):
                rows = rows[rows[:, 0] != number]
        return np.unique(rows, axis=0)

    def _chance(self, starts: dict[Variant, Start], slots: int | None, at: Indices) -> Array:
        """Returns the chance that each row starts, and that its outputs are allowed."""
        settings, works = self._member.overlays, [start for start in starts.values() if start.working]
        failed: dict[str, list[Start]] = defaultdict(list)
        for start in starts.values():
            if (failure := start.failure) and not failure.flag and (failure.is_lasting or failure.is_crash):
                failed[failure.kind if failure.kind in start_bounds.KINDS else ""].append(start)
        differs = [one for one in works if not all(self._goal.admits_outputs(x.figures) for x in one.working.values())]

        def rows(side: Sequence[Start]) -> Indices:
            return self._choices([start.variant for start in side])

        def by_rules(good: Sequence[Start], bad: Sequence[Start], blame: feasibility.Blame) -> Array:
            worked, did_not, asked = map(Columns.of_choices, (rows(good), rows(bad), at))
            causes = [feasibility.BY_SETTINGS] * len(bad)
            return feasibility.chance_of_working(settings, worked, did_not, causes, asked, blame)

        starting = by_rules(works, failed[""], feasibility.any_setting)
        for kind in start_bounds.KINDS:
            starting = starting * start_bounds.chance_within(kind, settings, slots, rows(works), rows(failed[kind]), at)
        admitted = by_rules([one for one in works if one not in differs], differs, start_failures.blame_for_outputs)
        # While nothing has worked, no failure can be told from a fault of all variants.
        least = np.zeros_like(starting) if works else _HOPELESS * (1 + starting)
        return np.asarray(np.maximum(starting, least) * admitted)

    def _choices(self, variants: Sequence[Variant]) -> Indices:
        rows = [choice_numbers(self._member, variant.models[0]) for variant in variants]
        return np.array(rows, np.intp).reshape(len(rows), len(self._member.overlays))

    def _variant(self, row: tuple[int, ...]) -> Variant:
        if row not in self._variants:
            pairs = zip(self._member.overlays, row, strict=True)
            labels = {setting.path: [*setting.labels, setting.default.label][number] for setting, number in pairs}
            self._variants[row] = self._space.default.with_model(0, self._member.overlay(self._member.bases[0], labels))
        return self._variants[row]

    def _gpus(self, row: tuple[int, ...]) -> int:
        if self._member.gpus_needed and row not in self._gpu_counts:
            self._gpu_counts[row] = self._space.gpus_to_give(self._variant(row), self._space.gpus)
        return self._gpu_counts.get(row, 0)
