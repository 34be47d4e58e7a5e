"""Requests to a server with OpenAI's API. It imports little, as the load generator starts for every run."""

import os
import time
from types import SimpleNamespace, TracebackType
from typing import Any

import msgspec
from msgspec import Struct

from tritune.agent.servers import token_stream
from tritune.agent.servers.stamped_body import Receiver
from tritune.agent.servers.token_stream import Generated, Piece

CHAT, COMPLETIONS = "/chat/completions", "/completions"
NO_ANSWER = 0  # In place of an HTTP status.
# Requests hold as much as the server takes. Engines know all these fields, and stricter servers refuse the unknown.
EVERYTHING, IGNORE_EOS, ONLY_USAGE, PLAIN = range(4)
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")  # Servers know one of them, or both.
# A chunk has some 300 bytes. An answer that is far longer than its tokens explain is taken to have no end.
_MOST_BYTES, _MOST_BYTES_PER_TOKEN = 256 << 10, 2 << 10
_LONGEST_PAGE = 8 << 20
_CONNECTING_S = 10.0
_LONGEST_ERROR = 400


class Api(Struct, frozen=True):
    """Says how requests are made to one server."""

    base: str  # The URL up to and including /v1.
    key_variable: str
    path: str = CHAT
    model: str = ""
    dialect: int = EVERYTHING
    length_field: str = LENGTH_FIELDS[0]
    needs_min_tokens: bool = False  # It is sent only where `ignore_eos` is not enough, as it slows SGLang.

    def body(self, prompt: str, tokens: int, is_greedy: bool = False) -> bytes:
        """A greedy answer may end where it likes. Any other is held to its length."""
        body: dict[str, Any] = {"model": self.model, self.length_field: tokens, "stream": True}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.path == CHAT else {"prompt": prompt}
        if self.dialect <= ONLY_USAGE:
            body["stream_options"] = {"include_usage": True}
        if is_greedy:
            body["temperature"] = 0
        elif self.dialect <= IGNORE_EOS:
            body["ignore_eos"] = True
        if self.dialect == EVERYTHING and not is_greedy:
            body["stream_options"]["continuous_usage_stats"] = True
        if self.needs_min_tokens and not is_greedy:
            body["min_tokens"] = tokens
        return msgspec.json.encode(body)


class Reply(Struct, gc=False):
    status: int
    began: float
    sent: float  # Once it had a connection, which a real client would have kept open.
    ended: float
    generated: Generated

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

    async def get(self, url: str) -> tuple[int, str]:
        """Returns the status and the text, or NO_ANSWER and the reason."""
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                return response.status, self._clean(_text_of(await self.receiver.receive(response, _LONGEST_PAGE)))
        except self._errors as error:
            return NO_ANSWER, self._clean(str(error) or type(error).__name__)

    async def generate(self, api: Api, prompt: str, tokens: int, is_greedy: bool = False) -> Reply:
        """Sends one request. Its stream is only stamped as it comes, and read once it has ended."""
        url, body = api.base + api.path, api.body(prompt, tokens, is_greedy)
        moments, most_bytes = [time.monotonic()], _MOST_BYTES + _MOST_BYTES_PER_TOKEN * tokens + 2 * len(body)
        try:
            async with self._session.post(url, data=body, allow_redirects=False, trace_request_ctx=moments) as response:
                pieces = await self.receiver.receive(response, most_bytes)
        except self._errors as error:
            return self._failed(NO_ANSWER, moments, str(error) or type(error).__name__)
        if response.status != 200:
            return self._failed(response.status, moments, error_in(_text_of(pieces)) or response.reason or "no reason")
        if sum(len(data) for _, data in pieces) > most_bytes:
            reason = f"the stream does not end: {tokens:,} tokens were asked for, and over {most_bytes >> 10:,} kB came"
            return self._failed(200, moments, reason)
        ended, generated = time.monotonic(), token_stream.read(pieces, tokens)
        if generated.error:
            return self._failed(200, moments, generated.error)
        return Reply(200, moments[0], moments[-1], ended, generated)

    def _failed(self, status: int, moments: list[float], text: str) -> Reply:
        generated = Generated(error=self._clean(text)[:_LONGEST_ERROR])
        return Reply(status, moments[0], moments[-1], time.monotonic(), generated)

    def _clean(self, text: str) -> str:
        return " ".join(text.split())


def _text_of(pieces: list[Piece]) -> str:
    return b"".join(data for _, data in pieces).decode(errors="replace")


async def _note_connection(_session: object, context: SimpleNamespace, _event: object) -> None:
    if context.trace_request_ctx:
        context.trace_request_ctx.append(time.monotonic())


def error_in(text: str) -> str:
    try:
        return token_stream.message_of(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return text.strip()
