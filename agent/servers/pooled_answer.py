"""Reads an answer that is no stream of tokens: embeddings, or the scores of documents. Pure."""

import base64
import math
from array import array

import msgspec
from msgspec import Struct

from tritune.agent.servers.openai_request import Request
from tritune.agent.servers.token_stream import Generated
from tritune.common.engines import EMBEDDINGS

_UNREADABLE = (msgspec.DecodeError, RecursionError)


class _Item(Struct, gc=False):
    index: int | None = None
    embedding: msgspec.Raw = msgspec.Raw()  # Under load, nothing needs its numbers.
    relevance_score: float | None = None
    score: float | None = None  # As SGLang and Text Embeddings Inference call it.


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Answer(Struct, gc=False):
    data: list[_Item] = []
    results: list[_Item] = []
    usage: _Usage | None = None


_DECODER = msgspec.json.Decoder(_Answer | list[_Item])


def count_of(endpoint: str, request: Request) -> int:
    """Returns the texts that a request has embedded or scored."""
    return len(request.texts) + (endpoint == EMBEDDINGS)


def read(body: bytes, endpoint: str, request: Request) -> Generated:
    """Returns the tokens that the server read, or an error if it has not answered for every text."""
    try:
        items, usage = _items(body)
    except _UNREADABLE as error:
        return Generated(error=f"the answer cannot be read as {endpoint}: {error}")
    wanted, top = count_of(endpoint, request), request.fields.get("top_n") or request.fields.get("top_k")
    if endpoint == EMBEDDINGS:
        given = sum(len(one.embedding) > len("null") for one in items)
    else:
        given = sum(one.relevance_score is not None or one.score is not None for one in items)
        wanted = min(wanted, top) if isinstance(top, int) else wanted
    if given < wanted:
        return Generated(error=f"the answer has {given} of the {wanted} results that were asked for")
    return Generated(input_tokens=usage.prompt_tokens or usage.total_tokens)


def vectors(body: bytes) -> list[list[float]]:
    """Returns the embeddings in the order of their texts. It raises ValueError if they are none."""
    found = []
    for item in sorted(_items(body)[0], key=lambda one: one.index or 0):
        vector = msgspec.json.decode(item.embedding, type=list[float | None] | str)
        numbers = array("f", base64.b64decode(vector)) if isinstance(vector, str) else vector
        found.append([math.nan if number is None else number for number in numbers])
    return found


def scores(body: bytes, documents: int) -> list[float]:
    """Returns each document's score. It raises ValueError if one has none."""
    given = {
        place if one.index is None else one.index: one.score if one.relevance_score is None else one.relevance_score
        for place, one in enumerate(_items(body)[0])
    }
    found = [score for place in range(documents) if (score := given.get(place)) is not None]
    if len(found) < documents:
        raise ValueError("a document has no score")
    return found


def _items(body: bytes) -> tuple[list[_Item], _Usage]:
    answer = _DECODER.decode(body)
    if isinstance(answer, list):
        return answer, _Usage()
    return answer.data or answer.results, answer.usage or _Usage()
