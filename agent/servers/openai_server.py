"""A server with OpenAI's API: which of its models to ask for, and in which words. Someone else may be running it."""

import dataclasses
import itertools
import os
import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed, failed
from tritune.agent.host.slot import Slot
from tritune.agent.servers import engine_failures, openai_client
from tritune.agent.servers.base import Launcher
from tritune.agent.servers.openai_client import NO_ANSWER, OpenAiClient, Reply
from tritune.agent.servers.openai_request import LENGTH_FIELDS, ONLY_USAGE, PLAIN, Api, Request
from tritune.common import engines, outcome
from tritune.common.engines import CHAT, COMPLETIONS, ENDPOINT_PATHS, POOLING, RERANK, endpoint_of
from tritune.common.errors import InputError
from tritune.common.hardware import Gpu, Hardware
from tritune.common.tree import sent_copy_of
from tritune.common.trial import ModelSetup, Server

_MOST_NAMED = 8
_GREETING = Request.of("Hello", 2)
# A model would end its answer to this at once, so a full answer shows that the server holds it to its length.
_SHORT_QUESTION = Request.of("Is water wet? Answer with one word.", 16)


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class OpenAiLauncher(Launcher):
    def __init__(self, server: Server, slot: Slot, gpus: tuple[Gpu, ...]) -> None:
        super().__init__(server, slot, () if server.is_remote else gpus)
        self.endpoint = server.endpoint
        self.models: dict[str, str | None] = {}  # Those that it lists, each with its owner.
        self._client: OpenAiClient | None = None
        key = openai_client.key_in(server.key_variable)
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{server.key_variable} holds a character that no API key has. Set it again.")

    @property
    def client(self) -> OpenAiClient:
        self._client = self._client or OpenAiClient(self.server.key_variable)
        return self._client

    @property
    def root(self) -> str:
        """Returns the server's address without the path of the API."""
        return self._base.removesuffix("/v1")

    @property
    def greeting(self) -> Request:
        """Returns the smallest request for the server's endpoint."""
        return dataclasses.replace(_GREETING, texts=("Hello",)) if self.server.api_endpoint == RERANK else _GREETING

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
        return (await self.client.fetch(f"{self._base}/models"))[0] == NO_ANSWER

    async def connect(self, name: str) -> Api:
        """Waits for the server, and finds a request that it takes."""
        self.models = await self._listed_models()
        api = Api(self._base, self.server.key_variable, self.server.api_endpoint, self._choose(name, list(self.models)))
        if api.endpoint in POOLING:
            return await self._pooling(api)
        first_error = None
        fields = itertools.product(LENGTH_FIELDS, range(PLAIN + 1))
        next(fields)  # Those of the first request.
        while (reply := await self.client.generate(api, _GREETING)).error:
            error = self.error_of(api, reply)
            # A base model has no template for chats.
            lacks_chat = reply.status in (404, 405) or re.search("chat.template", reply.error)
            if api.endpoint == CHAT and not endpoint_of(self.endpoint) and lacks_chat:
                first_error, api = error, replace(api, endpoint=COMPLETIONS)
            elif reply.status in (400, 422) and (others := next(fields, None)):
                api = replace(api, length_field=others[0], dialect=others[1])
            else:
                may_be_other = reply.status not in (NO_ANSWER, 401, 403, 429)
                raise (await self._other_endpoint(api) if may_be_other else None) or first_error or error
        if self.server.traits.ends_answers_freely:
            return replace(api, dialect=max(api.dialect, ONLY_USAGE))
        return await self._holding_lengths(api, sum(reply.generated.counts))

    async def _pooling(self, api: Api) -> Api:
        """Returns the request for embeddings or scores. Text Embeddings Inference reranks in words of its own."""
        if not (reply := await self.client.generate(api, self.greeting)).error:
            return api
        for field in ("documents", "texts") if api.endpoint == RERANK else ():
            other = replace(api, base=self.root, documents_field=field)
            if not (await self.client.generate(other, self.greeting)).error:
                return other
        raise self.error_of(api, reply)

    async def _other_endpoint(self, api: Api) -> TrialFailed | None:
        """Returns the failure of a server that takes no chat, if it takes another kind of request."""
        request = dataclasses.replace(_GREETING, texts=("Hello",))
        for endpoint in reversed(POOLING):  # A model that reranks often embeds too.
            if not (await self.client.generate(replace(api, endpoint=endpoint), request)).error:
                message = f"The server answers no chat, but it does answer at {ENDPOINT_PATHS[endpoint]}."
                return failed(outcome.NO_ACCESS, message, f"Add `endpoint: {endpoint}` to the model's section.")
        return None

    async def _holding_lengths(self, api: Api, greeted_tokens: int) -> Api:
        """Returns the request that holds answers to their length, if any does. Servers ignore fields in silence."""

        async def holds(one: Api, request: Request) -> bool:
            reply = await self.client.generate(one, request)
            return abs(sum(reply.generated.counts) - request.output_length) <= 1  # Engines count a token differently.

        renamed = replace(api, length_field=LENGTH_FIELDS[1])
        if greeted_tokens > _GREETING.output_length + 1 and await holds(renamed, _GREETING):
            api = renamed
        for one in (api, replace(api, needs_min_tokens=True)):
            if await holds(one, _SHORT_QUESTION):
                return one
        return api

    async def metrics_page(self) -> str:
        status, text = await self.client.fetch(f"{self.root}/metrics")
        return text if status == 200 else ""

    def sent_or_same(self, word: str) -> str:
        """Returns the path of our copy of what a word of a command names, if the coordinator has sent one."""
        copy = self.slot.repository / sent_copy_of(word)
        return str(copy) if os.path.exists(copy) else word

    async def check_prompts_were_whole(self) -> None:
        """Raises TrialFailed if the server has logged that it cut a prompt short. Only our own server's log is seen."""

    def error_of(self, api: Api, reply: Reply) -> TrialFailed:
        return TrialFailed(engine_failures.refusal(self.server, api.url(), reply.status, reply.error))

    @property
    def _base(self) -> str:
        base = self.endpoint.removesuffix(ENDPOINT_PATHS.get(endpoint_of(self.endpoint), ""))
        return base if base != self.endpoint or re.search(r"//.*/v\d", base) else f"{base}/v1"

    async def _listed_models(self) -> dict[str, str | None]:
        """Returns none where the server has no such list, which it need not."""
        url = f"{self._base}/models"
        status, text = await self.client.fetch(url)
        if status in (NO_ANSWER, 401, 403, 429):
            said = " ".join(openai_client.error_in(text).split())[:300]
            raise TrialFailed(engine_failures.refusal(self.server, url, status, said))
        try:
            return {model.id: model.owned_by for model in msgspec.json.decode(text, type=_Models).data}
        except (msgspec.DecodeError, RecursionError):
            return {}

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
