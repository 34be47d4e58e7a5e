"""All the requests of a prompts file, a file of conversations or a request log, and how they were read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tritune.common.engines import CHAT, RERANK, endpoint_of
from tritune.common.errors import InputError
from tritune.common.prompts import ASSISTANT, PromptFile, PromptRow
from tritune.common.row_order import row_order
from tritune.coordinator.config.kinds import LogColumns
from tritune.coordinator.plan.prompts import forms, request_keys
from tritune.coordinator.plan.prompts.blocks import with_blocks
from tritune.coordinator.plan.prompts.chats import user_message
from tritune.coordinator.plan.prompts.forms import FORMS
from tritune.coordinator.plan.prompts.request_keys import INPUT_LENGTH, OUTPUT_LENGTH, PROMPT, SESSION
from tritune.coordinator.plan.prompts.rows import Found, RowReader
from tritune.coordinator.plan.prompts.sharing import with_sharing
from tritune.coordinator.plan.prompts.values import is_blank
from tritune.coordinator.traffic.log_formats import EXTRA_CELLS
from tritune.coordinator.traffic.row_fields import Row, fields_of, is_from_a_line, listed, to_ignore

_FEWEST_REQUEST_LINES = 0.8  # Of the lines of text in a log. The others may be requests that failed.
_NOTABLE_HITS = 0.1  # Of the input.
_SAMPLED_ANSWERS, _SAMPLED_CHARACTERS = 64, 2000  # The characters are of each.
_MEANINGS = {
    PROMPT: "the prompt",
    INPUT_LENGTH: "the prompt's length",
    OUTPUT_LENGTH: "the answer's length",
    request_keys.ANSWER: "the answer, which gives its length",
    request_keys.CAP: "the answer's length, though it is only a cap",
    SESSION: "the session",
    request_keys.HASH_IDS: "the blocks that prompts share",
    request_keys.FIELDS: "fields that are sent as written",
}


@dataclass
class PromptSet:
    file: PromptFile = field(default_factory=PromptFile)
    lines: list[int] = field(default_factory=list)  # Of each request, or its row's place in the file.
    endpoint: str = ""  # The one that a batch file names.
    keys: dict[str, list[str]] = field(default_factory=dict)  # For each part of a request, those that gave it.
    unread: list[str] = field(default_factory=list)
    failed: int = 0  # The rows that had 0 tokens, or no question.
    doubts: list[str] = field(default_factory=list)  # What the user should be warned of.

    def keys_of(self, *parts: str) -> list[str]:
        return [key for part in parts for key in self.keys.get(part, ())]

    def describe(self) -> list[str]:
        """Returns sentences that say which key was read as what."""
        rows = self.file.rows
        notes = [
            f"Read as {meaning}: {listed(self.keys[part])}." for part, meaning in _MEANINGS.items() if part in self.keys
        ]
        counts = {
            "have no text, so their prompts are made up": sum(not row.has_prompt for row in rows),
            "have less text than their length says, so made-up words fill them up": sum(
                row.has_prompt and bool(row.padding or row.blocks) for row in rows
            ),
            "take the length of their answers from the file's own answers": sum(row.is_estimated for row in rows),
            "follow an answer that the file lacks, so the server's own is used": sum(
                row.follows_answer for row in rows
            ),
            "have no length of answer, so output_length gives it": sum(not row.output_length for row in rows),
            "have 0 tokens or no question, as failed requests do, so others stand in for them": self.failed,
        }
        total = len(rows) + self.failed
        notes += [f"{count:,} of {total:,} requests {what}." for what, count in counts.items() if count]
        if shared := sum(row.shared_tokens for row in rows):
            tokens = sum(row.tokens or row.input_length for row in rows)
            notes.append(f"The requests share {shared / tokens:.0%} of their input, which a prefix cache can hit.")
        return notes + ([f"Not read: {listed(self.unread)}."] if self.unread else [])


def read_prompts(path: Path, endpoint: str = "", are_conversations: bool = False) -> PromptSet:
    """Reads a file of requests or of conversations. Without an `endpoint`, a batch file's own counts."""
    requests = {}
    for number, (place, entry) in enumerate(forms.entries_in(path)):
        where = f"{path}, {place}"
        url = entry.get("url") if isinstance(entry, dict) and "body" in entry else None
        if not (named := endpoint_of(str(url))) and url:
            mend = "Write it as a chat, with messages, for /v1/chat/completions."
            raise InputError(f"{where}: tritune cannot send a request to {listed([str(url)])}. {mend}")
        if named and named != (endpoint := endpoint or named):
            mend = f"Give `endpoint: {named}` a sweep of its own, with only those requests."
            raise InputError(f"{where}: this is a request for {named}, and the sweep is for {endpoint}. {mend}")
        requests[number] = _request(entry, RowReader(where, None, endpoint or CHAT, are_conversations))
    if are_conversations:
        _refuse_loose_turns(path, list(requests.values()))
    found = _collect(path, requests, is_log=False)
    if not found.lines:
        raise InputError(f"{path} must hold prompts. {FORMS}")
    return replace(found, endpoint=endpoint)


def prompts_in_log(path: Path, rows: dict[int, Row], columns: LogColumns, endpoint: str = "") -> PromptSet:
    """Returns the requests of those rows that hold one."""

    def request(line: int, row: Row) -> Found:
        where = f"{path}, line {line:,}"
        found = RowReader(where, columns, endpoint or CHAT).read(row)
        if found.read and any(one.path == EXTRA_CELLS for one in row):
            raise InputError(f"{where}: it has more cells than the header. Put quotes around a cell such as 1,200.")
        return found

    requests = {line: request(line, row) for line, row in rows.items()}
    _refuse_parts_of_requests(path, list(requests.values()))
    if any(one.row.input_length and OUTPUT_LENGTH in one.read for one in requests.values()):
        # Where the log has both lengths, a request with only one was cut short, and tells no more than a failed one.
        shortens_text = any(one.row.padding for one in requests.values())
        for line, one in requests.items():
            has_whole_text = one.row.has_prompt and (one.row.input_length or not shortens_text)
            if one.read and not has_whole_text and not (one.row.input_length and one.row.output_length):
                requests[line] = replace(one, rows=[], has_failed=True)
    return _collect(path, requests, is_log=True)


def _refuse_parts_of_requests(path: Path, requests: list[Found]) -> None:
    """Refuses a log that has a request's prompt and its answer in different rows, or other lines among its requests."""
    asked = [one.read for one in requests if one.read.keys() & {PROMPT, INPUT_LENGTH}]
    answers = [one.read[OUTPUT_LENGTH] for one in requests if OUTPUT_LENGTH in one.read]
    if asked and answers and not any(OUTPUT_LENGTH in read for read in asked):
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


def _refuse_loose_turns(path: Path, requests: list[Found]) -> None:
    if not any(one.rows[1:] for one in requests) and (key := _key_of_sessions(requests)):
        raise InputError(
            f"{path}: several rows have one '{key}', so they are turns and not whole conversations. Join each "
            "conversation's turns as the messages of one row."
        )


def _key_of_sessions(requests: Iterable[Found]) -> str:
    """Returns the key of the session, if several of the requests have the same one."""
    fields = [one.read[SESSION] for one in requests if SESSION in one.read]
    return fields[0].path if len({str(one.value) for one in fields}) < len(fields) else ""


def _request(entry: Any, reader: RowReader) -> Found:
    if isinstance(entry, str) and entry.strip() and reader.endpoint != RERANK:
        return Found([PromptRow((user_message(entry.encode(errors="replace").decode()),))])
    row = fields_of(entry if isinstance(entry, dict) else {"prompt": entry}, reader.where)
    found = reader.read(row)
    if not found.read or (reader.is_conversation and PROMPT not in found.read):
        if any(one.name in request_keys.CHATS and is_blank(one.value) for one in row):  # ShareGPT has empty chats.
            return Found(has_failed=True)
        keys = f" It has {listed(one.path for one in row)}." if isinstance(entry, dict) and row else ""
        mend = 'Write each as {"query": "...", "documents": ["...", "..."]}.' if reader.endpoint == RERANK else FORMS
        raise InputError(f"{reader.where}: this is no request for a language model.{keys} {mend}")
    return found if isinstance(entry, dict) else replace(found, read={})


def _collect(path: Path, requests: dict[int, Found], is_log: bool) -> PromptSet:
    found, keys, unread = PromptSet(), defaultdict[str, dict[str, None]](dict), dict[str, None]()
    rows: list[PromptRow] = []
    for (line, request), own in zip(requests.items(), with_blocks(path, list(requests.values())), strict=True):
        for part, one in (*request.read.items(), *request.added):
            keys[part][one.path] = None
        unread |= {one.path: None for one in request.unread if not one.has_parts}
        found.failed += request.has_failed
        rows += own
        found.lines += [line] * len(own)
    found.keys = {part: list(paths) for part, paths in keys.items()}
    found.unread = [one for one in unread if not any(one in paths for paths in keys.values())]
    if found.failed and not rows and (lengths := listed(found.keys_of(INPUT_LENGTH, OUTPUT_LENGTH))):
        raise InputError(f"{path}: every row has 0 tokens in one of {lengths}. Give requests that were answered.")
    answers = [answer for request in requests.values() for answer in request.answers]
    sampled = row_order(len(answers), 0, 0, min(len(answers), _SAMPLED_ANSWERS)) if answers else ()
    sample, shared = "\n".join(answers[number][:_SAMPLED_CHARACTERS] for number in sampled), with_sharing(rows)
    found.file = PromptFile(tuple(shared.rows), tuple(shared.warm_rows), sample, is_log)
    has_history = (
        row.blocks or row.input_length or any(one["role"] == ASSISTANT for one in row.messages) for row in rows
    )
    if not any(has_history) and (key := _key_of_sessions(requests.values())):
        found.doubts.append(
            f"{path}: the requests of one '{key}' hold no history, and are sent as they are written. If the server "
            "gets the earlier turns too, give each request's whole messages or its input_length."
        )
    found.doubts += _unexplained_hits(path, list(requests.values()), shared.rows)
    return found


def _unexplained_hits(path: Path, requests: list[Found], rows: list[PromptRow]) -> Iterator[str]:
    """Yields a doubt if a log counts far more cached tokens than its requests can be seen to share."""
    fields = (one for request in requests for one in (*request.unread, *(field for _, field in request.added)))
    cached = sum(int(one.value) for one in fields if request_keys.counts_hits(one) and str(one.value).isdecimal())
    whole, shared = sum(row.input_length for row in rows), sum(row.shared_tokens for row in rows)
    if whole and cached - shared > _NOTABLE_HITS * whole:
        yield (
            f"{path} says that {min(1, cached / whole):.0%} of its input was cached, but its requests can be seen to "
            f"share only {shared / whole:.0%}. So the server will seem slower than it is. Give their whole messages, a "
            "session_id, or shared_prefix_length."
        )
