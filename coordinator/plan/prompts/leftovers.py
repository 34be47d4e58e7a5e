"""Refuses a row that holds work under a key which was not read, as the figures would be those of other work."""

from collections.abc import Collection
from dataclasses import dataclass

from tritune.common.errors import InputError
from tritune.coordinator.plan.prompts import request_keys
from tritune.coordinator.plan.prompts.chats import prose_in, word_count
from tritune.coordinator.plan.prompts.request_keys import ANSWER, CAP, INPUT_LENGTH, OUTPUT_LENGTH, PROMPT
from tritune.coordinator.plan.prompts.values import Place, is_count, length_in
from tritune.coordinator.traffic.row_fields import Field, Row

_LONG_TEXT_WORDS = 30


@dataclass(frozen=True)
class Leftovers:
    place: Place
    unread: Row
    read: Collection[str]  # The parts of the request that were found.
    text: str  # All that was read of the prompt.
    wants_answer: bool

    def check(self, input_length: int, output_length: int) -> None:
        for field in self.unread:
            self._check_field(field)
        if input_length and OUTPUT_LENGTH in self.read:
            self._check_other_counts(input_length, output_length)
        elif self.text and not input_length and not self.place.is_log:
            self._check_scattered_text()

    def _check_field(self, field: Field) -> None:
        """Refuses a field that seems to hold a part of the request for which nothing else was found."""
        read, text, is_log = self.read, self.text, self.place.is_log
        if read and (what := request_keys.other_work(field)):
            raise self.place.cannot_send(field, what, can_be_made_up=False)
        knows_input = INPUT_LENGTH in read
        if not knows_input and request_keys.is_tools(field):
            raise self.place.cannot_send(field, "tools apart from the prompt", can_be_made_up=True)
        if field.has_parts:
            return
        knows_output = (
            OUTPUT_LENGTH in read or not self.wants_answer or (not is_log and (CAP in read or ANSWER in read))
        )
        if not request_keys.part_of(field) and request_keys.may_be_length(field) and is_count(field.value):
            if not (knows_output and (knows_input or (text and not is_log))):
                raise self._unknown(field, "a length", OUTPUT_LENGTH if knows_input else INPUT_LENGTH)
        elif prose := prose_in(field.value):
            if request_keys.is_answer(field):
                is_long = word_count(prose) >= _LONG_TEXT_WORDS
                if text and (is_long or not is_log) and not (knows_output or CAP in read or ANSWER in read):
                    raise self._unknown(field, "the answer, whose length is a part of the work", OUTPUT_LENGTH)
            elif not knows_input and prose not in text and self._may_be_prompt(field, prose):
                raise self._unknown(field, "a prompt, or a part of one", PROMPT)
        if not (knows_input or text) and is_log and request_keys.tells_of_work(field):
            raise self._unknown(field, "a prompt or its length within other text", INPUT_LENGTH)

    def _check_other_counts(self, input_length: int, output_length: int) -> None:
        """Refuses a count of tokens that the two lengths do not explain."""
        in_tokens = (one for one in self.unread if is_count(one.value) and not request_keys.most_explained(one, 0, 0))
        counts = [(one, length_in(one, self.place)) for one in in_tokens]
        if any(request_keys.is_total(one) and count == input_length + output_length for one, count in counts):
            return
        for field, count in sorted(counts, key=lambda pair: request_keys.is_total(pair[0])):
            if count > request_keys.most_explained(field, input_length, output_length):
                raise self.place.error(
                    f"'{field.path}' seems to count tokens beyond the lengths that were read, {input_length:,} in and "
                    f"{output_length:,} out. Add any that are missing to those lengths, and {self.place.drop(field)}."
                )

    def _check_scattered_text(self) -> None:
        """Refuses a list, such as one of search results, whose short texts make a long one."""
        for whole in self.unread:
            if whole.has_parts and isinstance(whole.value, list) and not request_keys.is_answer(whole):
                pieces = (prose_in(one.value) for one in self.unread if one.is_within(whole))
                if sum(word_count(piece) for piece in pieces if piece not in self.text) >= _LONG_TEXT_WORDS:
                    raise self._unknown(whole, "a prompt, or a part of one", PROMPT)

    def _may_be_prompt(self, field: Field, prose: str) -> bool:
        if field.name in request_keys.BODIES and prose.lstrip().startswith("{"):  # JSON that was cut off.
            return True
        if not (self.place.is_log or self.text):
            return True
        if self.place.is_log and request_keys.is_about_the_log(field):
            return False
        return word_count(prose) >= _LONG_TEXT_WORDS or request_keys.may_be_prompt(field)

    def _unknown(self, field: Field, what: str, part: str) -> InputError:
        return self.place.error(
            f"'{field.path}' seems to hold {what}, and tritune does not read that key. Give the row's {part} under "
            f"that name{self.place.or_name(part)}. If it does not matter, {self.place.drop(field)}."
        )
