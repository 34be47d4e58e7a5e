"""The requests for a language model in one row of a prompts file, a file of conversations or a request log."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import msgspec
from msgspec import structs

from tritune.common.engines import CHAT, POOLING
from tritune.common.prompts import ASSISTANT, PromptRow, count_tokens, has_media
from tritune.coordinator.config.kinds import LogColumns
from tritune.coordinator.plan.prompts import chats, request_keys
from tritune.coordinator.plan.prompts.chats import Turn, Unsendable
from tritune.coordinator.plan.prompts.contents import Content, content_of
from tritune.coordinator.plan.prompts.leftovers import Leftovers
from tritune.coordinator.plan.prompts.request_keys import (
    ANSWER,
    CAP,
    FIELDS,
    HASH_IDS,
    INPUT_LENGTH,
    OUTPUT_LENGTH,
    PROMPT,
    SESSION,
)
from tritune.coordinator.plan.prompts.values import Place, is_blank, is_count, is_ids, length_in, plain
from tritune.coordinator.traffic.row_fields import Field, Row, without

# A text is whole if its stated length is within these factors of our count, with a chat template's tokens on top.
_FEWER, _MORE, _TEMPLATE_TOKENS, _TOKENS_AROUND_A_MESSAGE = 0.4, 1.25, 12, 4


@dataclass(frozen=True)
class Found:
    """Holds what one row gave."""

    rows: list[PromptRow] = field(default_factory=list)  # One request, or each turn of a conversation.
    read: dict[str, Field] = field(default_factory=dict)  # By the part of the request that each gave.
    added: list[tuple[str, Field]] = field(default_factory=list)  # Further keys that went into a part.
    unread: Row = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # The texts whose lengths were estimated.
    has_failed: bool = False  # It had 0 tokens or no question, so it says nothing of the work.

    @property
    def row(self) -> PromptRow:
        return self.rows[0] if self.rows else PromptRow()


@dataclass(frozen=True)
class RowReader:
    where: str
    columns: LogColumns | None = None  # Only a log has them.
    endpoint: str = CHAT
    is_conversation: bool = False

    @property
    def _place(self) -> Place:
        return Place(self.where, self.columns is not None)

    def read(self, row: Row) -> Found:
        """Returns the requests in a row. Where the row holds none, nothing is `read`."""
        row = row if self._place.is_log else _with_texts_closed(row)
        read = self._parts(row)
        lengths = {
            part: length_in(read[part], self._place) for part in (INPUT_LENGTH, OUTPUT_LENGTH, CAP) if part in read
        }
        added = [
            (part, one)
            for part in lengths
            for one in row
            if request_keys.is_counted_apart(one, read[part]) and not is_blank(one.value)
        ]
        for part, one in added:
            lengths[part] += length_in(one, self._place)
        if 0 in lengths.values():
            return Found([], read, added, without(row, [*read.values(), *(one for _, one in added)]), has_failed=True)

        content = self._content(row, read) if read else Content()
        added += [*((PROMPT, one) for one in content.prompt_parts), *((FIELDS, one) for one in content.sent_fields)]
        turns = self._turns(content, read, row)
        unread = without(row, [*read.values(), *(one for _, one in added), *_references(row, read)])
        has_answer = [ANSWER] if any(turn.answer for turn in turns) else []
        text = content.text or " " * bool(content.token_ids)
        Leftovers(self._place, unread, {*read, *has_answer}, text, self.endpoint not in POOLING).check(
            lengths.get(INPUT_LENGTH, 0), lengths.get(OUTPUT_LENGTH, 0)
        )
        if not (read and turns):
            return Found([], read, added, unread, has_failed=bool(read))
        own_lengths = self._lengths_of_turns(turns, content, lengths, row, read.get(PROMPT))
        rows = [self._request(content, turn, number, own_lengths[number]) for number, turn in enumerate(turns)]
        if rows[0].messages and rows[0].input_length:
            rows = [self._at_its_length(rows[0], replace(content, messages=turns[0].messages), read)]
        answers = [turn.answer for turn, one in zip(turns, rows, strict=True) if one.is_estimated]
        return Found(rows, read, added, unread, answers)

    def _parts(self, row: Row) -> dict[str, Field]:
        """Returns the fields that hold the request's parts."""
        filled = [one for one in row if not is_blank(one.value)]
        if (chat := self._find(filled, PROMPT)) and chat.name in request_keys.CHATS:  # Its messages may have lengths.
            filled = [chat, *without(filled, [chat])]
        parts = [PROMPT] if self.is_conversation else [PROMPT, INPUT_LENGTH, HASH_IDS]
        parts += [] if self.endpoint in POOLING else [OUTPUT_LENGTH]
        read = {part: found for part in parts if (found := self._find(filled, part))}
        cap = None if OUTPUT_LENGTH in read or self.endpoint in POOLING else self._find(filled, CAP)
        if cap and plain(cap.value) not in (0, -1, "0", "-1"):
            read[CAP] = cap
        if read and (session := self._find(filled, SESSION)):
            read[SESSION] = session
        if HASH_IDS in read and not is_ids(read[HASH_IDS].value):
            raise self._place.error(f"'{read[HASH_IDS].path}' is no list of whole numbers. Write it as [0, 1, 2].")
        return read

    def _find(self, filled: Row, part: str) -> Field | None:
        if named := getattr(self.columns, part, ""):
            return next((one for one in filled if one.is_named(named)), None)
        names = request_keys.prompt_names(self.endpoint, self._place.is_log)
        found = [
            one
            for one in filled
            if (request_keys.is_prompt(one, names) if part == PROMPT else request_keys.part_of(one) == part)
            # An object of such a name only holds other keys, unless it is a tensor or a message.
            if not self._is_named(one) and (not isinstance(one.value, dict) or "content" in one.value)
        ]
        if not found:
            return None
        best = min(found, key=lambda one: (names.index(one.name) if part == PROMPT else 0, len(one.steps)))
        rivals = (
            one for one in found if not one.is_within(best) and one.steps == best.steps and one.value != best.value
        )
        if other := next(rivals, None):
            mend = f"Give each request a row{self._place.or_name(part)}."
            raise self._place.error(f"both '{best.path}' and '{other.path}' hold a {part}. {mend}")
        return best

    def _is_named(self, field: Field) -> bool:
        columns = self.columns or LogColumns()
        return any(field.is_named(one) for one in (columns.prompt, columns.input_length, columns.output_length) if one)

    def _content(self, row: Row, read: dict[str, Field]) -> Content:
        """Returns what the row asks. A prompt that cannot be sent is made up, if its length is known."""
        prompt = read.get(PROMPT)
        try:
            content = content_of(row, prompt, self.endpoint, self._place.is_log)
            msgspec.json.encode([content.messages, content.texts, content.fields])
        except (UnicodeError, OverflowError):
            raise self._place.error("it has a number that is too long, or is not UTF-8. Save it as UTF-8.") from None
        except Unsendable as error:
            assert prompt is not None
            if not (error.can_be_made_up and INPUT_LENGTH in read):
                raise self._place.cannot_send(prompt, error.what, error.can_be_made_up) from None
            return content_of(row, None, self.endpoint, self._place.is_log)
        return content

    def _turns(self, content: Content, read: dict[str, Field], row: Row) -> list[Turn]:
        """Returns the requests that the messages make. An answer under a key of its own is added to `read`."""
        if not content.messages:
            return [] if PROMPT in read and not (content.token_ids or INPUT_LENGTH in read) else [Turn([])]
        messages = content.messages
        if not (self._place.is_log or self.endpoint in POOLING or messages[-1]["role"] == ASSISTANT):
            for one in (one for one in row if len(one.key) == 1 and request_keys.is_answer(one)):
                # Outside a set for training, one word may be only a label to score by.
                is_trained = read[PROMPT].name == "instruction" or one.name == "completion"
                if isinstance(one.value, str) and (chats.prose_in(one.value) or (is_trained and one.value)):
                    messages, read[ANSWER] = [*messages, {"role": ASSISTANT, "content": one.value}], one
                    break
        if self.is_conversation:
            return list(chats.turns_of(messages))
        if read[PROMPT].name == "turns" and messages[1:] and not any(one["role"] == ASSISTANT for one in messages):
            raise self._place.error("it has several turns. Give the file as conversations_file.")
        return [turn] if (turn := chats.last_turn(messages)).messages else []

    def _lengths_of_turns(
        self, turns: list[Turn], content: Content, lengths: dict[str, int], row: Row, prompt: Field | None
    ) -> list[dict[str, int]]:
        """Returns the lengths of each turn: those on its question or its answer, or else the row's."""
        is_chat = prompt is not None and prompt.name in request_keys.CHATS and isinstance(prompt.value, list)
        stated: dict[str, dict[str, int]] = defaultdict(dict)  # By the message's place in the list.
        for one in (one for one in row if prompt and is_chat and one.is_within(prompt) and is_count(one.value)):
            if prompt and (part := request_keys.part_of(one)) in (OUTPUT_LENGTH, CAP):
                stated[one.key[len(prompt.key)]][part] = length_in(one, self._place)
        found, end = [], len(prompt.value) - len(content.messages) if prompt and is_chat else 0
        for turn in turns:
            end += len(turn.messages)
            # A length beside a whole conversation that has answers is that of its last request.
            is_for_another = bool(turn.answer) and turn is not turns[-1]
            of_row = {part: one for part, one in lengths.items() if not (is_for_another and part == OUTPUT_LENGTH)}
            found.append(of_row | stated[str(end - 1)] | (stated[str(end)] if turn.answer else {}))
        return found

    def _request(self, content: Content, turn: Turn, number: int, lengths: dict[str, int]) -> PromptRow:
        estimate, cap = count_tokens(turn.answer), lengths.get(CAP, 0)
        is_estimated = bool(estimate) and not 0 < cap <= estimate
        is_estimated &= OUTPUT_LENGTH not in lengths
        return PromptRow(
            messages=tuple(turn.messages),
            input_length=lengths.get(INPUT_LENGTH, 0),
            output_length=estimate if is_estimated else lengths.get(OUTPUT_LENGTH, cap),
            token_ids=content.token_ids,
            texts=content.texts,
            fields={} if number else content.fields,
            is_estimated=is_estimated,
            is_later_turn=number > 0,
            follows_answer=number > 0 and turn.messages[0]["role"] != ASSISTANT,
        )

    def _at_its_length(self, row: PromptRow, content: Content, read: dict[str, Field]) -> PromptRow:
        """Returns the row with padding, if its text was shortened. An image has tokens that no text shows."""
        text = content.text
        tokens = count_tokens(text)
        whole = _MORE * tokens + _TEMPLATE_TOKENS + _TOKENS_AROUND_A_MESSAGE * len(row.messages)
        if row.input_length > whole and not any(map(has_media, row.messages)):
            return structs.replace(row, padding=row.input_length - tokens)
        if row.input_length < _FEWER * min(tokens, 2 * len(text.split())):
            prompt, length, drop = read[PROMPT], read[INPUT_LENGTH], self._place.drop
            raise self._place.error(
                f"'{length.path}' is far below the {tokens:,} or so tokens of '{prompt.path}'. To send the text, "
                f"{drop(length)}. To send made-up words of that length, {drop(prompt)}."
            )
        return row


def _references(row: Row, read: dict[str, Field]) -> Row:
    """Returns MT-Bench's model answers. They are for a judge, and are no part of the work."""
    return [one for one in row if one.key == ("reference",) and PROMPT in read and read[PROMPT].name == "turns"]


def _with_texts_closed(row: Row) -> Row:
    """Returns a data set's row with its texts as text, also those that look like JSON."""
    opened = [one for one in row if one.json_text and len(one.key) == 1 and one.name in request_keys.TEXT_NAMES]
    return [*without(row, opened), *(Field(one.key, one.json_text, False) for one in opened)] if opened else row
