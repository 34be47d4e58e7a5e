"""Takes apart the key under which Model Analyzer files a row of results.

It keeps one set of configs and flags for all the rows of a variant, so only the key tells how a row was really run. The
key has a part for each model, with nothing between them: the variant's name (in later releases), perf_analyzer's
command line, and the variant names of any members.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tritune.common.input_data import given_shapes
from tritune.common.trial import Flag
from tritune.coordinator.checkpoint.records import SentInputs

_MEMBERS = re.compile(r"[^-=,][^=,]*_config_(default|\d+)(,[^=,]+_config_(default|\d+))*")
# These are in our records already, or say only how a run was timed, watched and reached.
_NOT_WORKLOAD = re.compile(
    r"-[mbfuv]|--(concurrency-range|request-rate-range|bls-composing-models|verbose-csv|measurement-.*|max-trials"
    r"|stability-percentage|percentile|collect-metrics|metrics-.*|model-repository|triton-server-directory|ssl-.*-file)"
)


@dataclass(frozen=True)
class Part:
    flags: tuple[str, ...]  # Those that change what is sent or how, such as --shape.
    members: tuple[str, ...]
    request_rate: str  # Releases that could not sweep it kept it nowhere else.


def split(key: str, models: Sequence[tuple[str, str]], stored_members: Sequence[Sequence[str]]) -> list[Part]:
    """Returns a part for each model, given as its name and its variant's name."""
    starts, position = [0], key.find("-m ") + 1
    for name, label in models[1:]:
        places = (key.find(mark, position) for mark in (f"{label} -m ", f"-m {label} ", f"-m {name} "))
        starts.append(next((place for place in places if place >= 0), len(key)))
        position = max(starts[-1], key.find("-m ", starts[-1])) + 1
    texts = (key[start:end] for start, end in zip(starts, [*starts[1:], len(key)], strict=True))
    return list(map(_part, texts, stored_members))


def _part(text: str, stored_members: Sequence[str]) -> Part:
    command, _, last = text.rpartition(" ")
    members: tuple[str, ...] = ()
    # In remote mode, old releases named a variant just as its model.
    if (last and last == ",".join(stored_members)) or (_MEMBERS.fullmatch(last) and not command.endswith("-m")):
        text, members = command, tuple(last.split(","))
    flags = sorted(flag for flag in re.split(r" (?=--?[a-zA-Z])", text) if flag.startswith("-"))
    rate = next((flag.partition("=")[2] for flag in flags if name_of(flag) == "--request-rate-range"), "")
    return Part(tuple(flag for flag in flags if not _NOT_WORKLOAD.fullmatch(name_of(flag))), members, rate)


def name_of(flag: str) -> str:
    return re.split("[= ]", flag)[0]


def sent_inputs(flags: Iterable[str]) -> SentInputs:
    """Says what perf_analyzer sent under these flags."""
    pairs = [re.split("[= ]", flag, maxsplit=1) for flag in flags]
    files = [pair[-1] for pair in pairs if pair[0] == "--input-data" and pair[-1] not in ("random", "zero")]
    shapes = (re.fullmatch(r"(.+):(\d+(?:,\d+)*)", pair[-1]) for pair in pairs if pair[0] == "--shape")
    return SentInputs.of(files, given_shapes(Flag("shape", shape[0]) for shape in shapes if shape))
