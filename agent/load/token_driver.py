"""Puts one load on a server with OpenAI's API.

perf_analyzer can send such requests too. But it sends the same prompts again, ends at the first error without its
status, and takes an API key only on its command line.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, failed
from tritune.agent.load import token_worker, workers
from tritune.agent.load.open_runs import Replayed
from tritune.agent.load.schedule import Schedule
from tritune.agent.load.timeline import Timeline, Tokens
from tritune.agent.load.token_worker import Orders, Report, Sent
from tritune.agent.load.worker_files import DONE
from tritune.agent.servers import engine_failures
from tritune.agent.servers.openai_client import Api
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.common import outcome
from tritune.common.outcome import LoadResult, RowsSent
from tritune.common.row_order import row_order
from tritune.common.trial import Prompts, Trial

_STREAMS_PER_WORKER = 96  # At a hundred tokens a second each, they take about half of a core.
_MOST_NUMBERS = 50_000
_SILENCE_S = 120.0
_MOST_FAILING, _FEWEST_TO_FAIL = 0.1, 3  # Where more of the requests fail, the point fails.
_CUT_SHORT = 0.9  # Of the length that was asked for. Engines differ by a token in what they count.


@dataclass(frozen=True)
class Exchange:
    """Holds what came of one run, but for its failed requests."""

    timeline: Timeline  # Of the requests that count.
    asked_tokens: float
    prompt_words: float
    is_guessed: bool
    client_s: float  # The time of all requests that count, the failed ones too.
    busy: float
    delay_ms: float  # The mean time that a request spent waiting for its worker.
    first_token_delay_ms: float
    rows: RowsSent | None


class TokenDriver:
    def __init__(self, launcher: OpenAiLauncher, api: Api, trial: Trial, prompts: Prompts, file_rows: int) -> None:
        self._launcher, self._api, self._trial, self._prompts = launcher, api, trial, prompts
        self._file_rows, self._next = file_rows, 0
        self.crew = workers.Crew(launcher.slot)
        self._attempts, self._errors, self._message = 0, 0, ""

    async def closed_loop(self, clients: int, seconds: float, fewest: int) -> Exchange:
        count, numbers = self._worker_count(clients, clients), self._numbers(_MOST_NUMBERS)
        orders = [
            replace(
                self._orders(numbers[index::count] or numbers),
                clients=len(range(index, clients, count)),
                seconds=seconds,
                fewest=math.ceil(fewest / count),
            )
            for index in range(count)
        ]
        _, reports = await self._run(orders)
        counted = [one for report in reports for one in report.requests if one.counts]
        return self._exchange(reports, min(one.reply.sent for one in counted), max(one.reply.ended for one in counted))

    async def open_loop(self, schedule: Schedule, latency_s: float, patience_s: float) -> tuple[Replayed, Exchange]:
        due_s, cycle_s = schedule.due_s, schedule.cycle_s
        in_cycle = due_s[(due_s >= schedule.begins_s) & (due_s < schedule.cycle_ends_s)] - schedule.begins_s
        lead_out_s = np.concatenate([in_cycle + cycle_s * turn for turn in range(math.ceil(patience_s / cycle_s))])
        numbers = self._numbers(len(due_s)) if schedule.rows is None else schedule.rows.tolist()
        count = self._worker_count(math.ceil(len(in_cycle) / cycle_s * latency_s), len(due_s))
        orders = [
            replace(
                self._orders(numbers[index::count] or numbers),
                due_s=due_s[index::count].tolist(),
                lead_out_s=(schedule.ends_s + lead_out_s[lead_out_s < patience_s])[index::count].tolist(),
                gives_up_s=schedule.ends_s + patience_s,
            )
            for index in range(count)
        ]
        origin, reports = await self._run(orders)
        every = [one for report in reports for one in report.requests]
        exchange = self._exchange(reports, origin, origin + schedule.ends_s)
        lag_ms = 1000 * float(np.quantile([one.reply.sent - one.due for one in every if one.counts], 0.99))
        served_rate = None
        if any(report.gave_up for report in reports):
            ends = [one.reply.ended for one in every if not one.reply.error]
            served_rate = len(ends) / (origin + schedule.ends_s + patience_s - min(ends) + latency_s)
        return Replayed(schedule, exchange.timeline, lag_ms, served_rate), exchange

    def with_errors(self, result: LoadResult) -> LoadResult:
        return replace(result, attempts=self._attempts, errors=self._errors, error_message=self._message)

    def _orders(self, numbers: list[int]) -> Orders:
        silence_s = min(_SILENCE_S, self._trial.settings.perf_timeout_s / 2)
        return Orders(self._api, self._prompts, str(self._launcher.slot.inputs), self._trial.draw, numbers, silence_s)

    def _numbers(self, count: int) -> list[int]:
        """Each run goes on where the last one ended."""
        if self._file_rows:
            return list(row_order(self._file_rows, self._trial.draw, self._next, count).tolist())
        return list(range(self._next, self._next + count))

    def _worker_count(self, streams: int, most_useful: int) -> int:
        return self.crew.size(math.ceil(streams / _STREAMS_PER_WORKER), most_useful)

    async def _run(self, orders: Sequence[Orders]) -> tuple[float, list[Report]]:
        async with workers.running(token_worker.__name__, self._launcher.slot, orders) as running:
            origin = running.begin()
            await running.until_all_say(DONE)
            running.stop()
            reports = await running.reports(Report)
        if any(report.is_silent for report in reports):
            raise failed(
                outcome.TIMEOUT,
                f"The model hangs: it sent no token for {orders[0].silence_s:.0f} s.",
                cause=outcome.Cause.HUNG,
            )
        self._check([one for report in reports for one in report.requests], any(one.is_broken for one in reports))
        return origin, reports

    def _check(self, requests: Sequence[Sent], is_broken: bool) -> None:
        """Raises the failure of a run whose figures would mislead, and counts the errors of any other."""
        errors = [self._launcher.error_of(self._api, one.reply).failure for one in requests if one.reply.error]
        is_common = is_broken or (len(errors) >= _FEWEST_TO_FAIL and len(errors) > _MOST_FAILING * len(requests))
        lasting = [one for one in errors if one.kind not in (outcome.MODEL_ERROR, outcome.CRASHED)]
        if lasting or is_common:
            raise TrialFailed((lasting or errors)[0])
        for one in requests:
            generated = one.reply.generated
            is_short = sum(generated.counts) < _CUT_SHORT * one.asked_tokens - 1 and generated.counts
            if is_short and generated.finish_reason == "length" and not generated.is_guessed:
                reason = f"an answer was cut off after {sum(generated.counts)} of its {one.asked_tokens} tokens."
                raise TrialFailed(engine_failures.short_context(reason))
        if not any(one.counts and not one.reply.error for one in requests):
            hint = "The load is far more than it can serve."
            raise TrialFailed(errors[0]) if errors else failed(outcome.BAD_LOAD, "No request ended in time.", hint)
        self._attempts, self._errors = self._attempts + len(requests), self._errors + len(errors)
        self._message = self._message or next((one.reply.error for one in requests if one.reply.error), "")

    def _exchange(self, reports: Sequence[Report], began: float, ended: float) -> Exchange:
        every = [one for report in reports for one in report.requests]
        counted = [one for one in every if one.counts]
        worked = [one for one in counted if not one.reply.error]
        if not any(one.reply.generated.counts for one in worked):
            hint = "Give it prompts that it answers, in prompts_file."
            raise failed(outcome.BAD_OUTPUT, "Its answers held no text, so there are no tokens to time.", hint)
        rows = RowsSent(self._trial.draw, self._next, len(counted)) if self._file_rows else None
        self._next += len(every)
        due, answered = np.array([(one.due, one.reply.ended) for one in worked]).T
        return Exchange(
            Timeline(began, ended, due, answered, _tokens(worked)),
            asked_tokens=float(np.mean([one.asked_tokens for one in worked])),
            prompt_words=float(np.mean([one.prompt_words for one in worked])),
            is_guessed=any(one.reply.generated.is_guessed for one in worked),
            client_s=sum(one.client_s for one in counted),
            busy=max(report.busy for report in reports),
            delay_ms=1000 * float(np.mean([one.delay_s for one in worked])),
            first_token_delay_ms=1000 * float(np.mean([one.first_token_delay_s for one in worked])),
            rows=rows,
        )


def _tokens(requests: Sequence[Sent]) -> Tokens:
    """Tokens that came in one chunk share the time since the chunk before."""
    answers = [one.reply.generated for one in requests]
    between = [np.repeat(1000 * np.diff(one.moments) / one.counts[1:], one.counts[1:] or 0) for one in answers]
    pairs = zip(answers, requests, strict=True)
    return Tokens(
        counts=np.array([sum(one.counts) for one in answers], float),
        first_ms=np.array([1000 * (own.moments[0] - one.due) if own.moments else math.nan for own, one in pairs]),
        between_ms=np.concatenate(between),
        owners=np.repeat(np.arange(len(answers)), list(map(len, between))),
        inputs=np.array([one.input_tokens for one in answers], float),
        cached=np.array([one.cached_tokens for one in answers], float),
    )
