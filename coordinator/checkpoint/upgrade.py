"""Turns the records of earlier releases into today's as they are read, so that other code meets only one form."""

import re
from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tritune.common.engines import TRITON
from tritune.common.input_data import given_shapes
from tritune.common.metrics import THROUGHPUT
from tritune.common.outcome import CRASHED, TIMEOUT, Cause, Failure, LoadResult
from tritune.common.points import Demand, Point
from tritune.common.trial import Flag
from tritune.coordinator.checkpoint.records import IMPORTED, Ending, Measurement, NamedVariant, SentInputs, Sweep
from tritune.coordinator.engines.triton.configs import with_preferred_size
from tritune.coordinator.ranking.outputs import Check, batch_limits

_Limits = tuple[int, ...]

# Up to 0.2.0 a failure had no cause, and these words stood for it.
_CAUSES_OF_TIMEOUTS = {"The model hangs": Cause.HUNG, "Starting Triton": Cause.SLOW_SERVER, "Loading": Cause.SLOW_START}
_DEATH = re.compile(r"is not healthy|stub died|Triton ended with")


class _StoredFailure(Struct):
    cause: str | None = None
    server_died: bool = False
    stays_broken: bool = False


class _StoredOutcome(Struct):
    failure: _StoredFailure


class _StoredMeasurement(Struct):
    outcome: _StoredOutcome


def measurement(record: Measurement, payload: bytes) -> Measurement:
    """Returns a measurement with all that today's have. `payload` is the record as it was stored."""
    outcome = record.outcome
    if failure := outcome.failure:
        stored = msgspec.msgpack.decode(payload, type=_StoredMeasurement).outcome.failure
        if stored.cause is not None:
            return record
        return replace(record, outcome=replace(outcome, failure=replace(failure, cause=_cause(failure, stored))))
    demands = (demand for demand in record.demands if demand.batch_size)
    return replace(record, outcome=replace(outcome, loads=tuple(map(_load_result, outcome.loads, demands))))


def _cause(failure: Failure, stored: _StoredFailure) -> Cause:
    if stored.stays_broken:
        return Cause.STAYS_BROKEN
    if failure.kind == CRASHED and (stored.server_died or _DEATH.search(failure.explain())):
        return Cause.DIED
    causes = (cause for words, cause in _CAUSES_OF_TIMEOUTS.items() if failure.message.startswith(words))
    return next(causes, Cause.NONE) if failure.kind == TIMEOUT else Cause.NONE


def _load_result(load: LoadResult, demand: Demand) -> LoadResult:
    """Fills in a reading's seconds, not stored by 0.1.0, and an open loop's completed rate, not by 0.2.0."""
    if not load.seconds and load.metrics.get(THROUGHPUT):
        load = replace(load, seconds=load.requests * demand.batch_size / load.metrics[THROUGHPUT])
    if demand.arrivals and load.seconds and not load.completed_rate:
        load = replace(load, completed_rate=load.requests / load.seconds)
    return load


def sweep(record: Sweep) -> Sweep:
    """Returns a sweep with its server's flags and variables, which 0.1.0 stored only as a text for people to read."""
    if record.server_flags is not None or not record.server:
        return record
    words = re.split(r" (?=--|\$)", record.server)
    flags = (word[2:].partition("=") for word in words if word.startswith("--"))
    return replace(
        record,
        server_flags=tuple(Flag(name, value) for name, _, value in flags),
        server_variables=tuple(word[1:] for word in words if word.startswith("$")),
    )


# The next two take records that follow a sweep's own, so they cannot be applied while that is read.


def confirms(record: Sweep, ending: Ending | None, has_repeats: bool) -> bool:
    """Returns whether a sweep was to confirm its winner, which releases up to 0.2.0 did not store.

    A sweep of theirs that came to its end without any repeat had --confirm 0.
    """
    if record.confirms is not None:
        return record.confirms
    was_cut_short = bool(ending.not_measured) if ending else record.hold_s is not None
    return record.launch_mode == IMPORTED or was_cut_short or has_repeats


def sent_inputs(record: Sweep, entry: int, measured: Iterable[Point]) -> SentInputs | None:
    """Returns what one of a sweep's models was sent, or None if that is not known.

    Earlier releases stored only perf_analyzer's flags, in which the user's files have other names.
    """
    if record.inputs:
        return record.inputs[entry]
    if record.launch_mode == IMPORTED or not record.version or record.engine != TRITON:
        return None
    log = record.traffic[entry] if record.traffic else None
    if f"--input-data={entry}/" in record.client or (log and log.has_inputs):
        return SentInputs(("a file",))
    demands = (point.demands[entry] for point in measured)
    if any(demand.output_length and not demand.input_length for demand in demands):  # It may have had prompts.
        return None
    shapes = re.findall(r"--shape=(\S+:[\d,]+)", record.client)
    return SentInputs.of((), given_shapes(Flag("shape", text) for text in shapes))


class PreferredSizes:
    """Gives variants their preferred batch size, which releases up to 0.2.0 stored only within the config."""

    def __init__(self) -> None:
        # From an output key and the batch limits that a check was stored under, to the limits that it stands for.
        self._moved: dict[tuple[str, _Limits], set[_Limits]] = defaultdict(set)

    def variant(self, named: NamedVariant) -> NamedVariant:
        if not any("preferred_batch_size" in text for text in named.configs):
            return named
        variant = replace(named.variant, models=tuple(map(with_preferred_size, named.variant.models, named.configs)))
        if batch_limits(variant) != batch_limits(named.variant):
            self._moved[named.output_key, batch_limits(named.variant)].add(batch_limits(variant))
        return replace(named, variant=variant)

    def checks(self, check: Check) -> list[Check]:
        """Returns an output check, and a copy for each variant that was checked under another batch limit."""
        moved = self._moved.get((check.settings, check.batch_limits), ())
        return [check, *(replace(check, batch_limits=limits) for limits in moved)]
