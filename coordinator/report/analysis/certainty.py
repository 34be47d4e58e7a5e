"""How sure an answer is, in whole sentences. The terminal and page one have the same."""

from collections.abc import Iterator

from tritune.common.metrics import P99
from tritune.common.points import FIRST_HOLD
from tritune.coordinator import words
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.ranking.totals import totals
from tritune.coordinator.report.analysis import against_default, evidence, outputs, steadiness
from tritune.coordinator.report.analysis.margins import margins_of
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result

_RANGES = "A figure with ± or a range is a 95% interval: another run on this host is likely to fall in it."
_FAR_BETTER = 0.1  # In the score, which is a logarithm: about 10%.


def facts(result: Result, ranking: Ranking) -> dict[str, str]:
    """Returns a few sentences for each topic about which there is something to say."""
    found = {
        "Verdict": [_confirmation(result, ranking), _of_twin(result, ranking), *_doubts(result, ranking)],
        "Rivals": [
            _ties(result, ranking),
            _passed_over(result, ranking),
            against_default.doubt_about_default(result, ranking),
        ],
        "Outputs": [outputs.sentence(ranking)],
        "Host": [steadiness.sentence(ranking)],
        "Ranges": [_RANGES] if any(ranking.featured.intervals) else [],
    }
    return {name: " ".join(filter(None, texts)) for name, texts in found.items() if any(texts)}


def _of_twin(result: Result, ranking: Ranking) -> str:
    row = ranking.featured
    if ranking.variant_of(row) == row.point.variant:
        return ""
    return f"{result.name_of(row)} only spells out the default config, so these figures are the default's."


def _confirmation(result: Result, ranking: Ranking) -> str:
    row = ranking.featured
    if ranking.verdict.winner is None:
        return f"The nearest config was measured {words.times(1 + row.repeats)} at that load."
    if result.is_confirmed(row):
        held = f", and then held under load for {words.duration(row.held_s)}" if row.held_s else ""
        kept = " It kept every limit." if any(result.goal.limits()) else ""
        return f"Confirmed: {result.name_of(row)} was measured {_again(ranking, row)}{held}.{kept}"
    if ranking.has_repeats:
        return "Not confirmed: a warning below says why."
    return f"Not confirmed. {evidence.why_unconfirmed(result, ranking, row)}"


def _again(ranking: Ranking, row: Estimate) -> str:
    """Says how often a point was repeated, and on how many servers. A model that is slow to start shares one."""
    readings, text = ranking.history.records[row.point].counted, f"{words.times(row.repeats)} more"
    servers = {number: one.conditions.server_id for number, one in readings.items() if one.conditions}
    before_hold = [server for number, server in servers.items() if number < FIRST_HOLD]
    if len(set(before_hold)) < len(before_hold):
        of_repeats = {server for number, server in servers.items() if 0 < number < FIRST_HOLD}
        return f"{text}, on {words.plural(len(of_repeats), 'start')} of the server"
    each_time = "each time " if row.repeats > 1 else ""
    return f"{text}, {each_time}on a newly started server"


def _passed_over(result: Result, ranking: Ranking) -> str:
    """Says why a far better measurement lost, as the chart shows it above the winner."""
    winner, tag = ranking.verdict.winner, next(result.goal.terms())[1]
    passing = (row for row in ranking.rows if row.standing >= Standing.DOUBTFUL and tag in totals(row))
    best = max(passing, key=lambda row: row.score, default=None)
    if winner is None or best is None or best.score < winner.score + _FAR_BETTER:
        return ""
    why = "further measurements left it in doubt" if best.repeats else "only in one short measurement"
    return f"{result.name_of(best)} reached {words.amount(tag, totals(best)[tag])}, but {why}."


def _doubts(result: Result, ranking: Ranking) -> Iterator[str]:
    row = ranking.featured
    close = [words.describe_limit(one.limit) for one in margins_of(result, row) if one.is_close]
    if close and result.is_confirmed(row):
        yield f"It has little to spare, so a later run may miss the goal of {' and '.join(close)}."
    if row.expected != row.figures:
        p99 = words.amount(P99, row.expected[0].get(P99, 0.0))
        yield f"With the stalls that other measurements met, its p99 latency would be about {p99} in a long run."
    if row.overloaded:
        yield "It is overloaded: the server did not keep up with the request rate."
    if row.standing == Standing.FAILS and row.point.is_open_loop:
        yield "No rate that was tried keeps the limits, so no number of replicas is advised."


def _ties(result: Result, ranking: Ranking) -> str:
    is_default = ranking.is_like_default(ranking.featured.point.variant)
    names = [result.name_of(one) for one in ranking.tied if not (is_default and one.point.variant.is_default)]
    text = f"The winner ties with {words.in_a_sentence(names)}."
    rule = "A tie goes to the default, unless another takes fewer instances or GPUs."
    if not is_default:
        rule = "A tie goes to the config that was tested most, and then to fewer instances."
    return f"{text} {rule}" if names else ""
