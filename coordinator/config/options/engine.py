"""The options for language-model servers other than Triton."""

from dataclasses import dataclass

from tritune.common.engines import ENGINE_NAMES, TRITON
from tritune.coordinator.config.engine_kinds import COMMAND_LINE, MODEL_PATH, URL, VARIABLE
from tritune.coordinator.config.kinds import choice, number
from tritune.coordinator.config.options.declaration import IN_PROFILE_AND_MODEL, OptionGroup, option


@dataclass(frozen=True)
class EngineOptions(OptionGroup):
    engine: str = option(
        choice(*ENGINE_NAMES),
        TRITON,
        "What serves the model. `command` is any server with OpenAI's API that agents start, and `openai` one that is "
        "running. [Language models](language-models.md) says more.",
        IN_PROFILE_AND_MODEL,
    )
    command: tuple[str, ...] = option(
        COMMAND_LINE,
        (),
        "The program and its arguments, with `{port}` for its port. For a named engine, arguments alone will do.",
        IN_PROFILE_AND_MODEL,
    )
    model_path: str = option(
        MODEL_PATH,
        "",
        "The model's file or folder, or its name on a hub. For `openai`, the name that the server gives it.",
        IN_PROFILE_AND_MODEL,
    )
    url: str = option(URL, "", "The address of a running server, such as http://HOST:8000/v1.", IN_PROFILE_AND_MODEL)
    api_key_variable: str = option(
        VARIABLE,
        "",
        "The variable in the agent's environment that holds the API key. If not given: VLLM_API_KEY, LLAMA_API_KEY or "
        "OPENAI_API_KEY, by the engine.",
        IN_PROFILE_AND_MODEL,
    )
    max_starts: int = option(
        number(3, 1000, True),
        15,
        "The starts of an engine that the search plans for, with the default's and the winner's.",
        IN_PROFILE_AND_MODEL,
    )
