"""Reads one streamed answer of OpenAI's API: its text, and when each token came. Pure.

A chunk is not a token. Some hold only a role, a reason to finish or the counts, and an engine joins tokens when its
reader lags. So the server's own counts say how many tokens there were.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

Piece = tuple[float, bytes]  # What came over the connection, and when.


class Generated(Struct, gc=False):
    text: str = ""
    moments: list[float] = []  # Of each chunk that held tokens.
    counts: list[int] = []  # The tokens in each.
    input_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: str = ""
    is_guessed: bool = False  # The server gave no count of its tokens.
    error: str = ""


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None

    @property
    def text(self) -> str:
        choice = self.choices[0] if self.choices else _Choice()
        delta = choice.delta or _Delta()
        return (delta.reasoning_content or delta.reasoning or "") + (delta.content or choice.text or "")

    @property
    def tokens_so_far(self) -> int:
        return (self.usage and self.usage.completion_tokens) or 0


_DECODER = msgspec.json.Decoder(_Chunk)


def read(pieces: Sequence[Piece]) -> Generated:
    chunks, is_whole = [], False
    for moment, data in _events(pieces):
        if is_whole := data == b"[DONE]":
            break
        try:
            chunk = _DECODER.decode(data.decode(errors="replace"))
        except msgspec.DecodeError as error:
            return Generated(error=f"a chunk of the stream cannot be read: {error}")
        if chunk.error:
            return Generated(error=message_of(chunk.error))
        chunks.append((moment, chunk))
    reasons = [choice.finish_reason for _, chunk in chunks for choice in chunk.choices or () if choice.finish_reason]
    if not (is_whole or reasons):
        return Generated(error="the stream broke off before its end" if chunks else "the answer is not a stream")
    usage = next((chunk.usage for _, chunk in reversed(chunks) if chunk.usage), _Usage())
    moments, counts = _tokens(chunks, usage.completion_tokens or 0)
    return Generated(
        text="".join(chunk.text for _, chunk in chunks),
        moments=moments,
        counts=counts,
        input_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
        finish_reason=reasons[-1] if reasons else "",
        is_guessed=not usage.completion_tokens,
    )


def message_of(error: Any) -> str:
    """Returns the words of an error, which each server wraps in its own way."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)


def _events(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Yields the data of each server-sent event. One piece may hold several events, or a part of one."""
    rest = b""
    for moment, data in (*pieces, *((moment, b"\n") for moment, _ in pieces[-1:])):
        *lines, rest = (rest + data).split(b"\n")
        for field, _, value in (line.partition(b":") for line in lines):
            if field == b"data" and value.strip():
                yield moment, value.strip()
            elif field == b"error":  # Older releases of llama.cpp send this.
                yield moment, b'{"error":' + value + b"}"


def _tokens(chunks: Sequence[tuple[float, _Chunk]], total: int) -> tuple[list[float], list[int]]:
    """Returns the moment and the number of tokens of each chunk that has any."""
    with_choice = [(moment, chunk) for moment, chunk in chunks if chunk.choices]
    so_far = [0, *itertools.accumulate((chunk.tokens_so_far for _, chunk in with_choice), max)]
    steps = [(pair, now - before) for pair, before, now in zip(with_choice, so_far, so_far[1:], strict=False)]
    with_text = [(moment, chunk.text) for moment, chunk in with_choice if chunk.text]
    # vLLM and SGLang can count in every chunk. That also tells of tokens which have no text.
    if so_far[-1] == total > 0 and all(step for (_, chunk), step in steps if chunk.text):
        return [moment for (moment, _), step in steps if step], [step for _, step in steps if step]
    counts = _shared_out(total or len(with_text), [text for _, text in with_text])
    return [moment for (moment, _), count in zip(with_text, counts, strict=True) if count], list(filter(None, counts))


def _shared_out(total: int, texts: Sequence[str]) -> list[int]:
    """Guesses how an answer's tokens lie in its chunks: by their words if those add up, and else by their lengths."""
    words = [len(text.split()) for text in texts]
    if not texts or (total != len(texts) and sum(words) == total):
        return words
    least, usual = int(total >= len(texts)), sum(map(len, texts)) / total
    beyond = [max(0.0, len(text) - least * usual) for text in texts]
    left, whole = total - least * len(texts), sum(beyond) or 1.0
    ends = [0, *(round(left * part / whole) for part in itertools.accumulate(beyond))]
    return [least + end - start for start, end in itertools.pairwise(ends)]
