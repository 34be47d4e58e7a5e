"""The variants that the search starts before it chooses any: each build as it is, then speculation on the best one.

Each differs from a variant before it in one thing, so that a gain or a damaged answer has one cause.
"""

from collections.abc import Collection, Iterator

from tritune.common.points import Point, Variant
from tritune.coordinator.search.engine_model.starts import Start
from tritune.coordinator.search.problem import Problem
from tritune.coordinator.search.space import Space


def next_one(problem: Problem, starts: dict[Variant, Start], busy: Collection[Variant]) -> Variant | None:
    space = problem.space

    def is_new(variant: Variant) -> bool:
        return variant not in starts and bool(space.points(variant, [space.entries[0].loads[:1]]))

    plain = _builds(space)
    if build := next(filter(is_new, plain), None):
        return build
    working = [starts[one] for one in plain if one in starts and starts[one].working]
    if not working or set(plain) & set(busy):
        return None
    best = max(working, key=lambda start: max(map(problem.merit, start.working.values())))
    return next(filter(is_new, _speculating(space, best.variant)), None)


def of_build(space: Space, label: str) -> Variant:
    """Returns the variant that has a build and no other change."""
    return _with(space, space.default, space.members[0].overlays[0].path, label)


def load_to_compare_at(space: Space, start: Start, starts: dict[Variant, Start]) -> Point | None:
    """Returns a further load for a first look, so that it shows from which load on speculation no longer pays."""
    entry, loads = space.entries[0], list[float]()
    for plain in _builds(space) if start.working else ():
        speculating = list(_speculating(space, plain))
        if start.variant == plain and speculating and not space.is_open_loop:
            loads = [entry.loads[0]]
        elif start.variant in speculating and plain in starts:
            loads = sorted(point.load for point in starts[plain].working)
    return next((point for point in space.points(start.variant, [loads]) if point not in start.points), None)


def _builds(space: Space) -> list[Variant]:
    overlays = space.members[0].overlays
    labels = overlays[0].labels if overlays and overlays[0].chooses_build else []
    return [of_build(space, label) for label in labels] or [space.default]


def _speculating(space: Space, variant: Variant) -> Iterator[Variant]:
    """Yields the variant with each way of speculating that its engine brings."""
    for setting in (one for one in space.members[0].overlays if one.is_automatic and one.is_speculation):
        yield from (
            other for label in setting.labels if (other := _with(space, variant, setting.path, label)) != variant
        )


def _with(space: Space, variant: Variant, path: str, label: str) -> Variant:
    member = space.members[0]
    return variant.with_model(0, member.overlay(member.bases[0], member.labels(variant.models[0]) | {path: label}))
