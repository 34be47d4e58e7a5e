"""Our client against servers that speak another dialect, or that misbehave."""

import asyncio
import contextlib
import json
import time

import pytest
from aiohttp import web

from tritune.agent.host.slot import Slot
from tritune.agent.load.client.loop_lag import LoopLag
from tritune.agent.load.client.workers import Crew
from tritune.agent.servers.openai_request import Request
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.common.client_limit import sign_of_limit
from tritune.common.outcome import LoadResult
from tritune.common.trial import Server


def event(content=None, finish=None, **fields):
    return f"data: {json.dumps({'choices': [{'delta': {'content': content}, 'finish_reason': finish}]} | fields)}\n\n"


def answer(count, finish="length", piece=" word", counted=None):
    return [*[event(piece)] * count, event(finish=finish, usage={"completion_tokens": counted or count})]


def ask(tmp_path, respond, tokens=20, connects=True):
    """Returns the body of a request that the client settles on, and what came of it."""
    bodies = []

    async def chat(request):
        bodies.append(await request.json())
        chunks = respond(bodies[-1]) if connects or bodies[2:] else answer(bodies[-1]["max_tokens"])
        if isinstance(chunks, str):
            return web.json_response({"error": {"message": chunks}}, status=400)
        await (response := web.StreamResponse()).prepare(request)
        with contextlib.suppress(ConnectionError):
            for chunk in chunks:
                await response.write(chunk.encode())
                await asyncio.sleep(0)
        return response

    async def run():
        app = web.Application()
        app.add_routes([web.post("/v1/chat/completions", chat)])
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server = Server("openai", endpoint=f"http://127.0.0.1:{runner.addresses[0][1]}")
        launcher = OpenAiLauncher(server, Slot(tmp_path), ())
        try:
            return await launcher.client.generate(await launcher.connect("m"), Request.of("Go on.", tokens))
        finally:
            await launcher.stop()
            await runner.cleanup()

    reply = asyncio.run(run())
    return bodies[-1], reply.generated


def endless(_):
    while True:
        yield event("word " * 100)


SERVERS = {
    "the usual": (lambda body: answer(body["max_tokens"]), set()),
    "refuses max_tokens": (
        lambda body: "Use max_completion_tokens." if "max_tokens" in body else answer(body["max_completion_tokens"]),
        {"max_completion_tokens"},
    ),
    "ignores max_tokens": (lambda body: answer(body.get("max_completion_tokens", 50)), {"max_completion_tokens"}),
    "ignores ignore_eos": (lambda body: answer(body.get("min_tokens", 2)), {"min_tokens"}),
    "content in parts": (
        lambda body: answer(body["max_tokens"], piece=[{"type": "thinking", "thinking": [{"text": " hm"}]}]),
        set(),
    ),
}


@pytest.mark.parametrize("name", SERVERS)
def test_each_dialect_gives_the_length_that_was_asked_for(tmp_path, name):
    respond, needed = SERVERS[name]
    body, generated = ask(tmp_path, respond)
    assert sum(generated.counts) == len(generated.moments) == 20
    assert body.keys() & {"min_tokens", "max_completion_tokens"} == needed


@pytest.mark.parametrize(
    ("respond", "words"),
    [
        (lambda _: answer(3, "abort"), "gave the answer up"),
        (lambda _: answer(20, "error"), "gave the answer up"),
        (lambda _: answer(3, "insufficient_system_resource"), "gave the answer up"),
        (endless, "does not end"),
        (lambda _: answer(20, counted=10**11), "cannot be read"),
        (lambda _: answer(20, counted=1e11), "cannot be read"),
        (lambda _: answer(20, counted=5000), "counts 5,000 tokens"),
        (lambda _: ['data: {"choices": ' + "[" * 600 + "]" * 600 + "}\n\n"], "cannot be read"),
        (lambda _: ['data: {"x": ' + "[" * 50_000 + "]" * 50_000 + "}\n\n"], "nests too deeply"),
    ],
)
def test_a_stream_that_is_no_whole_answer_is_an_error(tmp_path, respond, words):
    assert words in ask(tmp_path, respond, connects=False)[1].error


def test_a_blocked_loop_shows_in_its_lag():
    async def run():
        watching = asyncio.create_task((lag := LoopLag()).watch())
        await asyncio.sleep(0.01)
        time.sleep(0.2)
        moment = time.monotonic()
        await asyncio.sleep(0.01)
        watching.cancel()
        return lag.at(moment)

    assert asyncio.run(run()) > 0.19


@pytest.mark.parametrize(
    ("facts", "is_limit"),
    [
        ({"first_token_delay_ms": 4, "request_delay_ms": 8}, False),
        ({"first_token_delay_ms": 25}, True),
        ({"request_delay_ms": 80}, True),
        ({"first_token_delay_ms": 6, "worker_busy": 0.95}, True),
        ({"worker_busy": 0.95}, False),
        ({"lag_ms": 400}, True),
    ],
)
def test_the_client_is_the_limit_once_its_delay_is_a_real_part_of_a_figure(facts, is_limit):
    figures = {"time_to_first_token_avg": 45, "perf_latency_avg": 1000, "perf_latency_p99": 1200}
    assert bool(sign_of_limit(LoadResult("m", figures, **facts))) == is_limit


def test_workers_double_until_each_core_has_one(tmp_path):
    crew, sizes = Crew(Slot(tmp_path, cores=tuple(range(12)))), []
    while not sizes or crew.grow():
        sizes.append(crew.size(likely_need=2, most_useful=100))
    assert sizes == [2, 4, 8, 12] and crew.size(2, most_useful=3) == 3
