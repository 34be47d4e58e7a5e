"""Which of Triton's models stream, and which of those are language models. A stream may as well be sound or video."""

from tritune.common import language, model_config
from tritune.common.metrics import METRICS
from tritune.common.model_config import ModelConfig
from tritune.coordinator.config.options import Options
from tritune.coordinator.plan.inputs import Inputs
from tritune.coordinator.plan.streams import Stream


def stream_of(name: str, served: dict[str, ModelConfig], options: Options, inputs: Inputs) -> Stream | None:
    config, is_llm = served[name], options.model_type == "LLM"
    if not (is_llm or _is_decoupled(config, served)):
        return None
    is_written = not any(flag.name == "input-data" for flag in inputs.flags)
    asks_for_tokens = is_llm or bool(options.token_output) or token_metric(options) is not None
    return Stream(
        has_prompt=is_written and language.takes_prompt(config),
        has_output_length=is_written and language.takes_output_length(config),
        has_tokens=asks_for_tokens or language.gives_tokens(config),
    )


def token_metric(options: Options) -> str | None:
    """Returns a metric of tokens that the options name, if any."""
    tags = [*(tag for tag, _ in options.objectives), *(limit[0] for limit in options.constraints)]
    known = (tag for tag in (*tags, *options.inference_output_fields) if tag in METRICS)
    return next((tag for tag in known if METRICS[tag].source == "token"), None)


def _is_decoupled(config: ModelConfig, served: dict[str, ModelConfig]) -> bool:
    members = (_is_decoupled(served[step], served) for step in model_config.steps(config))
    return model_config.is_decoupled(config) or any(members)
