"""A language model's requests as users write them, in a file of prompts or in a request log."""

from typing import Any

from tritune.common.errors import InputError
from tritune.common.language import INPUT_LENGTH_KEYS, OUTPUT_LENGTH_KEYS, PROMPT_KEYS, PromptRow, plain_key

_MOST_TOKENS = 10**7
_FORMS = "Write it as text, or as a JSON object with prompt, messages or input_length, and perhaps max_tokens."


def prompt_row(entry: Any, where: str) -> PromptRow:
    if isinstance(entry, str):
        return PromptRow(entry)
    fields = {plain_key(key): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    if isinstance(fields.get("body"), dict):  # As in a file for OpenAI's batch API.
        return prompt_row(fields["body"], where)
    text = next(filter(None, (_text(fields.get(key)) for key in PROMPT_KEYS)), "")
    lengths = (_length(fields, keys, where) for keys in (INPUT_LENGTH_KEYS, OUTPUT_LENGTH_KEYS))
    row = PromptRow(text, *lengths)
    if row == PromptRow() and not fields.keys() & {*PROMPT_KEYS, *INPUT_LENGTH_KEYS, *OUTPUT_LENGTH_KEYS}:
        raise InputError(f"{where}: this is no request for a language model. {_FORMS}")
    return row


def _text(value: Any) -> str:
    """Takes a string, a tensor of one string, or the messages of a chat, whose turns become one prompt."""
    if isinstance(value, dict):
        return _text(value.get("content") or value.get("text"))
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text, value)))
    return value if isinstance(value, str) else ""


def _length(fields: dict[str, Any], keys: tuple[str, ...], where: str) -> int:
    key = next((key for key in keys if fields.get(key) not in (None, "")), None)
    if key is None:
        return 0
    value: Any = fields[key]
    value = value.get("content", "") if isinstance(value, dict) else value
    try:
        length = float(value[0] if isinstance(value, list) and len(value) == 1 else value)
    except (TypeError, ValueError, OverflowError):
        length = -1.0
    if not (0 <= length <= _MOST_TOKENS and length.is_integer()):
        raise InputError(
            f"{where}: the length {str(value)[:20]!r} is not a number of tokens. Write a whole number, without a unit."
        )
    return max(1, int(length))
