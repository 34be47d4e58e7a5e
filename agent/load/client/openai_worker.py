"""One process of the load generator for servers with OpenAI's API: openai_worker.py FOLDER.

A request's tokens come more slowly the more others are running. So the load is on before the first request that
counts, and stays on until the last has ended. It imports little, as it starts for every run.
"""

import asyncio
import gc
import itertools
import resource
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tritune.agent.load.client.loop_lag import LoopLag
from tritune.agent.load.client.worker_files import DONE, ORDERS, POLL_S, REPORT, STOP, until_there, wait_for_start
from tritune.agent.load.prompt_source import PromptSource, new_marker, read_file
from tritune.agent.servers import pooled_answer
from tritune.agent.servers.openai_client import OpenAiClient, Reply
from tritune.agent.servers.openai_request import Api
from tritune.common import tasks
from tritune.common.prompts import NO_ROW
from tritune.common.trial import Prompts

_MOST_ERRORS_IN_A_ROW = 8
# Between one client's start and the next's. Clients that start together stay in step, and wait for each other here.
_STAGGER_S = 0.002
_ENDING_STATUSES = (401, 403, 404, 429)  # Someone's server is not asked again after one of these.


class Orders(msgspec.Struct):
    api: Api
    prompts: Prompts
    inputs: str  # The folder of the trial's input files.
    draw: int
    numbers: list[int]  # Of the requests that begin its visits, in their order. They are taken again when they run out.
    silence_s: float  # The run ends if the server sends nothing for this long.
    markers: list[int] = []  # Of the first visits. The others get new ones.
    follows_sessions: bool = True  # Or else a visit is one request, as in a log, whose times say when each is sent.
    # Clients that wait for each answer count requests for this long, and at least this many.
    clients: int = 0
    seconds: float = 0.0
    fewest: int = 0
    # In an open loop: when each request leaves. Those of the lead-out only keep the load on.
    due_s: list[float] = []
    lead_out_s: list[float] = []
    gives_up_s: float = 0.0


class Sent(msgspec.Struct, gc=False):
    reply: Reply
    due: float  # Its times count from here. Making its connection is left out.
    asked_tokens: int
    prompt_words: int
    texts: int  # That it had embedded or scored.
    tokens: float  # This and the next are as in Request.
    shared_tokens: float
    counts: bool
    client_s: float  # From its start until its client was ready for the next.
    thinking_s: float  # Before its start.
    # The time that it spent waiting for this worker: in all, and up to its first token.
    delay_s: float = 0.0
    first_token_delay_s: float = 0.0


class Report(msgspec.Struct):
    requests: list[Sent] = []  # Those that ended.
    gave_up: bool = False
    is_silent: bool = False
    is_broken: bool = False  # Errors ended the run.
    busy: float = 0.0  # The share of a core that this process used.


@dataclass
class _Visit:
    """One sending of a session, with the request that is next."""

    number: int
    marker: int
    answers: dict[int, str] = field(default_factory=dict)
    ready_at: float = 0.0  # When its user has done thinking.


class _Generator:
    def __init__(self, orders: Orders, source: PromptSource, client: OpenAiClient, origin: float) -> None:
        self._orders, self._source, self._client, self._origin = orders, source, client, origin
        markers = itertools.chain(orders.markers, itertools.count(new_marker()))
        self._new_visits = map(_Visit, itertools.cycle(orders.numbers), markers)
        self._paused: deque[_Visit] = deque()  # In an open loop: those that wait for their next request to be due.
        self.report = Report()
        self.running: set[asyncio.Task[None]] = set()
        self._counted = self._unanswered = self._errors_in_a_row = self._in_flight = 0
        self._opened_at = 0.0
        self._newcomers = orders.clients  # Those that have yet to send a request that counts.

    async def keep_load_on(self) -> None:
        orders = self._orders
        if orders.clients:
            await asyncio.sleep(self._origin - time.monotonic())
            await asyncio.gather(*(self._client_loop(number) for number in range(orders.clients)))
        for place, due_s in enumerate([*orders.due_s, *orders.lead_out_s]):
            await asyncio.sleep(max(0.0, self._origin + due_s - time.monotonic()))
            if self.report.is_broken:
                break
            self.running.add(task := asyncio.create_task(self._arrive(place < len(orders.due_s), self._origin + due_s)))
            task.add_done_callback(self.running.discard)

    async def until_done(self) -> None:
        orders, report = self._orders, self.report
        while not (report.is_broken or report.is_silent or report.gave_up):
            await asyncio.sleep(POLL_S)
            now = time.monotonic()
            is_sending = self._is_open(now) if orders.clients else self._counted < len(orders.due_s)
            if not is_sending and not self._unanswered:
                return
            if not self._in_flight:
                self._client.receiver.heard_at = now
            report.is_silent = now - self._client.receiver.heard_at > orders.silence_s
            report.gave_up = not orders.clients and now > self._origin + orders.gives_up_s

    def _is_open(self, now: float) -> bool:
        orders = self._orders
        return self._newcomers > 0 or self._counted < orders.fewest or now < self._opened_at + orders.seconds

    async def _client_loop(self, number: int) -> None:
        visit: _Visit | None = next(self._new_visits)
        # Clients that think would come in waves, if they began together.
        await asyncio.sleep(number * max(_STAGGER_S, self._orders.prompts.think_s / self._orders.clients))
        # All clients start nearly at once, which no real traffic does, and with nothing of their sessions in the cache.
        counts, is_first = False, True
        while not self.report.is_broken:
            visit = visit or next(self._new_visits)
            thinking_s = max(0.0, visit.ready_at - time.monotonic())
            self._count(counts)
            if thinking_s:
                await asyncio.sleep(thinking_s)
            visit = await self._send(visit, counts, 0.0, thinking_s)
            if is_first:
                self._opened_at = self._opened_at or time.monotonic()
                self._newcomers -= 1
            counts, is_first = is_first or self._is_open(time.monotonic()), False

    async def _arrive(self, counts: bool, due: float) -> None:
        """Sends the next turn of the session that has waited longest, or else begins another."""
        is_ready = self._paused and self._paused[0].ready_at <= due
        self._count(counts)
        if visit := await self._send(self._paused.popleft() if is_ready else next(self._new_visits), counts, due):
            self._paused.append(visit)

    def _count(self, counts: bool) -> None:
        self._counted, self._unanswered = self._counted + counts, self._unanswered + counts

    async def _send(self, visit: _Visit, counts: bool, due: float, thinking_s: float = 0.0) -> _Visit | None:
        """Sends a visit's next request. Returns the visit if it has more."""
        orders, source = self._orders, self._source
        began, request = time.monotonic(), source.request(visit.number, visit.marker, visit.answers)
        self._in_flight += 1
        reply = await self._client.generate(orders.api, request)
        self._in_flight, self._unanswered = self._in_flight - 1, self._unanswered - counts
        answer, reply.generated.text = reply.generated.text, ""  # It may be a user's data, so it is not reported.
        due = (due or reply.began) + reply.sent - reply.began
        sizes = (
            request.words,
            pooled_answer.count_of(orders.api.endpoint, request),
            request.tokens,
            request.shared_tokens,
        )
        own_s = time.monotonic() - began
        self.report.requests.append(Sent(reply, due, request.output_length, *sizes, counts, own_s, thinking_s))
        self._errors_in_a_row = self._errors_in_a_row + 1 if reply.error else 0
        self.report.is_broken |= reply.status in _ENDING_STATUSES or self._errors_in_a_row >= _MOST_ERRORS_IN_A_ROW
        if not orders.follows_sessions or (following := source.row(visit.number).next_row) == NO_ROW:
            return None
        row = source.row(following)
        answers = visit.answers | {visit.number: answer} if row.follows_answer else {}
        return _Visit(
            following, visit.marker, answers, reply.ended + (orders.prompts.think_s if row.is_later_turn else 0)
        )


def _note_delays(request: Sent, lag: LoopLag) -> None:
    """Adds up a request's waits for the worker: to leave when it was due, to be written, and to be read."""
    reply = request.reply
    leaving_s = reply.sent - request.due + lag.at(reply.sent)
    request.first_token_delay_s = leaving_s + lag.at(next(iter(reply.generated.moments), reply.ended))
    own_work_s = request.client_s - (reply.ended - reply.began)
    request.delay_s = leaving_s + lag.at(reply.began) + lag.at(reply.ended) + own_work_s


async def _run(orders: Orders, folder: Path) -> Report:
    # A large file of prompts takes long to read, and after the start that would make the first requests late.
    file = read_file(orders.prompts, Path(orders.inputs))
    source = PromptSource(orders.prompts, file, orders.draw, orders.api.endpoint, orders.api.answer_scale)
    async with OpenAiClient(orders.api.key_variable) as client:
        gc.freeze()  # Or a collection would hold up the streams while it looks through the imported modules.
        origin = await wait_for_start(folder)
        generator, used_before = _Generator(orders, source, client, origin), time.process_time()
        lag = LoopLag()
        watching, sending = asyncio.create_task(lag.watch()), asyncio.create_task(generator.keep_load_on())
        await generator.until_done()
        generator.report.busy = (time.process_time() - used_before) / max(POLL_S, time.monotonic() - origin)
        print(DONE, flush=True)
        await until_there(folder / STOP)  # Other workers may still have requests that count.
        if sending.done():
            sending.result()
        await tasks.cancel(watching, sending, *generator.running)
    for request in generator.report.requests:
        _note_delays(request, lag)
    return generator.report


if __name__ == "__main__":
    own = Path(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # One for each.
    given = msgspec.msgpack.decode((own / ORDERS).read_bytes(), type=Orders)
    (own / REPORT).write_bytes(msgspec.msgpack.encode(asyncio.run(_run(given, own))))
