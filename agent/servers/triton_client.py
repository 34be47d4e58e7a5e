"""One interface to tritonclient's gRPC and HTTP clients."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc.aio as grpc_client
from google.protobuf import json_format
from google.protobuf.message import Message
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException

from tritune.agent.failures import failed
from tritune.agent.servers import tls
from tritune.common import model_config, outcome
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Flag

Tensor = tuple[str, str, NDArray[Any]]  # Name, data type, data.


_MOST_RESPONSES, _MOST_STREAMED_MB = 50_000, 256  # To one request.


class TritonError(Exception):
    pass


class TritonClient:
    """Talks to one Triton over gRPC or HTTP.

    `flags` are perf_analyzer's own TLS and header flags, so that both clients reach the same server.
    """

    def __init__(self, endpoint: str, protocol: str, flags: Sequence[Flag] = ()) -> None:
        self._is_grpc = protocol == "grpc"
        self._errors: tuple[type[Exception], ...] = (InferenceServerException, grpc.RpcError, OSError)
        self._options: dict[str, Any] = {"headers": tls.headers(flags) or None}
        self._json = {**self._options, "as_json": True} if self._is_grpc else self._options
        with self._translated():
            if self._is_grpc:
                self._module = grpc_client
                self._client = grpc_client.InferenceServerClient(
                    endpoint, channel_args=tls.CHANNEL_OPTIONS, creds=tls.grpc_credentials(flags)
                )
            else:
                import aiohttp
                import tritonclient.http.aio as http_client

                self._module = http_client
                self._errors += (aiohttp.ClientError, ValueError)
                secure = endpoint.startswith("https://")
                self._client = http_client.InferenceServerClient(
                    endpoint.split("://")[-1],
                    conn_timeout=None,
                    ssl=secure,
                    ssl_context=tls.https_context(flags) if secure else None,
                )

    async def close(self) -> None:
        await self._client.close()

    async def metadata(self) -> dict[str, Any]:
        with self._translated():
            return dict(await self._client.get_server_metadata(**self._json))

    async def ready_models(self) -> dict[str, bool]:
        """Returns whether each model in the repository is ready.

        The server's own readiness is useless after one failed load.
        """
        with self._translated():
            index = await self._client.get_model_repository_index(**self._json)
        ready: dict[str, bool] = {}
        for entry in index.get("models", []) if self._is_grpc else index:
            ready[entry["name"]] = ready.get(entry["name"], False) or entry.get("state") == "READY"
        return ready

    async def is_ready(self, name: str) -> bool:
        with self._translated():
            return bool(await self._client.is_model_ready(name, **self._options))

    async def load(self, name: str, config: ModelConfig | None = None) -> None:
        override = None if config is None else json.dumps(_triton_json(config))
        with self._translated():
            await self._client.load_model(name, config=override, **self._options)

    async def unload(self, name: str) -> None:
        with self._translated():
            await self._client.unload_model(name, **self._options)

    async def config(self, name: str) -> ModelConfig:
        with self._translated():
            answer = await self._client.get_model_config(name, **self._options)
        if self._is_grpc:
            return answer.config
        return json_format.ParseDict(answer, model_config.parse(), ignore_unknown_fields=True)

    async def statistics(self, name: str) -> list[dict[str, Any]]:
        """Returns a model's statistics, with one entry for each version.

        Over gRPC the numbers are strings, and zeros are left out.
        """
        with self._translated():
            answer = await self._client.get_inference_statistics(name, **self._options)
        return list((_triton_json(answer) if self._is_grpc else answer).get("model_stats", []))

    async def infer(self, name: str, tensors: Sequence[Tensor], stream: bool, **options: Any) -> list[dict[str, int]]:
        """Returns the number of elements in each output of each response; -1 where a shape came without its data."""
        return list(map(self._sizes, await self._responses(name, tensors, stream, options)))

    async def outputs(
        self, name: str, tensors: Sequence[Tensor], stream: bool, **options: Any
    ) -> list[dict[str, NDArray[Any]]]:
        """Returns the outputs of each response."""
        return [
            {
                output: result.as_numpy(output) if size > 0 else np.zeros(0)
                for output, size in self._sizes(result).items()
            }
            for result in await self._responses(name, tensors, stream, options)
        ]

    async def _responses(
        self, name: str, tensors: Sequence[Tensor], stream: bool, options: dict[str, Any]
    ) -> list[Any]:
        inputs = []
        with self._translated():
            for tensor_name, data_type, data in tensors:
                inputs.append(self._module.InferInput(tensor_name, list(data.shape), data_type))
                inputs[-1].set_data_from_numpy(data)
            request = {"model_name": name, "inputs": inputs, **options}
            if not stream:
                return [await self._client.infer(**request, **self._options)]

            async def once() -> AsyncIterator[dict[str, Any]]:
                yield request | {"enable_empty_final_response": True}  # Or a model that sends nothing never ends.

            responses, size = [], 0
            async for result, error in (call := self._client.stream_infer(once(), **self._options)):
                if error is not None:
                    raise error
                responses.append(result)
                size += result.get_response().ByteSize()
                if len(responses) > _MOST_RESPONSES or size > _MOST_STREAMED_MB << 20:
                    call.cancel()
                    raise failed(
                        outcome.BAD_OUTPUT,
                        f"One request got over {_MOST_RESPONSES:,} responses or {_MOST_STREAMED_MB} MB, and no end.",
                        "The model must end each stream with a final response.",
                    )
                if result.get_response().parameters["triton_final_response"].bool_param:
                    break
            call.cancel()
            return responses

    def _sizes(self, result: Any) -> dict[str, int]:
        response = result.get_response()
        if self._is_grpc:
            raw = response.raw_output_contents
            outputs = [(o.name, o.shape, i < len(raw) and bool(raw[i])) for i, o in enumerate(response.outputs)]
        else:
            outputs = [
                (o["name"], o["shape"], bool(o.get("data") or o.get("parameters", {}).get("binary_data_size")))
                for o in response.get("outputs", [])
            ]
        sizes = [(name, int(np.prod(shape)), filled) for name, shape, filled in outputs]
        return {name: size if filled or not size else -1 for name, size, filled in sizes}

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            message = error.message() if isinstance(error, InferenceServerException) else str(error)
            raise TritonError(message or type(error).__name__) from None


def _triton_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)
