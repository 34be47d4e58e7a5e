"""What was measured: when, on what, with which inputs and under which load."""

import re
from datetime import datetime, timezone

from tritune.common import model_config
from tritune.common.input_data import given_shapes
from tritune.common.model_config import ModelConfig
from tritune.common.points import CONSTANT, LOG, Demand
from tritune.common.trial import Flag
from tritune.coordinator import words
from tritune.coordinator.checkpoint.records import SentInputs
from tritune.coordinator.report import deployment, evidence, tokens
from tritune.coordinator.report.results import Ranking, Result


def facts(result: Result, ranking: Ranking) -> dict[str, str]:
    goal = words.describe_goal(result.goal, result.sweep.entries)
    return {
        "Goal": f"{words.capitalised(goal)}.",
        "Date": _date(result, ranking),
        "Hardware": hardware(ranking),
        "Versions": _versions(result, ranking),
        "Inputs": inputs(result, ranking),
        "Load": _load(result, ranking),
        "Evidence": evidence_sentences(ranking),
    }


def hardware(ranking: Ranking) -> str:
    found = ranking.hardware
    if found.cores:
        return f"{words.capitalised(found.describe_gpus())}, and {words.plural(found.cores, 'core')} of {found.cpu}."
    return (
        f"{found.describe_gpus()}. The CPU is not known." if found.gpus else "The server did not say what it runs on."
    )


def inputs(result: Result, ranking: Ranking) -> str:
    texts = [
        f"{name}: " * result.is_shared + _inputs_of(result, ranking, entry)
        for entry, name in enumerate(result.sweep.entries)
    ]
    return " ".join([*texts, *tokens.sentences(ranking.featured)])


def evidence_sentences(ranking: Ranking) -> str:
    behind = evidence.evidence_of(ranking, ranking.featured)
    configs = ranking.history.by_variant.keys() - ranking.twins
    whole = (
        f"In all, {words.plural(len(ranking.measurements), 'measurement')} covered "
        f"{words.plural(len(configs), 'config')}."
    )
    if not behind.requests:
        return f"The number of requests behind the answer was not recorded. {whole}"
    return f"The answer rests on {behind.describe()}. {whole}"


def _date(result: Result, ranking: Ranking) -> str:
    times = [one.time for one in ranking.measurements.values()]
    first, last = (datetime.fromtimestamp(moment, timezone.utc) for moment in (min(times), max(times)))
    if result.is_imported:
        return f"Model Analyzer records no date. Its file was last changed on {last:%Y-%m-%d}."
    if first.date() != last.date():
        return f"From {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC."
    span = f"from {first:%H:%M} to {last:%H:%M}" if f"{first:%H:%M}" != f"{last:%H:%M}" else f"at {last:%H:%M}"
    return f"{first:%Y-%m-%d}, {span} UTC."


def _versions(result: Result, ranking: Ranking) -> str:
    if result.is_imported:
        return "Triton Model Analyzer measured this, and records no versions."
    found = ranking.hardware
    versions = {"Triton": found.triton, "perf_analyzer": found.perf_analyzer} if result.is_triton else {}
    versions |= {"": found.engine, "NVIDIA driver": found.driver, "tritune": result.sweep.version}
    known = [f"{name} {version}".strip() for name, version in versions.items() if version]
    return f"{', '.join(known)}." if known else "They were not recorded."


def _inputs_of(result: Result, ranking: Ranking, entry: int) -> str:
    sweep, demand = result.sweep, ranking.featured.point.demands[entry]
    sent = sweep.inputs[entry] if sweep.inputs else _as_older_releases_stored(result, entry)
    if sent and sent.files:
        source = _source_of(sent, demand)
    elif demand.input_length:
        return (
            f"They are made-up prompts of about {words.plural(demand.input_length, 'token')}, before any chat template."
        )
    elif sent is None:
        source = "It was not recorded whether they were real or made up."
    else:
        source = "They are made up, not real requests."
    if not result.is_triton or (sent and sent.are_prompts):
        return source
    index = [model.name for model in sweep.models].index(sweep.entries[entry])
    specs = result.completed_config(ranking, index).input
    tensors = [text for spec in specs if (text := _tensor(spec, sent.sizes if sent else {}))]
    batch = f"a batch of {demand.batch_size}, and each item has" if demand.batch_size > 1 else ""
    return (
        f"{source} Each request has {f'{batch} ' if batch else ''}{words.in_a_sentence(tensors)}."
        if tensors
        else source
    )


def _source_of(sent: SentInputs, demand: Demand) -> str:
    files = " and ".join(sent.files)
    if not sent.are_prompts or sent.own_text == "all":
        return f"They are the user's own, from {files}."
    if sent.own_text == "some":
        return f"They are partly made up: {files} gives their lengths, but only some of their text."
    if sent.own_text == "none" and demand.input_length:
        length = words.plural(demand.input_length, "token")
        return f"They are made-up prompts, of about {length} where {files} has no length for them."
    if sent.own_text == "none":
        return f"They are made-up prompts, with the lengths of those in {files}."
    return f"They follow {files}. It was not recorded whether it gave their text, or only their lengths."


def _as_older_releases_stored(result: Result, entry: int) -> SentInputs | None:
    """They kept only perf_analyzer's flags, in which the user's files have other names."""
    if result.is_imported or not result.sweep.version or not result.is_triton:
        return None
    client, log = result.sweep.client, result.sweep.traffic[entry] if result.sweep.traffic else None
    shapes = given_shapes(Flag("shape", text) for text in re.findall(r"--shape=(\S+:[\d,]+)", client))
    if f"--input-data={entry}/" in client or (log and log.has_inputs):
        return SentInputs(("a file",))
    demands = (point.demands[entry] for point in result.rankings[0].history.records)
    may_have_prompts = any(demand.output_length and not demand.input_length for demand in demands)
    return None if may_have_prompts else SentInputs.of((), shapes)


def _tensor(spec: ModelConfig, sent: dict[str, tuple[tuple[int, int], ...]]) -> str:
    if spec.optional and -1 in spec.dims and spec.name not in sent:
        return ""
    ranges = sent.get(spec.name) or [(size, size) for size in spec.dims]
    sizes = ("any" if least < 0 else f"{least}" if least == most else f"{least} to {most}" for least, most in ranges)
    return f"{spec.name} ({model_config.type_name(spec.data_type)}, shape [{', '.join(sizes)}])"


def _load(result: Result, ranking: Ranking) -> str:
    kind = deployment.closed_loop_sentence(ranking) or _kind_of_load(ranking.featured.point.demands[0])
    return " ".join([kind, *deployment.traffic_sentences(result, ranking)])


def _kind_of_load(demand: Demand) -> str:
    if demand.arrivals == LOG:
        return (
            "A log of real requests was replayed. Each was sent at its time, whether or not earlier ones were answered."
        )
    if demand.arrivals:
        spacing = "at even intervals" if demand.arrivals == CONSTANT else "at random (Poisson) intervals"
        return f"Requests were sent {spacing}, whether or not earlier ones were answered, as real users send them."
    return (
        "perf_analyzer sent requests at a fixed rate." if demand.load else "Requests were sent at the given intervals."
    )
