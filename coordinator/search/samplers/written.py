"""Makes sure that all that the user listed is measured, whatever a guided search would prefer."""

import itertools
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from tritune.common.points import SEARCH, Point, Variant
from tritune.coordinator.ranking.history import History
from tritune.coordinator.search.expectation import as_expected, leading_points
from tritune.coordinator.search.samplers.sampler import Sampler
from tritune.coordinator.search.space import Space


class WithWrittenPoints(Sampler):
    """Adds to another sampler's points the loads, batch sizes and configs that the user listed."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler.problem)
        self._sampler, self.stored_name, self.description = sampler, sampler.stored_name, sampler.description

    def propose(self, history: History, running: Variant | None) -> list[Point]:
        space = self.space
        asked = {point.variant: point for point in sorted(history.records) if history.asked(point, SEARCH)}
        for variant in sorted(asked, key=lambda variant: variant != running) if space.is_single else ():
            if variant not in history.crashes and (points := _lists_at(space, history, asked[variant])):
                return points
        if points := self._sampler.propose(history, running):
            return points
        leaders = list(leading_points(self.problem, as_expected(history, self.goal)).values())
        best = next(iter(leaders), space.first_point())
        if best is None or (not leaders and history.pending):
            return []
        if points := _untried_config(space, history, best):
            return points
        # A pipeline has too many variants to give each the whole lists, so its best and its default get them.
        finals = [best, *(point for point in leaders if point.variant.is_default)] if not history.pending else []
        return next(filter(None, (_lists_at(space, history, point) for point in finals)), [])

    def expected(self, history: History) -> int:
        return self._sampler.expected(history)

    def owed(self, history: History) -> list[Point]:
        return _unmeasured(self.space, history)


def _lists_at(space: Space, history: History, point: Point) -> list[Point]:
    """Returns the written loads and batch sizes that the point's variant has not had yet."""
    if all(not entry.loads_written and len(entry.batch_sizes) == 1 for entry in space.entries):
        return []
    pairs = list(zip(space.entries, point.demands, strict=True))

    def written_part(some: Point) -> tuple[tuple[float, int], ...]:
        both = zip(space.entries, some.demands, strict=True)
        return tuple((d.load if e.loads_written else 0, d.batch_size if e.batches_written else 0) for e, d in both)

    had = {written_part(p) for p in history.by_variant.get(point.variant, ()) if history.asked(p, SEARCH)}
    wanted = space.points(point.variant, (entry.loads if entry.loads_written else [d.load] for entry, d in pairs))
    return list({written_part(p): p for p in wanted if written_part(p) not in had}.values())


def _untried_config(space: Space, history: History, best: Point) -> list[Point]:
    """Returns a written config or GPU count that has had no measurement, with all else as in the best point."""
    tried = [variant for variant, points in history.by_variant.items() if any(history.asked(p, SEARCH) for p in points)]
    variants = _untried(space, best.variant, tried)
    variants += _without((Variant(best.variant.models, count) for count in space.gpu_counts if count), tried)
    for variant in map(space.with_fitting_members, variants):
        sizes = [space.batch_sizes(variant, entry) for entry in space.entries]
        if all(sizes):
            pairs = zip(best.demands, sizes, strict=True)
            point = Point(variant, tuple(replace(d, batch_size=min(d.batch_size, max(fit))) for d, fit in pairs))
            if space.allows(point):
                return [point]
    return []


def _unmeasured(space: Space, history: History) -> list[Point]:
    """Returns the written configs that have had no point, and the written loads that the others still lack."""
    first = space.first_point()
    if first is None:
        return []
    tried = {point.variant: point for point in history.records if history.asked(point, SEARCH)}
    points = [Point(variant, ()) for variant in _untried(space, first.variant, tried)]
    return points + [one for point in tried.values() if space.is_single for one in _lists_at(space, history, point)]


def _untried(space: Space, beside: Variant, tried: Collection[Variant]) -> list[Variant]:
    """Returns the written variants that were never tried, each with the other settings that `beside` has."""
    variants = []
    for index, member in ((index, member) for index, member in enumerate(space.members) if member.written):
        labels = member.labels(beside.models[index])
        had = {(member.base_of(one.models[index]), one.gpu_count if space.is_single else 0) for one in tried}
        for count, base in itertools.product(space.gpu_counts if space.is_single else [0], member.variants):
            if (base, count) not in had:
                models = beside.with_model(index, member.overlay(base, labels)).models
                variants.append(Variant(models, count if space.is_single else beside.gpu_count))
    return variants


def _without(variants: Iterable[Variant], tried: Iterable[Variant]) -> list[Variant]:
    known = set(tried)
    return [variant for variant in variants if variant not in known]
