"""The results so far on one hardware class, and the trials in flight."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from tritune.common.metrics import THROUGHPUT
from tritune.common.outcome import Failure, Stage
from tritune.coordinator.search.points import ASIDE, Ask, Point, Variant


class Reading(Struct, frozen=True, gc=False):
    figures: tuple[dict[str, float], ...] = ()  # For each entry: its own metrics, and those of the host and GPUs.
    overloaded: bool = False
    failure: Failure | None = None
    stages: tuple[Stage, ...] = ()

    @property
    def throughput(self) -> float:
        return sum(figures.get(THROUGHPUT, 0.0) for figures in self.figures)


class Record:
    """All that is known of one point."""

    __slots__ = ("readings", "roles")

    def __init__(self) -> None:
        self.readings: dict[int, Reading] = {}  # By repeat. 0 is the reading that found the point.
        self.roles: tuple[str, ...] = ()

    @property
    def first(self) -> Reading | None:
        return self.readings.get(0)

    @property
    def is_ranked(self) -> bool:
        return self.roles != (ASIDE,)


class History:
    def __init__(self) -> None:
        self.records: dict[Point, Record] = {}
        self.by_variant: dict[Variant, list[Point]] = defaultdict(list)
        self.pending: dict[tuple[Point, int], Ask] = {}
        self.has_result = False

    def begin(self, ask: Ask) -> None:
        self._record(ask)
        self.pending[ask.point, ask.repeat] = ask

    def add(self, ask: Ask, reading: Reading) -> None:
        self._record(ask).readings[ask.repeat] = reading
        self.has_result |= not reading.failure
        self.pending.pop((ask.point, ask.repeat), None)

    def knows(self, point: Point, repeat: int = 0) -> bool:
        """Whether it is measured or on its way."""
        return (point, repeat) in self.pending or (point in self.records and repeat in self.records[point].readings)

    def asked(self, point: Point, role: str) -> bool:
        return self.knows(point) and role in self.records[point].roles

    def first(self, point: Point) -> Reading | None:
        return self.records[point].first if point in self.records else None

    def firsts(self, *roles: str) -> Iterator[tuple[Point, Reading]]:
        for point, record in self.records.items():
            if record.first is not None and any(role in record.roles for role in roles):
                yield point, record.first

    def waiting(self, role: str) -> list[Point]:
        return [ask.point for ask in self.pending.values() if ask.role == role]

    def _record(self, ask: Ask) -> Record:
        record = self.records.get(ask.point)
        if record is None:
            record = self.records[ask.point] = Record()
            self.by_variant[ask.point.variant].append(ask.point)
        if ask.repeat == 0 and ask.role not in record.roles:
            record.roles += (ask.role,)
        return record
