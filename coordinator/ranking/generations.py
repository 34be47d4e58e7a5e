"""Tells rounding from damage in a language model's greedy answers.

Any other kernel or batch rounds otherwise, which turns an answer wherever two tokens are nearly as likely. From there
on the texts differ, and are as good as each other. So what counts is how sure the model was where they part.
"""

import enum
import itertools
import math
import re
from collections.abc import Collection, Sequence
from statistics import fmean

from tritune.common.answers import END_TOKEN, Generation

_NEAR_TIE = math.log(2)  # Neither side found its own token twice as likely as the other's.
_SURE = math.log(8)
_RIVALS_LISTED = 4  # Where so many are all in a near tie, a token that is not listed may be too.
_WINDOW = 16  # Tokens. An answer's worst stretch of this length is held against the default's worst.
_FAR_WORSE = 2
_LEAST_SURPRISE = 1.0  # Any sound text may have a stretch that is this unlikely, in log-probability for each token.
_PIECE = re.compile(r"\w+|\S")  # Stands for a token, where the server gave none.


class Verdict(enum.IntEnum):
    AS_GOOD = 0  # The same, or parted at a near tie.
    DIFFERS = 1  # It parts where the model had a preference, or nothing is known of that.
    RUINED = 2  # It parts at a sure token, or turns into what no answer of the default is like.


class Judge:
    """Holds other answers against the default's."""

    def __init__(self, reference: Collection[Generation]) -> None:
        # A penalty or a grammar can make the server pass over the likeliest token.
        self._is_steered = any(one.gap < 0 and one.token != END_TOKEN for own in reference for one in own.rivals)
        self._least_variety = min(map(_variety, reference), default=math.inf)
        self._most_surprise = max([_LEAST_SURPRISE, *map(_surprise, reference)])

    def verdict(self, theirs: Generation, ours: Generation, only_start: bool = False) -> Verdict:
        """With `only_start`, texts without log-probabilities need to be equal only in their first words."""
        if theirs.answer == ours.answer:
            return Verdict.AS_GOOD
        is_stuck = _FAR_WORSE * _variety(ours) < self._least_variety < math.inf
        if is_stuck or _surprise(ours) > _FAR_WORSE * self._most_surprise:
            return Verdict.RUINED
        if not (theirs.is_scored and ours.is_scored):
            is_same = only_start and _pieces(theirs)[:_WINDOW] == _pieces(ours)[:_WINDOW]
            return Verdict.AS_GOOD if is_same else Verdict.DIFFERS
        gap = self._gap_at_parting(theirs, ours)
        return Verdict.AS_GOOD if gap <= _NEAR_TIE else Verdict.DIFFERS if gap < _SURE else Verdict.RUINED

    def _gap_at_parting(self, theirs: Generation, ours: Generation) -> float:
        """Returns by how much a side preferred its own token where the two first differ."""
        unreadable_ties = {
            one.place
            for own in (theirs, ours)
            for one in own.rivals
            if one.token == own.tokens[one.place] and one.gap <= _NEAR_TIE
        }
        for place, (their_token, our_token) in enumerate(
            itertools.zip_longest(theirs.tokens, ours.tokens, fillvalue=END_TOKEN)
        ):
            if place in unreadable_ties:  # Two parts of characters that read alike: they may have parted here.
                return 0.0
            if their_token != our_token:
                break
        else:
            return 0.0  # The model wrote the same, and only the server's layout of it differs.
        if _would_end(theirs, place) and _would_end(ours, place):  # Engines go on past the end in their own ways.
            return 0.0
        gaps = [gap for gap in (_gap(theirs, place, our_token), _gap(ours, place, their_token)) if gap is not None]
        # What steers the choice does so on both sides, and drops out of the mean.
        return (fmean if self._is_steered else max)(gaps) if gaps else math.inf


def _gap(generation: Generation, place: int, other: str) -> float | None:
    """Returns by how much an answer's token at a place was likelier than another, or None if that is not known."""
    if place >= len(generation.tokens) or place in generation.unscored:
        return None
    rivals = [one for one in generation.rivals if one.place == place]
    if gaps := [one.gap for one in rivals if one.token == other]:
        return min(gaps)
    is_flat = sum(one.gap <= _NEAR_TIE for one in rivals) >= _RIVALS_LISTED
    return None if is_flat else math.inf


def _would_end(generation: Generation, place: int) -> bool:
    """Returns whether the end was the likeliest token at a place, of an answer that has one there."""
    is_passed_over = any(one.place == place and one.token == END_TOKEN and one.gap < 0 for one in generation.rivals)
    return is_passed_over or generation.tokens[place : place + 1] == (END_TOKEN,)


def _pieces(generation: Generation) -> list[str]:
    return _PIECE.findall(generation.answer)


def _windows(values: Sequence[object]) -> range:
    return range(0, len(values) - _WINDOW + 1, _WINDOW // 4)


def _variety(generation: Generation) -> float:
    """Returns the fewest different tokens in any stretch of an answer. A broken model often repeats one."""
    tokens = generation.tokens or _pieces(generation)
    return min((len(set(tokens[start : start + _WINDOW])) for start in _windows(tokens)), default=math.inf)


def _surprise(generation: Generation) -> float:
    """Returns how unlikely the model found its own tokens in the worst stretch. A broken one is sure of nothing."""
    logprobs = generation.logprobs
    return max((-fmean(logprobs[start : start + _WINDOW]) for start in _windows(logprobs)), default=0.0)
