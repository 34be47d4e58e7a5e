"""The decision that a report leads with: deploy this, keep the default, or nothing meets the goal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tritune.common.errors import RunError
from tritune.common.metrics import METRICS
from tritune.coordinator import words
from tritune.coordinator.config.output_paths import BEST, COMMANDS
from tritune.coordinator.ranking.estimates import Estimate, Standing
from tritune.coordinator.report import answer, deployment, economics
from tritune.coordinator.report.answer import BETTER, WORSE, Gain
from tritune.coordinator.report.economics import Offer
from tritune.coordinator.report.results import Ranking, Result, totals

DEPLOY, KEEP_DEFAULT, NOTHING_PASSES = "deploy", "keep_default", "nothing_passes"


@dataclass(frozen=True)
class Decision:
    kind: str
    headline: str
    row: Estimate  # What the headline names. That is the default's best where the winner makes no difference.


def leading_first(offers: list[Offer]) -> list[Offer]:
    """Puts the hardware that answers the question first: the cheapest where prices were given, or else the best."""
    cheapest = economics.cheapest(offers)
    is_safe = cheapest is not None and not _failure(cheapest.ranking)
    return sorted(offers, key=lambda offer: not (is_safe and offer is cheapest))


def decide(result: Result, offer: Offer, offers: list[Offer]) -> Decision:
    ranking, row = offer.ranking, offer.ranking.featured
    if _failure(ranking):
        return Decision(NOTHING_PASSES, _why_nothing(result, ranking), row)
    reason = _reason_to_change(result, ranking)
    # A plan's capacity was measured for the winner alone, so it cannot be said of a default that only ties.
    is_kept = ranking.is_like_default(row.point.variant) or not (reason or offer.deployment)
    where = f" on {ranking.name}" if offers[1:] else ""
    if where and offer is economics.cheapest(offers) and sum(one.cost_per_million is not None for one in offers) > 1:
        where += ", the cheapest hardware"
    named = (ranking.verdict.default or row) if is_kept and not ranking.is_like_default(row.point.variant) else row
    name = result.in_prose(ranking, named)
    if result.is_running_server:
        headline = f"The server does best with {words.load_in_words(row.point.demands)}{_giving(result, row)}"
    elif ranking.has_repeats and not result.is_confirmed(row):
        headline = f"No config is confirmed yet. The best so far{where} is {name}"
        if offer.deployment:
            headline += f", which takes {deployment.replicas(offer)} to serve {deployment.target(offer)}"
        else:
            headline += reason or _giving(result, named)
    elif offer.deployment:
        headline = f"Deploy {deployment.replicas(offer)} of {name}{where}, to serve {deployment.target(offer)}"
    elif is_kept:
        headline = f"Keep the default config{where}: {_reason_to_keep(result, ranking)}"
    else:
        headline = f"Deploy {name}{where}{reason}"
    if cost := deployment.short_cost(offer):
        headline += f". {cost}"
    if not ranking.has_repeats:
        headline += " (not confirmed)"
    return Decision(KEEP_DEFAULT if is_kept else DEPLOY, headline, named)


def about_the_files(result: Result, ranking: Ranking, decided: Decision) -> Iterator[str]:
    """Says so where the exported files, which have the best class's winner, are not what the headline names."""
    first, row = result.rankings[0], ranking.featured
    if decided.row is not row:
        yield f"Leave the exported files alone: they have {result.name_of(first.featured)}, which scored highest."
    elif decided.kind == DEPLOY and row.point.variant != first.featured.point.variant:
        if result.is_triton:
            yield f"Take {result.name_of(row)} from output_model_repository, as {BEST} has the config for {first.name}."
        else:
            yield f"Use the command that is given here, as the script in {COMMANDS} is for {first.name}."


def require_winners(results: list[Result]) -> None:
    """Raises an error for the models of which nothing may be deployed."""
    problems = [
        f"'{result.sweep.subject}': {_why_nothing(result, result.rankings[0])}."
        for result in results
        if _failure(result.rankings[0])
    ]
    if problems:
        raise RunError("\n".join([*problems, "A winner is required. Loosen the constraints, or widen the search."]))


def _failure(ranking: Ranking) -> bool:
    return ranking.verdict.winner is None or ranking.featured.standing == Standing.CRASHES


def _why_nothing(result: Result, ranking: Ranking) -> str:
    row = ranking.featured
    name = result.in_prose(ranking, row)
    if row.standing == Standing.CRASHES:
        return f"No config is safe to deploy. The best, {name}, has crashed"
    if row.broke and row.passes:
        return f"No config is safe to deploy. The best, {name}, failed when it was measured again"
    same = " with the default's outputs" * bool(ranking.forgone and not any(result.goal.output_limits()))
    text = f"Nothing meets the goal{same}. The nearest is {name}"
    if row.overloaded:
        return f"{text}, which cannot keep up with {words.load_in_words(row.point.demands)}"
    for margin in sorted(answer.margins(result, row), key=lambda one: -math.inf if one.spare is None else one.spare):
        tag, whose = margin.limit.tag, answer.of_model(result, margin.entry, margin.limit.tag)
        if margin.value is None:
            return f"{text}, whose {words.metric_name(tag)}{whose} was not measured"
        if margin.limit.spare(margin.value) < 0:
            figure, bound = words.amount(tag, margin.value), words.bound(margin.limit)
            return f"{text}: its {words.metric_name(tag)}{whose} is {figure}, and the limit is {bound}"
    return text


def _reason_to_change(result: Result, ranking: Ranking) -> str:
    """Returns why the winner beats the default, to follow its name. It is empty if it makes no difference."""
    row, default = ranking.featured, ranking.verdict.default
    if ranking.is_like_default(row.point.variant):
        return ""
    if default is None:
        return _giving(result, row)
    if not default.passes:
        return ": it meets the goal, and the default does not"
    if answer.risky_match(result, ranking):
        return ": it meets the goal safely, and the default does as well only close to a limit"
    gains = answer.objective_gains(result, ranking)
    if better := [_change(result, gain, row, default) for gain in gains if gain.verdict == BETTER]:
        worse = [_change(result, gain, row, default) for gain in gains if gain.verdict == WORSE]
        price = f", but {words.in_a_sentence(worse)}" if worse else ""
        return f": against the default it {words.in_a_sentence(better)}{price}"
    if default.standing < row.standing:
        return ": it meets the goal safely, and the default does not"
    ours, theirs = row.point.needs, default.point.needs
    if ours[:2] < theirs[:2] and ranking.gpus_taken(row.point) < ranking.gpus_taken(default.point):
        return ": it does as well as the default on fewer GPUs"
    return ": it does as well as the default with fewer instances" if ours[1] < theirs[1] else ""


def _change(result: Result, gain: Gain, row: Estimate, default: Estimate) -> str:
    metric = words.metric_name(gain.tag) + answer.of_model(result, gain.entry, gain.tag)
    if not METRICS[gain.tag].higher_is_better:
        before, after = (words.amount(gain.tag, one.figures[gain.entry][gain.tag]) for one in (default, row))
        return f"{'cuts' if gain.change < 0 else 'raises'} the {metric} from {before} to {after}"
    if gain.change >= answer.AS_A_FACTOR:
        return f"gives {1 + gain.change:,.1f} times the {metric}"
    return f"gives {words.share(abs(gain.change))} {'more' if gain.change > 0 else 'less'} {metric}"


def _reason_to_keep(result: Result, ranking: Ranking) -> str:
    row = ranking.featured
    if not ranking.is_like_default(row.point.variant):
        return f"the best other, {result.name_of(row)}, makes no difference beyond the noise"
    if all(map(ranking.is_like_default, ranking.verdict.by_variant)):
        others = "no other gave a result" if ranking.failures else "it is the only one that was measured"
        return others + _giving(result, row).replace(": ", ", and ", 1)
    return "no other with the same outputs did better" if ranking.forgone else "no other did clearly better"


def _giving(result: Result, row: Estimate) -> str:
    tag = next(result.goal.terms())[1]
    return f": its {words.metric_name(tag)} is {words.amount(tag, totals(row)[tag])}" if tag in totals(row) else ""
