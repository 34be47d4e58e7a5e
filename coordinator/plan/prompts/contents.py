"""What a row asks of a server: its prompt in any of the usual forms, and the fields that go with it."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from tritune.common.engines import EMBEDDINGS, RERANK
from tritune.common.prompts import ASSISTANT, Message, has_media, texts_of, tools_text
from tritune.coordinator.plan.prompts import chats, request_keys
from tritune.coordinator.plan.prompts.chats import Unsendable, user_message
from tritune.coordinator.plan.prompts.values import is_blank, is_ids, plain
from tritune.coordinator.traffic.row_fields import Field, Row

_TEXT_FIELDS = ("model", "stop", "suffix", "grammar", "guided_regex", "guided_grammar", "lora_path", "cache_salt")


@dataclass
class Content:
    messages: list[Message] = field(default_factory=list)  # With the answers, if the row has them.
    token_ids: tuple[int, ...] = ()
    texts: tuple[str, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)
    prompt_parts: list[Field] = field(default_factory=list)  # What was read beside the prompt's own key.
    sent_fields: list[Field] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Returns all its text, for comparing with other keys of the row."""
        texts = (text for message in self.messages for text in texts_of(message))
        return "\n".join(filter(None, [tools_text(self.fields), *texts, *self.texts]))


def content_of(row: Row, prompt: Field | None, endpoint: str, is_log: bool) -> Content:
    """Returns the request around a prompt. One whose prompt is made up has only the fields that need no text."""
    home = prompt.key[:-1] if prompt else ()
    beside = [one for one in row if one.key[:-1] == home and one is not prompt and not is_blank(one.value)]
    content = Content()
    if prompt and endpoint in (EMBEDDINGS, RERANK):
        _add_texts(content, prompt, beside, endpoint)
    elif prompt:
        _add_prompt(content, prompt, beside)
    is_body = not is_log and home == ("body",)  # As in a batch file.
    extra = (one for one in row if one.key[:-1] == (*home, "extra_body"))
    pairs = [*((one, is_body) for one in beside if one not in content.prompt_parts), *((one, True) for one in extra)]
    for one, is_in_body in pairs:
        name = request_keys.api_name(one, bool(prompt) and (bool(home) or not is_log), is_in_body)
        if name and (prompt or not request_keys.is_tools(one)) and (name != "model" or isinstance(one.value, str)):
            content.fields[name] = _value_of(name, one.value)
            content.sent_fields.append(one)
    return content


def _add_prompt(content: Content, prompt: Field, beside: Row) -> None:
    value = prompt.value if is_ids(prompt.value) or prompt.name in request_keys.CHATS else plain(prompt.value)
    if is_ids(value):
        content.token_ids = tuple(value)
        return
    if isinstance(value, str) and prompt.name == "messages" and value.lstrip().startswith("["):
        raise Unsendable("JSON that is broken or cut off")
    if prompt.name == "turns":  # Those of the user, as MT-Bench has them.
        value = [user_message(one) if isinstance(one, str) else one for one in value]
    if isinstance(value, str):
        content.messages = (
            _instruction(content, value, beside) if prompt.name == "instruction" else [user_message(value)]
        )
    elif isinstance(value, list | dict):
        content.messages = chats.messages_of(value if isinstance(value, list) else [value])
    else:
        raise Unsendable("a number in place of text")
    if content.messages and not (content.text or any(map(has_media, content.messages))):
        raise Unsendable("messages without content")
    system = next((one for one in beside if one.name in request_keys.SYSTEM_NAMES), None)
    if system and content.messages and (isinstance(system.value, str) or system.has_parts):
        (message,) = chats.messages_of([{"role": "system", "content": system.json_text or system.value}])
        content.messages = [message, *content.messages] if message != content.messages[0] else content.messages
        content.prompt_parts.append(system)


def _instruction(content: Content, instruction: str, beside: Row) -> list[Message]:
    """Returns the messages of a row in Alpaca's form."""
    messages, asked = [], [instruction]
    for one in beside:
        if one.name in ("input", "context"):
            asked.append(str(one.value))
        elif one.name == "history" and isinstance(one.value, list):
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in one.value):
                raise Unsendable("a history that is no list of questions with their answers")
            pairs = (pair for turn in one.value for pair in zip(("user", ASSISTANT), turn, strict=True))
            messages += [{"role": role, "content": str(text)} for role, text in pairs]
        elif not (one.name == "text" and instruction in str(one.value)):  # That is the whole row in a template.
            continue
        content.prompt_parts.append(one)
    return [*messages, user_message("\n\n".join(asked))]


def _add_texts(content: Content, prompt: Field, beside: Row, endpoint: str) -> None:
    """Takes the texts to embed, or a query and its documents."""
    if endpoint == EMBEDDINGS and is_ids(prompt.value):
        content.token_ids = tuple(prompt.value)
        return
    texts = prompt.value if isinstance(prompt.value, list) else [prompt.value]
    if endpoint == RERANK:
        documents = next((one for one in beside if one.name in request_keys.DOCUMENT_NAMES), None)
        if documents is None or not isinstance(documents.value, list):
            raise Unsendable("a query without a list of documents", can_be_made_up=False)
        texts = [prompt.value, *(one.get("text") if isinstance(one, dict) else one for one in documents.value)]
        content.prompt_parts.append(documents)
    if not all(isinstance(text, str) for text in texts):
        raise Unsendable("something other than a text or a list of texts", can_be_made_up=False)
    content.messages, content.texts = [user_message(texts[0])], tuple(texts[1:])


def _value_of(name: str, value: Any) -> Any:
    if name == "tools":
        return chats.tools_of(value)
    if isinstance(value, str) and name not in _TEXT_FIELDS:  # A table has its numbers as text, some with a comma.
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value.isalpha() else re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", value))
    return value
