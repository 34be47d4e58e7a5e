"""Counts the requests of one load that failed, and ends the trial where that is too many."""

from collections.abc import Sequence

from msgspec.structs import replace

from tritune.agent.failures import SOME_FAILED, TrialFailed, diagnose
from tritune.agent.load.client_worker import Report
from tritune.agent.load.perf_driver import RequestFailed
from tritune.agent.load.traits import ModelTraits
from tritune.common import outcome
from tritune.common.outcome import LoadResult

_MOST_RESTARTS = 8  # Of a run of perf_analyzer that an error ended.
_MOST_FAILING = 0.1  # Where more of the requests fail, the point fails.
_FEWEST_TO_FAIL = 3


class Errors:
    def __init__(self, traits: ModelTraits) -> None:
        self._traits = traits
        self._attempts = self._count = 0
        self._message = ""

    def add(self, attempts: int, errors: int = 0, message: str = "") -> None:
        self._attempts += attempts
        self._count += errors
        self._message = self._message or message.strip().split("\n")[0][:300]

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

    def take_reports(self, reports: Sequence[Report]) -> None:
        errors, answered = sum(one.errors for one in reports), sum(len(one.sent) for one in reports)
        messages = [message for report in reports for message in report.messages]
        self.add(errors + answered, errors, messages[0] if messages else "")
        if not errors:
            return
        headline = f"{errors:,} of {errors + answered:,} requests failed."
        error = diagnose(outcome.MODEL_ERROR, headline, [f"error: {text}" for text in messages], SOME_FAILED)
        is_common = errors >= _FEWEST_TO_FAIL and errors > _MOST_FAILING * (errors + answered)
        if is_common or error.failure.kind != outcome.MODEL_ERROR:
            self._traits.has_errors = False  # It is this config that is broken, not the model that is unreliable.
            raise error

    def written_into(self, result: LoadResult) -> LoadResult:
        return replace(result, attempts=self._attempts, errors=self._count, error_message=self._message)
