"""Says which made-up words requests have in common, where a file tells what they share and not their text."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from tritune.common.errors import InputError
from tritune.common.prompts import PromptRow
from tritune.coordinator.plan.prompts.request_keys import HASH_IDS, SESSION
from tritune.coordinator.plan.prompts.rows import Found

_BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024, 2048)  # Mooncake's comes first. Other traces have smaller ones.
_TURNS_TO_TELL, _LEAST_GROWING = 12, 2 / 3


def with_blocks(path: Path, requests: Sequence[Found]) -> list[list[PromptRow]]:
    """Returns the rows of each request, with the blocks that its `hash_ids` or its session give it."""
    size = _block_size(path, [one for one in requests if HASH_IDS in one.read and one.row.input_length])
    histories: dict[str, tuple[tuple[int, int], ...]] = {}  # By session: the made-up words of its last request.
    found, growing = [], _growing_sessions(requests)
    for number, request in enumerate(requests):
        row, rows = request.row, request.rows
        if rows and HASH_IDS in request.read and (row.padding or not row.has_prompt):  # They tell more than a stump.
            rows = [_of_hashes(replace(row, messages=()), request.read[HASH_IDS].value, size)]
        elif (session := _session_of(request)) in growing and (
            made_up := row.padding if row.has_prompt else row.input_length
        ):
            # A later turn holds the history, so a prompt that is no longer than the last cannot go on from it.
            history = histories.get(session, ())
            history = history if _tokens(history) < made_up else ()
            histories[session] = (*history, (-1 - number, made_up - _tokens(history)))
            rows = [replace(row, blocks=histories[session], padding=0)]
        found.append(rows)
    return found


def _session_of(request: Found) -> str:
    return str(request.read[SESSION].value) if SESSION in request.read else ""


def _growing_sessions(requests: Sequence[Found]) -> set[str]:
    """Returns the sessions that are conversations. Under an id such as "unknown", only half of the prompts grow."""
    lengths = defaultdict(list)
    for request in filter(_session_of, requests):
        lengths[_session_of(request)].append(request.row.input_length)
    grows = {session: [one < later for one, later in itertools.pairwise(own)] for session, own in lengths.items()}
    return {session for session, own in grows.items() if len(own) < _TURNS_TO_TELL or fmean(own) >= _LEAST_GROWING}


def _of_hashes(row: PromptRow, ids: list[int], size: int) -> PromptRow:
    length = row.input_length or size * len(ids)
    blocks = tuple((one, min(size, length - size * place)) for place, one in enumerate(ids))
    return replace(row, blocks=blocks, input_length=length, padding=length - _tokens(blocks))


def _block_size(path: Path, requests: Sequence[Found]) -> int:
    """Returns the tokens that one id stands for. The last block of a prompt may be short, or have no id."""
    counts = {(len(one.read[HASH_IDS].value), one.row.input_length) for one in requests}
    for size in _BLOCK_SIZES:
        if all((ids - 1) * size < length < (ids + 1) * size for ids, length in counts):
            return size
    raise InputError(
        f"{path}: its hash_ids fit its prompts' lengths with no size of block. Give one id for each 512 tokens of a "
        "prompt, or remove them."
    )


def _tokens(blocks: tuple[tuple[int, int], ...]) -> int:
    return sum(tokens for _, tokens in blocks)
