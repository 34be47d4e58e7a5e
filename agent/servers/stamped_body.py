"""Receives the body of an HTTP response in the pieces in which it comes, and notes when each came.

Waking a task for each piece is a large part of the cost of a token. So the pieces are taken in the event loop's own
callback, and the task wakes only at the end.
"""

import asyncio
import time
from typing import TYPE_CHECKING

from tritune.agent.servers.token_stream import Piece

if TYPE_CHECKING:
    from aiohttp import ClientResponse


class Receiver:
    """Receives the responses of one client."""

    def __init__(self) -> None:
        self.heard_at = time.monotonic()  # When any response last got anything.
        self._buffer = memoryview(bytearray(16 << 10))  # One serves all, as each read is copied out at once.

    async def receive(self, response: "ClientResponse", most_bytes: int) -> list[Piece]:
        """Returns a response's pieces. It stops once it has more than `most_bytes`."""
        body = _Body(self, response, most_bytes)
        body.add(body.content.read_nowait())
        transport = response.connection.transport if response.connection else None
        if transport and not transport.is_closing() and not body.is_over:
            transport.set_protocol(tap := _Tap(body, transport.get_protocol(), self._buffer))
            await tap.is_done.wait()
        try:
            while not body.is_over:  # This also raises the error of a body that broke off.
                body.add(await body.content.readany())
        except RuntimeError:  # aiohttp closes a connection whose framing is broken, and leaves no error of its own.
            raise ConnectionError("the response is not valid HTTP") from None
        return body.pieces


class _Body:
    def __init__(self, receiver: Receiver, response: "ClientResponse", most_bytes: int) -> None:
        self._receiver, self.content, self._room = receiver, response.content, most_bytes
        self.pieces: list[Piece] = []
        self.is_over = False

    def add(self, data: bytes) -> None:
        if data:
            now = self._receiver.heard_at = time.monotonic()
            self.pieces.append((now, data))
            self._room -= len(data)
        self.is_over = self._room < 0 or self.content.at_eof()


class _Tap(asyncio.BufferedProtocol):
    """Stands between a connection and aiohttp, which still does all the parsing."""

    def __init__(self, body: _Body, parser: asyncio.BaseProtocol, buffer: memoryview) -> None:
        assert isinstance(parser, asyncio.Protocol)
        self._body, self._parser, self._buffer = body, parser, buffer
        self.is_done = asyncio.Event()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        body = self._body
        self._parser.data_received(self._buffer[:nbytes].tobytes())
        if body.content.exception():
            self.is_done.set()
            return
        body.add(body.content.read_nowait())
        if body.is_over:
            self.is_done.set()

    def eof_received(self) -> bool | None:
        return self._parser.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_done.set()
        self._parser.connection_lost(exc)

    def pause_writing(self) -> None:
        self._parser.pause_writing()

    def resume_writing(self) -> None:
        self._parser.resume_writing()
