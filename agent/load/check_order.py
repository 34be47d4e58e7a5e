"""Which of a language model's requests the output check sends. A fault may show on only one kind of them."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator

from tritune.agent.load.prompt_source import PromptSource
from tritune.common.prompts import SYSTEM_ROLES, has_format, has_media, texts_of, tools_text
from tritune.common.row_order import row_order

MOST_CHECKED = 32
_OF_EACH_KIND = 3  # One answer that differs may be chance.
_MOST_OF_A_SORT = 4  # Of different system prompts, sets of tools or models. The commonest count.


def covering(source: PromptSource, count: int) -> list[int]:
    """Returns the numbers of different requests among the first `count`. Any start of them covers most kinds."""
    spread = list({_identity(source, one): one for one in row_order(count, 0, 0, count).tolist()}.values())
    extremes = (source.likely_size, source.output_length, lambda number: _depth(source, number))
    kinds = [sorted(spread, key=size, reverse=True) for size in extremes]
    by_kind: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    for number in spread:
        for kind in _kinds_of(source, number):
            by_kind[kind].append(number)
    for _, of_a_sort in itertools.groupby(sorted(by_kind, key=lambda kind: kind[0]), key=lambda kind: kind[0]):
        kinds += sorted((by_kind[kind] for kind in of_a_sort), key=len, reverse=True)[:_MOST_OF_A_SORT]
    in_turns = (number for place in range(_OF_EACH_KIND) for own in kinds for number in own[place : place + 1])
    return list(dict.fromkeys([*in_turns, *spread]))[:MOST_CHECKED]


def _identity(source: PromptSource, number: int) -> Hashable:
    """A request that the file has twice is checked once."""
    row = source.row(number)
    is_whole = row.has_prompt and not (row.is_later_turn or row.padding or row.blocks)
    return hash(repr((row.messages, row.token_ids, row.texts, row.fields))) if is_whole else (number,)


def _depth(source: PromptSource, number: int) -> int:
    turns = source.turns_up_to(number)
    return len(turns) + len(source.row(number).messages)


def _kinds_of(source: PromptSource, number: int) -> Iterator[tuple[str, Hashable]]:
    """Yields each sort of thing that a request may have, with whether it has it or which one it has."""
    first, own = source.row(source.turns_up_to(number).start), source.row(number).messages
    system = tuple(text for one in first.messages if one["role"] in SYSTEM_ROLES for text in texts_of(one))
    tools = tools_text(first.fields)
    yield "has a system prompt", bool(system)
    yield "has tools", bool(tools)
    yield "has a tool's result", any(one["role"] == "tool" for one in own)
    yield "has images", any(map(has_media, own))
    yield "has a format", has_format(first.fields)
    yield "model", first.fields.get("model")
    yield "system prompt and tools", (system, tools)
