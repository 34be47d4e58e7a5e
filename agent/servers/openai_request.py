"""A request for a server with OpenAI's API, and the words in which one server takes it."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from tritune.common.engines import CHAT, COMPLETIONS, EMBEDDINGS, ENDPOINT_PATHS, POOLING, RERANK
from tritune.common.prompts import ASSISTANT, Message, has_format, texts_of, tools_text

# Requests hold as much as the server takes. Engines know all these fields, and stricter servers refuse the unknown.
EVERYTHING, IGNORE_EOS, ONLY_USAGE, PLAIN = range(4)
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")  # Servers know one of them, or both.


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    output_length: int = 0
    fields: dict[str, Any] = field(default_factory=dict)  # The user's, as they were written.
    token_ids: tuple[int, ...] = ()  # Where a server takes none, the messages have a word for each.
    texts: tuple[str, ...] = ()  # The documents to rerank, or the further texts to embed.
    tokens: float = 0.0  # Of the prompt, roughly.
    shared_tokens: float = 0.0  # Those of them that the data lets a prefix cache have.

    @staticmethod
    def of(text: str, output_length: int = 0) -> "Request":
        return Request([{"role": "user", "content": text}], output_length)

    @property
    def text(self) -> str:
        """Returns the prompt as one text, for a model that takes no chat."""
        texts = (text for message in self.messages for text in texts_of(message))
        return "\n".join(filter(None, [tools_text(self.fields), *texts]))

    @property
    def words(self) -> int:
        """Returns the fewest tokens that the whole prompt can have. A template may leave out earlier thoughts."""
        asked = (text for message in self.messages if message["role"] != ASSISTANT for text in texts_of(message))
        return sum(len(text.split()) for text in (*asked, *self.texts))


class Api(Struct, frozen=True):
    """Says how requests are made to one server."""

    base: str  # The URL up to and including /v1.
    key_variable: str
    endpoint: str = CHAT
    model: str = ""
    dialect: int = EVERYTHING
    length_field: str = LENGTH_FIELDS[0]
    needs_min_tokens: bool = False  # It is sent only where `ignore_eos` is not enough, as it slows SGLang.
    documents_field: str = "documents"
    # These are learnt once the user's requests are known.
    takes_ids: bool = False
    renames_models: bool = False  # It has none of the models that the requests name, so all go to `model`.
    answer_scale: float = 1.0  # Its tokens for each that we count in an answer's text.

    def url(self, request: Request | None = None) -> str:
        return self.base + ENDPOINT_PATHS[self.endpoint_for(request)]

    def endpoint_for(self, request: Request | None) -> str:
        has_ids = request is not None and request.token_ids and self.takes_ids
        return COMPLETIONS if has_ids and self.endpoint == CHAT else self.endpoint

    def body(self, request: Request, holds_length: bool = True) -> dict[str, Any]:
        """Returns what to send. Unless it `holds_length`, the answer may end where it likes."""
        body = {"model": self.model, **request.fields, **self._prompt(request)}
        if self.renames_models:
            body["model"] = self.model
        if self.endpoint in POOLING:
            return body
        body |= {self.length_field: request.output_length, "stream": True}
        if self.dialect <= ONLY_USAGE:
            body["stream_options"] = {"include_usage": True}
        if self.dialect == EVERYTHING:
            body["stream_options"]["continuous_usage_stats"] = True
        if holds_length and not has_format(request.fields):
            body |= {"ignore_eos": True} if self.dialect <= IGNORE_EOS else {}
            body |= {"min_tokens": request.output_length} if self.needs_min_tokens else {}
        return body

    def _prompt(self, request: Request) -> dict[str, Any]:
        endpoint = self.endpoint_for(request)
        if endpoint == CHAT:
            return {"messages": request.messages}
        prompt = list(request.token_ids) if request.token_ids and self.takes_ids else request.text
        if endpoint == RERANK:
            return {"query": prompt, self.documents_field: request.texts}
        if endpoint == EMBEDDINGS:
            return {"input": [prompt, *request.texts] if request.texts else prompt}
        return {"prompt": prompt}
