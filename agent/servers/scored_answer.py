"""Reads a generated answer with the log-probabilities of its tokens, whether it was streamed or not. Pure."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct

from tritune.agent.servers import token_stream
from tritune.agent.servers.token_stream import Delta
from tritune.common.answers import END_TOKEN, Generation, Rival

CANDIDATES = 5  # For each token. Some servers give no more.
_FURTHEST_RIVAL = 3.0  # In log-probability. It makes no difference how far beyond this a token was.
_ENDS = re.compile(r"<\|[^|]*\|>|<｜[^｜]*｜>|</s>|<eos>|<end_of_turn>")  # llama.cpp writes these as no text at all.


class _Candidate(Struct, gc=False):
    token: str | None = None
    logprob: float | None = None
    data: list[int] | None = msgspec.field(name="bytes", default=None)
    top_logprobs: "list[_Candidate] | None" = None


class _Scores(Struct, gc=False):
    content: list[_Candidate] | None = None
    # The older form, of completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(token_stream.Choice, gc=False):
    message: Delta | None = None
    logprobs: _Scores | None = None


class _Answer(Struct, gc=False):
    choices: list[_Choice] | None = None


class _Place(NamedTuple):
    token: str
    logprob: float | None
    candidates: list[tuple[str, float | None]]


def read(body: bytes, prompt: str) -> Generation:
    """Returns what a whole answer holds. It raises ValueError if that cannot be read."""
    is_whole = body.lstrip().startswith(b"{")
    events = [body] if is_whole else [data for _, data in token_stream.events([(0.0, body)]) if data != b"[DONE]"]
    answers = (msgspec.json.decode(one.decode(errors="replace"), type=_Answer) for one in events)
    choices = [answer.choices[0] for answer in answers if answer.choices]
    if not choices:
        raise ValueError("it has no choices")
    texts = [token_stream.text_of(one.message or one.delta, one.text) for one in choices]
    text, places = "".join(texts), list[_Place]()
    for choice, own in zip(choices, texts, strict=True):  # llama.cpp streams an accepted draft without any scores.
        places += list(_places(choice.logprobs or _Scores())) or ([_Place(own, None, [])] if own else [])
    rivals = [rival for number, place in enumerate(places) for rival in _rivals(number, place)]
    # Some servers score only a part of an answer, or only the tokens that they chose.
    if not any(one.candidates[1:] for one in places) or 2 * sum(len(one.token) for one in places) < len(text):
        return Generation(prompt, _as_delivered(choices))
    logprobs = (place.logprob or 0.0 for place in places)
    unscored = (number for number, place in enumerate(places) if place.logprob is None or not place.candidates[1:])
    tokens = tuple(one.token for one in places)
    return Generation(prompt, _as_delivered(choices), tokens, tuple(logprobs), tuple(rivals), tuple(unscored))


def _as_delivered(choices: list[_Choice]) -> str:
    """Returns an answer with its thoughts and its calls of tools marked, as a client tells those from the content."""
    deltas = [one.message or one.delta or Delta(one.text) for one in choices]
    thoughts = "".join(one.reasoning_content or one.reasoning or "" for one in deltas)
    content = "".join(token_stream.text_of(Delta(one.content), None) for one in deltas)
    calls = "".join(token_stream.text_of(Delta(tool_calls=one.tool_calls), None) for one in deltas)
    return (f"[thinks] {thoughts} [says] " if thoughts.strip() else "") + content + (calls and f" [calls] {calls}")


def _places(scores: _Scores) -> Iterator[_Place]:
    for one in scores.content or ():
        candidates = [(_name(other), other.logprob) for other in one.top_logprobs or ()]
        # llama.cpp joins the tokens of one character, and gives the scores of the last. Those tell nothing.
        as_likely = [token for token, logprob in candidates if logprob == one.logprob]
        is_joined = as_likely and _name(one) not in as_likely and not _name(one).isascii()
        yield _Place(_name(one), one.logprob, [] if is_joined else candidates)
    for token, logprob, others in zip(
        scores.tokens or (), scores.token_logprobs or (), scores.top_logprobs or (), strict=False
    ):
        yield _Place(_plain(token), logprob, [(_plain(other), own) for other, own in (others or {}).items()])


def _rivals(number: int, place: _Place) -> Iterator[Rival]:
    others = [pair for pair in place.candidates if pair != (place.token, place.logprob)]
    for token, logprob in others:
        if place.logprob is not None and logprob is not None and place.logprob - logprob < _FURTHEST_RIVAL:
            yield Rival(number, token, place.logprob - logprob)


def _name(candidate: _Candidate) -> str:
    """A token may be a part of a character, which only its bytes tell from another such part."""
    token = candidate.token or ""
    if candidate.data and (not token or "\ufffd" in token + bytes(candidate.data).decode(errors="replace")):
        token = bytes(candidate.data).decode(errors="backslashreplace")
    return _plain(token)


def _plain(token: str) -> str:
    return END_TOKEN if _ENDS.fullmatch(token) else token
