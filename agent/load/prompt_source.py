"""The prompts that a language model gets. Beyond what they are meant to share, no two begin alike.

A prefix cache would else answer for the model.
"""

import random
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import msgspec

from tritune.common.language import PromptRow
from tritune.common.trial import Prompts

# Short and common, so that each is one token in the usual vocabularies.
_WORDS = """the of and to in is it for on as with at by from this that we can time day way work new good high year man
world life hand part child eye place week case point number group fact home water room mother area money story month
book job word side kind head house friend father power hour game line end law car city name team idea body back face
level door art war party result change reason girl moment air force food music tree river road light night table paper
field fire box sea land bird fish star sun rain wind green red blue small large long great old right big next early
young few last own other same able make know take see come think look want give use find tell ask feel try leave call
keep help turn start show play run move live hold bring write sit stand pay meet learn lead""".split()  # noqa: SIM905
_FRESH_WORDS = 4  # Before a prompt of the user's. They have some hundred million combinations.
_BYTES_PER_TOKEN = 4
_STEPS = (0.7548776662, 0.5698402910)  # Multiples of these two fill a square most evenly.


class Request(NamedTuple):
    text: str
    output_length: int


def read_rows(prompts: Prompts, inputs: Path) -> list[PromptRow]:
    rows = msgspec.json.decode((inputs / prompts.file).read_bytes(), type=list[str | PromptRow]) if prompts.file else []
    return [PromptRow(row) if isinstance(row, str) else row for row in rows]


class PromptSource:
    def __init__(self, prompts: Prompts, rows: Sequence[PromptRow], draw: int = 0) -> None:
        self._prompts, self._rows, self._draw = prompts, rows, draw
        self._prefix = random.Random(prompts.seed).choices(_WORDS, k=prompts.shared_prefix)
        self._chance = random.Random()  # Unseeded, as a server may remember the prompts of an earlier sweep.

    def request(self, number: int, is_fresh: bool = True) -> Request:
        """Returns a row of the user's, or else a made-up request. Its lengths follow from the number alone."""
        prompts, row = self._prompts, self._rows[number % len(self._rows)] if self._rows else PromptRow()
        chance = self._chance if is_fresh else random.Random(f"{prompts.seed} {number}")
        if row.text:
            shared, own = row.text[: row.shared_characters], row.text[row.shared_characters :]
            fresh = chance.choices(_WORDS, k=_FRESH_WORDS) if is_fresh else []
            parts = [shared, *fresh, own] if fresh else [row.text]
            words = [*self._prefix, *filter(None, parts), *chance.choices(_WORDS, k=row.padding)]
        else:
            length = row.input_length or self._length(number, 0, prompts.input_length, prompts.input_stddev)
            prefix = self._prefix[: length - 1]
            words = [*prefix, *chance.choices(_WORDS, k=length - len(prefix))]
        return Request(" ".join(words), self.output_length(number))

    def likely_size(self, number: int) -> float:
        """Returns about how many tokens a request's prompt has, without making it."""
        prompts, row = self._prompts, self._rows[number % len(self._rows)] if self._rows else PromptRow()
        if row.text:
            return max(len(row.text.encode()) / _BYTES_PER_TOKEN, len(row.text.split())) + row.padding
        return row.input_length or self._length(number, 0, prompts.input_length, prompts.input_stddev)

    def output_length(self, number: int) -> int:
        own = self._rows[number % len(self._rows)].output_length if self._rows else 0
        return own or self._length(number, 1, self._prompts.output_length, self._prompts.output_stddev)

    def _length(self, number: int, kind: int, mean: int, deviation: int) -> int:
        """The search's short runs get lengths that are spread evenly. In repeats, long ones meet by chance."""
        if not deviation:
            return max(1, mean)
        if self._draw:
            share = random.Random(f"{self._prompts.seed} {self._draw} {kind} {number}").random()
        else:
            share = (0.5 + number * _STEPS[kind]) % 1
        return max(1, round(NormalDist(mean, deviation).inv_cdf(min(max(share, 1e-4), 1 - 1e-4))))
