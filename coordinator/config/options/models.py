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
        SWITCH, False, "Serve and load all the models together."
    )
    ensemble_composing_models: "dict[str, Options]" = option(
        MODELS, {}, "Sections for an ensemble's members, which are found without being named."
    )
    bls_composing_models: "dict[str, Options]" = option(
        MODELS, {}, "The models that a BLS model calls. Each may have a section.", IN_PROFILE_AND_MODEL
    )
    cpu_only_composing_models: tuple[str, ...] = option(NAMES, (), "Members that use CPU instances only.")
    prompts_file: str = option(
        PATH, "", "Prompts for a streaming model: one to a line, a JSON list, or JSON lines.", IN_PROFILE_AND_MODEL
    )
    input_length: tuple[int, ...] = option(
        COUNTS,
        (),
        "Words or token ids in a made-up prompt; 128 if none is given. Ranking is at the longest.",
        IN_PROFILE_AND_MODEL,
    )
    input_length_stddev: int = option(
        FROM_ZERO, 0, "How far the lengths of made-up prompts vary.", IN_PROFILE_AND_MODEL
    )
    output_length: tuple[int, ...] = option(
        COUNTS, (), "Tokens to ask for; 32 if none is given. Ranking is at the longest.", IN_PROFILE_AND_MODEL
    )
    output_length_stddev: int = option(FROM_ZERO, 0, "How far the lengths of answers vary.", IN_PROFILE_AND_MODEL)
    shared_prefix_length: int = option(
        number(0, 10**7, True),
        0,
        "Tokens with which all prompts begin, so that a prefix cache has them. They are a part of input_length.",
        IN_PROFILE_AND_MODEL,
    )
    prompt_count: int = option(
        number(1, 100_000, True), 32, "The number of lengths that Triton's made-up prompts have.", IN_PROFILE_AND_MODEL
    )
    prompt_seed: int = option(
        FROM_ZERO, 0, "The seed of made-up lengths, and of the shared prefix.", IN_PROFILE_AND_MODEL
    )
    token_output: str = option(
        TEXT, "", "The output whose elements are the tokens, if its name is not a usual one.", IN_PROFILE_AND_MODEL
    )
    genai_perf_flags: tuple[Given, ...] = option(
        tool_flags.GENAI_FLAGS, (), "GenAI-Perf's flags, translated to the options above.", IN_PROFILE_AND_MODEL
    )
    model_type: str = option(
        choice("generic", "LLM"),
        "generic",
        "LLM measures by streaming, as is done for any decoupled model.",
        IN_PROFILE_AND_MODEL,
    )
