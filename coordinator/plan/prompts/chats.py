"""Turns the chats that files hold into messages of OpenAI's API, and cuts a conversation into its turns."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tritune.common.prompts import ASSISTANT, SYSTEM_ROLES, Message, parts_of, texts_of
from tritune.coordinator.traffic.row_fields import plain_key

_SENTENCE_WORDS = 6
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")  # Thai, Lao, Japanese and Chinese.
_MESSAGE_KEYS = {
    plain_key(key): key
    for key in ("name", "tool_calls", "tool_call_id", "function_call", "reasoning_content", "reasoning")
}
_MEDIA_PARTS = ("image_url", "input_audio", "audio_url", "video_url", "image_embeds", "file")
# Data sets have their own names for those who speak.
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "ai", "bot", "bing", "bard", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    **{role: role for role in (*SYSTEM_ROLES, "user", ASSISTANT, "tool", "function", "ipython")},
}


class Unsendable(Exception):
    """Names what a prompt holds that OpenAI's API does not take."""

    def __init__(self, what: str, can_be_made_up: bool = True) -> None:
        self.what = what
        self.can_be_made_up = can_be_made_up  # Made-up words can stand for it, once its length is known.


class Turn(NamedTuple):
    messages: list[Message]  # Those since the request before, with its answer if the file has that.
    answer: str = ""  # All that the assistant then says.


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def messages_of(entries: Sequence[Any]) -> list[Message]:
    """Returns the messages of a chat in OpenAI's or ShareGPT's form."""
    if not all(isinstance(one, dict) for one in entries):
        raise Unsendable("several prompts", can_be_made_up=False)
    messages = [_message({plain_key(key): value for key, value in one.items()}) for one in entries]
    if any("from" in one for one in entries):
        # ShareGPT's long chats are cut into pieces, which may begin with an answer. Many chat templates refuse that.
        asked = next((place for place, one in enumerate(messages) if one["role"] == "user"), len(messages))
        messages = [one for place, one in enumerate(messages) if place >= asked or one["role"] != ASSISTANT]
    return messages


def tools_of(written: Any) -> list[dict[str, Any]]:
    """Returns tools in OpenAI's form. Data sets and other vendors give the bare functions."""
    if not (isinstance(written, list) and all(isinstance(one, dict) for one in written)):
        raise Unsendable("tools that are no list of JSON objects")

    def wrapped(tool: dict[str, Any]) -> dict[str, Any]:
        function = {key.replace("input_schema", "parameters"): value for key, value in tool.items() if key != "type"}
        return {"type": "function", "function": function}

    return [wrapped(tool) if "name" in tool else tool for tool in written]


def last_turn(messages: list[Message]) -> Turn:
    """Returns a chat as one request. What the assistant says at its end is the answer."""
    asked = max((place + 1 for place, one in enumerate(messages) if one["role"] != ASSISTANT), default=0)
    return Turn(messages[:asked], _answer_at(messages, asked))


def turns_of(messages: list[Message]) -> Iterator[Turn]:
    """Yields each request of a conversation. Where it has no answers at all, each message of the user's is one."""
    has_answers, start = any(one["role"] == ASSISTANT for one in messages), 0
    for place, message in enumerate(messages, 1):
        following = messages[place] if place < len(messages) else None
        is_answered = following and following["role"] == ASSISTANT
        if message["role"] not in (ASSISTANT, *SYSTEM_ROLES) and (is_answered or not following or not has_answers):
            yield Turn(messages[start:place], _answer_at(messages, place))
            start = place


def _answer_at(messages: list[Message], place: int) -> str:
    said = itertools.takewhile(lambda one: one["role"] == ASSISTANT, messages[place:])
    return "\n".join(text for message in said for text in texts_of(message)).strip()


def word_count(text: str) -> int:
    """Returns about how many words a text has, also in a script that puts no spaces between them."""
    return len(text.split()) + len(_UNSPACED.findall(text)) // 2


def prose_in(value: Any) -> str:
    """Returns the text in a value, unless it is only a name such as a model's."""
    items = value if isinstance(value, list) else [value]
    text = "\n".join(one for one in items if isinstance(one, str)).strip()
    return text if len(text.split(maxsplit=1)) > 1 or not text.isascii() or text.startswith("{") else ""


def _message(written: dict[str, Any]) -> Message:
    speaker = str(written.pop("role", None) or written.pop("from", None) or "user").strip().lower()
    if speaker not in _ROLES:
        raise Unsendable(f"a message from '{speaker[:40]}', who is not the system, the user, the assistant or a tool")
    key = next((key for key in ("content", "value", "text") if written.get(key) is not None), "content")
    message = {"role": _ROLES[speaker], "content": written.pop(key, None)}
    if not isinstance(message["content"], str | None):
        parts = message["content"] if isinstance(message["content"], list) else [message["content"]]
        message["content"] = list(map(_part, parts))
    for key, value in written.items():
        if key in _MESSAGE_KEYS:
            message |= {_MESSAGE_KEYS[key]: value} if value else {}
        elif key in ("images", "audio") and value:
            raise Unsendable(f"{key} beside a message's content, and not as a part of it", can_be_made_up=False)
        elif _words_within(value) >= _SENTENCE_WORDS and key not in ("header", "markdown"):  # These repeat or describe.
            raise Unsendable(f"text under a message's '{key[:40]}'")
    if not isinstance(message.get("tool_calls", []), list):
        raise Unsendable("tool calls that are no list")
    return message if parts_of(message) or "tool_calls" in message else message | {"content": ""}


def _part(written: Any) -> dict[str, Any]:
    part = written if isinstance(written, dict) else {"text": written}
    kind = str(part.get("type", "text"))
    if kind.endswith("text") and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in _MEDIA_PARTS and part.get(kind):
        return {key: value for key, value in part.items() if value is not None}
    is_text = kind.startswith("tool") or kind == "thinking"
    raise Unsendable(f"a part of the type '{kind[:40]}' that is not in the form of OpenAI's API", is_text)


def _words_within(value: Any) -> int:
    """Returns the words of all the prose in a value, at any depth."""
    if isinstance(value, dict | list):
        return sum(map(_words_within, value.values() if isinstance(value, dict) else value))
    return word_count(prose_in(value))
