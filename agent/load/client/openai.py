"""Our own clients for a server with OpenAI's API.

perf_analyzer can send such requests too. But it sends the same prompts again, ends at the first error without its
status, and takes an API key only on its command line.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, failed
from tritune.agent.load import runs, sessions
from tritune.agent.load.client import openai_worker, workers
from tritune.agent.load.client.openai_worker import Orders, Report, Sent
from tritune.agent.load.client.worker_files import DONE
from tritune.agent.load.engine_work import EngineWork
from tritune.agent.load.errors import are_common
from tritune.agent.load.generator import Clients, LoadGenerator, Replay
from tritune.agent.load.prompt_source import new_marker
from tritune.agent.load.replayed import Replayed
from tritune.agent.load.runs import Run, Streams
from tritune.agent.load.sessions import Visit
from tritune.agent.load.timeline import Timeline, Tokens
from tritune.agent.load.trend import Trend
from tritune.agent.load.work import Work
from tritune.agent.servers import engine_failures
from tritune.common import outcome
from tritune.common.engines import POOLING
from tritune.common.metrics import DRAFTS_ACCEPTED, IDEAL_CACHE_HITS, INPUT_TOKENS, TEXTS
from tritune.common.outcome import RowsSent

_STREAMS_PER_WORKER = 96  # At a hundred tokens a second each, they take about half of a core.
_MOST_NUMBERS = 50_000
_SILENCE_S = 120.0
_CUT_SHORT = 0.9  # Of the length that was asked for. Engines differ by a token in what they count.


class OpenAiClients(LoadGenerator[EngineWork]):
    def __init__(self, work: EngineWork, is_alone: bool) -> None:
        super().__init__(work, is_alone)
        self._crew = workers.Crew(work.launcher.slot)
        self._next = 0  # The place of the next request in the order of the prompts.
        self._in_each_run = 0  # The requests that count, where a reading has several runs.

    @staticmethod
    def supports(work: Work) -> bool:
        return isinstance(work, EngineWork)

    def add_workers(self) -> bool:
        return self._crew.grow()

    async def run_clients(self, order: Clients) -> Run:
        load, clients = self.work.load, self.work.load.concurrency
        count, numbers = self._worker_count(clients, clients), self._openings(clients, _MOST_NUMBERS)
        seconds, fewest = order.span_s, self.work.fewest_requests
        if (runs := self.work.runs_in_a_reading) > 1:  # In runs of equal time, cheap sessions would count for more.
            in_all = max(fewest, order.span_s * clients / (order.latency_s + self.work.prompts.think_s))
            self._in_each_run = self._in_each_run or math.ceil(in_all / runs)
            seconds, fewest = self.work.gpu_lag_s(), self._in_each_run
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
        timeline = self._timeline(reports, min(x.reply.sent for x in counted), max(x.reply.ended for x in counted))
        return self._with_facts(Run(Trend.of(timeline, load.batch_size, holds_start=False), {}, timeline), reports)

    async def run_schedule(self, order: Replay) -> Run:
        schedule, latency_s, patience_s = order.schedule, order.latency_s, self.work.patience_s(order.latency_s)
        due_s, cycle_s = schedule.due_s, schedule.cycle_s
        in_cycle = due_s[(due_s >= schedule.begins_s) & (due_s < schedule.cycle_ends_s)] - schedule.begins_s
        lead_out_s = np.concatenate([in_cycle + cycle_s * turn for turn in range(math.ceil(patience_s / cycle_s))])
        lead_out_s = lead_out_s[lead_out_s < patience_s]
        rate = len(in_cycle) / cycle_s
        count = self._worker_count(math.ceil(rate * latency_s), len(due_s))
        if schedule.rows is None:
            joined = min(len(due_s), math.ceil(rate * (latency_s + self.work.prompts.think_s)))
            numbers = self._openings(joined, len(due_s) + len(lead_out_s))
            visits = primed = list(map(Visit, numbers[:joined], itertools.count(new_marker())))
            shares = [(numbers[index::count], visits[index::count]) for index in range(count)]
        else:
            rows = schedule.rows[(due_s >= schedule.begins_s) & (due_s < schedule.cycle_ends_s)]
            visits = sessions.of_a_replay(
                [*schedule.rows.tolist(), *np.resize(rows, len(lead_out_s)).tolist()], new_marker()
            )
            primed = visits[: len(due_s) + int((lead_out_s < latency_s).sum())]
            own = (visits[: len(due_s)][index::count] + visits[len(due_s) :][index::count] for index in range(count))
            shares = [([visit.number for visit in one], one) for one in own]
        await self.work.prime(sessions.missing_sources(self.work.source.file, primed))
        orders = [
            replace(
                self._orders(own_numbers),
                markers=[visit.marker for visit in own_visits],
                follows_sessions=schedule.rows is None,
                due_s=due_s[index::count].tolist(),
                lead_out_s=(schedule.ends_s + lead_out_s)[index::count].tolist(),
                gives_up_s=schedule.ends_s + patience_s,
            )
            for index, (own_numbers, own_visits) in enumerate(shares)
        ]
        origin, reports = await self._run(orders)
        every = [one for report in reports for one in report.requests]
        timeline = self._timeline(reports, origin, origin + schedule.ends_s)
        lag_ms = 1000 * float(np.quantile([one.reply.sent - one.due for one in every if one.counts], 0.99))
        served_rate = None
        if any(report.gave_up for report in reports):
            ends = [one.reply.ended for one in every if not one.reply.error]
            served_rate = len(ends) / (origin + schedule.ends_s + patience_s - min(ends) + latency_s)
        replayed = Replayed(schedule, timeline, lag_ms, served_rate)
        return self._with_facts(runs.of_replay(replayed, self.work.load, {}, {}), reports)

    def _orders(self, numbers: list[int]) -> Orders:
        silence_s = min(_SILENCE_S, self.work.trial.settings.perf_timeout_s / 2)
        return Orders(
            self.work.api,
            self.work.prompts,
            str(self.work.launcher.slot.inputs),
            self.work.trial.draw,
            numbers,
            silence_s,
        )

    def _openings(self, joined: int, count: int) -> list[int]:
        """Each run goes on where the last one ended."""
        return self.work.sessions.openings(self._next, joined, count)

    def _worker_count(self, streams: int, most_useful: int) -> int:
        return self._crew.size(math.ceil(streams / _STREAMS_PER_WORKER), most_useful)

    async def _run(self, orders: Sequence[Orders]) -> tuple[float, list[Report]]:
        async with workers.running(openai_worker.__name__, self.work.launcher.slot, orders) as running:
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
        errors = [self.work.launcher.error_of(self.work.api, one.reply).failure for one in requests if one.reply.error]
        is_common = is_broken or are_common(len(errors), len(requests))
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
        message = next((one.reply.error for one in requests if one.reply.error), "")
        self.work.errors.add(len(requests), len(errors), message)

    def _with_facts(self, run: Run, reports: Sequence[Report]) -> Run:
        """Adds what the workers know besides the times, and makes the next run go on where this one ended."""
        every = [one for report in reports for one in report.requests]
        counted = [one for one in every if one.counts]
        answered = set(run.timeline.answered.tolist() if run.timeline else ())  # A lead-in is not among them.
        worked = [one for one in counted if one.reply.ended in answered]
        rows = RowsSent(self.work.trial.draw, self._next, len(counted)) if self.work.file_rows else None
        self._next += len(every)
        is_pooling = self.work.api.endpoint in POOLING
        streams = Streams(
            asked_tokens=0.0 if is_pooling else float(np.mean([one.asked_tokens for one in worked])),
            prompt_words=float(np.mean([one.prompt_words for one in worked])),
            is_guessed=any(one.reply.generated.is_guessed for one in worked),
            client_s=sum(one.client_s + one.thinking_s for one in counted),
            counts=_counts(worked, is_pooling),
            delay_ms=1000 * float(np.mean([one.delay_s for one in worked])),
            first_token_delay_ms=1000 * float(np.mean([one.first_token_delay_s for one in worked])),
        )
        return dataclasses.replace(run, streams=streams, rows=rows, worker_busy=max(report.busy for report in reports))

    def _timeline(self, reports: Sequence[Report], began: float, ended: float) -> Timeline:
        """Returns the timeline of the requests that count and worked."""
        worked = [one for report in reports for one in report.requests if one.counts and not one.reply.error]
        due, answered = np.array([(one.due, one.reply.ended) for one in worked]).T
        if self.work.api.endpoint in POOLING:
            return Timeline(began, ended, due, answered)
        if not any(one.reply.generated.counts for one in worked):
            hint = "Give it prompts that it answers, in prompts_file."
            raise failed(outcome.BAD_OUTPUT, "Its answers held no text, so there are no tokens to time.", hint)
        return Timeline(began, ended, due, answered, _tokens(worked))


def _counts(requests: Sequence[Sent], is_pooling: bool) -> dict[str, tuple[float, float]]:
    """Returns the numerator and the denominator of each metric that is a ratio of counts."""
    answers = [one.reply.generated for one in requests]
    if is_pooling:
        read = [one.input_tokens for one in answers if one.input_tokens]
        return {TEXTS: (sum(one.texts for one in requests), len(requests)), INPUT_TOKENS: (sum(read), len(read))}
    return {
        IDEAL_CACHE_HITS: (sum(one.shared_tokens for one in requests), sum(one.tokens for one in requests)),
        DRAFTS_ACCEPTED: (sum(one.accepted_tokens for one in answers), sum(one.draft_tokens for one in answers)),
    }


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
