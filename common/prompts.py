"""The user's requests for a language model, in the file that the coordinator writes for agents."""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

Message = dict[str, Any]  # As OpenAI's chat API takes it.
NO_ROW = -1
SYSTEM_ROLES, ASSISTANT = ("system", "developer"), "assistant"

# About what a tokenizer makes one token of: a Latin word, a few digits, a syllable of another alphabet, or one sign.
_TOKEN = re.compile(r"[A-Za-z][\dA-Za-z_]{0,11}|\d{1,3}|[\u00c0-\u0dff]{1,3}|\S")
_FORMATS = re.compile("response_format|guided_.+|structured_outputs|grammar|json_schema")


class PromptRow(Struct, frozen=True, omit_defaults=True):
    """One request. Without messages, token ids or blocks, its prompt is made up. A length of 0 is the options'."""

    messages: tuple[Message, ...] = ()  # A prompt without roles is one message of the user's.
    input_length: int = 0
    output_length: int = 0
    padding: int = 0  # The made-up words that follow a text which the user's file has shortened.
    # Made-up words that rows have in common, as pairs of an id and a length. They follow any system message.
    blocks: tuple[tuple[int, int], ...] = ()
    token_ids: tuple[int, ...] = ()
    texts: tuple[str, ...] = ()  # The documents to rerank, or the further texts to embed.
    fields: dict[str, Any] = {}  # The rest of the request as it was written, such as `model` and `tools`.
    is_estimated: bool = False  # Its output_length is `count_tokens` of an answer's text.
    # It is a conversation's later turn. It has only its new messages, and the row before it has the rest.
    is_later_turn: bool = False
    follows_answer: bool = False  # The file lacks the answer before those messages, so the server's own goes there.

    # What it has in common with other rows. coordinator/plan/prompts/sharing.py says how these are found.
    tokens: float = 0.0  # Of the whole prompt, roughly.
    shared_tokens: float = 0.0  # Those of them that a cache which forgets nothing would have.
    marker_place: tuple[int, int] = (0, 0)  # A message and a character, or 0 and a number of token ids or blocks.
    source: int = NO_ROW  # The earlier row that puts its shared tokens into the cache.
    next_row: int = NO_ROW  # The row that follows it in its session.

    @property
    def has_prompt(self) -> bool:
        """Returns whether the prompt is the user's own, at least in part."""
        return bool(self.messages or self.token_ids)


class PromptFile(Struct, frozen=True, omit_defaults=True):
    rows: tuple[PromptRow, ...] = ()
    warm_rows: tuple[int, ...] = ()  # One for each start that so many rows have that it is always in the cache.
    answer_sample: str = ""  # Of the answers whose lengths are estimated, for a server to count.
    is_log: bool = False


def count_tokens(text: str) -> int:
    """Returns about how many tokens a text has."""
    return len(_TOKEN.findall(text))


def parts_of(message: Message) -> list[dict[str, Any]]:
    """Returns a message's content as a list of parts, each with a `type`."""
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def texts_of(message: Message) -> Iterator[str]:
    """Yields all the text that a model reads in a message, or has written in it."""
    yield from (message[key] for key in ("reasoning_content", "reasoning") if isinstance(message.get(key), str))
    yield from (part["text"] for part in parts_of(message) if part["type"] == "text")
    for call in (*message.get("tool_calls", ()), *filter(None, [message.get("function_call")])):
        function = call.get("function", call) if isinstance(call, dict) else call
        yield " ".join(map(str, function.values())) if isinstance(function, dict) else str(function)


def has_media(message: Message) -> bool:
    return any(part["type"] != "text" for part in parts_of(message))


def tools_text(fields: dict[str, Any]) -> str:
    """Returns a request's tools as a chat template writes them, or nothing."""
    tools = fields.get("tools") or fields.get("functions")
    return json.dumps(tools, ensure_ascii=False) if tools else ""


def has_format(fields: dict[str, Any]) -> bool:
    """Returns whether a grammar decides where the answer ends. An engine fails such a request if it must go on."""
    is_forced = fields.get("tool_choice", "auto") not in ("auto", "none")
    return is_forced or any(_FORMATS.fullmatch(name) and value != {"type": "text"} for name, value in fields.items())
