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
from pathlib import Path

import msgspec

from tritune.agent.load.client.loop_lag import LoopLag
from tritune.agent.load.client.worker_files import DONE, ORDERS, POLL_S, REPORT, STOP, until_there, wait_for_start
from tritune.agent.load.prompt_source import PromptSource, read_rows
from tritune.agent.servers.openai_client import Api, OpenAiClient, Reply
from tritune.common import tasks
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
    numbers: list[int]  # Of the requests, in their order. They are taken again when they run out.
    silence_s: float  # The run ends if the server sends nothing for this long.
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
    counts: bool
    client_s: float  # From its start until its client was ready for the next.
    # The time that it spent waiting for this worker: in all, and up to its first token.
    delay_s: float = 0.0
    first_token_delay_s: float = 0.0


class Report(msgspec.Struct):
    requests: list[Sent] = []  # Those that ended.
    gave_up: bool = False
    is_silent: bool = False
    is_broken: bool = False  # Errors ended the run.
    busy: float = 0.0  # The share of a core that this process used.


class _Generator:
    def __init__(self, orders: Orders, source: PromptSource, client: OpenAiClient, origin: float) -> None:
        self._orders, self._source, self._client, self._origin = orders, source, client, origin
        self._numbers = itertools.cycle(orders.numbers)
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
            self.running.add(task := asyncio.create_task(self._send(place < len(orders.due_s), self._origin + due_s)))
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
        await asyncio.sleep(number * _STAGGER_S)
        await self._send(False, 0.0)  # All clients start nearly at once, which no real traffic does.
        self._opened_at = self._opened_at or time.monotonic()
        self._newcomers -= 1
        counts = True
        while not self.report.is_broken:
            await self._send(counts, 0.0)
            counts = self._is_open(time.monotonic())

    async def _send(self, counts: bool, due: float) -> None:
        began, request = time.monotonic(), self._source.request(next(self._numbers))
        self._counted, self._unanswered = self._counted + counts, self._unanswered + counts
        self._in_flight += 1
        reply = await self._client.generate(self._orders.api, *request)
        self._in_flight, self._unanswered = self._in_flight - 1, self._unanswered - counts
        reply.generated.text = ""  # It may be a user's data, and nothing here needs it.
        due = (due or reply.began) + reply.sent - reply.began
        lengths = (request.output_length, len(request.text.split()))
        self.report.requests.append(Sent(reply, due, *lengths, counts, time.monotonic() - began))
        self._errors_in_a_row = self._errors_in_a_row + 1 if reply.error else 0
        self.report.is_broken |= reply.status in _ENDING_STATUSES or self._errors_in_a_row >= _MOST_ERRORS_IN_A_ROW


def _note_delays(request: Sent, lag: LoopLag) -> None:
    """Adds up a request's waits for the worker: to leave when it was due, to be written, and to be read."""
    reply = request.reply
    leaving_s = reply.sent - request.due + lag.at(reply.sent)
    request.first_token_delay_s = leaving_s + lag.at(next(iter(reply.generated.moments), reply.ended))
    own_work_s = request.client_s - (reply.ended - reply.began)
    request.delay_s = leaving_s + lag.at(reply.began) + lag.at(reply.ended) + own_work_s


async def _run(orders: Orders, folder: Path) -> Report:
    # A large file of prompts takes long to read, and after the start that would make the first requests late.
    source = PromptSource(orders.prompts, read_rows(orders.prompts, Path(orders.inputs)), orders.draw)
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
