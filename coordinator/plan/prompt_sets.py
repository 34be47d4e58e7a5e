"""All the requests of a prompts file or a request log for a language model, and how they were read."""

import bisect
import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import structs

from tritune.common.errors import InputError
from tritune.common.language import PromptRow
from tritune.common.text import read_text
from tritune.coordinator.config.kinds import LogColumns
from tritune.coordinator.plan import request_keys
from tritune.coordinator.plan.json_files import parse_json
from tritune.coordinator.plan.prompt_rows import Request, RowReader
from tritune.coordinator.traffic.log_formats import EXTRA_CELLS
from tritune.coordinator.traffic.row_fields import Field, Row, fields_of, is_from_a_line, listed, to_ignore

MOST_PROMPTS_MB = 100
_FORMS = "Write each request as a line of text, or as a JSON object with prompt, messages or input_length."
_OTHER_FORMATS = (".csv", ".tsv", ".yaml", ".yml", ".xlsx", ".parquet", ".gz")
_DATASETS = {"conversations": "ShareGPT", "instruction": "Alpaca"}
_STARTS_AS_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"')
_STARTS_AS_PYTHON = re.compile(r"\s*\[?\s*\{\s*'[^'\n]*'\s*:|\s*\[\s*'")
_FEWEST_REQUEST_LINES = 0.8  # Of the lines of text in a log. The others may be requests that failed.
_TOKEN_IDS = re.compile(r"\[?\d+(?:[, ]+\d+){7,}\]?")
_MEANINGS = {
    request_keys.PROMPT: "the prompt",
    request_keys.INPUT_LENGTH: "the prompt's length",
    request_keys.OUTPUT_LENGTH: "the answer's length",
    request_keys.CAP: "the answer's length, though it is only a cap",
}
_SHORTEST_SHARED = 200  # In characters. A cache saves little on less.
# A start is shared if this share of the prompts have it, or this many. One that only a few have would be new each time.
_SHARING_SHARE, _ENOUGH_SHARING = 0.25, 4


@dataclass
class PromptSet:
    rows: dict[int, PromptRow] = field(default_factory=dict)  # By line, or by place in the file.
    keys: dict[str, list[str]] = field(default_factory=dict)  # For each part of a request, those that gave it.
    unread: list[str] = field(default_factory=list)
    failed: int = 0  # The rows that had 0 tokens.

    def keys_of(self, *parts: str) -> list[str]:
        return [key for part in parts for key in self.keys.get(part, ())]

    def describe(self) -> list[str]:
        """Returns sentences that say which key was read as what."""
        rows = self.rows.values()
        notes = [
            f"Read as {meaning}: {listed(self.keys[part])}." for part, meaning in _MEANINGS.items() if part in self.keys
        ]
        counts = {
            "have no text, so their prompts are made up": sum(not row.text for row in rows),
            "have less text than their length says, so made-up words fill them up": sum(
                row.padding > 0 for row in rows
            ),
            "begin with text that stays shared, so a prefix cache can hit": sum(
                row.shared_characters > 0 for row in rows
            ),
            "have no length of answer, so output_length gives it": sum(not row.output_length for row in rows),
            "have 0 tokens or none, as failed requests do, so other rows stand in for them": self.failed,
        }
        total = len(rows) + self.failed
        notes += [f"{count:,} of {total:,} rows {what}." for what, count in counts.items() if count]
        return notes + ([f"Not read: {listed(self.unread)}."] if self.unread else [])


def read_prompts(path: Path) -> PromptSet:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path}: tritune does not read prompts from {path.suffix[1:].upper()} files. {_FORMS}")
    text = read_text(path, MOST_PROMPTS_MB)
    lines = [(number, line) for number, line in enumerate(text.split("\n")) if line.strip()]
    entries: Iterable[tuple[str, Any]]
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson") and not _STARTS_AS_JSON.match(text):
        _refuse_tables_and_ids(path, lines[0][1] if lines else "")
        entries = (("", line) for _, line in lines)
    elif text.lstrip().startswith("["):
        entries = ((f"entry {number}", entry) for number, entry in enumerate(parse_json(text, path), 1))
    else:
        entries = ((f"line {number + 1}", parse_json(line, path, number)) for number, line in lines)
    found = _collect(path, enumerate(_request(entry, f"{path}, {place}") for place, entry in entries))
    if not found.rows:
        raise InputError(f"{path} must hold prompts: lines of text, or JSON objects with prompt or messages.")
    return found


def prompts_in_log(path: Path, rows: dict[int, Row], columns: LogColumns) -> PromptSet:
    """Returns the requests of those rows that hold one."""

    def request(line: int, row: Row) -> Request:
        where = f"{path}, line {line:,}"
        found = RowReader(where, columns).read(row)
        if found.read and any(one.path == EXTRA_CELLS for one in row):
            raise InputError(f"{where}: it has more cells than the header. Put quotes around a cell such as 1,200.")
        return found

    requests = {line: request(line, row) for line, row in rows.items()}
    _refuse_parts_of_requests(path, list(requests.values()))
    if any(one.row.input_length and one.row.output_length for one in requests.values()):
        # Where the log has both lengths, a request with only one was cut short, and tells no more than a failed one.
        shortens_text = any(one.row.padding for one in requests.values())
        for line, one in requests.items():
            has_whole_text = one.row.text and (one.row.input_length or not shortens_text)
            if one.read and not has_whole_text and not (one.row.input_length and one.row.output_length):
                requests[line] = one._replace(row=PromptRow(), has_failed=True)
    return _collect(path, requests.items())


def _refuse_parts_of_requests(path: Path, requests: list[Request]) -> None:
    """Refuses a log that has a request's prompt and its answer in different rows, or other lines among its requests."""
    asked = [one.read for one in requests if one.read.keys() & {request_keys.PROMPT, request_keys.INPUT_LENGTH}]
    answers = [one.read[request_keys.OUTPUT_LENGTH] for one in requests if request_keys.OUTPUT_LENGTH in one.read]
    if asked and answers and not any(request_keys.OUTPUT_LENGTH in read for read in asked):
        raise InputError(
            f"{path}: '{answers[0].path}' is never in the same row as '{next(iter(asked[0].values())).path}', so a "
            "request would count twice. Join its rows into one, with the time at which it came."
        )
    fields = [next(iter(one.read.values())) for one in requests if one.read]
    if fields and all(map(is_from_a_line, fields)) and len(fields) < _FEWEST_REQUEST_LINES * len(requests):
        raise InputError(
            f"{path}: many of its lines lack '{fields[0].path}', and may be no requests. Keep only the lines that have "
            f"it. To count every line and make up the prompts, add {to_ignore(fields[0].key[0])}."
        )


def _request(entry: Any, where: str) -> Request:
    if isinstance(entry, str) and entry.strip():
        return Request(PromptRow(entry), {}, [])
    row = fields_of(entry, where) if isinstance(entry, dict) else []
    if not any(request_keys.part_of(one) == request_keys.PROMPT for one in row):
        for one in (one for one in row if one.name in _DATASETS):
            raise InputError(f"{where}: '{one.path}' is {_DATASETS[one.name]}'s form, which is not read. {_FORMS}")
    found = RowReader(where).read(row)
    if not found.read:
        keys = f" It has {listed(one.path for one in row)}." if row else ""
        raise InputError(f"{where}: this is no request for a language model.{keys} {_FORMS}")
    return found


def _refuse_tables_and_ids(path: Path, first_line: str) -> None:
    if _TOKEN_IDS.fullmatch(first_line.strip()):
        raise InputError(f"{path} holds token ids, which tritune cannot send. {_FORMS}")
    if _STARTS_AS_PYTHON.match(first_line):
        raise InputError(f"{path} holds Python's values, with single quotes. Write them with json.dumps. {_FORMS}")
    for separator in ",;\t":
        cells = next(csv.reader([first_line[:1000].replace("\0", "")], delimiter=separator), [])
        names = [Field((cell,), None, False) for cell in cells]
        is_known = any(request_keys.part_of(one) or (cells[1:] and request_keys.may_be_prompt(one)) for one in names)
        if is_known and all(len(cell.split()) <= 3 for cell in cells):
            raise InputError(
                f"{path} starts with a header, and tritune does not read prompts from CSV or TSV. {_FORMS}"
            )


def _collect(path: Path, requests: Iterable[tuple[int, Request]]) -> PromptSet:
    found, keys, unread = PromptSet(), defaultdict[str, dict[str, None]](dict), dict[str, None]()
    for number, request in requests:
        for part, one in (*request.read.items(), *request.added):
            keys[part][one.path] = None
        unread |= {one.path: None for one in request.unread if not one.has_parts}
        found.failed += request.has_failed
        if request.row != PromptRow():
            found.rows[number] = request.row
    found.keys = {part: list(paths) for part, paths in keys.items()}
    found.unread = [one for one in unread if not any(one in paths for paths in keys.values())]
    if found.failed and not found.rows:
        lengths = listed(found.keys_of(request_keys.INPUT_LENGTH, request_keys.OUTPUT_LENGTH))
        raise InputError(f"{path}: every row has 0 tokens in one of {lengths}. Give requests that were answered.")
    shared = _shared_characters(found.rows.values())
    found.rows = {line: structs.replace(row, shared_characters=shared[row.text]) for line, row in found.rows.items()}
    return found


def _shared_characters(rows: Iterable[PromptRow]) -> dict[str, int]:
    """Returns how much of each text a prefix cache would hold: a start that many have, or a system message that recurs.

    The rows come with the length of their system messages.
    """
    systems = {row.text: row.text[: row.shared_characters] for row in rows}
    uses, sizes = Counter(systems.values()), _shared_starts(sorted(systems))
    for text, system in systems.items():
        is_reused = uses[system] > 1 or len(systems) == 1
        size = max(sizes.get(text, 0), len(system) if is_reused else 0)
        sizes[text] = size if size >= _SHORTEST_SHARED else 0
    return sizes


def _shared_starts(texts: list[str]) -> dict[str, int]:
    """Returns how many characters each of the sorted texts starts with that many others have too, in whole words."""
    group = max(2, min(_ENOUGH_SHARING, round(_SHARING_SHARE * len(texts))))
    shared: dict[str, int] = {}
    for place, (first, last) in enumerate(zip(texts, texts[group - 1 :], strict=False)):
        if first[:_SHORTEST_SHARED] != last[:_SHORTEST_SHARED]:
            continue
        size = _common_start(first, last)
        for text in texts[place : place + group]:
            if size < len(text):  # A whole prompt in the cache would leave the server nothing to read.
                shared[text] = max(size, shared.get(text, 0))
    return shared


def _common_start(one: str, other: str) -> int:
    size = bisect.bisect(range(len(one)), False, key=lambda place: one[: place + 1] != other[: place + 1])
    if size == len(one):
        return size
    word_ends = max(one.rfind(" ", 0, size), one.rfind("\n", 0, size))
    return word_ends if word_ends > size - _SHORTEST_SHARED / 10 else size  # Some scripts have no spaces.
