"""Token metrics from perf_analyzer's profile export, read as a stream: it holds every tensor, and can be huge."""

import re
from array import array
from collections.abc import Iterator
from typing import IO, Any

import ijson
import numpy as np

from tritune.agent.perf_csv import BadReport
from tritune.common.metrics import TOKEN_STATISTICS, TOKEN_THROUGHPUT

_TOKEN_OUTPUTS = ("output_ids", "token_ids", "output_token_ids", "tokens", "token", "text_output")
# Raw model output is not always UTF-8, and only its length matters here.
_TO_ASCII = bytes(range(128)) + b"?" * 128
# The elements of a BYTES tensor are run together, each after the first behind its 4-byte length.
_LENGTH_PREFIX = re.compile(r"(?s).\x00\x00\x00|..\x00\x00(?!\x00)")


class _Ascii:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size).translate(_TO_ASCII)


def token_metrics(
    file: IO[bytes], responses_per_request: float, requests_per_s: float, output: str
) -> dict[str, float]:
    """Over the requests that ended in the last two windows.

    The empty final response has a timestamp too, and leftover bytes for its tensors. It shows as one timestamp
    more than the `responses_per_request` that perf_analyzer counted.
    """
    try:
        windows = [int(moment) for moment in _items(file, "window_boundaries")][-3:]
        if len(windows) < 2:
            raise BadReport("its export has no measured window")

        def measured() -> Iterator[dict[str, Any]]:
            for request in _items(file, "requests"):
                moments = request["response_timestamps"]
                if moments and windows[0] <= moments[-1] <= windows[-1]:
                    yield request

        counts = [len(request["response_timestamps"]) for request in measured()]
        ends_empty = bool(counts) and sum(counts) / len(counts) - responses_per_request > 0.5
        first, between, total = array("d"), array("d"), 0
        for request in measured():
            responses = list(zip(request["response_timestamps"], request["response_outputs"], strict=False))
            sized = [(moment, _tokens(outputs, output)) for moment, outputs in responses[: -1 if ends_empty else None]]
            sized = [(moment, tokens) for moment, tokens in sized if tokens]
            total += sum(tokens for _, tokens in sized)
            if sized:
                first.append(float(sized[0][0] - request["timestamp"]) / 1e6)
            for (before, _), (moment, tokens) in zip(sized, sized[1:], strict=False):  # noqa: RUF007
                between.extend([float(moment - before) / 1e6 / tokens] * tokens)
    except (ijson.JSONError, KeyError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise BadReport(f"its export cannot be read: {str(error).strip()[:100]}") from None
    if not first:
        raise BadReport("no response in its export holds a token")
    return {
        TOKEN_THROUGHPUT: requests_per_s * total / len(counts),
        **_statistics("time_to_first_token", first),
        **_statistics("inter_token_latency", between),
    }


def _items(file: IO[bytes], name: str) -> Any:
    file.seek(0)
    return ijson.items(_Ascii(file), f"experiments.item.{name}.item")


def _tokens(outputs: dict[str, Any], chosen: str) -> int:
    by_lower = {name.lower(): value for name, value in outputs.items()}
    named = [by_lower[name] for name in (chosen.lower(), *_TOKEN_OUTPUTS) if name in by_lower]
    texts = [value for value in outputs.values() if isinstance(value, str)]
    value = next(iter([*named, *texts, *outputs.values()]), "")
    if isinstance(value, str):
        return sum(map(bool, _LENGTH_PREFIX.split(value)))
    if isinstance(value, list):
        # A vector of floats is one result, such as a frame or an embedding. Whole numbers are token ids.
        return len(value) if named or all(isinstance(item, int) for item in value) else 1
    return 1


def _statistics(prefix: str, values: "array[float]") -> dict[str, float]:
    if not values:
        return {}
    data = np.asarray(values)
    simple = {"avg": data.mean(), "min": data.min(), "max": data.max()}
    return {
        f"{prefix}_{name}": float(simple[name] if name in simple else np.percentile(data, int(name[1:])))
        for name in TOKEN_STATISTICS
    }
