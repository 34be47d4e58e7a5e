"""The points that the guided search weighs for one proposal.

Base variants at every load are few enough to list. With tuned settings there may be millions of points, so the
shortlist is then drawn: mostly near the best readings, and partly from anywhere.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.space import Space
from tritune.coordinator.search.surrogate.columns import Columns, Indices, choice_numbers

_MOST_CANDIDATES = 1800  # What a proposal has time for.
_MOST_LISTED = 20 * _MOST_CANDIDATES  # Beyond this, loads are only doubled.
_LEADERS = 3
_ANY_BASE, _ANY_SETTINGS = 0.4, 0.1  # The shares that are not drawn near a leader.
_CHANGED_SETTINGS = 1.2  # The others change about this many of a leader's settings.
_NEAR_DOUBLINGS = 0.6  # How far from a leader's instances, batch and load a point usually lies.


@dataclass(frozen=True)
class Shortlist:
    """The candidates for one proposal."""

    bases: Indices  # Each point's place among the base points.
    columns: Columns

    def __len__(self) -> int:
        return len(self.bases)


class Candidates:
    """Lists a space's base points, and picks shortlists from them."""

    def __init__(self, space: Space) -> None:
        self._space, self._member, entry = space, space.members[0], space.entries[0]
        # The default's own instances and batching carry settings only where nothing else is searched.
        is_listed = not self._member.settings or self._member.default in self._member.bases
        variants = [variant for variant in space.base_variants() if is_listed or not variant.is_default]
        self._numbers = {variant: number for number, variant in enumerate(variants)}
        crowded = len(variants) * len(entry.loads) * len(entry.batch_sizes) > _MOST_LISTED
        self._loads = entry.ladder if crowded else entry.loads
        self._first_overlay = len(self._member.in_bases)

    def __len__(self) -> int:
        return len(self._points) * self._member.count // len(self._member.bases)

    def count_up_to(self, most: int) -> int:
        """Returns the number of candidates, or `most` if that is less. It lists no more of them than that takes."""
        points = (point for variant in self._numbers for point in self._space.points(variant, [self._loads]))
        return min(most, len(list(itertools.islice(points, most))) * self._member.count // len(self._member.bases))

    def point(self, shortlist: Shortlist, index: int) -> Point:
        """Returns the point at one place of a shortlist."""
        base, member = self._points[shortlist.bases[index]], self._member
        numbers = shortlist.columns.choices[index, self._first_overlay :]
        pairs = zip(member.overlays, numbers, strict=True)
        labels = {setting.path: [*setting.labels, setting.default.label][number] for setting, number in pairs}
        return Point(base.variant.with_model(0, member.overlay(base.variant.models[0], labels)), base.demands)

    def are_of(self, shortlist: Shortlist, variant: Variant) -> NDArray[np.bool_]:
        """Returns which points of a shortlist belong to a variant."""
        number = self._numbers.get(self._space.base_of(variant), -1)
        same_settings = (shortlist.columns.choices == choice_numbers(self._member, variant.models[0])).all(1)
        return np.asarray((self._variant_numbers[shortlist.bases] == number) & same_settings)

    def at_start(self, history: History, chance: np.random.Generator) -> Shortlist:
        """Returns every open base point, under one random choice of settings."""
        bases = np.arange(len(self._points))
        choices = [chance.integers(len(setting.choices)) for setting in self._member.overlays]
        return self._open(self._with_overlays(bases, np.tile(np.array(choices, np.intp), (len(bases), 1))), history)

    def shortlist(
        self, history: History, ranked: Sequence[Point], running: Variant | None, unlisted: Sequence[int]
    ) -> Shortlist:
        """Returns the points to weigh next, none of which has been asked for.

        `ranked` are the points that worked, best first. The `unlisted` overlays may keep the default's value.
        """
        chance = np.random.default_rng(len(ranked))
        if not self._member.overlays:
            found = self._open(self._listed(np.arange(len(self._points))), history)
            return (
                found if len(found) <= _MOST_CANDIDATES else self._listed(self._promising(found.bases, ranked, chance))
            )
        if len(self) <= _MOST_CANDIDATES and not unlisted:
            counts = [len(setting.choices) for setting in self._member.overlays]
            bases, *choices = np.indices([len(self._points), *counts]).reshape(len(counts) + 1, -1)
            return self._open(self._with_overlays(bases, np.array(choices).T), history)
        return self._open(self._drawn(ranked, running, unlisted, chance), history)

    @functools.cached_property
    def _points(self) -> list[Point]:
        return [point for variant in self._numbers for point in self._space.points(variant, [self._loads])]

    @functools.cached_property
    def _columns(self) -> Columns:
        return Columns.of(self._space, self._points)

    @functools.cached_property
    def _variant_numbers(self) -> Indices:
        return np.array([self._numbers[point.variant] for point in self._points], np.intp)

    @functools.cached_property
    def _places(self) -> dict[Point, int]:
        return {point: index for index, point in enumerate(self._points)}

    def _listed(self, bases: Indices) -> Shortlist:
        return Shortlist(bases, self._columns.take(bases))

    def _with_overlays(self, bases: Indices, overlays: Indices) -> Shortlist:
        columns = self._columns.take(bases)
        return Shortlist(
            bases, replace(columns, choices=np.hstack([columns.choices[:, : self._first_overlay], overlays]))
        )

    def _open(self, shortlist: Shortlist, history: History) -> Shortlist:
        """Leaves out what was asked for already, and every point of a variant that failed as a whole."""
        is_open = np.ones(len(shortlist), bool)
        for point, record in history.records.items():
            if SEARCH in record.roles:
                is_own = self.are_of(shortlist, point.variant)
                if not (record.first and record.first.failure and record.first.failure.whole_variant):
                    is_own &= shortlist.bases == self._places.get(
                        Point(self._space.base_of(point.variant), point.demands)
                    )
                is_open &= ~is_own
        kept = np.flatnonzero(is_open)
        return Shortlist(shortlist.bases[kept], shortlist.columns.take(kept))

    def _promising(self, bases: Indices, ranked: Sequence[Point], chance: np.random.Generator) -> Indices:
        """Returns the points of the best variants, and a draw from the rest that favours loads which fill batches."""
        at = self._columns.take(bases)
        variants = (self._space.base_of(point.variant) for point in ranked)
        leaders = list(dict.fromkeys(self._numbers.get(variant, -1) for variant in variants))[:_LEADERS]
        order = chance.random(len(bases)) * np.abs(np.log2(at.load / at.full_load))
        order[np.isin(self._variant_numbers[bases], leaders)] = 0
        return np.sort(bases[np.argsort(order)[:_MOST_CANDIDATES]])

    def _drawn(
        self, ranked: Sequence[Point], running: Variant | None, unlisted: Sequence[int], chance: np.random.Generator
    ) -> Shortlist:
        leaders, count = Columns.of(self._space, ranked[:_LEADERS]), _MOST_CANDIDATES
        leader = np.minimum(*chance.integers(len(leaders), size=(2, count)))  # The better of two.

        bases = chance.choice(self._promising(np.arange(len(self._points)), ranked, chance), count)
        is_near = chance.random(count) > _ANY_BASE
        for number in range(len(leaders)):
            own = is_near & (leader == number)
            bases[own] = self._near(leaders.take(np.array([number])), int(own.sum()), chance)

        counts = np.array([len(one.choices) + (index in unlisted) for index, one in enumerate(self._member.overlays)])
        overlays = varied(leaders.choices[leader, self._first_overlay :], list(map(range, counts)), chance)
        rows = np.column_stack([bases, overlays])
        if running is not None:  # Its other loads need no restart.
            own_bases = np.flatnonzero(self._variant_numbers == self._numbers.get(self._space.base_of(running), -1))
            own_overlays = np.array(choice_numbers(self._member, running.models[0])[self._first_overlay :])
            if (own_overlays < counts).all():
                rows = np.vstack([rows, np.column_stack([own_bases, np.tile(own_overlays, (len(own_bases), 1))])])
        rows = np.unique(rows, axis=0)
        return self._with_overlays(rows[:, 0], rows[:, 1:])

    def _near(self, leader: Columns, count: int, chance: np.random.Generator) -> Indices:
        at, names = self._columns, ("instances", "gather", "client_batch", "load")
        doublings = sum(np.abs(np.log2(getattr(at, name) / getattr(leader, name))) for name in names)
        weights = np.exp(-(doublings + (at.delay_ms != leader.delay_ms)).astype(np.float64) / _NEAR_DOUBLINGS)
        return chance.choice(len(at), count, p=weights / weights.sum())


def varied(rows: Indices, allowed: Sequence[Sequence[int]], chance: np.random.Generator) -> Indices:
    """Returns rows of choices with a setting or two changed at random, and a few with all of them changed.

    `allowed` has the choices of each setting that the result may have.
    """
    drawn = np.column_stack([chance.choice(numbers, len(rows)) for numbers in allowed])
    is_allowed = np.column_stack([np.isin(rows[:, place], numbers) for place, numbers in enumerate(allowed)])
    change = np.where(chance.random((len(rows), 1)) < _ANY_SETTINGS, 1.0, _CHANGED_SETTINGS / len(allowed))
    return np.where(is_allowed & (chance.random(rows.shape) >= change), rows, drawn)
