"""The options for pipelines, for models that share a GPU, and for language models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritune.coordinator.config import tool_flags
from tritune.coordinator.config.kinds import (
    COUNTS,
    NAMES,
    PATH,
    SWITCH,
    TEXT,
    choice,
    number,
)
from tritune.coordinator.config.options.declaration import FROM_ZERO, IN_PROFILE_AND_MODEL, MODELS, OptionGroup, option
from tritune.coordinator.config.tool_flags import Given

if TYPE_CHECKING:
    from tritune.coordinator.config.options import Options

USUAL_INPUT_LENGTH, USUAL_OUTPUT_LENGTH = 128, 32


@dataclass(frozen=True)
class ModelOptions(OptionGroup):
    run_config_profile_models_concurrently_enable: bool = option(
        SWITCH,
        False,
        "Tune the models together, on one server and under load at the same time, as when they share a GPU.",
    )
    ensemble_composing_models: "dict[str, Options]" = option(
        MODELS,
        {},
        "Options for the members of an ensemble, in a section for each. Members are found without being listed here.",
    )
    bls_composing_models: "dict[str, Options]" = option(
        MODELS,
        {},
        "The models that a business logic scripting (BLS) model calls, each with an optional section. If not given: "
        "those that its code names.",
        IN_PROFILE_AND_MODEL,
    )
    cpu_only_composing_models: tuple[str, ...] = option(
        NAMES, (), "The members of a pipeline that get only CPU instances."
    )
    prompts_file: str = option(
        PATH,
        "",
        "A file of requests for a language model: lines of text, JSON, JSON Lines, CSV or TSV. Each row is one "
        "request, and is sent as it is written.",
        IN_PROFILE_AND_MODEL,
    )
    conversations_file: str = option(
        PATH,
        "",
        "A file of chats for a language model. Each row is a whole conversation, and is sent turn by turn.",
        IN_PROFILE_AND_MODEL,
    )
    think_time: float = option(
        number(0, 3600),
        0.0,
        "The pause between an answer and a conversation's next turn, in seconds.",
        IN_PROFILE_AND_MODEL,
    )
    input_length: tuple[int, ...] = option(
        COUNTS,
        (),
        "The lengths of made-up prompts, in words or token ids. Configs are ranked at the longest. If not given: 128.",
        IN_PROFILE_AND_MODEL,
    )
    input_length_stddev: int = option(
        FROM_ZERO,
        0,
        "The standard deviation of the length of made-up prompts, in words or token ids.",
        IN_PROFILE_AND_MODEL,
    )
    output_length: tuple[int, ...] = option(
        COUNTS,
        (),
        "The lengths of the answers to ask for, in tokens. Configs are ranked at the longest. If not given: 32.",
        IN_PROFILE_AND_MODEL,
    )
    output_length_stddev: int = option(
        FROM_ZERO, 0, "The standard deviation of the length of answers, in tokens.", IN_PROFILE_AND_MODEL
    )
    shared_prefix_length: int = option(
        number(0, 10**7, True),
        0,
        "The number of tokens that all prompts share at their start, as with a system prompt, so that a prefix cache "
        "can hit. They count towards `input_length`.",
        IN_PROFILE_AND_MODEL,
    )
    prompt_count: int = option(
        number(1, 100_000, True),
        32,
        "For a language model under Triton, how many different prompt lengths to draw.",
        IN_PROFILE_AND_MODEL,
    )
    prompt_seed: int = option(
        FROM_ZERO,
        0,
        "The random seed for the lengths of made-up prompts, and for their shared prefix.",
        IN_PROFILE_AND_MODEL,
    )
    token_output: str = option(
        TEXT,
        "",
        "The output tensor that holds a streaming model's tokens, if tritune does not recognise its name.",
        IN_PROFILE_AND_MODEL,
    )
    genai_perf_flags: tuple[Given, ...] = option(
        tool_flags.GENAI_FLAGS,
        (),
        "Flags of GenAI-Perf, which are translated to tritune's own options for prompts.",
        IN_PROFILE_AND_MODEL,
    )
    model_type: str = option(
        choice("generic", "LLM"),
        "generic",
        "`LLM` measures the model by streaming and reports token metrics. A decoupled model is streamed in any case.",
        IN_PROFILE_AND_MODEL,
    )

    @property
    def requests_file(self) -> str:
        return self.conversations_file or self.prompts_file
