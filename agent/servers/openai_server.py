"""A server with OpenAI's API: which of its models to ask for, and in which words. Someone else may be running it."""

import itertools
import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, failed
from tritune.agent.host.slot import Slot
from tritune.agent.servers import engine_failures, openai_client
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.openai_client import (
    CHAT,
    COMPLETIONS,
    LENGTH_FIELDS,
    NO_ANSWER,
    ONLY_USAGE,
    PLAIN,
    Api,
    OpenAiClient,
    Reply,
)
from tritune.common import engines, outcome
from tritune.common.errors import InputError
from tritune.common.hardware import Gpu, Hardware
from tritune.common.trial import ModelSetup, Server

_MOST_NAMED = 8
_GREETING, _GREETED_TOKENS = "Hello", 2
# A model would end its answer to this at once, so a full answer shows that the server holds it to its length.
_SHORT_QUESTION, _PROBED_TOKENS = "Is water wet? Answer with one word.", 16


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class OpenAiLauncher(Launcher):
    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        super().__init__(server, slot, () if server.is_remote else gpus)
        self.endpoint = server.endpoint
        self._client: OpenAiClient | None = None
        key = openai_client.key_in(server.key_variable)
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{server.key_variable} holds a character that no API key has. Set it again.")

    @property
    def client(self) -> OpenAiClient:
        self._client = self._client or OpenAiClient(self.server.key_variable)
        return self._client

    async def start(self, models: Sequence[ModelSetup]) -> None:
        """There is nothing to start."""

    async def stop(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def identify(self, host: Hardware) -> Hardware:
        """Nothing is known of someone else's hardware, but a wrong address should show before anything else."""
        try:
            await self._listed_models()
        except TrialFailed as error:
            raise InputError(str(error).replace("\n", " ")) from None
        finally:
            await self.stop()
        return Hardware()

    async def has_died(self) -> bool:
        return (await self.client.get(f"{self._base}/models"))[0] == NO_ANSWER

    async def connect(self, name: str) -> Api:
        """Waits for the server, and finds a request that it takes."""
        asked = next((path for path in (CHAT, COMPLETIONS) if self.endpoint.endswith(path)), "")
        api = Api(self._base, self.server.key_variable, asked or CHAT, self._choose(name, await self._listed_models()))
        first_error = None
        fields = itertools.product(LENGTH_FIELDS, range(PLAIN + 1))
        next(fields)  # Those of the first request.
        while (reply := await self.client.generate(api, _GREETING, _GREETED_TOKENS)).error:
            error = self.error_of(api, reply)
            # A base model has no template for chats.
            lacks_chat = reply.status in (404, 405) or re.search("chat.template", reply.error)
            if api.path == CHAT and not asked and lacks_chat:
                first_error, api = error, replace(api, path=COMPLETIONS)
            elif reply.status in (400, 422) and (others := next(fields, None)):
                api = replace(api, length_field=others[0], dialect=others[1])
            else:
                raise first_error or error
        if self.server.traits.ends_answers_freely:
            return replace(api, dialect=max(api.dialect, ONLY_USAGE))
        return await self._holding_lengths(api, sum(reply.generated.counts))

    async def _holding_lengths(self, api: Api, greeted_tokens: int) -> Api:
        """Returns the request that holds answers to their length, if any does. Servers ignore fields in silence."""

        async def holds(one: Api, prompt: str, tokens: int) -> bool:
            reply = await self.client.generate(one, prompt, tokens)
            return abs(sum(reply.generated.counts) - tokens) <= 1  # Engines differ by a token in what they count.

        renamed = replace(api, length_field=LENGTH_FIELDS[1])
        if greeted_tokens > _GREETED_TOKENS + 1 and await holds(renamed, _GREETING, _GREETED_TOKENS):
            api = renamed
        for one in (api, replace(api, needs_min_tokens=True)):
            if await holds(one, _SHORT_QUESTION, _PROBED_TOKENS):
                return one
        return api

    async def check_prompts_were_whole(self) -> None:
        """Raises TrialFailed if the server has logged that it cut a prompt short. Only our own server's log is seen."""

    def error_of(self, api: Api, reply: Reply) -> TrialFailed:
        return TrialFailed(engine_failures.refusal(self.server, api.base + api.path, reply.status, reply.error))

    @property
    def _base(self) -> str:
        base = self.endpoint.removesuffix(CHAT).removesuffix(COMPLETIONS)
        return base if base != self.endpoint or re.search(r"//.*/v\d", base) else f"{base}/v1"

    async def _listed_models(self) -> list[str]:
        """Returns none where the server has no such list, which it need not."""
        url = f"{self._base}/models"
        status, text = await self.client.get(url)
        if status in (NO_ANSWER, 401, 403, 429):
            raise TrialFailed(engine_failures.refusal(self.server, url, status, openai_client.error_in(text)[:300]))
        try:
            return [model.id for model in msgspec.json.decode(text, type=_Models).data]
        except (msgspec.DecodeError, RecursionError):
            return []

    def _choose(self, name: str, listed: list[str]) -> str:
        if required := self.server.traits.model_name:
            if required.lower() in map(str.lower, listed):
                return required
            has = ", ".join(listed[:_MOST_NAMED]) or "none"
            hint = self.server.traits.hints.get(engines.MISSING_MODEL, "")
            raise failed(
                outcome.UNKNOWN_MODEL, f"{self.server.traits.title} has no model '{required}'. It has {has}.", hint
            )
        path, is_ours = self.server.model_path, not self.server.is_remote
        if (wanted := path or name) in listed or not listed:
            return wanted
        if is_ours or (len(listed) == 1 and not path):
            return listed[0]
        raise failed(
            outcome.UNKNOWN_MODEL,
            f"{self._base} has no model '{wanted}'. It has {', '.join(listed[:_MOST_NAMED])}.",
            "Give one of those as model_path.",
        )
