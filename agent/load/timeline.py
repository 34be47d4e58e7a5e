"""When each request of a run was sent and answered. Times are seconds on the monotonic clock."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tritune.common.metrics import BETWEEN_TOKENS, FIRST_TOKEN, LATENCY, PER_OUTPUT_TOKEN

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Tokens:
    counts: Values  # For each request.
    first_ms: Values  # Likewise, and NaN for one without a token.
    between_ms: Values  # For each later token.
    owners: NDArray[np.intp]  # The request of each later token.
    inputs: Values  # For each request, as the server counts them. NaN where it does not tell.
    cached: Values  # Those of them that a prefix cache had.
    asked: Values | None = None  # The length of answer that each request named, where that was read from it.

    @property
    def mean_between_ms(self) -> Values:
        """Returns the mean time between tokens of each request that has several."""
        counts, sums = np.bincount(self.owners), np.bincount(self.owners, self.between_ms)
        return np.asarray(sums[counts > 0] / counts[counts > 0])


@dataclass(frozen=True)
class Timeline:
    """Holds the times of the requests that were answered between `began` and `ended`."""

    began: float
    ended: float
    sent: Values
    answered: Values
    tokens: Tokens | None = None

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    @property
    def requests(self) -> int:
        return len(self.answered)

    @property
    def latencies_ms(self) -> Values:
        return 1000 * (self.answered - self.sent)

    def timings(self) -> dict[str, Values]:
        """Returns the values of each kind of timing that has percentiles."""
        timings = {LATENCY: self.latencies_ms}
        if tokens := self.tokens:
            timings |= {FIRST_TOKEN: tokens.first_ms[~np.isnan(tokens.first_ms)], BETWEEN_TOKENS: tokens.between_ms}
            timings[PER_OUTPUT_TOKEN] = tokens.mean_between_ms
        return timings

    def between(self, began: float, ended: float) -> "Timeline":
        return self.only((self.answered > began) & (self.answered <= ended), began, ended)

    def only(self, kept: NDArray[np.bool_], began: float, ended: float) -> "Timeline":
        tokens = self.tokens
        if tokens:
            later = kept[tokens.owners]
            owners = (kept.cumsum() - 1)[tokens.owners[later]]
            of_prompts = tokens.inputs[kept], tokens.cached[kept], None if tokens.asked is None else tokens.asked[kept]
            tokens = Tokens(tokens.counts[kept], tokens.first_ms[kept], tokens.between_ms[later], owners, *of_prompts)
        return Timeline(began, ended, self.sent[kept], self.answered[kept], tokens)

    def from_due(self, due: Values) -> "Timeline":
        """Returns the timeline in which each request's timings count from when it was due."""
        tokens = self.tokens and replace(self.tokens, first_ms=self.tokens.first_ms + 1000 * (self.sent - due))
        return replace(self, sent=due, tokens=tokens)

    def until_first_tokens(self) -> "Timeline":
        """Returns the timeline in which each request ends with its first token."""
        assert self.tokens is not None
        firsts = self.sent + self.tokens.first_ms / 1000
        return Timeline(self.began, self.ended, self.sent, np.where(np.isnan(firsts), self.answered, firsts))

    def episodes_above(self, bound_ms: float) -> int:
        """Counts the episodes of requests slower than the bound.

        Slow requests that were in flight together are one episode.
        """
        slow = np.flatnonzero(self.latencies_ms > bound_ms)
        slow = slow[np.argsort(self.sent[slow])]
        over_by = np.maximum.accumulate(self.answered[slow])
        return int(len(slow) > 0) + int((self.sent[slow][1:] > over_by[:-1]).sum())

    @property
    def longest_silence_s(self) -> float:
        """Returns the longest time without an answer.

        At the very end, such a silence is the only sign of requests that still wait.
        """
        return float(np.diff([self.began, *np.sort(self.answered), self.ended]).max())

    def ending_at(self, moment: float) -> "Timeline":
        """Returns the same timeline, moved onto another clock so that it ends at `moment`."""
        shift = moment - self.ended
        return replace(
            self, began=self.began + shift, ended=moment, sent=self.sent + shift, answered=self.answered + shift
        )

    def parts(self, count: int) -> list["Timeline"]:
        return [self.between(*bounds) for bounds in pairwise(np.linspace(self.began, self.ended, count + 1).tolist())]
