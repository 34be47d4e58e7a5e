"""Says which made-up words requests have in common, where a file tells what they share and not their text."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from tritune.common.errors import InputError
from tritune.common.prompts import PromptRow
from tritune.coordinator.plan.prompts.request_keys import HASH_IDS, SESSION
from tritune.coordinator.plan.prompts.rows import Found

_BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024, 2048)  # Mooncake's comes first. Other traces have smaller ones.


def with_blocks(path: Path, requests: Sequence[Found]) -> list[list[PromptRow]]:
    """Returns the rows of each request, with the blocks that its `hash_ids` or its session give it."""
    size = _block_size(path, [one for one in requests if HASH_IDS in one.read and one.row.input_length])
    histories: dict[str, tuple[tuple[int, int], ...]] = {}  # By session: the made-up words of its last request.
    found = []
    for number, request in enumerate(requests):
        row, rows = request.row, request.rows
        if rows and HASH_IDS in request.read and not row.has_prompt:
            rows = [_of_hashes(row, request.read[HASH_IDS].value, size)]
        elif SESSION in request.read and (made_up := row.padding if row.has_prompt else row.input_length):
            # A later turn holds the history, so a prompt that is no longer than the last cannot go on from it.
            session = str(request.read[SESSION].value)
            history = histories.get(session, ())
            history = history if _tokens(history) < made_up else ()
            histories[session] = (*history, (-1 - number, made_up - _tokens(history)))
            rows = [replace(row, blocks=histories[session], padding=0)]
        found.append(rows)
    return found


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
