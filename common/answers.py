"""A model's outputs, as an agent collects them for the output check. They are compared, and never stored."""

import struct
from collections.abc import Sequence

from msgspec import Struct

from tritune.common.digest import digest

END_TOKEN = ""  # Engines have many names for the token that ends an answer.


class OutputRequest(Struct, frozen=True):
    """Says which requests to send to one model. A number stands for the same request on every agent."""

    model: str
    alone: tuple[int, ...] = ()  # Sent one after the other.
    together: tuple[int, ...] = ()  # Sent all at once, so that they share batches.
    fewest: int = 0  # With `seconds`: `alone` ends early once this many are answered and that time has passed.
    seconds: float = 0.0
    again_s: float = 0.0  # For about this long, those that were answered alone are sent again.
    may_vary: bool = True  # Whether more requests may be derived from an input file that has too few.
    at_once: int = 0  # On an engine: how many of `together` are under way at a time.


class Rival(Struct, frozen=True, gc=False):
    """A token that the model found about as likely as the one that it chose."""

    place: int
    token: str
    gap: float  # By how much the chosen token's log-probability was higher.


class Generation(Struct, frozen=True, gc=False):
    """A language model's greedy answer. It has tokens only if the server gave their log-probabilities."""

    prompt: str  # Its end, for people to read.
    answer: str
    tokens: tuple[str, ...] = ()
    logprobs: tuple[float, ...] = ()
    rivals: tuple[Rival, ...] = ()
    unscored: tuple[int, ...] = ()  # The places of tokens that came without, as llama.cpp's accepted drafts do.

    @property
    def is_scored(self) -> bool:
        return bool(self.tokens)


class OutputTensor(Struct, frozen=True, gc=False):
    name: str
    shape: tuple[int, ...]
    digest: str  # Of all its elements.
    is_exact: bool = False  # Ids, flags and text are either equal or not. Only floats have rounding noise.
    values: bytes = b""  # As float32: all of them, or a fixed sample of a large tensor. Text has none.
    top_classes: str = ""  # A digest of the largest float's place in each row. Empty where a row is one number.
    not_finite: str = ""  # A digest of where the NaNs and infinities are. Empty if there are none.
    peaks: bytes = b""  # Of a sampled tensor, as float32: the largest magnitude at each place along each short axis.
    generation: Generation | None = None
    is_ranking: bool = False  # Its values are the scores of documents, of which only the order matters.

    @staticmethod
    def of_generation(generation: Generation) -> "OutputTensor":
        return OutputTensor("text", (1,), digest(generation.answer), is_exact=True, generation=generation)

    @staticmethod
    def of_ranking(scores: Sequence[float]) -> "OutputTensor":
        values = struct.pack(f"<{len(scores)}f", *scores)
        return OutputTensor("scores", (len(scores),), digest(values), values=values, is_ranking=True)


class Answer(Struct, frozen=True, gc=False):
    number: int
    tensors: tuple[OutputTensor, ...] = ()
    error: str = ""
    input_shapes: str = ""  # Triton batches only requests for which this is equal.


class Answers(Struct, frozen=True):
    model: str
    alone: tuple[Answer, ...] = ()
    again: tuple[Answer, ...] = ()
    together: tuple[Answer, ...] = ()
    rows: int = 0  # Those of the input file. Requests with higher numbers are made up.
    seconds_each: float = 0.0  # Of a request that is sent alone.
    largest_batch: int = 0  # That the server formed from the requests which were sent together.
    ended_early: float = 0.0  # The share of generated answers that ended before half of the length asked for.
