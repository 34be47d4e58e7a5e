"""Finds what requests have in common at their starts, so that a prefix cache gets that reuse and no more.

A start that very many requests have, such as a system prompt, is always in a real server's cache. It is *warm*.
Requests that share more than that form a *session*, as the turns of a conversation do. A session is sent in order, and
each time with a new marker after its warm start. So its requests gain from each other, and not from an earlier sending.
"""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tritune.common.prompts import NO_ROW, SYSTEM_ROLES, Message, PromptRow, parts_of, texts_of, tools_text

# A start is warm if all requests have it, or if it goes on in this many ways. Its one miss is then at most 5% of it.
_MANY_CONTINUATIONS = 20
_MOST_WARM_STARTS = 32  # Each is sent to every server, so it must also be the start of that share of the requests.
_PIECE = re.compile(r".{1,48}\S{0,16}\s?", re.DOTALL)  # About a dozen tokens, and whole words where there are spaces.
_IDS_IN_A_PIECE = 16
_BYTES_PER_TOKEN = 4.5
_OWN_CACHES = ("model", "lora", "lora_path", "cache_salt")  # Requests that differ in one of these share nothing.


class _Piece(NamedTuple):
    content: Hashable
    tokens: float
    place_after: tuple[int, int] | None  # Where a marker would follow it. None if a warm start must end before it.
    role: str = ""  # This and the next are given for a text that can take a marker within it.
    text: str = ""
    place: tuple[int, int] = (0, 0)  # Where that text begins.


class Shared(NamedTuple):
    rows: list[PromptRow]
    warm_rows: list[int]


def with_sharing(rows: Sequence[PromptRow]) -> Shared:
    """Returns the rows with what each shares, its marker's place and its session."""
    tree = _Tree()
    rows = [tree.add(number, row) for number, row in enumerate(rows)]
    ends = tree.warm_ends()
    warm, warm_rows = tree.nodes_up_to(ends), dict[int, int]()
    depths = {
        number: sum(1 for _ in itertools.takewhile(warm.__contains__, path)) for number, path in tree.paths.items()
    }
    common = _common_words(rows, tree, depths)
    for number, path in tree.paths.items():
        row, depth, pieces = rows[number], depths[number], _pieces(rows[number])
        start = list(itertools.islice(pieces, depth))
        warm_tokens, place = sum(piece.tokens for piece in start), start[-1].place_after if start else None
        if start and (words := common.get(path[depth - 1])) and (following := next(pieces, None)):
            warm_tokens, place = warm_tokens + _tokens_in(words), (following.place[0], following.place[1] + len(words))
        if warm_tokens and path[depth - 1] in ends:
            warm_rows.setdefault(path[depth - 1], number)
        rows[number] = replace(
            row,
            marker_place=place or (0, 0),
            shared_tokens=max(row.shared_tokens, warm_tokens),
            source=row.source if row.shared_tokens > warm_tokens else NO_ROW,
        )
    return Shared(_in_sessions(rows), list(warm_rows.values()))


def _common_words(rows: Sequence[PromptRow], tree: "_Tree", depths: dict[int, int]) -> dict[int, str]:
    """Returns, for each warm node at which prompts part, the words with which all their next pieces still begin.

    They are few, but a marker before them could cost a whole block of an engine's cache.
    """
    following: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for number, depth in depths.items():
        for node, piece in zip(
            tree.paths[number][:depth], itertools.islice(_pieces(rows[number]), 1, None), strict=False
        ):
            following[node].add((piece.role, piece.text))
    found = {}
    for node, pieces in following.items():
        first, last = ([role, *re.findall(r"\S*\s", text)] for role, text in (min(pieces), max(pieces)))
        alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
        found[node] = "".join([word for word, _ in alike][1:]) if len(pieces) > 1 else ""
    return found


class _Tree:
    """A tree of all the prompts, with a node after each piece. A node is the hash of all that leads to it."""

    def __init__(self) -> None:
        self.paths: dict[int, list[int]] = {}  # Of each row but later turns: the nodes that a warm start could end at.
        self._first_rows: dict[int, int] = {}  # By node.
        self._continuations: Counter[int] = Counter()
        self._row_ends: set[int] = set()
        self._node, self._tokens = 0, 0.0  # At the end of the last row.

    def add(self, number: int, row: PromptRow) -> PromptRow:
        """Returns the row with its size, and with what it shares with the rows before it."""
        node, tokens = (self._node, self._tokens) if row.is_later_turn else (0, 0.0)
        shared, source, path, may_be_warm = tokens, number - 1 if row.is_later_turn else NO_ROW, [], True
        for piece in _pieces(row):
            parent, node, tokens = node, hash((node, piece.content)), tokens + piece.tokens
            if (first := self._first_rows.get(node)) is None:
                self._first_rows[node] = number
                self._continuations[parent] += 1
            else:
                shared, source = tokens, source if row.is_later_turn else first
            if may_be_warm := may_be_warm and piece.place_after is not None:
                path.append(node)
        if not row.is_later_turn:
            self.paths[number] = path
        self._row_ends.add(node)
        self._node, self._tokens = node, tokens
        whole = tokens + row.padding if row.has_prompt or row.blocks else 0.0
        return replace(row, tokens=whole, shared_tokens=shared, source=source)

    def warm_ends(self) -> set[int]:
        """Returns the nodes at which a warm start ends. A whole prompt is never warm, as it needs its marker."""
        starts = (itertools.takewhile(lambda node: node not in self._row_ends, path) for path in self.paths.values())
        uses = Counter(node for start in starts for node in start if self._continuations[node] > 1)
        return {
            node
            for node, count in uses.items()
            if count == len(self.paths)
            or (self._continuations[node] >= _MANY_CONTINUATIONS and count * _MOST_WARM_STARTS >= len(self.paths))
        }

    def nodes_up_to(self, ends: set[int]) -> set[int]:
        warm = set[int]()
        for path in self.paths.values():
            warm.update(path[: max((depth for depth, node in enumerate(path, 1) if node in ends), default=0)])
        return warm


def _in_sessions(rows: list[PromptRow]) -> list[PromptRow]:
    """Links the rows of each session. A row comes after its source, and a conversation's turns stay together."""
    turns: dict[int, list[int]] = defaultdict(list)  # By the first.
    first_turns: list[int] = []
    branches: dict[int, list[int]] = defaultdict(list)
    for number, row in enumerate(rows):
        first_turns.append(first_turns[-1] if row.is_later_turn else number)
        turns[first_turns[-1]].append(number)
        if not row.is_later_turn:
            branches[NO_ROW if row.source == NO_ROW else first_turns[row.source]].append(number)
    next_rows: dict[int, int] = {}
    for root in branches[NO_ROW]:
        session, waiting = list[int](), [root]
        while waiting:
            session += turns[first := waiting.pop()]
            waiting += reversed(branches.get(first, ()))
        next_rows |= itertools.pairwise(session)
    return [
        replace(row, next_row=next_rows.get(number, NO_ROW), marker_place=rows[first_turns[number]].marker_place)
        for number, row in enumerate(rows)
    ]


def _pieces(row: PromptRow) -> Iterator[_Piece]:
    """Yields a prompt in pieces, in the order in which a model reads it."""
    if not row.is_later_turn:
        tools = tools_text(row.fields)
        yield _Piece((tools, *(str(row.fields.get(name)) for name in _OWN_CACHES)), _tokens_in(tools), (0, 0))
    for start in range(0, len(row.token_ids), _IDS_IN_A_PIECE):
        ids = row.token_ids[start : start + _IDS_IN_A_PIECE]
        yield _Piece(ids, len(ids), (0, start + len(ids)))
    blocks = row.blocks
    for place, message in enumerate(row.messages):
        if message["role"] not in SYSTEM_ROLES:
            yield from (_Piece(block, block[1], None) for block in blocks)
            blocks = ()
        yield from _pieces_of_message(place, message)
    yield from (_Piece(block, block[1], (0, place)) for place, block in enumerate(blocks, 1))
    yield from (_Piece(text, _tokens_in(text), None) for text in row.texts)


def _pieces_of_message(place: int, message: Message) -> Iterator[_Piece]:
    """Only the text with which a message begins can take a marker."""
    parts, role = parts_of(message), message["role"]
    is_one_text = len(parts) == 1 and message.keys() == {"role", "content"}
    for number, part in enumerate(parts):
        if part["type"] != "text":
            yield _Piece(json.dumps(part), 0, None)
        for found in _PIECE.finditer(part["text"] if part["type"] == "text" else ""):
            is_last = found.end() == len(found.string)
            place_after = (place + 1, 0) if is_last and is_one_text else (place, found.end())
            content, tokens = (role, found[0], is_last, is_one_text), _tokens_in(found[0])
            own = (place, found.start())
            yield _Piece(content, tokens, None) if number else _Piece(content, tokens, place_after, role, found[0], own)
    yield from (_Piece(text, _tokens_in(text), None) for text in texts_of(message | {"content": ""}))


def _tokens_in(text: str) -> float:
    return len(text.encode()) / _BYTES_PER_TOKEN
