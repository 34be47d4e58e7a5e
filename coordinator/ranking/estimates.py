"""What is known of each point: its figures, their intervals, and how far it can be relied on."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

from msgspec import Struct
from msgspec.structs import replace

from tritune.common.metrics import ERROR_RATE, METRICS, OUTPUT_AGREEMENT, OUTPUT_TAGS, THROUGHPUT
from tritune.common.outcome import FELL_BEHIND
from tritune.common.points import FIRST_HOLD, POISSON, Point, Variant
from tritune.coordinator.ranking import averages, bounds, crashes, trends
from tritune.coordinator.ranking.goal import Goal, Limit
from tritune.coordinator.ranking.history import History, Record
from tritune.coordinator.ranking.margin import keeps_margins
from tritune.coordinator.ranking.pooling import Interval, Pool
from tritune.coordinator.ranking.proof import LONGEST_HOLD_S, Proof, counted_tail, prove
from tritune.coordinator.ranking.reading import RARE_ERRORS
from tritune.coordinator.ranking.saturation import ceiling, saturation, served
from tritune.coordinator.ranking.stalls import Stalls, find_stalls
from tritune.coordinator.ranking.trends import Rise

_LEAST_DISCOUNT = 0.05  # What one reading must have over a repeated figure to count as better.
_REPEATABLE = 0.05  # A point whose runs may differ by more is ranked by its worst one.
_FEWEST_FALSE_PASSES = 6
_FEWEST_ATTEMPTS = 100
_LONGEST_OUTLASTING_S = 0.9 * LONGEST_HOLD_S  # Outlasting a crash must still fit into the longest hold.
_LEAST_THROUGHPUT = 1e-9  # Keeps a point without throughput from dividing by zero.


class Standing(enum.IntEnum):
    """How far a point can be relied on. A higher standing ranks first, whatever the scores."""

    FAILS = 0  # It breaks a limit, is overloaded, or failed when it was repeated.
    CRASHES = 1
    DOUBTFUL = 2  # It passes, but without the margin, or with evidence against it.
    SOUND = 3


class Estimate(Struct, frozen=True, gc=False):
    """One point's figures from all its readings, with their intervals and its standing under a goal."""

    point: Point
    figures: tuple[dict[str, float], ...]
    intervals: tuple[dict[str, Interval], ...]  # Where a later run's figures are likely to lie.
    score: float = 0.0
    overloaded: bool = False
    passes: bool = False  # The figures keep the limits, also with the stalls that a long run would meet.
    standing: Standing = Standing.FAILS
    expected: tuple[dict[str, float], ...] = ()  # The figures with those stalls.
    score_error: float = 0.0
    discount: float = 0.0  # What is taken off the score of a point whose figures a later run may not repeat.
    repeats: int = 0
    broke: bool = False  # A repeat or the hold failed, other than by a crash.
    held_s: float = 0.0  # On one server.
    needs_s: float = 0.0  # The further hold that would prove its limits, and outlast the configs that crashed.
    fewest_s: float = 0.0  # The least that this could be.
    rises: tuple[tuple[int, Rise], ...] = ()  # Each with its model.
    is_settled: bool = False  # It was repeated, its limits are proved, and nothing speaks against it.
    sustained: tuple[float, ...] = ()  # As in a reading.

    @property
    def as_sent(self) -> Point:
        """Returns its point, with the request rates that were really sent."""
        return self.point.sustained(self.sustained)

    @property
    def adjusted_score(self) -> float:
        """Returns the score by which points are ranked: less what a later run may not repeat."""
        return self.score - self.discount


def estimates(history: History, goal: Goal) -> list[Estimate]:
    """Returns an estimate for each ranked point that has a reading."""
    judge = _Judge(history, goal, find_stalls(history), crashes.items_to_outlast(history), wary=False)
    measured = (
        (point, record)
        for point, record in history.records.items()
        if record.is_ranked and any(not reading.failure for reading in record.readings.values())
    )
    rows = [judge.estimate(point, record) for point, record in measured]
    if judge.stalls.per_batch and _has_only_false_passes(history, goal, rows):
        judge.wary = True
        rows = [row if row.held_s else judge.estimate(row.point, history.records[row.point]) for row in rows]
    if any(row.repeats for row in rows):
        optimism = _Optimism.of(history, goal, rows)
        rows = [row if row.repeats else optimism.discounted(row, goal) for row in rows]
    suspect = crashes.suspects(history) | _unreliable(history, goal)
    if any(limit.is_max or limit.bound > 0 for _, limit in goal.output_limits()):
        suspect |= set(filter(history.outputs.is_provisional, history.by_variant))
    doubted = (
        row.point.variant in suspect or row.point in history.passed_over or _is_too_fast(history, goal, rows, row.point)
        for row in rows
    )
    return [_doubt(row) if is_doubted else row for row, is_doubted in zip(rows, doubted, strict=True)]


def pools_of(history: History, point: Point, stalls: Stalls) -> list[Pool]:
    """Returns a point's pooled readings, one pool for each model that takes requests."""
    good = history.records[point].counted
    loads = [one.loads[0] for one in good.values() if one.loads]
    of_stalls = (stalls.extra_ms, stalls.late_share(point, loads), stalls.reach(point, loads), stalls.pause_ms(point))
    return [
        Pool(good, entry, demand.concurrency > 0, history.host_scatter, *of_stalls)
        for entry, demand in enumerate(point.demands)
    ]


@dataclass
class _Judge:
    """Makes the estimate of a point from its record."""

    history: History
    goal: Goal
    stalls: Stalls
    items_to_outlast: float
    wary: bool

    def estimate(self, point: Point, record: Record) -> Estimate:
        goal, pools = self.goal, pools_of(self.history, point, self.stalls)
        readings, figures = pools[0].counted, tuple(pool.figures for pool in pools)
        if self.history.outputs.has_metrics:
            figures = self.history.outputs.annotate(point.variant, figures, is_final=True)
        expected = (self.stalls.at_least(point, figures[0], pools[0].loads, self.wary), *figures[1:])
        overloaded = 2 * sum(reading.overloaded for reading in readings) >= len(readings)
        if point.is_open_loop:  # A slow growth of the queue shows only in the longest run.
            overloaded |= any(one.overloaded for one in record.hold_steps.values())
        failures = [one.failure for one in record.readings.values() if one.failure]
        broke = any(failure.is_lasting and not failure.is_crash for failure in failures)
        passes, score = goal.passes(expected) and not overloaded, goal.score(figures)
        standing = Standing.SOUND if passes and not broke and math.isfinite(score) else Standing.FAILS
        if any(point.variant.configs == crashed.configs for crashed in self.history.crashes):
            standing = min(standing, Standing.CRASHES)
        empty: tuple[dict[str, Interval], ...] = ({},) * len(pools)
        row = Estimate(point, figures, empty, score, overloaded, passes, standing, expected, broke=broke)
        row = replace(row, sustained=tuple(map(fmean, zip(*(one.sustained for one in readings), strict=False))))
        if sum(failure.kind == FELL_BEHIND for failure in failures) > 1:  # The load generator cannot confirm this load.
            row = _doubt(row)
        if point.demands[0].arrivals == POISSON and not keeps_margins(goal, point, expected):
            row = _doubt(row)
        if any(pools[0].readings):
            return self._with_agreement(self._repeated(row, pools, record.held_s))
        tails = (counted_tail(pools[entry], limit) for entry, limit in goal.limits())
        fewest_s = max((tail.fewest_seconds(share) for tail, share in filter(None, tails)), default=0.0)
        return replace(row, needs_s=fewest_s, fewest_s=fewest_s)

    def _with_agreement(self, row: Estimate) -> Estimate:
        """Adds the interval of the share of generated answers that agree. It decides nothing, as they are few."""
        finding = self.history.outputs.finding(row.point.variant)
        if finding is None or not finding.is_generated or row.intervals[1:]:
            return row
        return replace(row, intervals=({**row.intervals[0], OUTPUT_AGREEMENT: finding.agreement_interval},))

    def _repeated(self, row: Estimate, pools: list[Pool], held_s: float) -> Estimate:
        goal, readings = self.goal, pools[0].readings
        holds = [reading for repeat, reading in readings.items() if repeat >= FIRST_HOLD]
        measured = [(entry, limit) for entry, limit in goal.limits() if limit.tag not in OUTPUT_TAGS]
        proofs = [prove(pools[entry], limit, bool(holds)) for entry, limit in measured if row.passes] or [Proof()]
        is_against = any(proof.is_against for proof in proofs) or any(one.overloaded for one in pools[0].counted)
        if pools[0].is_averaged:
            is_against |= any(averages.may_break(self.history, row.point, *limited) for limited in goal.limits())
        if is_against or not keeps_margins(goal, row.point, row.expected):
            row = _doubt(row)
        rises = tuple((entry, rise) for entry, pool in enumerate(pools) for rise in trends.rises(pool.slices))
        will_break = any(rise.goes_on and _affects(rise, limit) for _, rise in rises for _, limit in goal.limits())
        throughput = sum(figures.get(THROUGHPUT, 0.0) for figures in row.figures)
        outlast_s = min(self.items_to_outlast / max(throughput, _LEAST_THROUGHPUT), _LONGEST_OUTLASTING_S) - held_s
        needs_s = max(outlast_s, *(proof.needs_s for proof in proofs))
        # An open loop's throughput is the rate that was sent, so it has no interval.
        given = [THROUGHPUT] if row.point.is_open_loop and not row.overloaded else []
        terms = ((pools[entry], tag, share) for entry, tag, share in goal.terms() if tag in pools[entry].figures)
        intervals = tuple(
            {tag: one for tag in pool.figures if tag not in given and (one := pool.interval(tag))} for pool in pools
        )
        score_error = sum(abs(share) * pool.standard_error(tag) for pool, tag, share in terms)
        worst_pattern = max((pool.worst_pattern for pool in pools if pool.pattern_error > _REPEATABLE), default=0.0)
        return replace(
            row,
            intervals=intervals,
            discount=worst_pattern,
            score_error=0.0 if worst_pattern else score_error,  # Its worst run has settled that doubt already.
            repeats=max(1, sum(0 < repeat < FIRST_HOLD for repeat in readings)),
            held_s=held_s,
            needs_s=needs_s,
            fewest_s=max(outlast_s, *(proof.fewest_s for proof in proofs)),
            rises=rises,
            is_settled=row.standing == Standing.SOUND and not needs_s and not will_break,
        )


@dataclass(frozen=True)
class _Optimism:
    """Measures how much better first readings looked than their points turned out to be.

    Other first readings are likely to be as flattering.
    """

    score: float
    ratios: dict[tuple[int, Limit], float]

    @classmethod
    def of(cls, history: History, goal: Goal, rows: list[Estimate]) -> "_Optimism":
        firsts = ((history.first(row.point), row) for row in rows if row.repeats)
        pairs = [(first.figures, row) for first, row in firsts if first and not first.failure]
        gaps = [gap for first, row in pairs if math.isfinite(gap := goal.score(first) - row.score)]
        ratios = {}
        for entry, limit in goal.limits():
            values = ((first[entry].get(limit.tag), row.figures[entry].get(limit.tag)) for first, row in pairs)
            found = [after / before for before, after in values if before and after]
            ratios[entry, limit] = (max if limit.is_max else min)(1.0, median(found or [1.0]))
            if METRICS[limit.tag].is_timing:
                ratios[entry, limit] *= history.host_allowance if limit.is_max else 1 / history.host_allowance
        return cls(max(_LEAST_DISCOUNT, median(gaps or [0.0])), ratios)

    def discounted(self, row: Estimate, goal: Goal) -> Estimate:
        """Returns a point that was never repeated, as it is likely to turn out."""
        likely = [dict(figures) for figures in row.expected]
        for (entry, limit), ratio in self.ratios.items() if row.passes else ():
            likely[entry][limit.tag] = row.expected[entry][limit.tag] * ratio
        return replace(row if keeps_margins(goal, row.point, likely) else _doubt(row), discount=self.score)


def steady_ceiling(history: History, rows: Iterable[Estimate], point: Point) -> float:
    """Returns the highest rate of an open loop that an unsteady host holds in its slower minutes too.

    A host that is slower by some share is as busy as it would be at that much more load.
    """
    if history.host_allowance == 1:
        return math.inf
    alike = (row for row in rows if row.point.variant == point.variant and row.point.line == point.line)
    failing = (row for row in alike if not row.passes and row.point.load > point.load)
    # An overloaded server would have failed at any rate above what it served.
    rates = (fmean(served(row.point, one) for one in history.records[row.point].counted.values()) for row in failing)
    return min(rates, default=math.inf) / history.host_allowance


def _is_too_fast(history: History, goal: Goal, rows: list[Estimate], point: Point) -> bool:
    """Returns whether an open loop's rate is so near the edge that its readings cannot vouch for a long run."""
    if point.is_open_loop and point.load > steady_ceiling(history, rows, point):
        return True
    if point.demands[0].arrivals != POISSON:
        return False
    line = (one for one in history.by_variant[point.variant] if one.line == point.line)
    saturated = saturation((one, reading) for one in line for reading in history.records[one].readings.values())
    return saturated is not None and point.load > ceiling(goal, point, saturated)


def _has_only_false_passes(history: History, goal: Goal, rows: list[Estimate]) -> bool:
    """Returns whether no hold has gone well, and many points broke a limit that their first readings had kept."""
    held = [row for row in rows if row.held_s]
    firsts = (history.first(row.point) for row in rows if row.repeats and not row.passes)
    false_passes = sum(bool(first and first.figures and goal.passes(first.figures)) for first in firsts)
    return (
        bool(held) and false_passes >= _FEWEST_FALSE_PASSES and not any(row.standing == Standing.SOUND for row in held)
    )


def _doubt(row: Estimate) -> Estimate:
    return replace(row, standing=min(row.standing, Standing.DOUBTFUL), is_settled=False)


def _affects(rise: Rise, limit: Limit) -> bool:
    risen, limited = METRICS[rise.tag], METRICS[limit.tag]
    return limited.is_timing if risen.is_timing else (limited.source, limited.unit) == (risen.source, risen.unit)


def _unreliable(history: History, goal: Goal) -> set[Variant]:
    """Returns the variants that fail far more requests than another does.

    A limit on the error rate decides instead, if given.
    """
    errors: dict[Variant, int] = defaultdict(int)
    attempts: dict[Variant, int] = defaultdict(int)
    for point, record in history.records.items():
        for load in (load for reading in record.readings.values() for load in reading.loads):
            errors[point.variant] += load.errors
            attempts[point.variant] += load.attempts
    if not any(errors.values()) or any(limit.tag == ERROR_RATE for _, limit in goal.limits()):
        return set()
    rates = {one: bounds.share_interval(errors[one], count) for one, count in attempts.items() if count}
    best = min((high for one, (_, high) in rates.items() if attempts[one] >= _FEWEST_ATTEMPTS), default=1.0)
    return {variant for variant, (low, _) in rates.items() if low > max(RARE_ERRORS, best)}
