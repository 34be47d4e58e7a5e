"""Reads the single values of a row as people write them, and says how to mend one that cannot be used."""

import re
from dataclasses import dataclass
from typing import Any

from tritune.common.errors import InputError
from tritune.coordinator.plan.prompts.request_keys import CAP, OUTPUT_LENGTH
from tritune.coordinator.traffic.row_fields import Field, to_ignore

MOST_TOKENS = 10**7
_BLANKS: tuple[object, ...] = (None, "", "-", "null", "None", "NULL", "N/A", "n/a", "NaN", "nan", [])
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[, '’\xa0\u202f]\d{3})+(?:\.0+)?")
_DECIMALS_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class Place:
    """Says where a row is. A log's keys can be named or ignored by an option, and a file's must be edited."""

    where: str
    is_log: bool

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def cannot_send(self, field: Field, what: str, can_be_made_up: bool) -> InputError:
        mend = "Remove that from the file"
        if can_be_made_up:
            mend += ", or give each row's input_length to have prompts made up"
        if self.is_log:
            mend += f". To measure without that key, add {to_ignore(field.path)}"
        return self.error(f"'{field.path}' holds {what}, which tritune cannot send. {mend}.")

    def drop(self, field: Field) -> str:
        return f"add {to_ignore(field.path)}" if self.is_log else f"remove '{field.path}'"

    def or_name(self, part: str) -> str:
        part = OUTPUT_LENGTH if part == CAP else part
        return f", or name its key with `traffic_columns: {{{part}: KEY}}`" if self.is_log else ""


def is_blank(value: Any) -> bool:
    return value in _BLANKS


def plain(value: Any) -> Any:
    """Returns the element of a tensor that has only one, and any other value as it is."""
    if isinstance(value, dict) and "content" in value and "role" not in value:
        value = value["content"]
    while isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):
        value = value[0]
    return value


def is_count(value: Any) -> bool:
    value = plain(value)
    written = str(value).strip() if isinstance(value, str | int | float) else ""
    return bool(re.fullmatch(r"[1-9]\d{0,7}(\.0+)?", written) or _THOUSANDS.fullmatch(written))


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(one) is int and 0 <= one < 2**63 for one in value)


def length_in(field: Field, place: Place) -> int:
    value = len(field.value) if field.name.endswith("ids") and is_ids(field.value) else plain(field.value)
    written = str(value).strip(" \xa0'\"=") if isinstance(value, str | int | float) else "..."
    try:
        length = float(re.sub(r"[^\d.]", "", written) if _THOUSANDS.fullmatch(written) else written)
    except ValueError:
        length = -1.0
    if not (0 <= length <= MOST_TOKENS and length.is_integer()) or _DECIMALS_OR_THOUSANDS.fullmatch(written):
        raise place.error(
            f"'{field.path}' is {written[:20]!r}, which is not a number of tokens. Write a whole number up to "
            f"{MOST_TOKENS:,}, without a unit."
        )
    return int(length)
