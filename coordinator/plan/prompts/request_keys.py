"""The names that logs and prompts files have for the parts of a language model's request."""

import functools
import math
import re

from tritune.common.engines import EMBEDDINGS, RERANK
from tritune.coordinator.traffic.log_times import as_number
from tritune.coordinator.traffic.row_fields import Field, is_from_a_line, words_of

PROMPT, INPUT_LENGTH, OUTPUT_LENGTH, CAP = "prompt", "input_length", "output_length", "cap"
ANSWER, SESSION, HASH_IDS, FIELDS = "answer", "session", "hash_ids", "fields"
BODIES = ("body", "requestbody", "request", "payload", "inputs")
CHATS = ("messages", "conversations", "conversation", "turns")
TOKEN_IDS = ("prompttokenids", "inputids", "inputtokenids", "promptids", "tokenids", "tokens")
SYSTEM_NAMES = ("system", "systemprompt", "systemmessage")
DOCUMENT_NAMES = ("documents", "texts", "passages")
# What a data set has under these is text, though it may look like JSON.
TEXT_NAMES = ("instruction", "question", "input", "query", "context", "output", "response", "completion", "answer")

# Of two in one row, the earlier is the prompt. In a log, the names of data sets may mean anything.
_IN_LOGS = ("messages", "prompt", "textinput", "text", "inputs", *TOKEN_IDS)
_IN_FILES = (*CHATS, "prompt", "instruction", "question", *_IN_LOGS[2:], "input", "query")
_OF_ENDPOINTS = {
    EMBEDDINGS: ("input", "inputs", "texts", "sentences", "prompt", "text", "sentence", *TOKEN_IDS),
    RERANK: ("query", "question"),
}
_AT_ANY_DEPTH = ("messages", "prompt", "textinput", *TOKEN_IDS[:-1])  # The other names are common words.
_SESSIONS = re.compile("x?(?:session|conversation|chat|thread)id|session")
# The fields of OpenAI's API, and those that engines add to it.
_FIELDS = re.compile(
    "model|tools|functions|tool_choice|parallel_tool_calls|function_call|response_format|structured_outputs|json_schema"
    "|guided_(?:json|regex|grammar|choice)|temperature|top_[pkn]|min_p|(?:presence|frequency|repetition)_penalty"
    "|logit_bias|reasoning_effort|chat_template_kwargs|lora|lora_path|cache_salt|dimensions|encoding_format"
)
_FIELDS_OF_A_REQUEST = ("stop", "seed", "grammar", "suffix", "logprobs", "top_logprobs")  # A log has other uses.
_OURS = ("stream", "stream_options", "ignore_eos", "min_tokens", "extra_body", "store", "n", "best_of")

_SIZE = "(?:tokens?|toks|len|length|tokens?(?:count|len|length|num)|seq(?:uence)?len(?:gth)?)"
_BEFORE = "(?:usage)?(?:n|num|total|expected|actual)?"
_LENGTH_NAMES = {
    INPUT_LENGTH: re.compile(
        f"{_BEFORE}(?:(?:input|prompt|prefill){_SIZE}|(?:context|request)tokens|tokens(?:in|input|prompt|evaluated))"
        "|isl|promptevalcount|usage(?:input|prompt)"
    ),
    OUTPUT_LENGTH: re.compile(
        f"{_BEFORE}(?:(?:output|completion|generated|generation|decode|candidates){_SIZE}|responsetokens"
        "|tokens(?:out|output|completion|predicted|generated))|osl|evalcount|usage(?:output|completion)"
        "|(?:output|completion|generated)tokenids"
    ),
    CAP: re.compile("(?:samplingparam)?max(?:completion|new|output)?tokens|(?:n|num)predict|requestoutputlen"),
}
# Counts that stand beside a length which leaves them out: that length's name, and theirs.
_COUNTED_APART = (
    (re.compile("inputtoken(?:s|count)"), re.compile("cache(?:read|creation|write)inputtoken(?:s|count)")),
    (re.compile("prompttokencount"), re.compile("tooluseprompttokencount")),
    (re.compile("candidatestokencount"), re.compile("thoughtstokencount")),
)
_HITS = re.compile(
    "(?:num)?cached(?:content|prompt)?token(?:s|count)|cachereadinputtoken(?:s|count)|promptcachehittokens"
)
_TOTAL = re.compile("(?:usage)?totaltoken(?:s|count)")
_WORK_IN_TEXT = re.compile(
    r"""(?<![a-z])(?:tokens|token_?count)["']?\s?[=:]\s?[1-9]|\b[1-9]\d* (?:prompt|input|completion|output) tokens"""
    r"""|(?:prompt|input|completion|output)Token\w*["']?\s?[=:]\s?[1-9]|\b(?:prompt|messages)["']?[=:] ?["'\[]""",
    re.IGNORECASE,
)
_SEVERAL_ANSWERS = ("n", "bestof", "numreturnsequences", "numbeams", "candidatecount", "numgenerations")
_ANSWERS = re.compile("(?:response|completion|answer|output|generated|generation)s?(?:text|body)?|choices|result|reply")
_UNREAD_PROMPTS = re.compile(
    "(?:system|user)?(?:prompt|message|input|instruction|question|query|content|context|document|passage|text)s?"
    r"(?:text)?\d*|system|conversations?|turns|history|chat|dialog(?:ue)?|article|suffix"
)
_MEDIA = re.compile("(?:input)?(?:image|audio|video)s?(?:url|path|data|file)?s?|multimodaldata")
_TOOLS = ("tools", "functions")
_GRAMMARS = re.compile("responseformat|guided(?:json|regex|grammar|choice)|structuredoutputs|grammar|jsonschema")
_LENGTH_WORDS = {
    "tokens",
    "token",
    "tok",
    "toks",
    "usage",
    "len",
    "length",
    "seqlen",
    "prompt",
    "completion",
    "isl",
    "osl",
}
# With one of these, such a number is a time, a price, a limit, or a size in bytes.
_OTHER_NUMBERS = {
    *("per", "time", "ms", "latency", "first", "cost", "price", "limit", "ratelimit", "remaining", "id", "expires"),
    *("cpu", "gpu", "memory", "queue", "bytes", "model", "version", "index", "duration"),
}
_CACHE_WORDS = {"cached", "cache"}
_LIMIT_WORDS = {"max", "min", "budget", "quota", "window"}
_BYTE_LENGTHS = re.compile(
    "(?:upstream|http|sent)*(?:request|response|content|body|requestcontent|responsecontent)length"
)
_OF_AN_ERROR = {"error", "exception", "trace", "traceback", "stacktrace"}
_OF_THE_LOG = {*_OF_AN_ERROR, "agent", "msg", "message", "log", "headers"}


def part_of(field: Field) -> str:
    """Returns which part of a request a field is, going by its name, or else nothing."""
    return _part_of(field.steps)


@functools.lru_cache(maxsize=4096)
def _part_of(steps: tuple[str, ...]) -> str:
    for part, pattern in _LENGTH_NAMES.items():
        if pattern.fullmatch(steps[-1]) or pattern.fullmatch("".join(steps[-2:])):  # Also as in tokens.prompt.
            return part
    return SESSION if _SESSIONS.fullmatch(steps[-1]) else HASH_IDS if steps[-1] == "hashids" else ""


def prompt_names(endpoint: str, is_log: bool) -> tuple[str, ...]:
    """Returns the names under which to look for a prompt, the best first."""
    return _OF_ENDPOINTS.get(endpoint, _IN_LOGS if is_log else _IN_FILES)


def is_prompt(field: Field, names: tuple[str, ...]) -> bool:
    if field.name not in names or any(map(_ANSWERS.fullmatch, field.steps[:-1])):
        return False
    if field.name in (*TOKEN_IDS, *CHATS[1:]) and not isinstance(field.value, list):  # Then it is a count or an id.
        return False
    return field.name in _AT_ANY_DEPTH or len(field.steps) == 1 or field.steps[-2] in BODIES


def is_known(column: Field) -> bool:
    """Returns whether a table's column is named as a prompt or a length is."""
    names = {*_IN_FILES, *(name for own in _OF_ENDPOINTS.values() for name in own)}
    return column.name in names or part_of(column) in _LENGTH_NAMES


def is_list_of_requests(key: str) -> bool:
    """Returns whether the only key of a JSON file may just wrap its requests."""
    return key.lower() in ("data", "prompts", "requests", "rows", "questions", "instances", "examples")


def api_name(field: Field, is_in_request: bool, is_in_body: bool) -> str:
    """Returns the name under which a field is sent on, or nothing. In a request's own body, any field is."""
    name = field.key[-1] if is_in_body else re.sub(r"[\s-]+", "_", field.key[-1].strip().lower())
    is_sent = is_in_body or _FIELDS.fullmatch(name) or (is_in_request and name in _FIELDS_OF_A_REQUEST)
    return name if is_sent and name not in _OURS and part_of(field) not in _LENGTH_NAMES else ""


def is_answer(field: Field) -> bool:
    return any(map(_ANSWERS.fullmatch, field.steps))


def is_about_the_log(field: Field) -> bool:
    """Returns whether text in a field is likely the server's own, such as an error."""
    return bool(words_of(field.path) & _OF_THE_LOG)


def may_be_prompt(field: Field) -> bool:
    return any(map(_UNREAD_PROMPTS.fullmatch, field.steps))


def may_be_length(field: Field) -> bool:
    words = words_of(field.path)
    is_likely = bool(words & _LENGTH_WORDS) or field.name in ("in", "out", "input", "output")
    return is_likely and not (words & (_OTHER_NUMBERS | _CACHE_WORDS) or _BYTE_LENGTHS.fullmatch(field.name))


def is_counted_apart(field: Field, length: Field) -> bool:
    """Returns whether a field has tokens that must be added to that length."""
    is_beside = field.key[:-1] == length.key[:-1]
    return is_beside and any(own.fullmatch(length.name) and more.fullmatch(field.name) for own, more in _COUNTED_APART)


def counts_hits(field: Field) -> bool:
    return bool(_HITS.fullmatch(field.name))


def is_total(field: Field) -> bool:
    return bool(_TOTAL.fullmatch(field.name))


def most_explained(field: Field, input_length: int, output_length: int) -> float:
    """Returns the largest number in an unread field that is no sign of tokens beyond the two lengths."""
    words = words_of(field.path)
    counts_tokens = "tokens" in words or {"token", "count"} <= words
    if not counts_tokens or part_of(field) or words & (_OTHER_NUMBERS | _LIMIT_WORDS):
        return math.inf
    if words & _CACHE_WORDS:
        return input_length
    if "reasoning" in words:
        return output_length
    return input_length + output_length if words & {"total", "details"} or field.name == "tokens" else 0


def tells_of_work(field: Field) -> bool:
    """Returns whether a field is text, other than an error's, with a count of tokens or a prompt in it."""
    is_text = isinstance(field.value, str) and not (words_of(field.path) & _OF_AN_ERROR or is_answer(field))
    return is_text and not (part_of(field) or is_prompt(field, _IN_LOGS)) and bool(_WORK_IN_TEXT.search(field.value))


def is_tools(field: Field) -> bool:
    return field.name in _TOOLS and bool(field.value)


def other_work(field: Field) -> str:
    """Names work that a field asks of the server, where that field is not sent and no text can stand for it."""
    value = field.value
    if not value or is_answer(field):
        return ""
    if _MEDIA.fullmatch(field.name) and isinstance(value, str | list | dict) and _is_of_the_request(field):
        return "images, sound or video outside a message's content"
    if _GRAMMARS.fullmatch(field.name) and isinstance(value, dict | list) and value != {"type": "text"}:
        return "a format for the answer, apart from the prompt"
    is_several = field.name in _SEVERAL_ANSWERS and (as_number(value) or 0) > 1
    if is_several and (field.name != "n" or _is_of_the_request(field) or is_from_a_line(field)):
        return "a number of answers"
    return ""


def _is_of_the_request(field: Field) -> bool:
    """A log may also name a container's image."""
    return len(field.steps) == 1 or field.steps[-2] in (*BODIES, "parameters", "samplingparams")
