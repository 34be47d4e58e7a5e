"""Checks for mistakes that would otherwise show only after minutes of measuring."""

from collections.abc import Sequence

from tritune.common import language, model_config
from tritune.common.errors import InputError, nearest, suggest
from tritune.common.input_data import given_shapes
from tritune.common.metrics import METRICS
from tritune.common.model_config import ModelConfig
from tritune.common.prompts import has_format, has_media
from tritune.common.settings import Target
from tritune.common.trial import Flag
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan.prompts import request_keys
from tritune.coordinator.plan.streams import Stream
from tritune.coordinator.plan.triton.inputs import TritonInputs
from tritune.coordinator.plan.triton.streams import token_metric
from tritune.coordinator.traffic.row_fields import listed, to_ignore

_GUESSED_SIZE = 16
_STREAMING_OPTIONS = (
    "prompts_file",
    "input_length",
    "output_length",
    "token_output",
    "genai_perf_flags",
    "output_length_stddev",
    "shared_prefix_length",
)


def check_entry(
    name: str,
    config: ModelConfig,
    options: Options,
    inputs: TritonInputs,
    stream: Stream | None,
    is_whole: bool,
    warn: Warn,
) -> None:
    """Unless the config `is_whole`, Triton may yet add tensors to it, or make it stream."""
    if is_whole:
        _refuse_unused_keys(name, options, inputs, stream)
    if stream is None:
        if is_whole and (tag := token_metric(options)):
            raise InputError(
                f"'{tag}' needs a stream of tokens, but '{name}' is not decoupled. Remove that metric, or "
                "set model_transaction_policy { decoupled: true } in a model that streams."
            )
        for option in _STREAMING_OPTIONS:
            if is_whole and option in options.given:
                warn(f"'{option}' has no effect on '{name}': it does not stream.")
    elif options.triton_launch_mode == "c_api":
        raise InputError(f"'{name}' streams, which perf_analyzer can only measure over gRPC. Use another launch mode.")
    elif options.client_protocol != "grpc":
        warn(f"'client_protocol' has no effect on '{name}': streaming needs gRPC.")
    if stream and is_whole:
        _warn_of_unused_lengths(name, options, inputs, stream, warn)
    if inputs.is_private and model_config.is_sequence(config):
        raise InputError(
            f"{options.given['traffic']}: '{name}' takes sequences, and a log does not say which requests form one. "
            "Leave its inputs out, and give whole sequences as input-data."
        )
    if options.cpu_only and not options.always_report_gpu_metrics:
        for tag, _ in options.objectives:
            if METRICS[tag].source == "gpu":
                mend = "Choose another, or add always_report_gpu_metrics."
                raise InputError(f"{options.given['objectives']}: the CPU model '{name}' has no '{tag}'. {mend}")
    _check_given_shapes(name, config, options, inputs, is_whole, warn)
    if not inputs.data:
        _check_open_shapes(name, config, options, inputs, stream, warn)


def check_shared_settings(members: Sequence[Member], options: Sequence[Options]) -> None:
    """Refuses a variable or a flag that two models tune.

    The models of one subject share a server, so only one of them can decide it.
    """
    owners: dict[tuple[object, ...], str] = {}
    for member, own in zip(members, options, strict=True):
        for setting in member.settings:
            changes = (change for choice in setting.choices for change in choice.changes)
            for change in (one for one in changes if one.target in (Target.ENVIRONMENT, Target.FLAG)):
                if (owner := owners.setdefault((change.target, *change.keys), member.name)) != member.name:
                    raise InputError(
                        f"{own.given['tune']}: '{setting.path}' is tuned for '{owner}' too, and both models run in one "
                        "server. Keep it in one section."
                    )


def guessed_inputs(config: ModelConfig, inputs: TritonInputs, stream: Stream | None) -> list[str]:
    """Returns the inputs that get made-up integers."""
    if inputs.data or Flag("input-data", "zero") in inputs.flags or (stream and stream.has_prompt):
        return []
    shapes = given_shapes(inputs.flags)
    left_out = [one for one in config.input if one.optional and (stream or (-1 in one.dims and one.name not in shapes))]
    types = {spec.name: model_config.type_name(spec.data_type) for spec in config.input if spec not in left_out}
    return [name for name, kind in types.items() if "INT" in kind and not kind.endswith("INT8")]


def guessed_shape(spec: ModelConfig) -> list[int]:
    return [size if size > 0 else _GUESSED_SIZE for size in spec.dims]


def _refuse_unused_keys(name: str, options: Options, inputs: TritonInputs, stream: Stream | None) -> None:
    """Refuses prompts and lengths that the model cannot be sent, as the figures would be those of other work."""
    found = inputs.prompt_set
    if stream and stream.has_prompt:
        unused = [] if stream.has_output_length else found.keys_of(request_keys.OUTPUT_LENGTH, request_keys.CAP)
        reason = "it has no known input for the length of its answer"
        if any(has_format(row.fields) or any(map(has_media, row.messages)) for row in inputs.prompts):
            unused = found.keys_of(request_keys.PROMPT, request_keys.FIELDS)
            reason = "Triton is sent plain text, without images or a format for the answer"
    else:  # A prompts file may be meant for another model, and gets a warning.
        unused = found.keys_of(*found.keys) if inputs.is_private else []
        reason = "it is no language model that streams"
        if any(flag.name == "input-data" for flag in inputs.flags):
            reason = "input-data has its requests"
    if unused and inputs.is_private:
        raise InputError(
            f"{options.traffic}: {listed(unused)} cannot be used for '{name}': {reason}. Give each row the model's "
            f"tensors as inputs, or add {to_ignore(*unused)} to measure without."
        )
    if unused:
        raise InputError(f"{options.prompts_file}: {listed(unused)} cannot be used for '{name}': {reason}. Remove it.")


def _warn_of_unused_lengths(name: str, options: Options, inputs: TritonInputs, stream: Stream, warn: Warn) -> None:
    for option, is_used, lack in (
        ("prompts_file", stream.has_prompt, "a prompt"),
        ("input_length", stream.has_prompt, "a prompt"),
        ("output_length", stream.has_output_length, "the length of its answer"),
    ):
        if option in options.given and not is_used:
            reason = "input-data has its requests" if inputs.data else f"it has no known input for {lack}"
            warn(f"'{option}' has no effect on '{name}': {reason}.")


def _check_given_shapes(
    name: str, config: ModelConfig, options: Options, inputs: TritonInputs, is_whole: bool, warn: Warn
) -> None:
    shapes, specs = given_shapes(inputs.flags), {spec.name: spec for spec in config.input if spec.dims}
    where = next((flag.where for flag in options.perf_analyzer_flags if flag.name == "shape"), options.where)
    for given, sizes in shapes.items():
        if given not in specs:
            # A global shape may be meant for another model.
            if specs and nearest(given, set(specs) - set(shapes), cutoff=0.7) and _lacks_shape(specs, shapes):
                raise InputError(f"{where}: '{name}' has no input '{given}'. {suggest(given, specs)}")
            if is_whole:
                warn(f"The shape of '{given}' has no effect on '{name}': it has no such input.")
        elif len(sizes) != len(dims := list(specs[given].dims)) or any(
            size not in (-1, wanted) for size, wanted in zip(dims, sizes, strict=True)
        ):
            raise InputError(
                f"{where}: the input '{given}' of '{name}' has dims {dims}. Give one size for each, without the batch."
            )


def _check_open_shapes(
    name: str, config: ModelConfig, options: Options, inputs: TritonInputs, stream: Stream | None, warn: Warn
) -> None:
    shapes, is_written = given_shapes(inputs.flags), not any(flag.name == "input-data" for flag in inputs.flags)
    for spec in config.input:
        # A prompt gives the size of the inputs that belong to it, and a stream is not sent what it can do without.
        is_of_prompt = stream and stream.has_prompt and not language.is_signal(spec)
        is_settled = stream and is_written and (is_of_prompt or spec.optional)
        if -1 in spec.dims and spec.name not in shapes and not is_settled:
            if spec.optional and not all(one.optional for one in config.input):
                warn(f"The optional input '{spec.name}' of '{name}' is left out. To have it sent, give its shape.")
                continue
            example = ",".join(map(str, guessed_shape(spec)))
            raise InputError(
                f"{options.where}: the input '{spec.name}' of '{name}' has a dynamic shape {list(spec.dims)}. "
                f"Add `shape: {spec.name}:{example}` under perf_analyzer_flags, with the sizes that you serve."
            )


def _lacks_shape(specs: dict[str, ModelConfig], shapes: dict[str, list[int]]) -> bool:
    return any(-1 in spec.dims and name not in shapes for name, spec in specs.items())
