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
_UNKNOWN = (_NEAR_TIE + _SURE) / 2  # It counts against an answer, and does not ruin it.
_RIVALS_LISTED = 4  # Where so many are all in a near tie, a token that is not listed may be too.
_WINDOW = 16  # Tokens. An answer's worst stretch of this length is held against the default's worst.
_FAR_WORSE = 2
_LEAST_SURPRISE = 1.0  # Any sound text may have a stretch that is this unlikely, in log-probability for each token.
_MARKUP_LETTERS = 15  # Half of those that a model writes around a call of a tool, and that no client gets.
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
        sides = _Side(theirs), _Side(ours)
        common = _pass_what_is_common(*sides)
        delivered = [_letters(one.answer) for one in (theirs, ours)]
        # A parser or a detokenizer can spoil what the model wrote well. Engines lay JSON out in their own ways.
        if all(side.is_over for side in sides):
            return Verdict.AS_GOOD if sorted(delivered[0]) == sorted(delivered[1]) else Verdict.RUINED
        written = min(len(_letters(common)), len(delivered[0]))
        compared = max(0, written // 2 - _MARKUP_LETTERS)
        is_spoilt = delivered[0][:compared] != delivered[1][:compared]
        gap = self._gap_at_parting(sides)
        return Verdict.RUINED if gap >= _SURE else Verdict.DIFFERS if gap > _NEAR_TIE or is_spoilt else Verdict.AS_GOOD

    def _gap_at_parting(self, sides: tuple["_Side", "_Side"]) -> float:
        """Returns by how much a side preferred its own token where the two first differ."""
        # Either they parted between tokens that read alike, or engines go on past the end in their own ways.
        if _common_step(*sides) or all(side.would_end() for side in sides):
            return 0.0
        gaps = [gap for gap in (sides[0].gap_to(sides[1]), sides[1].gap_to(sides[0])) if gap is not None]
        # What steers the choice does so on both sides, and drops out of the mean.
        return (fmean if self._is_steered else max)(gaps) if gaps else _UNKNOWN


class _Side:
    """Walks through an answer. A token without scores may be several, so it can be passed in parts."""

    def __init__(self, generation: Generation) -> None:
        self._tokens, self._unscored = generation.tokens, set(generation.unscored)
        self._rivals = {place: list(own) for place, own in itertools.groupby(generation.rivals, lambda one: one.place)}
        self._place = self._passed = 0

    @property
    def is_over(self) -> bool:
        return self._place >= len(self._tokens)

    @property
    def is_scored(self) -> bool:
        return not (self.is_over or self._place in self._unscored)

    @property
    def token(self) -> str:
        return END_TOKEN if self.is_over else self._tokens[self._place][self._passed :]

    def may_begin_with(self, token: str) -> bool:
        return token == self.token or (bool(token) and not self.is_scored and self.token.startswith(token))

    def has_first_bytes(self, token: str) -> bool:
        """Returns whether a token that ends within a character is the start of what this side has without scores."""
        whole = self.token.encode()
        starts = (whole[:end].decode(errors="backslashreplace") for end in range(1, min(len(whole), len(token) + 1)))
        return not self.is_scored and token in starts

    def advance(self, token: str) -> None:
        is_whole = token == self.token
        self._place, self._passed = self._place + is_whole, 0 if is_whole else self._passed + len(token)

    def may_have_parted_unseen(self) -> bool:
        """Returns whether a near tie is between tokens that read alike, as the parts of characters may."""
        return any(one.token == self.token and one.gap <= _NEAR_TIE for one in self._rivals.get(self._place, ()))

    def would_end(self) -> bool:
        """Returns whether the end was the likeliest token here."""
        is_passed_over = any(one.token == END_TOKEN and one.gap < 0 for one in self._rivals.get(self._place, ()))
        return is_passed_over or self.token == END_TOKEN

    def gap_to(self, other: "_Side") -> float | None:
        """Returns by how much its token was likelier than the other side's, or None if that is not known."""
        if not self.is_scored:
            return None
        rivals = self._rivals.get(self._place, ())
        if gaps := [one.gap for one in rivals if other.may_begin_with(one.token) or other.has_first_bytes(one.token)]:
            return min(gaps)
        is_flat = sum(one.gap <= _NEAR_TIE for one in rivals) >= _RIVALS_LISTED
        return None if is_flat else math.inf


def _pass_what_is_common(*sides: _Side) -> str:
    """Takes two sides to where they part, and returns what they wrote up to there."""
    common = []
    while (step := _common_step(*sides)) and not any(side.may_have_parted_unseen() for side in sides):
        common.append(step[0])
        for side in sides:
            side.advance(step[0])
    return "".join(common)


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text)


def _common_step(one: _Side, other: _Side) -> list[str]:
    """Returns the token with which both go on, if there is one."""
    pairs = () if one.is_over and other.is_over else ((one, other), (other, one))
    return [side.token for side, opposite in pairs if opposite.may_begin_with(side.token)]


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
