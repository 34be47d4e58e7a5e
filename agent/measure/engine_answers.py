"""Collects a language-model server's answers for the output check."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from statistics import median
from typing import Any

import numpy as np

from tritune.agent.load import check_order
from tritune.agent.load.prompt_source import PromptSource
from tritune.agent.measure.check_prompts import QUESTIONS
from tritune.agent.measure.triton.outputs import summarise
from tritune.agent.servers import pooled_answer, scored_answer
from tritune.agent.servers.openai_client import Reply
from tritune.agent.servers.openai_request import Api, Request
from tritune.common.answers import Answer, Answers, Generation, OutputRequest, OutputTensor
from tritune.common.engines import CHAT, EMBEDDINGS, POOLING, RERANK
from tritune.common.prompts import count_tokens, has_format, texts_of, tools_text

Send = Callable[[Request, dict[str, Any]], Awaitable[Reply]]  # Sends a request with that body, and keeps the answer's.

_MADE_UP_IN_SIGHT = 1000  # Among these, the longest is looked for.
_SENT_SINGLY, _SENT_AGAIN = 4, 8
_FEWEST_AT_ONCE = 4
_MOST_HELD = 4  # Answers that end early are asked for again, and held to their length.
_SHOWN_CHARACTERS = 200


class AnswerCollector:
    """A number below `MOST_CHECKED` is a request's place in the covering order. That much higher, it is held."""

    def __init__(self, source: PromptSource, api: Api, send: Send) -> None:
        self._source, self._api, self._send = source, api, send
        self._at_once = _FEWEST_AT_ONCE
        order = check_order.covering(source, len(source.file.rows) or _MADE_UP_IN_SIGHT)
        self._order = order if any(source.row(number).has_prompt for number in order) else order[: len(QUESTIONS)]
        self._seconds: list[float] = []

    async def collect(self, wanted: OutputRequest) -> Answers:
        """Every request is sent however long that takes, as a fault may show on only one of them."""
        is_reference, self._at_once = bool(wanted.seconds), max(_FEWEST_AT_ONCE, wanted.at_once)
        alone = await self._alone([one for one in wanted.alone if one < len(self._order) or not is_reference])
        early = [answer.number for answer in alone if self._ended_early(answer)] if is_reference else []
        early_share = len(early) / max(1, len(alone))
        alone += await self._alone([number + check_order.MOST_CHECKED for number in early[:_MOST_HELD]])
        repeated = alone[: _SENT_SINGLY if all(map(_is_scored, alone)) else _SENT_AGAIN] if wanted.again_s else []
        again = [await self._answer(one.number) for one in repeated]
        seconds_each, together = median(self._seconds or [0.0]), await self._together(wanted.together)
        facts = len(self._order), seconds_each, min(len(together), self._at_once), early_share
        return Answers(wanted.model, tuple(alone), tuple(again), tuple(together), *facts)

    async def _alone(self, numbers: Sequence[int]) -> list[Answer]:
        """With log-probabilities, the rounding of a batch does no harm. Then most are sent together, to save time."""
        answers = [await self._answer(number) for number in numbers[:_SENT_SINGLY]]
        if all(map(_is_scored, answers)):
            return answers + await self._together(numbers[_SENT_SINGLY:])
        return answers + [await self._answer(number) for number in numbers[_SENT_SINGLY:]]

    async def _together(self, numbers: Iterable[int]) -> list[Answer]:
        """A request that fails is sent again by itself, as the longest may not fit the context together."""
        room = asyncio.Semaphore(self._at_once)

        async def answer(number: int) -> Answer:
            async with room:
                return await self._answer(number)

        answers = await asyncio.gather(*map(answer, numbers))
        return [await self._answer(one.number) if one.error else one for one in answers]

    async def _answer(self, number: int) -> Answer:
        is_held, place = divmod(number, check_order.MOST_CHECKED)
        request, began = self._request(place), time.monotonic()
        for body in self._bodies(request, bool(is_held)):
            if not (reply := await self._send(request, body)).error:
                break
        else:
            return Answer(number, error=reply.error)
        self._seconds.append(time.monotonic() - began)
        try:
            return Answer(number, (self._output(request, reply.body),))
        except ValueError as error:
            return Answer(number, error=f"the answer cannot be read: {error}")

    def _request(self, place: int) -> Request:
        """A model is sure of few of its words after random ones, so a made-up prompt ends with a plain question."""
        number = self._order[place]
        request = self._source.request(number, None)
        if self._source.row(number).has_prompt:
            return request
        question = QUESTIONS[place % len(QUESTIONS)].split()
        text = " ".join([*request.text.split()[: -len(question)], *question])
        return dataclasses.replace(request, messages=Request.of(text).messages)

    def _bodies(self, request: Request, is_held: bool) -> list[dict[str, Any]]:
        """Returns the ways to ask, the best first. Engines leave log-probabilities out of a stream with tools."""
        body = self._api.body(request, holds_length=is_held)
        if self._api.endpoint in POOLING:
            return [{name: value for name, value in body.items() if name not in ("top_n", "top_k")}]
        plain = {name: value for name, value in body.items() if not name.endswith("logprobs")} | {"temperature": 0}
        scored = plain | {"logprobs": scored_answer.CANDIDATES}
        if self._api.endpoint_for(request) == CHAT:
            scored |= {"logprobs": True, "top_logprobs": scored_answer.CANDIDATES}
        whole = {name: value for name, value in scored.items() if not name.startswith("stream")}
        return [whole, scored, plain] if tools_text(request.fields) else [scored, whole, plain]

    def _output(self, request: Request, body: bytes) -> OutputTensor:
        if self._api.endpoint == EMBEDDINGS:
            return summarise([{"embedding": np.array(pooled_answer.vectors(body))}], streams=False)[0]
        if self._api.endpoint == RERANK:
            return OutputTensor.of_ranking(pooled_answer.scores(body, len(request.texts)))
        asked = " ".join(texts_of(request.messages[-1]))[-_SHOWN_CHARACTERS:]
        return OutputTensor.of_generation(scored_answer.read(body, asked))

    def _ended_early(self, answer: Answer) -> bool:
        """Returns whether an answer left most of the length unchecked that its request has under load."""
        if (generation := _generation_of(answer)) is None:
            return False
        request, tokens = self._request(answer.number), len(generation.tokens) or count_tokens(generation.answer)
        return 2 * tokens < request.output_length and not has_format(request.fields)


def _generation_of(answer: Answer) -> Generation | None:
    return answer.tensors[0].generation if answer.tensors else None


def _is_scored(answer: Answer) -> bool:
    return (generation := _generation_of(answer)) is not None and generation.is_scored
