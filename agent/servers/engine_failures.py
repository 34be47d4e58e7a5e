"""Why a language-model server would not start or answer. Each engine adds its own words to the usual ones."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tritune.agent.failures import MOST_LOG_LINES, OUT_OF_MEMORY, TrialFailed
from tritune.agent.servers.openai_client import NO_ANSWER, key_in
from tritune.common import engines, outcome
from tritune.common.outcome import Failure
from tritune.common.trial import Server

_FLAG = r"""\W*?(?P<flag>--?\w[\w.-]*)"""
_LONGER_CONTEXT = "Give it a longer context or fewer slots, or lower input_length and output_length."
_LESS_MEMORY = "Fewer sequences or batched tokens, a shorter context, or more GPUs may fit."
_UNKNOWN_FLAG, _REFUSED_VALUE, _PORT_TAKEN = "unknown_flag", "refused_value", "port_taken"
# By cause: the words of libraries that many servers use, such as argparse, PyTorch and Hugging Face's.
_USUAL_WORDS = {
    _UNKNOWN_FLAG: r"(unrecognized arguments?|invalid argument|no such option|unexpected argument|not defined"
    rf"|un(known|recogni[sz]ed) (flag|option|argument)s?){_FLAG}",
    _REFUSED_VALUE: rf"(error: argument|error while handling argument|invalid value for){_FLAG}",
    engines.NO_MEMORY: rf"{OUT_OF_MEMORY.pattern}|failed to allocate|unable to allocate|not enough (GPU )?memory"
    r"|can('|no)t allocate memory|exit code:? -9\b",  # With -9, the kernel has killed one of its workers.
    engines.SHORT_CONTEXT: r"maximum context length|context_length_exceeded"
    r"|context (size |length |window )?(is )?too (small|short)",
    _PORT_TAKEN: r"already in use|couldn't bind",
    engines.NO_PROGRAM: r"cannot run |can't open file|No module named|Error while finding module",
    engines.UNREADABLE_MODEL: r"architectures .* are not supported",
    engines.MISSING_MODEL: r"not a valid model identifier|Repository Not Found|Invalid repository ID|Repo id must"
    r"|gated repo|LocalEntryNotFound|model\b.*(no such file|not found|does not exist)",
    engines.OWN_ERROR: r"Traceback|\w(Error|Exception): ",
    engines.HARMLESS: r"^.*(\bWARNING\b|\wWarning: ).*",
}


class _Meaning(NamedTuple):
    kind: str
    reason: str
    hint: str


# The first that matches counts. An engine that lacks memory also says that it could not load its model.
_AT_START = {
    _UNKNOWN_FLAG: _Meaning(
        outcome.UNKNOWN_FLAG,
        "it does not know the flag {flag}",
        "Check its spelling under command or tune, against this version's --help.",
    ),
    _REFUSED_VALUE: _Meaning(
        outcome.LOAD_REFUSED,
        "it refused the value of {flag}",
        "Check the values under command or tune, against this version's --help.",
    ),
    engines.SMALL_CACHE: _Meaning(
        outcome.OUT_OF_MEMORY,
        "too little memory is left for its cache",
        "Give it a larger share of the memory, a shorter context, or more GPUs.",
    ),
    engines.SHARE_NOT_FREE: _Meaning(
        outcome.OUT_OF_MEMORY,
        "less memory is free than its share",
        "Lower that share, or stop other programs on the GPU.",
    ),
    engines.NO_MEMORY: _Meaning(outcome.OUT_OF_MEMORY, "it ran out of memory", _LESS_MEMORY),
    engines.SHORT_CONTEXT: _Meaning(outcome.SHORT_CONTEXT, "its context is too small", _LONGER_CONTEXT),
    _PORT_TAKEN: _Meaning(outcome.HOST, "its port was taken", "It is tried again on another."),
    engines.NO_PROGRAM: _Meaning(
        outcome.NO_PROGRAM,
        "its program, or a part of it, is missing",
        "Install it on each agent's host, or give its whole path under command.",
    ),
    engines.UNREADABLE_MODEL: _Meaning(
        outcome.UNKNOWN_MODEL,
        "it cannot read its model",
        "Check that model_path is whole, and in a format that this version of the engine knows.",
    ),
    engines.MISSING_MODEL: _Meaning(
        outcome.UNKNOWN_MODEL,
        "it cannot find its model",
        "Check model_path. A gated model also needs HF_TOKEN in the agent's environment.",
    ),
}
_TELLING = re.compile(r"error|exception|fail|unable|invalid|unknown", re.IGNORECASE)
_ON_PURPOSE = re.compile(r"(Value|Validation|Assertion|NotImplemented)Error|error: argument")  # Refusals.
_LONGEST_LINE, _LONGEST_READ = 300, 2000
_FIRST_ERRORS = 3


def ended_at_start(server: Server, status: int, log: Sequence[str]) -> TrialFailed:
    name, log = server.traits.title or "The server", _to_the_point(server, log)
    # A usage text or a dump of settings may hold any word, so a line that tells of an error is asked first.
    telling = [line for line in log if _TELLING.search(line) and not line.startswith((" ", "usage"))]
    for lines in (telling, log[-3:]):
        for cause, (kind, reason, hint) in _AT_START.items():
            if match := next(filter(None, map(_words_for(server, cause).search, lines)), None):
                flag, hint = match.groupdict().get("flag") or "", server.traits.hints.get(cause, hint)
                message = f"{name} did not start: {reason.format(flag=flag)}."
                return TrialFailed(Failure(kind, message, _shown([match.string]), hint, flag=flag))
    if status == 128 + signal.SIGKILL and not any(map(_words_for(server, engines.OWN_ERROR, 0).search, log)):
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
        path = engines.ENDPOINT_PATHS[server.api_endpoint]
        return Failure(outcome.NO_ACCESS, said, hint=hint if server.is_remote else f"It must serve OpenAI's /v1{path}.")
    if status == 429:
        hint = "It limits the rate of requests. Raise that limit while you measure, or reach the server behind it."
        return Failure(outcome.RATE_LIMITED, said, hint=hint)
    if _words_for(server, engines.SHORT_CONTEXT).search(text):
        return short_context(text)
    # An engine that reads its model at the first request tells here what others tell as they start.
    for cause in (engines.NO_MEMORY, engines.UNREADABLE_MODEL):
        if (pattern := server.traits.errors.get(cause)) and re.search(pattern, text, re.IGNORECASE):
            return Failure(_AT_START[cause].kind, said, hint=_AT_START[cause].hint)
    kind = outcome.OUT_OF_MEMORY if OUT_OF_MEMORY.search(text) else outcome.MODEL_ERROR
    return Failure(kind, said if status != 200 else f"A request failed: {text}")


def with_logged_errors(server: Server, failure: Failure, errors: Sequence[str]) -> Failure:
    """Adds to the failure of a request what the server has logged. An engine may tell its clients nothing of use."""
    errors = _to_the_point(server, errors)
    if lacks := list(filter(_words_for(server, engines.NO_MEMORY).search, errors)):
        message = f"The server ran out of memory. {failure.message}"
        return Failure(outcome.OUT_OF_MEMORY, message, _shown(lacks[:1]), _LESS_MEMORY, failure.whole_variant)
    return replace(failure, log=tuple(dict.fromkeys([*_shown(errors[:_FIRST_ERRORS]), *failure.log]))[:MOST_LOG_LINES])


def short_context(reason: str) -> Failure:
    message = f"The context is too small for these requests: {reason}"
    return Failure(outcome.SHORT_CONTEXT, message, hint=_LONGER_CONTEXT, whole_variant=True)


def cut_prompt(server: Server, line: str) -> Failure:
    """Returns the failure of a server that has logged that it cut a prompt short."""
    failure = short_context(f"it read only a part of a prompt ({line[:_LONGEST_LINE]}).")
    return replace(failure, hint=server.traits.hints.get(engines.SHORT_CONTEXT, failure.hint))


def _words_for(server: Server, cause: str, flags: int = re.IGNORECASE) -> re.Pattern[str]:
    """Returns a pattern of the usual words for a cause and the engine's own. Without any, it matches nothing."""
    patterns = filter(None, (_USUAL_WORDS.get(cause), server.traits.errors.get(cause)))
    return re.compile("|".join(patterns) or "(?!)", flags)


def _to_the_point(server: Server, log: Sequence[str]) -> list[str]:
    harmless = _words_for(server, engines.HARMLESS, 0)
    return [kept for line in log if (kept := harmless.sub("", line[:_LONGEST_READ]))]


def _shown(lines: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line.strip()[:_LONGEST_LINE] for line in lines if line.strip()))[-MOST_LOG_LINES:]
