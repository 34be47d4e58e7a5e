"""Why a language-model server would not start or answer. The patterns follow each engine's source."""

import re
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from tritune.agent.failures import MOST_LOG_LINES, OUT_OF_MEMORY, TrialFailed
from tritune.agent.servers.openai_client import NO_ANSWER, key_in
from tritune.common import engines, outcome
from tritune.common.outcome import Failure
from tritune.common.trial import Server

_FLAG = r"""\W*?(?P<flag>--?\w[\w.-]*)"""
_SHORT_CONTEXT = (
    r"exceeds the available context|exceed_context_size|context size has been exceeded|maximum context length"
    r"|context_length_exceeded|longer than the (model's context|maximum model) length"
    r"|exceeds the maximum allowed length|is smaller than max_model_len"
    r"|context (size |length |window )?(is )?too (small|short)"
)
_LONGER_CONTEXT = "Give it a longer context or fewer slots, or lower input_length and output_length."
_NO_MEMORY = (
    rf"{OUT_OF_MEMORY.pattern}|failed to allocate|unable to allocate|not enough (GPU )?memory"
    r"|can('|no)t allocate memory|exit code:? -9\b"  # With -9, the kernel has killed one of its workers.
)
_LESS_MEMORY = "Fewer sequences or batched tokens, a shorter context, or more GPUs may fit."
# The first that matches counts. An engine that lacks memory also says that it could not load its model.
_AT_START = (
    (
        r"(unrecognized arguments?|invalid argument|no such option|unexpected argument|not defined"
        rf"|un(known|recogni[sz]ed) (flag|option|argument)s?){_FLAG}",
        outcome.UNKNOWN_FLAG,
        "it does not know the flag {flag}",
        "Check its spelling under command or tune, against this version's --help.",
    ),
    (
        rf"(error: argument|error while handling argument|invalid value for){_FLAG}",
        outcome.LOAD_REFUSED,
        "it refused the value of {flag}",
        "Check the values under command or tune, against this version's --help.",
    ),
    (
        r"larger than the available KV cache|can be stored in KV cache|No available memory for the cache"
        r"|exceeds available \w+ cache blocks|increase --mem-fraction-static|leave no GPU memory for the KV cache",
        outcome.OUT_OF_MEMORY,
        "too little memory is left for its cache",
        "Give it a larger share of the memory, a shorter context, or more GPUs.",
    ),
    (
        r"less than desired GPU memory utilization",
        outcome.OUT_OF_MEMORY,
        "less memory is free than its share",
        "Lower that share, or stop other programs on the GPU.",
    ),
    (
        _NO_MEMORY,
        outcome.OUT_OF_MEMORY,
        "it ran out of memory",
        _LESS_MEMORY,
    ),
    (_SHORT_CONTEXT, outcome.SHORT_CONTEXT, "its context is too small", _LONGER_CONTEXT),
    (r"already in use|couldn't bind", outcome.HOST, "its port was taken", "It is tried again on another."),
    (
        r"cannot run |can't open file|No module named|Error while finding module",
        outcome.NO_PROGRAM,
        "its program, or a part of it, is missing",
        "Install it on each agent's host, or give its whole path under command.",
    ),
    (
        r"invalid magic|failed to read (magic|header)|unknown model architecture|architectures .* are not supported",
        outcome.UNKNOWN_MODEL,
        "it cannot read its model",
        "Check that model_path is whole, and in a format that this version of the engine knows.",
    ),
    (
        r"failed to open GGUF|not a valid model identifier|Repository Not Found|Invalid repository ID|Repo id must"
        r"|gated repo|LocalEntryNotFound|model\b.*(no such file|not found|does not exist)",
        outcome.UNKNOWN_MODEL,
        "it cannot find its model",
        "Check model_path. A gated model also needs HF_TOKEN in the agent's environment.",
    ),
)
_TELLING = re.compile(r"error|exception|fail|unable|invalid|unknown", re.IGNORECASE)
# Warnings, models that SGLang does without, and its guess at the cause of any worker's death.
_BESIDE_THE_POINT = re.compile(r"^.*(\bWARNING\b|\wWarning: |Ignore import error).*|If exit code is -9.*")
_OWN_ERROR = re.compile(r"Traceback|hit an exception|Received sigquit|\w(Error|Exception): ")
_ON_PURPOSE = re.compile(r"(Value|Validation|Assertion|NotImplemented)Error|error: argument")  # Refusals.
_LONGEST_LINE, _LONGEST_READ = 300, 2000
_FIRST_ERRORS = 3


def ended_at_start(server: Server, status: int, log: Sequence[str]) -> TrialFailed:
    name = engines.title(server.engine)
    name = name if server.engine in engines.TITLES else name.capitalize()
    log = _to_the_point(log)
    # A usage text or a dump of settings may hold any word, so a line that tells of an error is asked first.
    telling = [line for line in log if _TELLING.search(line) and not line.startswith((" ", "usage"))]
    for lines in (telling, log[-3:]):
        for pattern, kind, cause, hint in _AT_START:
            if match := next(filter(None, (re.search(pattern, line, re.IGNORECASE) for line in lines)), None):
                flag = match.groupdict().get("flag") or ""
                message = f"{name} did not start: {cause.format(flag=flag)}."
                return TrialFailed(Failure(kind, message, _shown([match.string]), hint, flag=flag))
    # SGLang kills itself after any error, which gives the same status as the kernel's kill does.
    if status == 128 + signal.SIGKILL and not any(map(_OWN_ERROR.search, log)):
        message = f"{name} was killed as it started, most likely for want of memory."
        return TrialFailed(Failure(outcome.OUT_OF_MEMORY, message, _shown(log[-3:])))
    hint = "It must keep running in the foreground. " * (not status) + "--triton-output-path keeps its whole log."
    message = f"{name} did not start: it ended with status {status}."
    is_unexplained = status != 0 and not any(map(_ON_PURPOSE.search, telling))
    shown = _shown(telling or log[-3:])
    why = outcome.Cause.UNEXPLAINED if is_unexplained else outcome.Cause.NONE
    return TrialFailed(Failure(outcome.LOAD_REFUSED, message, shown, hint, cause=why))


def refusal(server: Server, url: str, status: int, text: str) -> Failure:
    """Returns what a request's error means. A kind of MODEL_ERROR says that other requests may well work."""
    said, variable = f"{url if server.is_remote else 'The server'} answered {status}: {text}", server.key_variable
    if status == NO_ANSWER:
        hint = "Check url, and that the server is running." if server.is_remote else ""
        return Failure(
            outcome.CRASHED,
            f"No answer from {url if server.is_remote else 'the server'}: {text.rstrip('.')}.",
            hint=hint,
        )
    if status in (401, 403):
        state = "It refused the API key in" if key_in(variable) else "Put its API key into"
        return Failure(
            outcome.NO_ACCESS, said, hint=f"{state} the environment variable {variable}, where the agent runs."
        )
    if status in (404, 405) or 300 <= status < 400:
        hint = (
            "Check that url is the server's address, such as http://HOST:8000/v1, and model_path a model that it has."
        )
        return Failure(
            outcome.NO_ACCESS, said, hint=hint if server.is_remote else "It must serve OpenAI's /v1/chat/completions."
        )
    if status == 429:
        hint = "It limits the rate of requests. Raise that limit while you measure, or reach the server behind it."
        return Failure(outcome.RATE_LIMITED, said, hint=hint)
    if re.search(_SHORT_CONTEXT, text, re.IGNORECASE):
        return short_context(text)
    kind = outcome.OUT_OF_MEMORY if OUT_OF_MEMORY.search(text) else outcome.MODEL_ERROR
    return Failure(kind, said if status != 200 else f"A request failed: {text}")


def with_logged_errors(failure: Failure, errors: Sequence[str]) -> Failure:
    """Adds to the failure of a request what the server has logged. An engine may tell its clients nothing of use."""
    errors = _to_the_point(errors)
    if lacks := [line for line in errors if re.search(_NO_MEMORY, line, re.IGNORECASE)]:
        message = f"The server ran out of memory. {failure.message}"
        return Failure(outcome.OUT_OF_MEMORY, message, _shown(lacks[:1]), _LESS_MEMORY, failure.whole_variant)
    return replace(failure, log=tuple(dict.fromkeys([*_shown(errors[:_FIRST_ERRORS]), *failure.log]))[:MOST_LOG_LINES])


def short_context(reason: str) -> Failure:
    message = f"The context is too small for these requests: {reason}"
    return Failure(outcome.SHORT_CONTEXT, message, hint=_LONGER_CONTEXT, whole_variant=True)


def _to_the_point(log: Sequence[str]) -> list[str]:
    return [kept for line in log if (kept := _BESIDE_THE_POINT.sub("", line[:_LONGEST_READ]))]


def _shown(lines: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line.strip()[:_LONGEST_LINE] for line in lines if line.strip()))[-MOST_LOG_LINES:]
