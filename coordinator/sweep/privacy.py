"""Takes the server's own words out of an outcome. They may quote a request, and a log's requests are users' data."""

from msgspec.structs import replace

from tritune.common import outcome
from tritune.common.outcome import Failure, Outcome

_WITHHELD = "the server's words are not kept, as they may quote a request"
_BEFORE_ANY_REQUEST = (outcome.LOAD_REFUSED, outcome.UNKNOWN_MODEL, outcome.NO_CONTROL)
_IN_OUR_WORDS = (outcome.TIMEOUT, outcome.FELL_BEHIND, outcome.BAD_OUTPUT, outcome.UNSTABLE)


def without_quotes(result: Outcome) -> Outcome:
    answers = (
        replace(one, alone=tuple(replace(answer, error=_WITHHELD * bool(answer.error)) for answer in one.alone))
        for one in result.answers
    )
    return replace(
        result,
        failure=result.failure and _without_quotes(result.failure),
        loads=tuple(replace(load, error_message=_WITHHELD * bool(load.error_message)) for load in result.loads),
        answers=tuple(answers),
    )


def quotes(result: Outcome) -> str:
    """Returns what `without_quotes` takes out of a failure or of a load's errors, for the terminal."""
    if failure := result.failure:
        return "" if failure == _without_quotes(failure) else replace(failure, hint="").explain()
    return next((load.error_message for load in result.loads if load.error_message), "")


def _without_quotes(failure: Failure) -> Failure:
    if failure.kind in _BEFORE_ANY_REQUEST:
        return failure
    ours, _, theirs = failure.message.partition(": ")
    message = f"{ours}: {_WITHHELD}." if theirs and failure.kind not in _IN_OUR_WORDS else failure.message
    has_died = failure.server_died or (failure.kind == outcome.CRASHED and failure.is_crash)
    return replace(failure, message=message, log=(), server_died=has_died)
