"""The pieces of a response keep their own times, however the server frames and ends it."""

import asyncio

import aiohttp
import pytest

from tritune.agent.servers.stamped_body import Receiver

CHUNKED = b"Transfer-Encoding: chunked\r\n"


def received(header, writes, closes):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n" + header + b"\r\n")
        for data in writes:
            await asyncio.sleep(0.02)
            writer.write(data)
        if not closes:
            await reader.read()
        writer.close()

    async def run():
        connector = aiohttp.TCPConnector(force_close=True)
        async with (
            await asyncio.start_server(respond, "127.0.0.1", 0) as server,
            aiohttp.ClientSession(connector=connector) as session,
            session.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as response,
        ):
            return await asyncio.wait_for(Receiver().receive(response, 100), 20)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("header", "writes", "closes"),
    [
        (b"", [b"a", b"b"], True),
        (b"Content-Length: 2\r\n", [b"a", b"b"], False),
        (CHUNKED, [b"1\r\na\r\n1\r", b"\nb\r\n", b"0\r\n\r\n"], False),
    ],
)
def test_each_piece_has_the_time_at_which_it_came(header, writes, closes):
    (first, a), (second, b) = received(header, writes, closes)
    assert (a, b) == (b"a", b"b") and second - first > 0.01


@pytest.mark.parametrize(("writes", "closes"), [([b"1\r\na\r\n"], True), ([b"1\r\na\r\n", b"oops\r\n"], False)])
def test_a_body_that_breaks_off_is_an_error(writes, closes):
    with pytest.raises((aiohttp.ClientError, ConnectionError)):
        received(CHUNKED, writes, closes)
