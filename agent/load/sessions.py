"""Which of the user's requests a run begins with, and what must be in the server's cache before it does. Pure.

A run lasts only seconds. If it began every conversation at its top, it would see short prompts and a cold cache. So it
joins sessions in their middle, as a look at a real server would, and the cache is first given what it would hold there.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tritune.common.prompts import NO_ROW, PromptFile
from tritune.common.row_order import row_order


class Visit(NamedTuple):
    """A request to send, with its marker. In a closed loop and at a rate, the rest of its session follows it."""

    number: int
    marker: int


def has_sessions(file: PromptFile) -> bool:
    return any(row.next_row != NO_ROW for row in file.rows)


def openings(file: PromptFile, draw: int, first: int, joined: int, count: int) -> list[int]:
    """Returns the requests with which `count` visits begin, from the place `first` in a draw's order on.

    So many are `joined` at any of their requests, which takes long sessions more often, as a moment of traffic does.
    """
    if not file.rows:
        return list(range(first, first + count))
    if not has_sessions(file):
        return list(row_order(len(file.rows), draw, first, count).tolist())
    following = {row.next_row for row in file.rows}
    tops = [number for number in range(len(file.rows)) if number not in following]
    later = (tops[place] for place in row_order(len(tops), draw, first, count))
    return [*row_order(len(file.rows), draw, first, joined).tolist(), *later][:count]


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
