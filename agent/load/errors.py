"""Counts the requests of one load that failed, and ends the trial where that is too many."""

from collections.abc import Sequence

from msgspec.structs import replace

from tritune.agent.failures import SOME_FAILED, TrialFailed, diagnose
from tritune.agent.load.traits import ModelTraits
from tritune.common import outcome
from tritune.common.outcome import Failure, LoadResult

_MOST_RESTARTS = 8  # Of a run of perf_analyzer that an error ended.
_MOST_FAILING = 0.1  # Where more of the requests fail, the point fails.
_FEWEST_TO_FAIL = 3


class RequestFailed(TrialFailed):
    """The server answered a request with an error, which ended the run."""

    def __init__(self, failure: Failure, model: str, message: str) -> None:
        super().__init__(failure)
        self.model, self.message = model, message
        self.answered = 0  # The requests of that run which worked.


def are_common(errors: int, requests: int) -> bool:
    return errors >= _FEWEST_TO_FAIL and errors > _MOST_FAILING * requests


class Errors:
    def __init__(self, traits: ModelTraits) -> None:
        self._traits = traits
        self._attempts = self._count = 0
        self._message = ""

    def add(self, attempts: int, errors: int = 0, message: str = "") -> None:
        self._attempts += attempts
        self._count += errors
        self._message = self._message or message.strip().split("\n")[0][:400]

    def note_failure(self, error: RequestFailed, restarts: int = 0) -> None:
        """Counts the error that ended a run.

        The run is lost, and the next runs expect more errors.
        """
        self.add(error.answered + 1, 1, error.message)
        self._traits.has_errors = True
        if restarts >= _MOST_RESTARTS:
            hint = (
                "perf_analyzer ends at the first error, and no run got through. Only it can send sequences, "
                "tokens and some of its flags, so mend the cause of these errors first."
            )
            raise TrialFailed(replace(error.failure, hint=hint)) from None

    def note_run(self, answered: int, errors: int, messages: Sequence[str]) -> None:
        """Counts the requests of a run that went on past its errors, and raises the failure if there are too many."""
        self.add(errors + answered, errors, messages[0] if messages else "")
        if not errors:
            return
        headline = f"{errors:,} of {errors + answered:,} requests failed."
        error = diagnose(outcome.MODEL_ERROR, headline, [f"error: {text}" for text in messages], SOME_FAILED)
        if are_common(errors, errors + answered) or error.failure.kind != outcome.MODEL_ERROR:
            self._traits.has_errors = False  # It is this config that is broken, not the model that is unreliable.
            raise error

    def written_into(self, result: LoadResult) -> LoadResult:
        return replace(result, attempts=self._attempts, errors=self._count, error_message=self._message)
