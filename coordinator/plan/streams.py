"""Which models stream, and which of those are language models. A stream may as well be sound or video."""

import itertools
from dataclasses import dataclass

from tritune.common import language, model_config
from tritune.common.metrics import METRICS
from tritune.common.model_config import ModelConfig
from tritune.coordinator.config.options import Options
from tritune.coordinator.plan.inputs import Inputs

_USUAL_INPUT_LENGTH, _USUAL_OUTPUT_LENGTH = 128, 32


@dataclass(frozen=True)
class Stream:
    has_prompt: bool  # Prompts are written for it, so that their length is a part of the load.
    has_output_length: bool
    has_tokens: bool

    def lengths(self, options: Options) -> list[tuple[int, int]]:
        """Returns the lengths of input and output to measure. 0 is one that tritune does not set."""
        inputs = (
            options.input_length or (_USUAL_INPUT_LENGTH,) if self.has_prompt and not options.prompts_file else (0,)
        )
        outputs = options.output_length or (_USUAL_OUTPUT_LENGTH,) if self.has_output_length else (0,)
        return list(itertools.product(inputs, outputs))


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
