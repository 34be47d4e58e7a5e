"""A model's outputs, as an agent collects them for the output check. They are compared, and never stored."""

from msgspec import Struct


class OutputRequest(Struct, frozen=True):
    """Says which requests to send to one model. A number stands for the same request on every agent."""

    model: str
    alone: tuple[int, ...] = ()  # Sent one after the other.
    together: tuple[int, ...] = ()  # Sent all at once, so that they share batches.
    fewest: int = 0  # With `seconds`: `alone` ends early once this many are answered and that time has passed.
    seconds: float = 0.0
    again_s: float = 0.0  # For about this long, those that were answered alone are sent again.
    may_vary: bool = True  # Whether more requests may be derived from an input file that has too few.


class OutputTensor(Struct, frozen=True, gc=False):
    name: str
    shape: tuple[int, ...]
    digest: str  # Of all its elements.
    is_exact: bool = False  # Ids, flags and text are either equal or not. Only floats have rounding noise.
    values: bytes = b""  # As float32: all of them, or a fixed sample of a large tensor. Text has none.
    top_classes: str = ""  # A digest of the largest float's place in each row. Empty where a row is one number.
    not_finite: str = ""  # A digest of where the NaNs and infinities are. Empty if there are none.
    is_generated: bool = False  # An engine's greedy text, in which rounding alone changes a word now and then.
    peaks: bytes = b""  # Of a sampled tensor, as float32: the largest magnitude at each place along each short axis.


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
