"""The loads and client batch sizes that a model which takes requests is measured with."""

from collections.abc import Callable
from dataclasses import replace

from tritune.common.errors import InputError
from tritune.common.input_data import LONGEST_CYCLE_S
from tritune.common.points import CONSTANT, LOG, POISSON
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.ranges import RATES_PER_DOUBLING, doubling, fine_steps, rate_steps, search_range
from tritune.coordinator.engines.member import Member
from tritune.coordinator.engines.registry import ENGINES
from tritune.coordinator.plan.inputs import Inputs
from tritune.coordinator.plan.streams import Stream
from tritune.coordinator.search.space import Entry

Skip = Callable[[str, str], None]  # Takes what is left out, and why.

# An open-loop search goes only as far as its readings lead, so its range can be wide enough for any model.
_RATES, _SCALES = (2**-4, 2**17), (2**-12, 2**14)
# The seconds of a log's hardest stretch that a reading replays. The fewer the points, the more each can take.
_COMPARED_REPLAY_S, _LONE_REPLAY_S = 10.0, 30.0


def entry_of(
    index: int,
    member: Member,
    options: Options,
    inputs: Inputs,
    stream: Stream | None,
    skip: Skip,
    knows_size: bool = True,
    in_sequence: bool = False,
    is_guided: bool = True,
) -> Entry:
    """`index` is the model's among the members. Unless it `knows_size`, Triton may yet change max_batch_size."""
    is_rate = bool(options.request_rate) or options.request_rate_search_enable
    is_rate |= not options.concurrency and any(key.endswith("_request_rate") for key in options.given)
    written = options.request_rate or options.concurrency
    if inputs.cycle_s:
        written, is_rate = (0,), False  # The file is the load.
    if inputs.cycle_s > LONGEST_CYCLE_S:
        what = f"some request-intervals of {member.name} after their first {LONGEST_CYCLE_S:g} s"
        skip(what, "a reading is too short for them")
    low, high = search_range(options, "request_rate" if is_rate else "concurrency")
    if options.run_config_search_disable:
        written = written or ((low,) if is_rate else (1,))

    largest = 1 if in_sequence else max(1, *(one.max_batch_size for one in (member.default, *member.variants)))
    if inputs.unequal_shapes and (max(options.batch_sizes, default=1) > 1 or options.mode == "offline"):
        reason = f"a client's batch needs rows of one shape, but {inputs.unequal_shapes}"
        if min(options.batch_sizes, default=1) > 1:
            raise InputError(f"{options.given['batch_sizes']}: {reason}. Pad the rows, or use a batch size of 1.")
        skip(f"{member.name} at batch sizes above 1", reason)
        options = replace(options, batch_sizes=(1,))
    sweeps_batches = is_guided and options.mode == "offline" and not options.batch_sizes and not in_sequence
    sizes = doubling(1, largest) if sweeps_batches and not options.run_config_search_disable else ()
    asked = _fitting_batches(member, options, largest, skip) if knows_size else options.batch_sizes or (1,)
    entry = Entry(
        member=index,
        loads=written or fine_steps(low, high),
        ladder=written or doubling(low, high),
        batch_sizes=sizes or asked,
        is_rate=is_rate,
        loads_written=bool(written),
        batches_written=not sizes,
        lengths=tuple(stream.lengths(options, inputs) if stream else [(0, 0)]),
        streams=bool(stream),
    )
    # Only perf_analyzer has clients that both wait and keep a rate.
    if not options.is_open_loop and (not is_rate or ENGINES[options.engine].uses_perf_analyzer):
        return entry
    has_choice = bool(member.variants or member.settings)
    return open_entry(entry, options, inputs, is_searched=False, has_choice=has_choice)


def open_entry(entry: Entry, options: Options, inputs: Inputs, is_searched: bool, has_choice: bool = False) -> Entry:
    """Returns an entry with open-loop loads. Where the highest `is_searched`, written loads do not count."""
    log_rate = inputs.log.about.peak_rate if inputs.log else 0.0
    written = () if is_searched else options.traffic_scale or options.request_rate
    low, high = (_SCALES[0] * log_rate, min(_SCALES[1] * log_rate, _RATES[1])) if log_rate else _RATES
    low = options.run_config_search_min_request_rate if "run_config_search_min_request_rate" in options.given else low
    high = options.run_config_search_max_request_rate if "run_config_search_max_request_rate" in options.given else high
    steps = written or rate_steps(low / (log_rate or 1), max(low, high) / (log_rate or 1))
    loads = tuple(float(f"{step * log_rate:.10g}") for step in steps) if log_rate else steps
    searched_s = ENGINES[options.engine].least_replay_s
    return replace(
        entry,
        loads=loads,
        ladder=loads if written else loads[::RATES_PER_DOUBLING],
        is_rate=True,
        loads_written=bool(written),
        arrivals=arrivals_of(options),
        log_rate=log_rate,
        share=options.own_target_rate / entry.batch_sizes[0] or log_rate,
        replay_s=(searched_s if not written else _COMPARED_REPLAY_S if has_choice else _LONE_REPLAY_S) * bool(log_rate),
    )


def arrivals_of(options: Options) -> str:
    """Returns how a model's requests arrive wherever it is measured in an open loop."""
    if options.traffic:
        return LOG
    is_constant = any(
        (one.name, one.value) == ("request-distribution", CONSTANT) for one in options.perf_analyzer_flags
    )
    return options.arrivals or (CONSTANT if is_constant else POISSON)


def _fitting_batches(member: Member, options: Options, largest: int, skip: Skip) -> tuple[int, ...]:
    def skip_above(limit: int, sizes: tuple[int, ...], reason: str) -> None:
        if over := [size for size in sizes if size > max(1, limit)]:
            skip(f"{member.name} at batch size {', '.join(map(str, over))}", reason)

    asked, reason = options.batch_sizes or (1,), f"no config of '{member.name}' takes a batch of more than {largest}"
    if asked[0] > largest:
        raise InputError(f"{options.given['batch_sizes']}: {reason}. Lower batch_sizes, or raise max_batch_size.")
    skip_above(largest, asked, reason)
    fitting = tuple(size for size in asked if size <= largest)
    for variant in (member.default, *member.variants) if member.written else (member.default,):
        whose = "its default config" if variant.is_default else "a config"
        skip_above(variant.max_batch_size, fitting, f"the max_batch_size of {whose} is {variant.max_batch_size}")
    if member.variants and not member.written:
        smallest = min(variant.max_batch_size for variant in member.variants)
        skip_above(smallest, fitting[-1:], "configs with a smaller max_batch_size do not take it")
    return fitting
