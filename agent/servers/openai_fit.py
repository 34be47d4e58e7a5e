"""Finds out what a server makes of the user's requests: their token ids, their models' names, and their answers."""

import dataclasses

import msgspec
from msgspec.structs import replace

from tritune.agent.failures import TrialFailed
from tritune.agent.servers.openai_request import Api, Request
from tritune.agent.servers.openai_server import OpenAiLauncher
from tritune.common import outcome
from tritune.common.prompts import PromptFile, count_tokens

_PROBED_IDS, _MOST_NAMED = 4, 8
_HAVE_A_TOKENIZER = ("vllm", "llamacpp", "sglang")  # As the owner of the models that they list.


class _Tokens(msgspec.Struct):
    tokens: list[int]


async def fitted(launcher: OpenAiLauncher, api: Api, file: PromptFile) -> tuple[Api, tuple[str, ...]]:
    """Returns how to send the file's requests, and in which ways that is not as they were written."""
    changes = []
    if ids := next((row.token_ids for row in file.rows if row.token_ids), None):
        request = dataclasses.replace(launcher.greeting, token_ids=ids[:_PROBED_IDS])
        api = replace(api, takes_ids=await _takes(launcher, replace(api, takes_ids=True), request))
        changes += [] if api.takes_ids else [outcome.WORDS_FOR_IDS]
    names = sorted({row.fields["model"] for row in file.rows if "model" in row.fields})
    unlisted = [name for name in names if name not in launcher.models]
    refused = [
        name
        for name in unlisted[:_MOST_NAMED]
        if not await _takes(launcher, api, dataclasses.replace(launcher.greeting, fields={"model": name}))
    ]
    # A batch file or a log may be from another provider. Several names in a file are adapters, which must be there.
    if refused and refused == names[:_MOST_NAMED] and (file.is_log or not names[1:]):
        api, changes = replace(api, renames_models=True), [*changes, outcome.OTHER_MODEL]
    elif refused:
        has = ", ".join(list(launcher.models)[:_MOST_NAMED]) or api.model
        message = f"The requests name {' and '.join(map(repr, refused))}, which the server does not have. It has {has}."
        hint = "Have it serve those names, as with --lora-modules, or take `model` out of the requests."
        raise TrialFailed(outcome.Failure(outcome.UNKNOWN_MODEL, message, hint=hint, whole_variant=True))
    elif unlisted and names[1:]:
        changes.append(outcome.UNLISTED_MODELS)
    return replace(api, answer_scale=await _answer_scale(launcher, api, file.answer_sample)), tuple(changes)


async def _takes(launcher: OpenAiLauncher, api: Api, request: Request) -> bool:
    return not (await launcher.client.generate(api, request)).error


async def _answer_scale(launcher: OpenAiLauncher, api: Api, sample: str) -> float:
    """Returns the server's tokens for each that we count, if it has a tokenizer to ask."""
    if not sample.strip() or launcher.models.get(api.model) not in _HAVE_A_TOKENIZER:
        return 1.0
    body = {"model": api.model, "prompt": sample, "content": sample}
    _, text = await launcher.client.fetch(f"{launcher.root}/tokenize", body)
    try:
        return len(msgspec.json.decode(text, type=_Tokens).tokens) / count_tokens(sample) or 1.0
    except (msgspec.DecodeError, RecursionError):
        return 1.0
