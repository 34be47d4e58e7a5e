"""Checks for mistakes that would otherwise show only after minutes of measuring."""

from collections.abc import Sequence

from tritune.common import model_config
from tritune.common.errors import InputError, nearest, suggest
from tritune.common.input_data import given_shapes
from tritune.common.metrics import METRICS
from tritune.common.model_config import ModelConfig
from tritune.common.settings import Target
from tritune.coordinator.config.nodes import Warn
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.member import Member
from tritune.coordinator.plan.inputs import Inputs

_STREAMING_OPTIONS = ("prompts_file", "input_length", "output_length", "token_output", "genai_perf_flags")


def check_entry(name: str, config: ModelConfig, options: Options, inputs: Inputs, streams: bool, warn: Warn) -> None:
    tags = [*(tag for tag, _ in options.objectives), *(limit[0] for limit in options.constraints)]
    if not streams:
        if tag := next((tag for tag in (*tags, *options.inference_output_fields) if _is_token(tag)), None):
            raise InputError(
                f"'{tag}' needs a stream of tokens, but '{name}' is not decoupled. Remove that metric, or "
                "set model_transaction_policy { decoupled: true } in a model that streams."
            )
        for option in _STREAMING_OPTIONS:
            if option in options.given:
                warn(f"'{option}' has no effect on '{name}': it does not stream.")
    elif options.triton_launch_mode == "c_api":
        raise InputError(f"'{name}' streams, which perf_analyzer can only measure over gRPC. Use another launch mode.")
    elif options.client_protocol != "grpc":
        warn(f"'client_protocol' has no effect on '{name}': streaming needs gRPC.")
    if options.cpu_only and not options.always_report_gpu_metrics:
        for tag, _ in options.objectives:
            if METRICS[tag].source == "gpu":
                mend = "Choose another, or add always_report_gpu_metrics."
                raise InputError(f"{options.given['objectives']}: the CPU model '{name}' has no '{tag}'. {mend}")
    _check_shapes(name, config, options, inputs, streams, warn)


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


def _is_token(tag: str) -> bool:
    return tag in METRICS and METRICS[tag].source == "token"


def _check_shapes(name: str, config: ModelConfig, options: Options, inputs: Inputs, streams: bool, warn: Warn) -> None:
    shapes, specs = given_shapes(inputs.flags), {spec.name: spec for spec in config.input}
    where = next((flag.where for flag in options.perf_analyzer_flags if flag.name == "shape"), options.where)
    for given, sizes in shapes.items():
        if given not in specs:
            # A global shape may be meant for another model.
            if specs and nearest(given, set(specs) - set(shapes), cutoff=0.7) and _lacks_shape(specs, shapes):
                raise InputError(f"{where}: '{name}' has no input '{given}'. {suggest(given, specs)}")
            if specs:
                warn(f"The shape of '{given}' has no effect on '{name}': it has no such input.")
        elif len(sizes) != len(dims := list(specs[given].dims)) or any(
            size not in (-1, wanted) for size, wanted in zip(dims, sizes, strict=True)
        ):
            raise InputError(
                f"{where}: the input '{given}' of '{name}' has dims {dims}. Give one size for each, without the batch."
            )
    data = inputs.first
    for key in data or ():
        if specs and key not in specs:
            raise InputError(
                f"The input-data has values for '{key}', which is no input of '{name}'. {suggest(key, specs)}"
            )
    if inputs.unread or (streams and not any(flag.name == "input-data" for flag in inputs.flags)):
        return
    for spec in config.input:
        value = (data or {}).get(spec.name)
        if data and value is None:
            if not spec.optional:
                raise InputError(f"The input-data has no values for the input '{spec.name}' of '{name}'. Add them.")
        elif -1 in spec.dims and spec.name not in shapes and not (isinstance(value, dict) and "shape" in value):
            example = ",".join(str(size if size > 0 else 16) for size in spec.dims)
            raise InputError(
                f"{options.where}: the input '{spec.name}' of '{name}' has a dynamic shape {list(spec.dims)}. "
                f"Add `shape: {spec.name}:{example}` under perf_analyzer_flags, with the sizes that you serve."
            )


def _lacks_shape(specs: dict[str, ModelConfig], shapes: dict[str, list[int]]) -> bool:
    return any(-1 in spec.dims and name not in shapes for name, spec in specs.items())


def streams(config: ModelConfig, options: Options, served: dict[str, ModelConfig]) -> bool:
    """Returns whether a model streams its responses. An ensemble streams if any of its members does."""
    members = (streams(served[step], Options(), served) for step in model_config.steps(config))
    return options.model_type == "LLM" or model_config.is_decoupled(config) or any(members)
