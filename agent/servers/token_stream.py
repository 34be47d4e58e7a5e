"""Reads one streamed answer of OpenAI's API: its text, and when each token came. Pure.

A chunk is not a token. Some hold only a role, a reason to finish or the counts, and an engine joins tokens when its
reader lags. So the server's own counts say how many tokens there were.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Struct

Piece = tuple[float, bytes]  # What came over the connection, and when.

_Count = Annotated[int, msgspec.Meta(ge=0, le=10**8)]
# Servers have many words for giving an answer up, such as abort, error and timeout, and few for ending it.
_PROPER_END = re.compile(r"stop|length|eos|(^|_)end|max_|tool|function|complete", re.IGNORECASE)


class Generated(Struct, gc=False):
    text: str = ""
    moments: list[float] = []  # Of each chunk that held tokens.
    counts: list[int] = []  # The tokens in each.
    input_tokens: int | None = None
    cached_tokens: int | None = None
    draft_tokens: int = 0
    accepted_tokens: int = 0  # Of those drafts.
    finish_reason: str = ""
    is_guessed: bool = False  # The server gave no count of its tokens.
    error: str = ""


class _Part(Struct, gc=False):
    """Some servers give a chunk's content as a list of these."""

    text: str | None = None
    thinking: "str | list[_Part] | None" = None


def _joined(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "".join(_joined(part.thinking) + (part.text or "") for part in content)
    return content or ""


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None  # A piece of JSON's text. A few servers give the whole object.


class _ToolCall(Struct, gc=False):
    function: _Function | None = None


class Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: _Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _Details | None = None


class _Timings(Struct, gc=False):
    """llama.cpp adds these to its last chunk."""

    cache_n: _Count | None = None
    draft_n: _Count = 0
    draft_n_accepted: _Count = 0


class _Chunk(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: Any = None  # "error" in a chunk that is an error as a whole.
    message: Any = None


_DECODER = msgspec.json.Decoder(_Chunk)


def read(pieces: Sequence[Piece], asked_tokens: int) -> Generated:
    """Returns what a stream held, or an error if it is not a whole answer to a request for that many tokens."""
    # This loop runs for every token, so it takes all that is needed from a chunk at once.
    moments, texts, so_far, reasons = list[float](), list[str](), [0], list[str]()
    usage, timings, is_whole = _Usage(), _Timings(), False
    try:
        for moment, data in events(pieces):
            if is_whole := data == b"[DONE]":
                break
            chunk = _DECODER.decode(data.decode("utf-8", "replace"))
            if chunk.error or chunk.object == "error":
                return Generated(error=message_of(chunk.error or chunk.message))
            usage, timings = chunk.usage or usage, chunk.timings or timings
            text, counted = "", so_far[-1]
            if chunk.choices:
                text = text_of(chunk.choices[0].delta, chunk.choices[0].text)
                if chunk.usage:
                    counted = max(counted, chunk.usage.completion_tokens or 0)
                for choice in chunk.choices:
                    if choice.finish_reason:
                        reasons.append(choice.finish_reason)
            moments.append(moment)
            texts.append(text)
            so_far.append(counted)
    except msgspec.DecodeError as error:
        return Generated(error=f"a chunk of the stream cannot be read: {error}")
    except RecursionError:
        return Generated(error="a chunk of the stream nests too deeply")
    if not (is_whole or reasons):
        return Generated(error="the stream broke off before its end" if moments else "the answer is not a stream")
    if not (reasons or any(texts)):
        return Generated(error="the stream ended with no token and no finish_reason")
    if reason := next((reason for reason in reasons if not _PROPER_END.search(reason)), None):
        return Generated(error=f"the server gave the answer up, with the finish_reason '{reason}'")
    text = "".join(texts)
    # A token may have no text, and a server may give more than it was asked for. But not both.
    if (total := usage.completion_tokens or 0) > max(asked_tokens + 1, len(text.encode())):
        return Generated(error=f"the server counts {total:,} tokens in an answer of {len(text):,} characters")
    moments, counts = _tokens(moments, texts, so_far, total)
    return Generated(
        text=text,
        moments=moments,
        counts=counts,
        input_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else timings.cache_n,
        draft_tokens=timings.draft_n,
        accepted_tokens=timings.draft_n_accepted,
        finish_reason=reasons[-1] if reasons else "",
        is_guessed=not total,
    )


def message_of(error: Any) -> str:
    """Returns the words of an error, which each server wraps in its own way."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)


def text_of(delta: Delta | None, text: str | None) -> str:
    """Returns all that a model has written in a choice: its thoughts, its answer and its calls of tools."""
    if delta is None:
        return text or ""
    text = (delta.reasoning_content or delta.reasoning or "") + _joined(delta.content or text)
    for call in delta.tool_calls or ():
        text += f"{call.function.name or ''}{call.function.arguments or ''}" if call.function else ""
    return text


def events(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Yields the data of each server-sent event. One piece may hold several events, or a part of one."""
    unfinished: list[bytes] = []
    for moment, data in (*pieces, *((moment, b"\n") for moment, _ in pieces[-1:])):
        if b"\n" not in data:
            unfinished.append(data)
            continue
        lines = (b"".join([*unfinished, data]) if unfinished else data).split(b"\n")
        unfinished = [rest] if (rest := lines.pop()) else []
        for line in filter(None, lines):
            if line.startswith(b"data:") and (value := line[5:].strip()):
                yield moment, value
            elif line.startswith(b"error:"):  # Older releases of llama.cpp send this.
                yield moment, b'{"error":' + line[6:] + b"}"


def _tokens(moments: list[float], texts: list[str], so_far: list[int], total: int) -> tuple[list[float], list[int]]:
    """Returns the moment and the number of tokens of each chunk that has any.

    `so_far` is the server's count of tokens before the first chunk, and after each.
    """
    counts = [now - before for before, now in itertools.pairwise(so_far)]
    # vLLM and SGLang can count in every chunk. That also tells of tokens which have no text.
    if not (so_far[-1] == total > 0 and all(itertools.compress(counts, texts))):
        moments, texts = list(itertools.compress(moments, texts)), list(filter(None, texts))
        counts = _shared_out(total or len(texts), texts)
    return list(itertools.compress(moments, counts)), list(filter(None, counts))


def _shared_out(total: int, texts: Sequence[str]) -> list[int]:
    """Guesses how an answer's tokens lie in its chunks: by their words if those add up, and else by their lengths."""
    if total == len(texts):
        return [1] * total
    words = [len(text.split()) for text in texts]
    if not texts or sum(words) == total:
        return words
    least, usual = int(total >= len(texts)), sum(map(len, texts)) / total
    beyond = [max(0.0, len(text) - least * usual) for text in texts]
    left, whole = total - least * len(texts), sum(beyond) or 1.0
    ends = [0, *(round(left * part / whole) for part in itertools.accumulate(beyond))]
    return [least + end - start for start, end in itertools.pairwise(ends)]
