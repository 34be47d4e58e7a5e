"""Shows a few answers that differ from the default's, side by side. They are users' data, and kept only on request."""

import itertools
import json
import os
import shutil
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tritune.common.answers import Answer, Answers
from tritune.coordinator.ranking.differences import Difference
from tritune.coordinator.terminal import Terminal

_MOST_CONFIGS, _MOST_SHOWN = 3, 3
_BEFORE, _AFTER = 60, 120  # The characters that are shown around the place where two answers part.
_INDENT, _BETWEEN = "    ", " | "
_WIDEST = 130


class Pair(NamedTuple):
    prompt: str  # Its end.
    default: str
    answer: str


def pairs_of(reference: Mapping[int, Answer], answers: Answers, differences: Sequence[Difference]) -> list[Pair]:
    """Returns the answers that did not agree with the reference's, the worst first."""
    numbers = [
        *(number for one in differences for number in one.ruined),
        *(number for one in differences for number in one.disagreeing),
    ]
    found: dict[int, Pair] = {}
    for number in dict.fromkeys(numbers):
        for answer in (one for one in (*answers.alone, *answers.together) if one.number == number and one.tensors):
            theirs, ours = reference[number].tensors[0].generation, answer.tensors[0].generation
            if theirs and ours and theirs.answer != ours.answer:
                found.setdefault(number, Pair(theirs.prompt, theirs.answer, ours.answer))
    return list(found.values())


class DifferingAnswers:
    def __init__(self, terminal: Terminal, path: str) -> None:
        self._terminal, self._path, self._configs = terminal, path, set[str]()

    def show(self, config: str, pairs: Sequence[Pair]) -> None:
        if self._path:
            os.makedirs(os.path.dirname(os.path.abspath(self._path)), exist_ok=True)
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "w") as file:
                file.writelines(json.dumps({"config": config, **pair._asdict()}) + "\n" for pair in pairs)
        if config in self._configs or len(self._configs) >= _MOST_CONFIGS:
            return
        self._configs.add(config)
        kept = (
            f"All are in {self._path}"
            if self._path
            else "They are kept only if a sweep begins with --differing-answers-path"
        )
        self._terminal.note(f"Some answers of {config} differ from the default's. {kept}.")
        width = (min(_WIDEST, shutil.get_terminal_size().columns) - len(_INDENT + _BETWEEN)) // 2
        for pair in pairs[:_MOST_SHOWN]:
            for line in _side_by_side(pair, max(width, 20)):
                self._terminal.note(_INDENT + line.rstrip())


def _side_by_side(pair: Pair, width: int) -> Iterator[str]:
    if pair.prompt:
        yield f"Asked: {textwrap.shorten(pair.prompt[::-1], 2 * width - 8, placeholder='...')[::-1]}"
    parted = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, pair.default, pair.answer)))
    start, end = max(0, parted - _BEFORE), parted + _AFTER
    columns = [
        textwrap.wrap(f"{name}: {'...' if start else ''}{text[start:end]}{'...' if text[end:] else ''}", width)
        for name, text in (("Default", pair.default), ("This config", pair.answer))
    ]
    yield from (left.ljust(width) + _BETWEEN + right for left, right in itertools.zip_longest(*columns, fillvalue=""))
