"""What may be measured."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from tritune.common.points import Demand, ModelVariant, Point, Variant


@dataclass(frozen=True)
class Member:
    name: str
    default: ModelVariant
    variants: tuple[ModelVariant, ...] = ()
    written: bool = False  # By the user, so each must be measured.
    # By a shape's key: the instances that do not depend on the number of GPUs, and those that each GPU adds.
    placements: Mapping[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    """A model that takes requests from outside, and the loads that it may get."""

    member: int
    loads: tuple[int, ...]  # Ascending, and fine: the best point lies just below a latency budget.
    ladder: tuple[int, ...]  # The coarse steps of a brute sweep or a curve.
    batch_sizes: tuple[int, ...] = (1,)
    is_rate: bool = False
    loads_written: bool = False
    batches_written: bool = True
    lengths: tuple[tuple[int, int], ...] = ((0, 0),)  # Of input and output. The last is the one that is ranked.
    streams: bool = False

    def demand(self, load: int, batch_size: int) -> Demand:
        return Demand(batch_size, 0 if self.is_rate else load, load if self.is_rate else 0, *self.lengths[-1])

    def nearest(self, load: float) -> int:
        return min(self.loads, key=lambda value: abs(math.log((value or 1) / max(load, 1e-9))))


@dataclass(frozen=True)
class Space:
    members: tuple[Member, ...]
    entries: tuple[Entry, ...]
    gpu_counts: tuple[int, ...] = (0,)
    only: frozenset[Point] | None = None  # Set where not every combination exists, as in a recorded table.
    gpus: int = 0  # Those of one slot.

    @property
    def default(self) -> Variant:
        return Variant(tuple(member.default for member in self.members))

    @property
    def is_single(self) -> bool:
        return len(self.members) == 1

    @property
    def is_grid(self) -> bool:
        """Whether the user has left nothing to search for."""
        fixed_variants = all(member.written or not member.variants for member in self.members)
        return fixed_variants and all(entry.loads_written and entry.batches_written for entry in self.entries)

    def variants(self) -> Iterator[Variant]:
        yield self.default
        choices = (member.variants or (member.default,) for member in self.members)
        for count, *model_variants in itertools.product(self.gpu_counts, *choices):
            variant = Variant(tuple(model_variants), count)  # type: ignore[arg-type]
            if not variant.is_default:
                yield variant

    def count_variants(self) -> int:
        tuned = any(member.variants for member in self.members) or self.gpu_counts != (0,)
        return 1 + tuned * len(self.gpu_counts) * math.prod(len(member.variants) or 1 for member in self.members)

    def instances(self, variant: Variant, member: int = 0) -> int:
        """Over all GPUs. A config's own count is for each of them."""
        model_variant = variant.models[member]
        fixed, on_each = self.members[member].placements.get(model_variant.key, (model_variant.instances, 0))
        return fixed + on_each * (variant.gpu_count or self.gpus or 1)

    def batch_sizes(self, variant: Variant, entry: Entry) -> list[int]:
        return [size for size in entry.batch_sizes if size <= max(1, variant.models[entry.member].max_batch_size)]

    def allows(self, point: Point) -> bool:
        pairs = zip(self.entries, point.demands, strict=True)
        fits = all(demand.batch_size <= max(1, point.variant.models[e.member].max_batch_size) for e, demand in pairs)
        return fits and (self.only is None or point in self.only)

    def points(self, variant: Variant, loads: Iterable[Iterable[int]]) -> list[Point]:
        """Every batch size that fits, at the given loads of each entry."""
        demands = (
            [entry.demand(load, size) for size in self.batch_sizes(variant, entry) for load in values]
            for entry, values in zip(self.entries, map(list, loads), strict=True)
        )
        points = (Point(variant, combination) for combination in itertools.product(*demands))
        return [point for point in points if self.only is None or point in self.only]

    def first_point(self) -> Point | None:
        """The default at its lightest load: where a search starts, and by which hosts are compared."""
        ladders = (entry.ladder if self.only else entry.ladder[:1] for entry in self.entries)
        return next(iter(self.points(self.default, ladders)), None)


def doubling(low: int, high: int) -> tuple[int, ...]:
    return tuple(low << step for step in range(high.bit_length()) if low << step <= high)


def fine_steps(low: int, high: int) -> tuple[int, ...]:
    """Eight to each doubling."""
    steps = (part << octave for octave in range(high.bit_length()) for part in range(1, 17))
    return tuple(sorted({high, *doubling(low, high), *(step for step in steps if low <= step <= high)}))
