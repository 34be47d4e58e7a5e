"""What a language model was really sent and really answered, and where that is not the work that was asked for."""

from collections.abc import Iterator
from statistics import fmean

from tritune.common.metrics import CACHE_HITS, IDEAL_CACHE_HITS, INPUT_TOKENS, OUTPUT_TOKENS
from tritune.common.outcome import LESS_WORK, OTHER_MODEL, SHORT_CONTEXT, UNKNOWN_FLAG, UNLISTED_MODELS, WORDS_FOR_IDS
from tritune.coordinator import words
from tritune.coordinator.ranking.estimates import Estimate
from tritune.coordinator.ranking.totals import totals
from tritune.coordinator.report.analysis.ranking import Ranking
from tritune.coordinator.report.analysis.result import Result

_OTHER_LENGTH = 0.05
_NOTABLE_HITS = 0.1  # Of the input, beyond the shared prefix. A chat template's opening is always in the cache.
_TEMPLATE_TOKENS = 32
_DEVIATIONS = {
    WORDS_FOR_IDS: "The server takes no token ids at /v1/completions, so it got a made-up word for each. The lengths "
    "and what the prompts share are yours, and the text is not. Prompts that are text are sent as they are.",
    OTHER_MODEL: "The server has no model of the name that the requests give, so all went to the model that it serves. "
    "If they are meant for an adapter, have the server load it under that name.",
    UNLISTED_MODELS: "The requests name several models. The server takes them, but does not list them all, so it may "
    "have answered all with one model. Check that it loads your adapters under those names.",
}


def sentences(row: Estimate) -> Iterator[str]:
    figures = totals(row)
    parts = {"prompts had": INPUT_TOKENS, "answers had": OUTPUT_TOKENS}
    if seen := [f"{what} {figures[tag]:,.0f} tokens" for what, tag in parts.items() if figures.get(tag)]:
        hits = (
            f"; the server's prefix cache had {figures[CACHE_HITS]:.0%} of the input" if CACHE_HITS in figures else ""
        )
        is_template = 0 < figures.get(CACHE_HITS, 0) * figures.get(INPUT_TOKENS, 0) <= _TEMPLATE_TOKENS
        if ideal := figures.get(IDEAL_CACHE_HITS):
            hits += (
                f"{', and' if hits else ';'} the requests' own ideal is {ideal:.0%}{'' if hits else ' of cache hits'}"
            )
        elif is_template:
            hits += ", about what a chat template adds"
        yield f"On average, {' and '.join(seen)}{hits}."


def lengths(_: Result, ranking: Ranking) -> Iterator[str]:
    row = ranking.featured
    for entry, figures in enumerate(row.figures):
        loads = [one.outcome.loads[entry] for one in ranking.behind(row.point)]
        asked, seen = fmean(load.asked_tokens for load in loads), figures.get(OUTPUT_TOKENS)
        if any(load.guessed_tokens for load in loads):
            yield (
                "The server gave no counts of tokens, so each piece of its stream was taken for one. If it joins "
                "tokens, it serves more than this shows, with less time between them. Make it report its usage."
            )
        elif asked and seen and abs(seen / asked - 1) > _OTHER_LENGTH:
            yield (
                f"Answers of {asked:,.0f} tokens were asked for, and they had {seen:,.0f}, so the figures are for that "
                "length. The server may ignore ignore_eos and min_tokens, or its context may be too small."
            )


def cache_hits(result: Result, ranking: Ranking) -> Iterator[str]:
    figures = totals(ranking.featured)
    length, hits = figures.get(INPUT_TOKENS), figures.get(CACHE_HITS, 0.0)
    ideal = figures.get(IDEAL_CACHE_HITS, result.sweep.shared_prefix / length) if length else 0.0
    if length and hits > ideal + _TEMPLATE_TOKENS / length + _NOTABLE_HITS:
        yield (
            f"The server's prefix cache had {hits:.0%} of the input, and the requests share only {ideal:.0%}. So first "
            "tokens came sooner than they will for new requests. A long chat template does that, and so do tools that "
            "come before any text. Give more requests, so that none is sent twice."
        )


def deviations(_: Result, ranking: Ranking) -> Iterator[str]:
    """Yields the ways in which the server did not get the user's requests as they were written."""
    yield from (text for kind, text in _DEVIATIONS.items() if kind in deviations_of(ranking))


def deviations_of(ranking: Ranking) -> set[str]:
    loads = (load for one in ranking.behind(ranking.featured.point) for load in one.outcome.loads)
    return {kind for load in loads for kind in load.deviations}


def less_work(result: Result, ranking: Ranking) -> Iterator[str]:
    """Yields what the audit held against configs that read or wrote too little."""
    failures = [*ranking.failures, *(ranking.capacity.failures if ranking.capacity else ())]
    by_variant = {point.variant: one for point, one in failures if one.kind in (LESS_WORK, SHORT_CONTEXT)}
    if by_variant:
        names, first = words.listing(list(map(result.describe, by_variant))), next(iter(by_variant.values()))
        yield f"Measurements that did not do all the work cannot win: those of {names}. {first.message} {first.hint}"


def refused_flags(_: Result, ranking: Ranking) -> Iterator[str]:
    if flags := sorted({one.flag for _, one in ranking.failures if one.kind == UNKNOWN_FLAG and one.flag}):
        yield (
            f"The server refused {words.listing(flags)}, or a value of it, so the search went on without. Check the "
            "spelling against the --help of this version."
        )
