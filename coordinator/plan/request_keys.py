"""The names that logs and prompts files have for the parts of a language model's request."""

import functools
import math
import re

from tritune.coordinator.traffic.log_times import as_number
from tritune.coordinator.traffic.row_fields import Field, is_from_a_line, words_of

PROMPT, INPUT_LENGTH, OUTPUT_LENGTH, CAP = "prompt", "input_length", "output_length", "cap"
PROMPT_NAMES = ("messages", "prompt", "textinput", "text", "inputs")  # Of two in one row, the earlier is the prompt.
BODIES = ("body", "requestbody", "request", "payload", "inputs")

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
    ),
    CAP: re.compile("(?:samplingparam)?max(?:completion|new|output)?tokens|(?:n|num)predict|requestoutputlen"),
}
# Counts that stand beside a length which leaves them out: that length's name, and theirs.
_COUNTED_APART = (
    (re.compile("inputtoken(?:s|count)"), re.compile("cache(?:read|creation|write)inputtoken(?:s|count)")),
    (re.compile("prompttokencount"), re.compile("tooluseprompttokencount")),
    (re.compile("candidatestokencount"), re.compile("thoughtstokencount")),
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
    "(?:text)?|system|conversations?|turns|history|chat|dialog(?:ue)?|article|suffix"
)
_TOKEN_IDS = re.compile("(?:input|prompt|prompttoken|token|inputtoken)ids|tokens")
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
    if steps[-1] not in PROMPT_NAMES or any(map(_ANSWERS.fullmatch, steps[:-1])):
        return ""
    is_common_word = steps[-1] in ("text", "inputs")
    return PROMPT if not is_common_word or len(steps) == 1 or steps[-2] in BODIES else ""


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
    return is_text and not part_of(field) and bool(_WORK_IN_TEXT.search(field.value))


def uncounted_input(field: Field) -> str:
    """Names input in a field that cannot be sent, but for which made-up words can stand once its length is known."""
    if field.name in _TOOLS and field.value:
        return "definitions of tools"
    is_list = isinstance(field.value, list) and bool(field.value) and not field.has_parts
    is_of_input = _TOKEN_IDS.fullmatch(field.name) or (
        is_list and field.name == "input" and type(field.value[0]) is int
    )
    return "token ids" if is_list and is_of_input and not is_answer(field) else ""


def other_work(field: Field) -> str:
    """Names work that a field asks of the server, and that no prompt of text can stand for."""
    value = field.value
    if not value or is_answer(field):
        return ""
    if _MEDIA.fullmatch(field.name) and isinstance(value, str | list | dict) and _is_of_the_request(field):
        return "images, sound or video"
    if _GRAMMARS.fullmatch(field.name) and isinstance(value, dict | list) and value != {"type": "text"}:
        return "a format for the answer"
    is_several = field.name in _SEVERAL_ANSWERS and (as_number(value) or 0) > 1
    if is_several and (field.name != "n" or _is_of_the_request(field) or is_from_a_line(field)):
        return "a number of answers"
    return ""


def _is_of_the_request(field: Field) -> bool:
    """A log may also name a container's image."""
    return len(field.steps) == 1 or field.steps[-2] in (*BODIES, "parameters", "samplingparams")
