"""Takes the user's prompts and input data out of a server's errors, which may quote a request.

A server may quote any part of a request, cut short, escaped or spelt anew. So the errors are not searched for whole
requests: each of their words is looked up in the user's files, and those that are there go.
"""

import base64
import binascii
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from tritune.common import outcome
from tritune.common.digest import CHUNK_BYTES
from tritune.common.outcome import Failure, Outcome
from tritune.common.outcome_text import rewritten
from tritune.coordinator.plan.files import Source
from tritune.coordinator.plan.inputs import Inputs

LEFT_OUT = "[...]"
_BEFORE_ANY_REQUEST = (outcome.LOAD_REFUSED, outcome.UNKNOWN_MODEL, outcome.UNKNOWN_FLAG, outcome.NO_CONTROL)
_WORD = re.compile(r"\\(?:x\w\w|u\w{4}|U\w{8}|\d{3}|\w)|%[0-9A-Fa-f]{2}|&#?\w+;|[^\W_]+|[^\x00-\x7f]")
_NUMBERS = re.compile(r"\d[.,\]\[ -]+\d|\[ ?-?\d")  # Values and token ids are spelt anew, so they cannot be looked up.
_BASE64 = re.compile(rb'"b64"\s*:\s*"([^"]*)')
_LONGEST_WORD = 24  # A longer one is encoded data.
# Any large file has these. A few of them in a row tell nothing about it, and keep an error readable.
_COMMON = re.compile(
    r"a|an|the|this|that|it|its|is|are|was|be|has|have|not|no|of|to|in|on|at|by|for|with|and|or|than|too|s|\d{1,3}"
    r"|error|failed|invalid|model|server|request|input|prompt|tokens?|data|shape|content|context|length|maximum"
    r"|long|out|memory"
)
_MOST_COMMON_IN_A_ROW = 6


class UsersText:
    """Removes from a server's messages the words that occur in the user's input files."""

    def __init__(self, inputs: Iterable[Inputs]) -> None:
        self._sources = [source for own in inputs for source in own.sources.values() if source is not None]
        self._is_in_files: dict[str, bool] = {}

    def removed_from(self, result: Outcome) -> Outcome:
        """Returns an outcome with the user's text taken out of all its messages."""
        if not self._sources:
            return result
        cleaned = rewritten(replace(result, failure=None, evidence=None), self.remove)
        return replace(cleaned, failure=result.failure and self._clean(result.failure), evidence=result.evidence)

    def remove(self, text: str) -> str:
        """Returns a text with `LEFT_OUT` in place of each run of words that may be the user's."""
        words = list(_WORD.finditer(text))
        self._look_up({word[0].lower() for word in words})
        parts, done = [], 0
        for is_suspect, group in itertools.groupby(words, self._is_suspect):
            run = list(group)
            start, end = run[0].start(), run[-1].end()
            is_common = len(run) <= _MOST_COMMON_IN_A_ROW and all(self._tells_nothing(word[0]) for word in run)
            if is_suspect and (not is_common or _NUMBERS.search(text, max(0, start - 2), end)):
                parts += [text[done:start], LEFT_OUT]
                done = end
        return "".join(parts) + text[done:]

    def _clean(self, failure: Failure) -> Failure:
        if failure.kind in _BEFORE_ANY_REQUEST:
            return failure
        ours, colon, theirs = failure.message.partition(": ")
        if failure.cause != outcome.Cause.HUNG:  # A server that hangs has said nothing.
            theirs = self.remove(theirs)
        return replace(failure, message=ours + colon + theirs, log=tuple(map(self.remove, failure.log)))

    def _is_suspect(self, word: re.Match[str]) -> bool:
        return word[0].isdigit() or self._is_in_files.get(word[0].lower(), True)

    def _tells_nothing(self, word: str) -> bool:
        return bool(_COMMON.fullmatch(word.lower())) or not self._is_in_files.get(word.lower(), True)

    def _look_up(self, words: set[str]) -> None:
        """Finds out which of the words occur in the user's files, and remembers that.

        Escapes and words that are not ASCII have many spellings, so they are not looked up, and always go.
        """
        plain = (word for word in words if word.isascii() and word.isalnum() and len(word) <= _LONGEST_WORD)
        new = {word for word in plain if word not in self._is_in_files}
        absent = set(new)
        for chunk in self._chunks() if new else ():
            absent = {word for word in absent if word.encode() not in chunk}
        self._is_in_files |= {word: word not in absent for word in new}

    def _chunks(self) -> Iterator[bytes]:
        """Yields all the text in lower case. Chunks overlap, so that no word is split."""
        for source in self._sources:
            last = b""
            for chunk in _read(source):
                chunk, last = last + chunk, chunk[-CHUNK_BYTES // 16 :]
                yield chunk.replace(b"\0", b"").lower()  # UTF-16 has a zero beside each letter.
                yield b" ".join(_decoded(chunk)).lower()


def quotes(result: Outcome) -> str:
    """Returns the server's words in a failure or in a load's errors, for the terminal."""
    if failure := result.failure:
        return replace(failure, hint="").explain()
    return next((load.error_message for load in result.loads if load.error_message), "")


def _read(source: Source) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source
        return
    with source.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _decoded(chunk: bytes) -> Iterator[bytes]:
    for encoded in _BASE64.findall(chunk):
        with contextlib.suppress(binascii.Error):
            yield base64.b64decode(encoded + b"==")
