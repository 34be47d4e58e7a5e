"""Each request's times, from perf_analyzer's profile export. It holds every tensor too, so it can be huge."""

import math
import re
from array import array
from itertools import pairwise
from typing import IO, Any

import ijson
import msgspec
import numpy as np

from tritune.agent.load.perf_analyzer.report import BadReport
from tritune.agent.load.timeline import Timeline, Tokens
from tritune.agent.load.triton.prompts import asked_length
from tritune.common.language import INPUT_COUNT, OUTPUT_COUNT, TOKEN_OUTPUTS

# Raw model output is not always UTF-8, and only its length matters here.
_TO_ASCII = bytes(range(128)) + b"?" * 128
# The elements of a BYTES tensor are run together, each after the first behind its 4-byte length.
_LENGTH_PREFIX = re.compile(r"(?s).\x00\x00\x00|..\x00\x00(?!\x00)")


class _Request(msgspec.Struct, gc=False):
    timestamp: int
    response_timestamps: list[int]


class _Experiment(msgspec.Struct):
    requests: list[_Request]
    window_boundaries: list[int]


class _Export(msgspec.Struct):
    experiments: list[_Experiment]


class _Ascii:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size).translate(_TO_ASCII)


def read_timeline(export: bytes) -> Timeline:
    """Returns the timeline of the last experiment in an export, as a lead-in is a separate experiment.

    It covers all windows, also those that perf_analyzer's report leaves out for a stall.
    """
    try:
        experiment = msgspec.json.decode(export, type=_Export).experiments[-1]
        began, ended = _span(experiment.window_boundaries)
        pairs = [(one.timestamp - began, one.response_timestamps[-1] - began) for one in experiment.requests]
        sent, answered = np.array(pairs, np.float64).reshape(-1, 2).T / 1e9
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise _unreadable(error) from None
    return Timeline(0.0, 0.0, sent, answered).between(0.0, (ended - began) / 1e9)


def read_stream(file: IO[bytes], responses_per_request: float, output: str) -> Timeline:
    """Returns the timeline as `read_timeline` does, with the tokens too.

    Those need the tensors, so the export is read piece by piece.

    The empty final response has a timestamp too, and leftover bytes for its tensors. It shows as one timestamp more
    than the `responses_per_request` that perf_analyzer counted.
    """
    sent, answered, counts, first, between, inputs, asked = (array("d") for _ in range(7))
    owners = array("q")
    try:
        began, ended = _span([int(moment) for moment in _items(file, "window_boundaries")])
        lengths = [len(moments) for moments in _items(file, "requests", ".response_timestamps") if moments]
        ends_empty = bool(lengths) and sum(lengths) / len(lengths) - responses_per_request > 0.5
        for request in _items(file, "requests"):
            responses = list(zip(request["response_timestamps"], request["response_outputs"], strict=False))
            if not (responses := responses[: -1 if ends_empty else None]):
                continue
            sized = [(moment, tokens) for moment, outputs in responses if (tokens := _tokens(outputs, output))]
            for (before, _), (moment, tokens) in pairwise(sized):
                between.extend([float(moment - before) / 1e6 / tokens] * tokens)
                owners.extend([len(sent)] * tokens)
            sent.append(float(request["timestamp"] - began) / 1e9)
            answered.append(float(responses[-1][0] - began) / 1e9)
            counts.append(sum(tokens for _, tokens in sized))
            first.append(float(sized[0][0] - request["timestamp"]) / 1e6 if sized else math.nan)
            inputs.append(_count(responses[0][1], INPUT_COUNT) or math.nan)
            asked.append(asked_length(request.get("request_inputs") or {}))
        seconds = (ended - began) / 1e9
    except (ijson.JSONError, KeyError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise _unreadable(error) from None
    found = Tokens(
        np.array(counts),
        np.array(first),
        np.array(between),
        np.array(owners, np.intp),
        np.array(inputs),
        np.full(len(inputs), math.nan),
        np.array(asked),
    )
    timeline = Timeline(0.0, 0.0, np.array(sent), np.array(answered), found).between(0.0, seconds)
    if not (timeline.tokens and timeline.tokens.counts.any()):
        raise BadReport("no response in its export holds a token")
    return timeline


def _span(boundaries: list[int]) -> tuple[int, int]:
    if len(boundaries) < 2:
        raise BadReport("its export has no measured window")
    return boundaries[0], boundaries[-1]


def _unreadable(error: Exception) -> BadReport:
    return BadReport(f"its export cannot be read: {str(error).strip()[:100]}")


def _items(file: IO[bytes], name: str, field: str = "") -> Any:
    file.seek(0)
    return ijson.items(_Ascii(file), f"experiments.item.{name}.item{field}")


def _count(outputs: dict[str, Any], name: str) -> int:
    """Returns the value of an output that holds a count, or 0 without one."""
    return int(np.sum(outputs.get(name) or 0))


def _tokens(outputs: dict[str, Any], chosen: str) -> int:
    if OUTPUT_COUNT in outputs and chosen in ("", OUTPUT_COUNT):  # The server's own count is right for joined tokens.
        return _count(outputs, OUTPUT_COUNT)
    by_lower = {name.lower(): value for name, value in outputs.items()}
    named = [by_lower[name] for name in (chosen.lower(), *TOKEN_OUTPUTS) if name in by_lower]
    texts = [value for value in outputs.values() if isinstance(value, str)]
    value = next(iter([*named, *texts, *outputs.values()]), "")
    if isinstance(value, str):
        return sum(map(bool, _LENGTH_PREFIX.split(value)))
    if isinstance(value, list):
        # A vector of floats is one result, such as a frame or an embedding. Whole numbers are token ids.
        return len(value) if named or all(isinstance(item, int) for item in value) else 1
    return 1
