"""Which of the user's requests a run begins with, and what must be in the server's cache before it does. Pure.

A run lasts only seconds. If it began every conversation at its top, it would see short prompts and a cold cache. So it
joins sessions in their middle, as a look at a real server would, and the cache is first given what it would hold there.
"""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from tritune.common.prompts import NO_ROW, PromptFile
from tritune.common.row_order import row_order


class Visit(NamedTuple):
    """A request to send, with its marker. In a closed loop and at a rate, the rest of its session follows it."""

    number: int
    marker: int


class Sessions:
    """Chooses the requests with which visits begin, so that even a few of them stand for the whole file."""

    def __init__(self, file: PromptFile, draw: int) -> None:
        rows, self._draw = file.rows, draw
        following = {row.next_row for row in rows}
        self._tops = [number for number in range(len(rows)) if number not in following]
        sizes = {number: len(own) for top in self._tops for own in [list(_from(file, top))] for number in own}
        self.usual_size = fmean(sizes.values()) if rows else 1.0  # Of the session that a request is in.
        self._by_kind = sorted(sizes, key=lambda number: (sizes[number], rows[number].tokens))
        self._offset, self._joins = random.Random(draw).random(), itertools.count()

    def openings(self, first: int, joined: int, count: int) -> list[int]:
        """Returns the requests with which `count` visits begin, from the place `first` in the draw's order on.

        So many are `joined` at any of their requests, which takes long sessions more often, as real traffic does.
        """
        if not self._tops:
            return list(range(first, first + count))
        later = [self._tops[place] for place in row_order(len(self._tops), self._draw, first, count)]
        return [*(self._join() for _ in range(joined if self.usual_size > 1 else 0)), *later][:count]

    def _join(self) -> int:
        """Each falls into the middle of the widest gap between those before it, as reversed binary digits do."""
        share = int(f"{next(self._joins):032b}"[::-1], 2) / 2**32
        return self._by_kind[int((self._offset + share) % 1 * len(self._by_kind))]


def _from(file: PromptFile, number: int) -> Iterator[int]:
    while number != NO_ROW:
        yield number
        number = file.rows[number].next_row


def of_a_replay(numbers: Sequence[int], marker: int) -> list[Visit]:
    """Returns the visits of a log's rows. Each round through them has a marker of its own."""
    visits: list[Visit] = []
    for number in numbers:
        marker += bool(visits) and number <= visits[-1].number
        visits.append(Visit(number, marker))
    return visits


def missing_sources(file: PromptFile, visits: Iterable[Visit]) -> list[Visit]:
    """Returns the earlier requests whose prompts these would find in the cache, and which are not among them."""
    sent: set[Visit] = set()
    missing: dict[Visit, None] = {}
    for visit in visits if file.rows else ():
        source = Visit(file.rows[visit.number].source, visit.marker)
        if source.number != NO_ROW and source not in sent:
            missing[source] = None
        sent.add(visit)
    return list(missing)
