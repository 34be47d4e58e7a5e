"""What a subject's sweep leaves undone, put on record for reports and for `compare`."""

from collections import defaultdict
from collections.abc import Iterator

from tritune.common.points import SEARCH, Point, Proposal, Variant
from tritune.coordinator import words
from tritune.coordinator.checkpoint.records import TOO_FEW_GPUS, TOO_FEW_STARTS, Ending
from tritune.coordinator.ranking.verdict import CLEARLY_BETTER, judge
from tritune.coordinator.search.engine_model.starts import not_worth_a_start, starts_in
from tritune.coordinator.search.space import Space
from tritune.coordinator.sweep.campaign import Campaign
from tritune.coordinator.sweep.study import Study

OUT_OF_TIME = "the time budget ran out"
_MOST_LISTED = 200
_MOST_LOADS_LISTED = 4  # For each variant, so that its line stays short.


def ending_of(study: Study, campaigns: list[Campaign], unfinished: dict[Campaign, str]) -> Ending:
    """Returns the record of how a subject's sweep ended.

    `unfinished` has the reason for each campaign that did not get to its own end.
    """
    not_measured, passed_over, is_short = [], [], False
    has_several_classes = len({campaign.hardware.class_id for campaign in campaigns}) > 1
    for campaign in campaigns:
        where = f" on {campaign.hardware.short_name}" if has_several_classes else ""
        reason = unfinished.get(campaign) or (OUT_OF_TIME if campaign.budget.is_search_over else "")
        if campaign.is_out_of_starts:
            reason = reason or TOO_FEW_STARTS
        campaign.history.pending.clear()
        if reason and not campaign.is_hopeless:
            points, wants_more = campaign.proposer.left_out(campaign.history)
            is_short |= bool(points)
            not_measured += [(what + where, reason) for what in _describe(study, points)]
            if wants_more:
                not_measured.append((f"The rest of {campaign.subject_of_search}{where}", reason))
        not_measured += [(what + where, reason or TOO_FEW_STARTS) for what in _never_seen(campaign)]
        confirmation = campaign.proposer.confirmation
        rows = confirmation.passed_over(judge(campaign.history, campaign.proposer.problem.goal)) if confirmation else []
        passed_over += [campaign.key(Proposal(row.point, SEARCH)) for row in rows]
        campaign.history.passed_over = {row.point for row in rows}
        if rows and (winner := judge(campaign.history, campaign.proposer.problem.goal).winner):
            best = max(rows, key=lambda row: row.adjusted_score)
            if best.adjusted_score > winner.score + CLEARLY_BETTER:
                what = f"The confirmation of {words.describe_row(study.named(best.point.variant).name, best)}{where}"
                not_measured.append((what, reason or "too many others had been tried"))
    not_measured += _too_large(campaigns)
    scope = study.sweep.scope if study.is_planned else ""
    return Ending(study.name, scope, study.failure, is_short, tuple(not_measured), tuple(passed_over))


def _never_seen(campaign: Campaign) -> Iterator[str]:
    """Yields an engine's values of which nothing is known, where their neighbours say nothing of them either."""
    problem, history = campaign.proposer.problem, campaign.history
    if not (problem.space.is_one_engine and not campaign.proposer.is_grid and history.has_result):
        return
    space, member = problem.space, problem.space.members[0]
    firsts = [(point.variant, reading.failure) for point, reading in history.firsts(SEARCH)]
    working = [member.labels(variant.models[0]) for variant, failure in firsts if not failure]
    failed = [member.labels(variant.models[0]) for variant, failure in firsts if failure]
    refused = not_worth_a_start(member, problem.goal, starts_in(history).values())
    for setting in member.overlays:
        seen = {labels[setting.path] for labels in working}
        for label in () if setting.is_ordered and len(seen) > 1 else setting.labels:
            fits = _fits(space, setting.path, label, space.gpus)
            failures = sum(labels[setting.path] == label for labels in failed)
            if fits and label not in seen and failures < 2 and (setting.path, label) not in refused:
                yield f"{setting.path} {label}"


def _too_large(campaigns: list[Campaign]) -> list[tuple[str, str]]:
    """Returns the values under `tune` that need more GPUs than any slot has."""
    if not campaigns or not (space := campaigns[0].proposer.problem.space).is_one_engine:
        return []
    member, most = space.members[0], max(len(campaign.hardware.gpus) for campaign in campaigns)
    found = []
    for setting in (one for one in member.overlays if not one.is_automatic and member.gpus_needed):
        for label in setting.labels:
            if not _fits(space, setting.path, label, most):
                found.append((f"{setting.path} {label}", TOO_FEW_GPUS))
    return found


def _fits(space: Space, path: str, label: str, gpus: int) -> bool:
    """Returns whether an engine's default, with this one value changed, can run on that many GPUs."""
    member = space.members[0]
    own = member.overlay(member.default, member.labels(member.default) | {path: label})
    return space.gpus_to_give(space.default.with_model(0, own), gpus) <= gpus


def _describe(study: Study, points: list[Point]) -> list[str]:
    by_variant: dict[Variant, list[Point]] = defaultdict(list)
    for point in points:
        by_variant[point.variant].append(point)
    lines = []
    for variant, own in list(by_variant.items())[:_MOST_LISTED]:
        named = study.named(variant)
        changes = ", ".join(f"{path} {value}" for fields in named.changes for path, value in fields.items())
        loads = "; ".join(words.describe_load(point.demands) for point in own[:_MOST_LOADS_LISTED] if point.demands)
        loads += f"; and {len(own) - _MOST_LOADS_LISTED} more loads" if own[_MOST_LOADS_LISTED:] else ""
        lines.append(named.name + (f" ({changes})" if changes else "") + (f" at {loads}" if loads else ""))
    if len(by_variant) > _MOST_LISTED:
        lines.append(f"{len(by_variant) - _MOST_LISTED:,} more configs")
    return lines
