"""One request for a language model, from a row of a prompts file or a request log.

A row that holds more than can be sent is refused, as the figures would be those of other work.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from tritune.common.errors import InputError
from tritune.common.language import PromptRow
from tritune.coordinator.config.kinds import LogColumns
from tritune.coordinator.plan import request_keys
from tritune.coordinator.plan.request_keys import CAP, INPUT_LENGTH, OUTPUT_LENGTH, PROMPT, PROMPT_NAMES
from tritune.coordinator.traffic.row_fields import Field, Row, plain_key, to_ignore, without

_MOST_TOKENS = 10**7
_BLANKS: tuple[object, ...] = (None, "", "-", "null", "None", "NULL", "N/A", "n/a", "NaN", "nan", [])
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[, '’\xa0\u202f]\d{3})+(?:\.0+)?")
_DECIMALS_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_TOKEN = re.compile(r"[A-Za-z]\w{0,11}|\d{1,3}|\S", re.ASCII)  # About what a tokenizer makes one token of.
# A text is whole if its stated length is within these factors of our count, with a chat template's tokens on top.
_FEWER, _MORE, _TEMPLATE_TOKENS = 0.4, 1.25, 16
_LONG_TEXT_WORDS, _SENTENCE_WORDS = 30, 6
_SYSTEM_ROLES, _ANSWER_ROLES = ("system", "developer"), ("assistant", "model", "gpt")


class Request(NamedTuple):
    row: PromptRow
    read: dict[str, Field]  # By the part of the request that each gave.
    unread: Row
    added: tuple[tuple[str, Field], ...] = ()  # Counts that were added to a length, each after that part's name.
    has_failed: bool = False  # It had 0 tokens, so its lengths say nothing of the work.


class _Unsendable(Exception):
    """Names what a prompt holds besides plain text, and the lengths with which made-up words can stand for it."""

    def __init__(self, what: str, lengths: tuple[str, ...] = (INPUT_LENGTH,)) -> None:
        self.what, self.lengths = what, lengths


@dataclass(frozen=True)
class RowReader:
    where: str
    columns: LogColumns | None = None  # Only a log has them.

    def read(self, row: Row) -> Request:
        """Returns the request in a row. Where the row holds none, nothing is `read`."""
        read = {part: field for part in (PROMPT, INPUT_LENGTH, OUTPUT_LENGTH) if (field := self._find(row, part))}
        if OUTPUT_LENGTH not in read and (cap := self._find(row, CAP)) and _plain(cap.value) not in (0, -1, "0", "-1"):
            read[CAP] = cap
        lengths = {part: self._length(field) for part, field in read.items() if part != PROMPT}
        added = [
            (part, one)
            for part in lengths
            for one in row
            if request_keys.is_counted_apart(one, read[part]) and one.value not in _BLANKS
        ]
        for part, one in added:
            lengths[part] += self._length(one)
        unread = without(row, [*read.values(), *(one for _, one in added)])
        if 0 in lengths.values():
            return Request(PromptRow(), read, unread, tuple(added), has_failed=True)

        input_length = lengths.get(INPUT_LENGTH, 0)
        text, system = self._text(read) if PROMPT in read else ("", "")
        for field in unread:
            self._check_unread(field, read, text)
        if input_length and OUTPUT_LENGTH in lengths:
            self._check_other_counts(unread, input_length, lengths[OUTPUT_LENGTH])
        elif text and not input_length and self.columns is None:
            self._check_scattered_text(unread, text)
        padding = 0
        if text and input_length:
            tokens = len(_TOKEN.findall(text))
            if input_length > _MORE * tokens + _TEMPLATE_TOKENS:
                padding = input_length - tokens
            elif input_length < _FEWER * min(tokens, 2 * len(text.split())):
                raise self._disagreement(read[PROMPT], read[INPUT_LENGTH], tokens)
        output_length = lengths.get(OUTPUT_LENGTH) or lengths.get(CAP, 0)
        return Request(PromptRow(text, input_length, output_length, padding, len(system)), read, unread, tuple(added))

    def _find(self, row: Row, part: str) -> Field | None:
        filled = [one for one in row if one.value not in _BLANKS]
        if named := getattr(self.columns, part, ""):
            return next((one for one in filled if one.is_named(named)), None)
        found = [one for one in filled if request_keys.part_of(one) == part and not self._is_named(one)]
        # An object of such a name only holds other keys, unless it is a tensor or a message.
        found = [one for one in found if not isinstance(one.value, dict) or "content" in one.value]
        if not found:
            return None
        best = min(found, key=lambda one: (PROMPT_NAMES.index(one.name) if part == PROMPT else 0, len(one.steps)))
        rivals = (one for one in found if one is not best and one.steps == best.steps and one.value != best.value)
        if other := next(rivals, None):
            mend = f"Give each request a row{self._or_name(part)}."
            raise InputError(f"{self.where}: both '{best.path}' and '{other.path}' hold a {part}. {mend}")
        return best

    def _is_named(self, field: Field) -> bool:
        columns = self.columns or LogColumns()
        return any(field.is_named(one) for one in (columns.prompt, columns.input_length, columns.output_length) if one)

    def _length(self, field: Field) -> int:
        value = _plain(field.value)
        written = str(value).strip(" \xa0'\"=") if isinstance(value, str | int | float) else "..."
        try:
            length = float(re.sub(r"[^\d.]", "", written) if _THOUSANDS.fullmatch(written) else written)
        except ValueError:
            length = -1.0
        if not (0 <= length <= _MOST_TOKENS and length.is_integer()) or _DECIMALS_OR_THOUSANDS.fullmatch(written):
            raise InputError(
                f"{self.where}: '{field.path}' is {written[:20]!r}, which is not a number of tokens. Write a whole "
                f"number up to {_MOST_TOKENS:,}, without a unit."
            )
        return int(length)

    def _text(self, read: dict[str, Field]) -> tuple[str, str]:
        """Returns a prompt, and the system messages with which it starts."""
        field = read[PROMPT]
        try:
            if field.name == "messages" and isinstance(field.value, str) and field.value.lstrip().startswith("["):
                raise _Unsendable("JSON that is broken or cut off")
            text, system = _joined(field.value)
            text.encode()
        except UnicodeError:
            raise InputError(f"{self.where}: '{field.path}' is not UTF-8 text. Save the file as UTF-8.") from None
        except _Unsendable as error:
            if error.lengths and all(part in read for part in error.lengths):
                return "", ""
            raise self._cannot_send(field, error.what, error.lengths) from None
        return text, system

    def _check_unread(self, field: Field, read: dict[str, Field], text: str) -> None:
        """Refuses a field that seems to hold a part of the request for which nothing else was found."""
        if read and (what := request_keys.other_work(field)):
            raise self._cannot_send(field, what, ())
        if INPUT_LENGTH not in read and (what := request_keys.uncounted_input(field)):
            raise self._cannot_send(field, what, (INPUT_LENGTH,))
        if field.has_parts:
            return
        knows_input = INPUT_LENGTH in read
        knows_output = OUTPUT_LENGTH in read or (CAP in read and self.columns is None)
        if not request_keys.part_of(field) and request_keys.may_be_length(field) and _is_count(field.value):
            if not (knows_output and (knows_input or (text and self.columns is None))):
                raise self._unknown(field, "a length", OUTPUT_LENGTH if knows_input else INPUT_LENGTH)
        elif prose := _prose(field.value):
            if request_keys.is_answer(field):
                is_long = len(prose.split()) >= _LONG_TEXT_WORDS
                if text and (is_long or self.columns is None) and not (knows_output or CAP in read):
                    raise self._unknown(field, "the answer, whose length is a part of the work", OUTPUT_LENGTH)
            elif not knows_input and prose not in text and self._may_be_prompt(field, prose, text):
                raise self._unknown(field, "a prompt, or a part of one", PROMPT)
        if not (knows_input or text) and self.columns is not None and request_keys.tells_of_work(field):
            raise self._unknown(field, "a prompt or its length within other text", INPUT_LENGTH)

    def _check_other_counts(self, unread: Row, input_length: int, output_length: int) -> None:
        """Refuses a count of tokens that the two lengths do not explain."""
        counts = [(one, self._length(one)) for one in unread if _is_count(one.value) and _is_in_tokens(one)]
        if any(request_keys.is_total(one) and count == input_length + output_length for one, count in counts):
            return
        for field, count in sorted(counts, key=lambda pair: request_keys.is_total(pair[0])):
            if count > request_keys.most_explained(field, input_length, output_length):
                raise InputError(
                    f"{self.where}: '{field.path}' seems to count tokens beyond the lengths that were read, "
                    f"{input_length:,} in and {output_length:,} out. Add any that are missing to those lengths, and "
                    f"{self._drop(field)}."
                )

    def _check_scattered_text(self, unread: Row, text: str) -> None:
        """Refuses a list, such as one of search results, whose short texts make a long one."""
        for whole in unread:
            if whole.has_parts and isinstance(whole.value, list) and not request_keys.is_answer(whole):
                pieces = (_prose(one.value) for one in unread if one.is_within(whole))
                if sum(len(piece.split()) for piece in pieces if piece not in text) >= _LONG_TEXT_WORDS:
                    raise self._unknown(whole, "a prompt, or a part of one", PROMPT)

    def _may_be_prompt(self, field: Field, prose: str, text: str) -> bool:
        if field.name in request_keys.BODIES and prose.lstrip().startswith("{"):  # JSON that was cut off.
            return True
        if self.columns is None and not text:
            return True
        if self.columns is not None and request_keys.is_about_the_log(field):
            return False
        return len(prose.split()) >= _LONG_TEXT_WORDS or request_keys.may_be_prompt(field)

    def _cannot_send(self, field: Field, what: str, lengths: tuple[str, ...]) -> InputError:
        mend = "Remove that from the file"
        if lengths:
            mend += f", or give each row's {' and '.join(lengths)} to have prompts made up"
        if self.columns is not None:
            mend += f". To measure without that key, add {to_ignore(field.path)}"
        return InputError(f"{self.where}: '{field.path}' holds {what}, which tritune cannot send. {mend}.")

    def _unknown(self, field: Field, what: str, part: str) -> InputError:
        return InputError(
            f"{self.where}: '{field.path}' seems to hold {what}, and tritune does not read that key. Give the row's "
            f"{part} under that name{self._or_name(part)}. If it does not matter, {self._drop(field)}."
        )

    def _disagreement(self, prompt: Field, length: Field, tokens: int) -> InputError:
        return InputError(
            f"{self.where}: '{length.path}' is far below the {tokens:,} or so tokens of '{prompt.path}'. To send the "
            f"text, {self._drop(length)}. To send made-up words of that length, {self._drop(prompt)}."
        )

    def _drop(self, field: Field) -> str:
        return f"remove '{field.path}'" if self.columns is None else f"add {to_ignore(field.path)}"

    def _or_name(self, part: str) -> str:
        part = OUTPUT_LENGTH if part == CAP else part
        return "" if self.columns is None else f", or name its key with `traffic_columns: {{{part}: KEY}}`"


def _plain(value: Any) -> Any:
    """Returns the element of a tensor that has only one, and any other value as it is."""
    if isinstance(value, dict) and "content" in value and "role" not in value:
        value = value["content"]
    while isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):
        value = value[0]
    return value


def _joined(value: Any) -> tuple[str, str]:
    """Returns the text of a prompt or a chat, whose turns become one prompt, and that of its system messages."""
    value = _plain(value)
    if isinstance(value, str):
        return value, ""
    messages = value if isinstance(value, list) else [value]
    if all(isinstance(one, int) for one in messages):
        raise _Unsendable("token ids")
    if not all(isinstance(one, dict) for one in messages):
        raise _Unsendable("several prompts", ())
    extras = [pair for one in messages for pair in one.items() if plain_key(pair[0]) not in ("content", "text")]
    messages = [{plain_key(key): inner for key, inner in one.items()} for one in messages]
    texts = [_content(one) for one in messages]
    roles = [str(one.get("role", "")).lower() for one in messages]
    if any(one.get("toolcalls") or one.get("functioncall") for one in messages):
        raise _Unsendable("tool calls")
    if roles[-1] in _ANSWER_ROLES:
        raise _Unsendable("an answer as its last assistant turn", (INPUT_LENGTH, OUTPUT_LENGTH))
    for key, inner in extras:
        if _word_count(inner) >= _SENTENCE_WORDS:
            raise _Unsendable(f"text under a message's '{key[:40]}'")
    if not any(texts):
        raise _Unsendable("messages without content")
    first_turn = next((place for place, role in enumerate(roles) if role not in _SYSTEM_ROLES), 0)
    return "\n".join(filter(None, texts)), "\n".join(filter(None, texts[:first_turn]))


def _content(message: dict[str, Any]) -> str:
    content = message.get("content") or message.get("text") or ""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    kinds = [str(part.get("type", "part")) for part in (*parts, message) if isinstance(part, dict) and _is_media(part)]
    if kinds or not all(isinstance(text, str) for text in texts):
        if kinds and all(kind.startswith("tool") for kind in kinds):
            raise _Unsendable("tool calls")
        raise _Unsendable(f"an image or another part that is not text ({', '.join(kinds)[:40]})", ())
    return "\n".join(map(str, filter(None, texts)))


def _is_media(part: dict[str, Any]) -> bool:
    return bool(part.get("images") or part.get("audio")) or not ({"text", "content", "role"} & part.keys())


def _word_count(value: Any) -> int:
    """Returns the words of all the prose in a value, at any depth."""
    if isinstance(value, dict | list):
        return sum(map(_word_count, value.values() if isinstance(value, dict) else value))
    return len(_prose(value).split())


def _is_in_tokens(field: Field) -> bool:
    return request_keys.most_explained(field, 0, 0) == 0


def _is_count(value: Any) -> bool:
    value = _plain(value)
    written = str(value).strip() if isinstance(value, str | int | float) else ""
    return bool(re.fullmatch(r"[1-9]\d{0,7}(\.0+)?", written) or _THOUSANDS.fullmatch(written))


def _prose(value: Any) -> str:
    """Returns the text in a value, unless it is only a name such as a model's."""
    items = value if isinstance(value, list) else [value]
    text = "\n".join(one for one in items if isinstance(one, str)).strip()
    return text if len(text.split(maxsplit=1)) > 1 or not text.isascii() or text.startswith("{") else ""
