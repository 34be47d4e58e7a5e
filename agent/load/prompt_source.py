"""Makes the requests that a language model gets, from the user's rows or from made-up words.

A *marker* is a number that stands for one sending of a session. It puts three words into a prompt of the user's, and it
chooses made-up words. So requests with different markers share only what is always in the server's cache.
"""

import hashlib
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import NormalDist

import msgspec

from tritune.agent.servers.openai_request import Request
from tritune.common.engines import CHAT, EMBEDDINGS, RERANK
from tritune.common.prompts import ASSISTANT, SYSTEM_ROLES, Message, PromptFile, PromptRow, parts_of
from tritune.common.trial import Prompts

# Short and common, so that each is one token in the usual vocabularies.
_WORDS = """the of and to in is it for on as with at by from this that we can time day way work new good high year man
world life hand part child eye place week case point number group fact home water room mother area money story month
book job word side kind head house friend father power hour game line end law car city name team idea body back face
level door art war party result change reason girl moment air force food music tree river road light night table paper
field fire box sea land bird fish star sun rain wind green red blue small large long great old right big next early
young few last own other same able make know take see come think look want give use find tell ask feel try leave call
keep help turn start show play run move live hold bring write sit stand pay meet learn lead""".split()  # noqa: SIM905
_WORDS_OF_BYTES = [_WORDS[byte % len(_WORDS)] for byte in range(256)]
_MARKER_WORDS = 3  # They have some five million combinations.
_LEAST_PLAIN_ID = 300  # Vocabularies begin with special tokens and single bytes.
_QUERY_WORDS, _DOCUMENTS = 8, 8  # Of a made-up request to rerank.
_STEPS = (0.7548776662, 0.5698402910)  # Multiples of these two fill a square most evenly.


def read_file(prompts: Prompts, inputs: Path) -> PromptFile:
    return msgspec.json.decode((inputs / prompts.file).read_bytes(), type=PromptFile) if prompts.file else PromptFile()


def new_marker() -> int:
    """Returns a marker to count on from. It is unseeded, as a server may remember the prompts of an earlier sweep."""
    return random.SystemRandom().getrandbits(48)


class PromptSource:
    def __init__(
        self, prompts: Prompts, file: PromptFile, draw: int = 0, endpoint: str = CHAT, answer_scale: float = 1.0
    ) -> None:
        self.prompts, self.file = prompts, file
        self._draw, self._endpoint, self._answer_scale = draw, endpoint, answer_scale
        self._prefix = _words(f"{prompts.seed} prefix", prompts.shared_prefix)

    def row(self, number: int) -> PromptRow:
        return self.file.rows[number % len(self.file.rows)] if self.file.rows else PromptRow()

    def turns_up_to(self, number: int) -> range:
        """Returns the numbers of a request and of the turns before it."""
        first = number
        while self.row(first).is_later_turn:
            first -= 1
        return range(first, number + 1)

    def request(self, number: int, marker: int | None, answers: Mapping[int, str] | None = None) -> Request:
        """Returns a request. Without a marker it is as the user wrote it, and the same each time.

        `answers` has what the server said to earlier turns, by their numbers, for a file that has no answers.
        """
        row, turns, seed = self.row(number), self.turns_up_to(number), f"{self.prompts.seed} {marker}"
        length, fields = self.output_length(number), self.row(turns.start).fields
        if not (row.has_prompt or row.blocks):
            return self._made_up(number, f"{seed} {number}")
        ids, messages, said = row.token_ids, list[Message](), 0
        if ids:
            place = max(1, row.marker_place[1])  # The first is most often a special one.
            ids = (*ids[:place], *(_LEAST_PLAIN_ID + digit for digit in _digits(marker)), *ids[place:])
            messages = [{"role": "user", "content": " ".join(_WORDS[one % len(_WORDS)] for one in ids)}]
        for turn in turns:
            if self.row(turn).follows_answer:
                text = (answers or {}).get(turn - 1) or _text(f"{seed} {turn} answer", self.output_length(turn - 1))
                messages.append({"role": ASSISTANT, "content": text})
                said += self.output_length(turn - 1)
            messages += self.row(turn).messages
        messages = self._with_made_up_words(messages, row, number, marker)
        prefix = len(self._prefix) + said
        texts = row.texts
        if self._endpoint == EMBEDDINGS:  # Each is a prompt of its own.
            texts = tuple(" ".join([*(_WORDS[digit] for digit in _digits(marker)), text]) for text in texts)
        return Request(messages, length, fields, ids, texts, row.tokens + prefix, row.shared_tokens + prefix)

    def likely_size(self, number: int) -> float:
        """Returns about how many tokens a request's prompt has, without making it."""
        row, prompts = self.row(number), self.prompts
        if not row.tokens:
            return row.input_length or self._length(number, 0, prompts.input_length, prompts.input_stddev)
        unanswered = (turn - 1 for turn in self.turns_up_to(number) if self.row(turn).follows_answer)
        return max(row.tokens, row.input_length) + sum(map(self.output_length, unanswered))

    def output_length(self, number: int) -> int:
        row, prompts = self.row(number), self.prompts
        if row.is_estimated:
            return max(1, round(row.output_length * self._answer_scale))
        return row.output_length or self._length(number, 1, prompts.output_length, prompts.output_stddev)

    def _made_up(self, number: int, seed: str) -> Request:
        size, fields = round(self.likely_size(number)), self.row(number).fields
        prefix = self._prefix[: size - 1]
        text, texts = " ".join([*prefix, *_words(seed, size - len(prefix))]), tuple[str, ...]()
        if self._endpoint == RERANK:
            text, texts = _text(seed, _QUERY_WORDS), tuple(_text(f"{seed} {one}", size) for one in range(_DOCUMENTS))
        messages = [{"role": "user", "content": text}]
        return Request(messages, self.output_length(number), fields, (), texts, size, len(prefix))

    def _with_made_up_words(
        self, messages: list[Message], row: PromptRow, number: int, marker: int | None
    ) -> list[Message]:
        """Returns the messages with the row's blocks and padding, the marker and the shared prefix."""
        warm_blocks = 0 if messages else row.marker_place[1]
        blocks = [
            word
            for place, (block, tokens) in enumerate(row.blocks)
            for word in _words(f"{self.prompts.seed} {None if place < warm_blocks else marker} {block}", tokens)
        ]
        messages = messages or [{"role": "user", "content": ""}]
        asking = next((place for place, one in enumerate(messages) if one["role"] not in SYSTEM_ROLES), 0)
        marker_words = [_WORDS[digit] for digit in _digits(marker)] if row.messages else []
        messages[-1] = _with_ending(messages[-1], _words(f"{self.prompts.seed} {marker} {number}", row.padding))
        # Later places come first, so that the earlier ones stay where they are.
        for (place, offset), words in ((asking, 0), blocks), (row.marker_place, marker_words), ((0, 0), self._prefix):
            if words:
                messages[place] = _with_words_at(messages[place], offset, words)
        return messages

    def _length(self, number: int, kind: int, mean: int, deviation: int) -> int:
        """The search's short runs get lengths that are spread evenly. In repeats, long ones meet by chance."""
        if not deviation:
            return max(1, mean)
        if self._draw:
            share = random.Random(f"{self.prompts.seed} {self._draw} {kind} {number}").random()
        else:
            share = (0.5 + number * _STEPS[kind]) % 1
        return max(1, round(NormalDist(mean, deviation).inv_cdf(min(max(share, 1e-4), 1 - 1e-4))))


def _words(seed: str, count: int) -> list[str]:
    """Returns made-up words. More of one seed begin with the fewer."""
    return [_WORDS_OF_BYTES[byte] for byte in hashlib.shake_128(seed.encode()).digest(count)]


def _text(seed: str, count: int) -> str:
    return " ".join(_words(seed, count))


def _digits(marker: int | None) -> list[int]:
    """Returns a marker's digits, the lowest first, so that markers which follow each other differ at once."""
    return [] if marker is None else [marker // len(_WORDS) ** place % len(_WORDS) for place in range(_MARKER_WORDS)]


def _with_words_at(message: Message, offset: int, words: Iterable[str]) -> Message:
    """Returns a message with words put into the text with which it begins."""
    parts = parts_of(message)
    text, others = (parts[0]["text"], parts[1:]) if parts and parts[0]["type"] == "text" else ("", parts)
    text = text[:offset] + " ".join(filter(None, [*words, text[offset:]]))
    is_list = isinstance(message["content"], list)
    return message | {"content": [{"type": "text", "text": text}, *others] if is_list else text}


def _with_ending(message: Message, words: list[str]) -> Message:
    if not words:
        return message
    if isinstance(content := message["content"], list):
        return message | {"content": [*content, {"type": "text", "text": " ".join(words)}]}
    return message | {"content": " ".join(filter(None, [content, *words]))}
