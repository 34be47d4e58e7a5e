"""The loads and client batch sizes that a model which takes requests is measured with."""

from collections.abc import Callable
from dataclasses import replace

from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.common.input_data import LONGEST_CYCLE_S
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.ranges import doubling, fine_steps, search_range
from tritune.coordinator.engines.engine import Model
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan.inputs import Inputs
from tritune.coordinator.plan.streams import Stream
from tritune.coordinator.search.space import Entry

Skip = Callable[[str, str], None]  # Takes what is left out, and why.


def entry_of(
    index: int, model: Model, member: Member, inputs: Inputs, stream: Stream | None, knows_size: bool, skip: Skip
) -> Entry:
    """`index` is the model's among the members. Unless it `knows_size`, Triton may yet change max_batch_size."""
    options = model.options
    is_rate = bool(options.request_rate) or options.request_rate_search_enable
    is_rate |= not options.concurrency and any(key.endswith("_request_rate") for key in options.given)
    written = options.request_rate or options.concurrency
    if inputs.cycle_s:
        written, is_rate = (0,), False  # The file is the load.
    if inputs.cycle_s > LONGEST_CYCLE_S:
        what = f"some request-intervals of {model.name} after their first {LONGEST_CYCLE_S:g} s"
        skip(what, "a reading is too short for them")
    low, high = search_range(options, "request_rate" if is_rate else "concurrency")
    if options.run_config_search_disable:
        written = written or ((low,) if is_rate else (1,))

    in_sequence = model_config.is_sequence(model.served)
    largest = 1 if in_sequence else max(1, *(one.max_batch_size for one in (member.default, *member.variants)))
    if inputs.unequal_shapes and (max(options.batch_sizes, default=1) > 1 or options.mode == "offline"):
        reason = f"a client's batch needs rows of one shape, but {inputs.unequal_shapes}"
        if min(options.batch_sizes, default=1) > 1:
            raise InputError(f"{options.given['batch_sizes']}: {reason}. Pad the rows, or use a batch size of 1.")
        skip(f"{model.name} at batch sizes above 1", reason)
        options = replace(options, batch_sizes=(1,))
    sweeps_batches = model.is_guided and options.mode == "offline" and not options.batch_sizes and not in_sequence
    sizes = doubling(1, largest) if sweeps_batches and not options.run_config_search_disable else ()
    asked = _fitting_batches(member, options, largest, skip) if knows_size else options.batch_sizes or (1,)
    return Entry(
        member=index,
        loads=written or fine_steps(low, high),
        ladder=written or doubling(low, high),
        batch_sizes=sizes or asked,
        is_rate=is_rate,
        loads_written=bool(written),
        batches_written=not sizes,
        lengths=tuple(stream.lengths(options) if stream else [(0, 0)]),
        streams=bool(stream),
    )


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
        whose = "its default config" if variant.is_default else "a variant"
        skip_above(variant.max_batch_size, fitting, f"the max_batch_size of {whose} is {variant.max_batch_size}")
    if member.variants and not member.written:
        smallest = min(variant.max_batch_size for variant in member.variants)
        skip_above(smallest, fitting[-1:], "variants with a smaller max_batch_size do not take it")
    return fitting
