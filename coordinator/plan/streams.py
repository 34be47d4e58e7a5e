"""Which models stream, and which of those are language models. A stream may as well be sound or video."""

import itertools
from dataclasses import dataclass

from tritune.common import language, model_config
from tritune.common.engines import TRITON
from tritune.common.metrics import METRICS
from tritune.common.model_config import ModelConfig
from tritune.coordinator.config.options import Options
from tritune.coordinator.config.options.models import USUAL_INPUT_LENGTH, USUAL_OUTPUT_LENGTH
from tritune.coordinator.plan.inputs import Inputs


@dataclass(frozen=True)
class Stream:
    has_prompt: bool  # Prompts are written for it, so that their length is a part of the load.
    has_output_length: bool
    has_tokens: bool

    def lengths(self, options: Options, inputs: Inputs) -> list[tuple[int, int]]:
        """Returns the lengths of input and output to measure. 0 is one that the user's requests have of their own."""
        makes_prompts = self.has_prompt and not (
            inputs.prompts and all(row.text or row.input_length for row in inputs.prompts)
        )
        sets_length = self.has_output_length and not (
            inputs.prompts and all(row.output_length for row in inputs.prompts)
        )
        of_prompts = options.input_length or (USUAL_INPUT_LENGTH,) if makes_prompts else (0,)
        of_answers = options.output_length or (USUAL_OUTPUT_LENGTH,) if sets_length else (0,)
        return list(itertools.product(of_prompts, of_answers))


def stream_of(name: str, served: dict[str, ModelConfig], options: Options, inputs: Inputs) -> Stream | None:
    if options.engine != TRITON:
        return Stream(has_prompt=True, has_output_length=True, has_tokens=True)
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
