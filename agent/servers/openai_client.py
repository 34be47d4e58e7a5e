"""Requests to a server with OpenAI's API. It imports little, as the load generator starts for every run."""

import os
import time
from types import SimpleNamespace, TracebackType
from typing import Any

import msgspec
from msgspec import Struct

from tritune.agent.servers import pooled_answer, token_stream
from tritune.agent.servers.openai_request import Api, Request
from tritune.agent.servers.stamped_body import Receiver
from tritune.agent.servers.token_stream import Generated, Piece
from tritune.common.engines import POOLING

NO_ANSWER = 0  # In place of an HTTP status.
# A chunk has some 300 bytes. An answer that is far longer than its tokens explain is taken to have no end.
_MOST_BYTES, _MOST_BYTES_PER_TOKEN = 256 << 10, 2 << 10
_MOST_BYTES_PER_TEXT = 512 << 10  # An embedding has some thousand numbers.
_LONGEST_PAGE = 8 << 20
_CONNECTING_S = 10.0
_LONGEST_ERROR = 400


class Reply(Struct, gc=False):
    status: int
    began: float
    sent: float  # Once it had a connection, which a real client would have kept open.
    ended: float
    generated: Generated
    body: bytes = b""  # Only where it was asked for.

    @property
    def error(self) -> str:
        return self.generated.error


def key_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


class OpenAiClient:
    def __init__(self, key_variable: str) -> None:
        import aiohttp  # It takes a quarter of a second, which a sweep on Triton should not pay.

        self._errors = (aiohttp.ClientError, OSError, ValueError)
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # Compression holds chunks back.
        headers |= {"Authorization": f"Bearer {key}"} if (key := key_in(key_variable)) else {}
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_create_end.append(_note_connection)
        self._session = aiohttp.ClientSession(
            # llama.cpp gives each open connection a thread, and fails requests on one that was kept open.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=headers,
            trace_configs=[tracing],
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECTING_S),
        )
        self.receiver = Receiver()

    async def __aenter__(self) -> "OpenAiClient":
        return self

    async def __aexit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, url: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
        """Gets a page, or posts a body. Returns the status and the text, or NO_ANSWER and the reason."""
        method, data = ("POST", msgspec.json.encode(body)) if body else ("GET", None)
        try:
            async with self._session.request(method, url, data=data, allow_redirects=False) as response:
                return response.status, _text_of(await self.receiver.receive(response, _LONGEST_PAGE))
        except self._errors as error:
            return NO_ANSWER, self._clean(str(error) or type(error).__name__)

    async def generate(self, api: Api, request: Request, body: dict[str, Any] | None = None) -> Reply:
        """Sends one request. Its answer is only stamped as it comes, and read once it has ended.

        With a `body` of the caller's own, the reply keeps the answer's body.
        """
        sent, tokens = body or api.body(request), request.output_length
        data, url = msgspec.json.encode(sent), api.url(request)
        most_bytes = _MOST_BYTES + _MOST_BYTES_PER_TOKEN * tokens + 2 * len(data)
        if api.endpoint in POOLING:
            most_bytes += _MOST_BYTES_PER_TEXT * (1 + len(request.texts))
        moments = [time.monotonic()]
        try:
            async with self._session.post(url, data=data, allow_redirects=False, trace_request_ctx=moments) as response:
                pieces = await self.receiver.receive(response, most_bytes)
        except self._errors as error:
            return self._failed(NO_ANSWER, moments, str(error) or type(error).__name__)
        if response.status != 200:
            return self._failed(response.status, moments, error_in(_text_of(pieces)) or response.reason or "no reason")
        if sum(len(data) for _, data in pieces) > most_bytes:
            reason = f"the stream does not end: {tokens:,} tokens were asked for, and over {most_bytes >> 10:,} kB came"
            return self._failed(200, moments, reason)
        ended = time.monotonic()
        if api.endpoint in POOLING:
            generated = pooled_answer.read(_joined(pieces), api.endpoint, request)
        else:
            generated = token_stream.read(pieces, tokens) if sent.get("stream") else Generated()
        if generated.error:
            return self._failed(200, moments, generated.error)
        return Reply(200, moments[0], moments[-1], ended, generated, _joined(pieces) if body else b"")

    def _failed(self, status: int, moments: list[float], text: str) -> Reply:
        generated = Generated(error=self._clean(text)[:_LONGEST_ERROR])
        return Reply(status, moments[0], moments[-1], time.monotonic(), generated)

    def _clean(self, text: str) -> str:
        return " ".join(text.split())


def _joined(pieces: list[Piece]) -> bytes:
    return b"".join(data for _, data in pieces)


def _text_of(pieces: list[Piece]) -> str:
    return _joined(pieces).decode(errors="replace")


async def _note_connection(_session: object, context: SimpleNamespace, _event: object) -> None:
    if context.trace_request_ctx:
        context.trace_request_ctx.append(time.monotonic())


def error_in(text: str) -> str:
    try:
        return token_stream.message_of(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return text.strip()
