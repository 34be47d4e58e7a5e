"""How far one set of outputs is from the default's, and whether that is more than rounding and chance."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, pstdev

import numpy as np
from msgspec import Struct

from tritune.common.answers import Answer, OutputTensor
from tritune.coordinator.ranking.generations import Judge, Verdict
from tritune.coordinator.ranking.output_parts import Mask, Values, changed_part, small_parts

ROUNDING = 0.015  # The relative error at which the cosine is 0.9999. Half precision stays well within it.
# An output that happens to be near zero would make any error huge, so it is taken against this share of a usual one.
_LEAST_NORM_SHARE, _LEAST_NORM = 0.01, 1e-6
# A small part carries the rounding of the larger values that it was computed from, so it is allowed more error.
_ROUNDING_IN_A_PART = 0.05
_LEAST_PART_NORM = 0.1  # For an output with a norm of 1 or more. Probabilities far below that decide nothing.
_WHOLLY_OTHER = 1.0  # The distance of an answer that cannot be compared, and the most that any answer counts.
# Against a default that differs from itself, a variant must stand out in one of two ways.
_OUTLIER = 10.0  # One answer is this many times further off than the default ever was.
_TIMES_THE_NOISE, _STANDARD_ERRORS = 2.0, 4.0  # Or its mean distance is beyond this.
# The answers that may differ by chance. One parts just beyond a near tie now and then. Without log-probabilities any
# difference counts, except in a burst: its batches form by chance, and each rounds otherwise.
_SCORED_BY_CHANCE, _IN_A_BURST_BY_CHANCE = 1, 2
_TOP_RESULTS = 3
_TIED_SCORES = 0.05  # Of the range of a request's scores. Documents that are this near may change places.

NOT_FINITE = "NaN or infinity"
OTHER_SHAPE = "another shape"
EMPTY = "an empty output"
MISSING = "a missing output"
ERROR = "an error"


class Difference(Struct, frozen=True):
    """How one output differed over the requests of one check. Checkpoints store this, never an output itself."""

    output: str
    numbers: tuple[int, ...]  # Of the requests.
    distances: tuple[float, ...]  # For each, from 0 to 1: the relative error, or 1 for other ids or text.
    disagreeing: tuple[int, ...] = ()  # The requests with another top class, other ids or other text.
    cosine: float | None = 1.0  # The least. Texts and rankings have none: they only agree or do not.
    error: float = 0.0  # The largest.
    faults: tuple[str, ...] = ()
    is_exact: bool = False
    is_generated: bool = False
    # Of generated text:
    is_scored: bool = False  # It was compared by log-probabilities.
    ruined: tuple[int, ...] = ()  # Those of the disagreeing that no rounding explains.
    by_chance: int = _IN_A_BURST_BY_CHANCE  # The answers that may disagree. 0.2.0 always allowed this many.

    @property
    def disagreeing_share(self) -> float:
        return len(self.disagreeing) / max(1, len(set(self.numbers)))


def compare(
    reference: Mapping[int, Answer], answers: Iterable[Answer], errors_count: bool, is_burst: bool = False
) -> tuple[Difference, ...]:
    """Returns how the answers differ from the reference's, for each output.

    A request that fails counts only with `errors_count`. In a burst, that is a matter for the error rate.
    """
    pairs = [(reference[one.number], one) for one in answers if one.number in reference]
    pairs = [(theirs, ours) for theirs, ours in pairs if errors_count or not ours.error]
    tensors = [tensor for answer in reference.values() for tensor in answer.tensors]
    if pairs and tensors and all(one.generation for one in tensors):
        return _compare_texts(Judge([one.generation for one in tensors if one.generation]), pairs, is_burst)
    if pairs and any(one.is_ranking for one in tensors):
        return (_compare_rankings(pairs),)
    names = sorted({tensor.name for pair in pairs for answer in pair for tensor in answer.tensors})
    return tuple(_compare_output(name, pairs) for name in names)


def stands_out(difference: Difference, noise: Sequence[Difference]) -> bool:
    """Returns whether a difference is more than rounding and the default's own noise explain.

    `noise` is how the default's answers differed from its own, for the same output.
    """
    worst = max(difference.distances, default=0.0)
    if worst <= ROUNDING:
        return False
    own = [distance for one in noise for distance in one.distances] or [0.0]
    # A model that samples gives answers of other lengths, but no more NaNs than it did.
    new_faults = set(difference.faults) - {fault for one in noise for fault in one.faults} - {OTHER_SHAPE, EMPTY}
    if difference.is_generated and not new_faults:
        usual = max((one.disagreeing_share for one in noise), default=0.0) * len(set(difference.numbers))
        is_ruined = bool(difference.ruined) and not any(one.ruined for one in noise)
        return is_ruined or len(difference.disagreeing) > difference.by_chance + _TIMES_THE_NOISE * usual
    if new_faults or worst > _OUTLIER * max(own):
        return True
    by_request = defaultdict(list)  # A request that was sent many times is still one sample.
    for number, distance in zip(difference.numbers, difference.distances, strict=True):
        by_request[number].append(distance)
    standard_error = pstdev(own) * math.sqrt(1 / len(by_request) + 1 / len(own))
    return fmean(map(fmean, by_request.values())) > _TIMES_THE_NOISE * fmean(own) + _STANDARD_ERRORS * standard_error


def _compare_texts(judge: Judge, pairs: Sequence[tuple[Answer, Answer]], is_burst: bool) -> tuple[Difference, ...]:
    """Texts without log-probabilities are also compared by their starts, and in a burst only so.

    Over a whole answer, rounding alone parts most of them sooner or later.
    """
    texts = [[answer.tensors[0].generation if answer.tensors else None for answer in pair] for pair in pairs]
    are_scored = [theirs.is_scored and ours.is_scored for theirs, ours in texts if theirs and ours]

    def difference(only_start: bool) -> Difference:
        verdicts = [
            judge.verdict(theirs, ours, only_start) if theirs and ours else Verdict.RUINED for theirs, ours in texts
        ]
        judged = list(zip((ours.number for _, ours in pairs), verdicts, strict=True))
        return Difference(
            "start" if only_start else "text",
            tuple(number for number, _ in judged),
            tuple(float(bool(verdict)) for verdict in verdicts),
            tuple(sorted({number for number, verdict in judged if verdict})),
            cosine=None,
            faults=(ERROR,) if any(ours.error for _, ours in pairs) else (),
            is_exact=True,
            is_generated=True,
            is_scored=any(are_scored),
            ruined=tuple(sorted({number for number, verdict in judged if verdict == Verdict.RUINED})),
            by_chance=_SCORED_BY_CHANCE if all(are_scored) else _IN_A_BURST_BY_CHANCE if is_burst else 0,
        )

    if any(are_scored):
        return (difference(only_start=False),)
    return (difference(only_start=True), *([] if is_burst else [difference(only_start=False)]))


def _compare_rankings(pairs: Sequence[tuple[Answer, Answer]]) -> Difference:
    """An answer agrees if its top results are the reference's, in their order, but for those that nearly tie."""

    def agrees(theirs: Answer, ours: Answer) -> bool:
        if ours.error:
            return False
        their_scores, our_scores = (_finite(one.tensors[0].values) for one in (theirs, ours))
        best, chosen = (
            their_scores[np.argsort(-own, kind="stable")[:_TOP_RESULTS]] for own in (their_scores, our_scores)
        )
        is_flat = not np.ptp(our_scores) and np.ptp(their_scores)  # Equal scores would keep the order of the request.
        return not is_flat and bool((np.abs(best - chosen) <= _TIED_SCORES * np.ptp(their_scores)).all())

    agreeing = [agrees(*pair) for pair in pairs]
    return Difference(
        "scores",
        tuple(ours.number for _, ours in pairs),
        tuple(float(not one) for one in agreeing),
        tuple(sorted({ours.number for (_, ours), one in zip(pairs, agreeing, strict=True) if not one})),
        cosine=None,
        faults=(ERROR,) if any(ours.error for _, ours in pairs) else (),
        is_exact=True,
    )


def _compare_output(name: str, pairs: Sequence[tuple[Answer, Answer]]) -> Difference:
    tensors = [[next((one for one in answer.tensors if one.name == name), None) for answer in pair] for pair in pairs]
    parts = _Parts([theirs for theirs, _ in tensors if theirs])
    norms = [float(np.linalg.norm(_finite(theirs.values))) for theirs, _ in tensors if theirs]
    least_norm = max(_LEAST_NORM, _LEAST_NORM_SHARE * fmean(norms or [0.0]))
    distances, disagreeing, cosines, errors, faults = [], set(), [1.0], [0.0], set()
    for (_, answer), (theirs, ours) in zip(pairs, tensors, strict=True):
        fault = ERROR if answer.error else _fault(theirs, ours)
        cosine, error, distance, agrees = 1.0, 0.0, 0.0, True
        if fault or (theirs and ours and theirs.digest != ours.digest and not ours.values):
            cosine, error, distance, agrees = 0.0, _WHOLLY_OTHER, _WHOLLY_OTHER, False
        elif theirs and ours and theirs.digest != ours.digest:
            cosine, error = _of_the_whole(theirs, ours, least_norm)
            has_same_top = bool(ours.top_classes) and ours.top_classes == theirs.top_classes
            agrees = not ours.is_exact and (error <= ROUNDING or has_same_top)
            for part_cosine, part_error in parts.that_differ(theirs, ours):
                cosine, error, agrees = min(cosine, part_cosine), max(error, part_error), False
            distance = _WHOLLY_OTHER if ours.is_exact else min(error, _WHOLLY_OTHER)
        distances.append(round(distance, 6))
        cosines.append(cosine)
        errors.append(error)
        faults |= {fault} - {""}
        disagreeing |= set() if agrees else {answer.number}
    return Difference(
        name,
        tuple(answer.number for _, answer in pairs),
        tuple(distances),
        tuple(sorted(disagreeing)),
        min(cosines),
        max(errors),
        tuple(sorted(faults)),
        is_exact=any(theirs.is_exact for theirs, _ in tensors if theirs),
    )


def _of_the_whole(theirs: OutputTensor, ours: OutputTensor, least_norm: float) -> tuple[float, float]:
    """Returns the cosine and the error of an output, or of its changed values where the others would hide those."""
    their_values, our_values = _finite(theirs.values), _finite(ours.values)
    cosine, error = _cosine_and_error(their_values, our_values, least_norm)
    if error <= ROUNDING and not theirs.is_exact and (part := changed_part(their_values, our_values)) is not None:
        of_part = _cosine_and_error(their_values[part], our_values[part], _least_part_norm(their_values))
        if of_part[1] > _ROUNDING_IN_A_PART:
            return of_part
    return cosine, error


def _least_part_norm(whole: Values) -> float:
    return max(_LEAST_NORM, _LEAST_PART_NORM * min(1.0, float(np.linalg.norm(whole))))


class _Parts:
    """Compares the small parts of one output by themselves. The default's answers say which parts those are."""

    def __init__(self, reference: Sequence[OutputTensor]) -> None:
        self._reference = {one.digest: one for one in reference if not one.is_exact}.values()
        self._by_shape: dict[tuple[int, ...], list[Mask]] = {}

    def that_differ(self, theirs: OutputTensor, ours: OutputTensor) -> Iterator[tuple[float, float]]:
        """Yields the cosine and the error of each part that differs by more than rounding."""
        if theirs.is_exact:
            return
        their_values, our_values = _finite(theirs.values), _finite(ours.values)
        pairs = [(their_values[part], our_values[part]) for part in self._of_shape(theirs.shape)]
        if theirs.peaks:
            their_peaks, our_peaks = _finite(theirs.peaks), _finite(ours.peaks)
            # A peak is the largest of many values, so one that is small in a single answer is not so by chance.
            parts = small_parts((len(their_peaks),), [their_peaks], may_be_chance=False)
            pairs += [(their_peaks, our_peaks), *((their_peaks[part], our_peaks[part]) for part in parts)]
        figures = (_cosine_and_error(*pair, _least_part_norm(their_values)) for pair in pairs)
        yield from ((cosine, error) for cosine, error in figures if error > _ROUNDING_IN_A_PART)

    def _of_shape(self, shape: tuple[int, ...]) -> list[Mask]:
        if shape not in self._by_shape:
            alike = [_finite(one.values) for one in self._reference if one.shape == shape]
            self._by_shape[shape] = small_parts(shape, alike)
        return self._by_shape[shape]


def _fault(theirs: OutputTensor | None, ours: OutputTensor | None) -> str:
    if theirs is None or ours is None:
        return "" if theirs is ours else MISSING
    if theirs.shape != ours.shape:
        return OTHER_SHAPE if math.prod(ours.shape) else EMPTY
    if (len(theirs.values), len(theirs.peaks)) != (len(ours.values), len(ours.peaks)):
        return OTHER_SHAPE
    return "" if theirs.not_finite == ours.not_finite else NOT_FINITE


def _finite(values: bytes) -> Values:
    """Decodes a tensor's values, with zeros for NaN and infinity.

    Those are no difference where they stand in the same places on both sides.
    """
    return np.nan_to_num(np.frombuffer(values, "<f4").astype(np.float64), nan=0.0, posinf=0.0, neginf=0.0)


def _cosine_and_error(theirs: Values, ours: Values, least_norm: float) -> tuple[float, float]:
    their_norm, our_norm = float(np.linalg.norm(theirs)), float(np.linalg.norm(ours))
    error = float(np.linalg.norm(ours - theirs)) / max(their_norm, least_norm)
    if min(their_norm, our_norm) < least_norm and error <= ROUNDING:  # Zero has no direction.
        return 1.0, error
    return max(-1.0, min(1.0, float(theirs @ ours) / (their_norm * our_norm or 1.0))), error
