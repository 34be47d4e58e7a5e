"""Single requests of our own: to see that a model answers, to time a lone request, and to try a full batch."""

import asyncio
import math
import random
import re
import time
from typing import Any

from tritune.agent.failures import diagnose, failed
from tritune.agent.load.triton import tensors
from tritune.agent.load.triton.input_rows import InputRows
from tritune.agent.servers.triton_client import Tensor, TritonClient, TritonError
from tritune.common import model_config, outcome
from tritune.common.model_config import ModelConfig
from tritune.common.row_order import row_order
from tritune.common.trial import Load, flag_values

_QUICK_S = 0.25
_TRIES = 4  # A model that fails now and then must not be taken for one that does not work.
_MOST_ROWS_TRIED = 8
_MOST_LONE_REQUESTS = 10
_LONE_REQUESTS_S = 0.1
_AS_QUICK_AS_EVER = 1.1
_TEXT_BYTES_PER_VALUE = 10


class Probe:
    """Sends single requests to one model.

    It always sends the same row, the first that the model takes, so that its timings can be compared.
    """

    def __init__(self, load: Load, config: ModelConfig, rows: InputRows | None, in_sequence: bool) -> None:
        self._load, self._config, self._rows, self._in_sequence = load, config, rows, in_sequence
        self.row = 0
        self.request = tensors.request_of(load, config, rows.first_request(0) if rows else None)
        self._output_sizes: list[int] = []
        self.first_s = 0.0  # The very first inference.
        self.lone_s = math.inf  # The quickest on the idle server.

    @property
    def values(self) -> float:
        """Returns about how many numbers one request and its response carry."""
        sizes = (
            sum(map(len, data.flat)) / _TEXT_BYTES_PER_VALUE if data_type == "BYTES" else data.size
            for _, data_type, data in self.request
        )
        return sum(sizes) + sum(self._output_sizes)

    @property
    def is_answer_empty(self) -> bool:
        """An empty answer may be right, as when a detector finds nothing."""
        return bool(self._config.output) and not any(self._output_sizes)

    @property
    def may_go_unanswered(self) -> bool:
        """A language model always says something. Another stream may have nothing to say to some of the rows."""
        stream, has_other_rows = self._load.prompts, bool(self._rows and self._rows.count > 1)
        return bool(stream and stream.without_tokens and (has_other_rows or not self._output_sizes))

    async def take_first_look(self, client: TritonClient, instances: int) -> None:
        """Times the first requests, and checks that their outputs have data, which perf_analyzer does not do."""
        self.first_s = await self._run_first(client)
        if -1 in self._output_sizes:
            raise failed(
                outcome.BAD_OUTPUT,
                f"'{self._load.model}' answered with outputs that have a shape and no data.",
                "A Python backend built for numpy 1 does this under numpy 2: install 'numpy<2' for it.",
            )
        if self._load.prompts and not self._load.prompts.without_tokens and not self._output_sizes:
            message = f"'{self._load.model}' ended its stream without a response, so there are no tokens to time."
            raise failed(
                outcome.BAD_OUTPUT, message, "Give it requests that it answers, in prompts_file or input-data."
            )
        may_be_empty = self._load.prompts or any(-1 in spec.dims for spec in self._config.output)
        if self.is_answer_empty and not may_be_empty:
            message = f"'{self._load.model}' answered with empty outputs, though its config gives each a fixed size."
            raise failed(outcome.BAD_OUTPUT, message, "If an empty answer is right, give that output a size of -1.")
        if instances > 1:
            for _ in range(2 if self.first_s < _QUICK_S else 1):
                await asyncio.gather(*(self._run(client) for _ in range(min(32, instances + 1))))
        self.lone_s = await self._run(client)
        if self.lone_s < _QUICK_S:
            self.lone_s = min(self.lone_s, await self._run(client))

    async def time_lone_request(self, client: TritonClient, usual_s: float) -> float:
        """Returns the quickest time of a few lone requests, since a slow host slows them all, and a stall only one.

        One is enough if it is as quick as `usual_s`.
        """
        times: list[float] = []
        while len(times) < 2 or (len(times) < _MOST_LONE_REQUESTS and sum(times) < _LONE_REQUESTS_S):
            times.append(await self._run(client))
            if times[-1] <= _AS_QUICK_AS_EVER * usual_s:
                break
        return min(times)

    async def send_full_batches(self, client: TritonClient, instances: int) -> bool:
        """Sends one full batch for each instance, and behind them enough lone requests to fill another.

        It sends nothing and returns False if the model has no such batches.
        """
        size = model_config.batch_limit(self._config)
        if size == 1 or self._in_sequence or self._load.prompts:
            return False
        # The request that takes a batch past a preferred size may still join it.
        each = self._load.batch_size
        size = min(math.ceil(size / each) * each, self._config.max_batch_size)

        async def send(request: list[Tensor]) -> None:
            try:
                await self._infer(client, request)
            except TritonError as error:
                # Many models refuse a client's own batches. That harms no other request, as a crash would.
                if is_fatal(error):
                    raise

        full = await asyncio.to_thread(tensors.batch_of, [self.request] * size)
        await asyncio.gather(*map(send, [full] * instances + [self.request] * size))
        return True

    async def still_works(self, client: TritonClient) -> bool:
        try:
            await self._run(client)
        except TritonError:
            return False
        return True

    async def _run_first(self, client: TritonClient) -> float:
        """Times the first inference, and tries other rows if it fails.

        Real input holds rows that the model rejects, and one of them may stand at the top. Made-up input falls back
        to integers that are all 0.
        """
        rows = self._rows
        others = row_order(rows.count, 0, 0, min(rows.count, _MOST_ROWS_TRIED)).tolist() if rows else []
        others = [number for number in others if number]
        if tensors.is_made_up(self._load.flags):
            return await self._run_made_up(client)
        while True:
            try:
                return await self._run(client)
            except TritonError as error:
                if not (rows and others) or is_fatal(error):
                    raise
            self.row = others.pop(0)
            data = await asyncio.to_thread(rows.first_request, self.row)
            self.request = await asyncio.to_thread(tensors.request_of, self._load, self._config, data)

    async def _run_made_up(self, client: TritonClient) -> float:
        try:
            return await self._run(client)
        except TritonError as error:
            if is_fatal(error) or not any("INT" in kind and data.any() for _, kind, data in self.request):
                raise
        self.request = [(name, kind, data * 0 if "INT" in kind else data) for name, kind, data in self.request]
        return await self._run(client)

    async def _run(self, client: TritonClient) -> float:
        """Returns the seconds that one inference takes."""
        for tries_left in reversed(range(_TRIES)):
            started = time.monotonic()
            try:
                responses = await self._infer(client, self.request)
                break
            except TritonError as error:
                if not tries_left or is_fatal(error):
                    raise
        self._output_sizes = [size for response in responses for size in response.values()]
        return time.monotonic() - started

    async def _infer(self, client: TritonClient, request: list[Tensor]) -> list[dict[str, int]]:
        options = request_options(self._load, self._in_sequence)
        return await client.infer(self._load.model, request, self._load.prompts is not None, **options)


def request_options(load: Load, in_sequence: bool) -> dict[str, Any]:
    """Returns the client's options for one of our own requests.

    For a model that takes sequences, each such request is a whole sequence.
    """
    options: dict[str, Any] = {"model_version": "".join(flag_values(load.flags, "model-version"))}
    parameters = dict(map(_parameter, flag_values(load.flags, "request-parameter")))
    options |= {name: parameters.pop(name) for name in ("priority", "timeout") if name in parameters}
    options |= {"parameters": parameters} if parameters else {}
    if in_sequence:
        options |= {"sequence_id": random.randrange(2**30, 2**31), "sequence_start": True, "sequence_end": True}
    return options


def _parameter(text: str) -> tuple[str, bool | int | str]:
    """Reads perf_analyzer's NAME:VALUE:TYPE. perf_analyzer itself refuses what is not of that form."""
    name, _, rest = text.partition(":")
    value, _, kind = rest.rpartition(":")
    if kind == "bool":
        return name, value == "true"
    return name, int(value) if kind == "int" and re.fullmatch(r"[-+]?[0-9]+", value) else value


def is_fatal(error: TritonError) -> bool:
    return diagnose(outcome.MODEL_ERROR, str(error), []).failure.kind in (outcome.CRASHED, outcome.OUT_OF_MEMORY)
