"""The options for language-model servers other than Triton."""

from dataclasses import dataclass

from tritune.common.engines import TRITON
from tritune.coordinator.config.engine_kinds import COMMAND_LINE, MODEL_PATH, URL, VARIABLE
from tritune.coordinator.config.engine_list import ENGINE_CLASSES
from tritune.coordinator.config.kinds import choice, number
from tritune.coordinator.config.options.declaration import IN_PROFILE_AND_MODEL, OptionGroup, option


@dataclass(frozen=True)
class EngineOptions(OptionGroup):
    engine: str = option(
        choice(*ENGINE_CLASSES),
        TRITON,
        "The server that runs the model. `command` is any server with OpenAI's API that the agents start, and "
        "`openai` is one that is already running. See [Language models](language-models.md).",
        IN_PROFILE_AND_MODEL,
    )
    command: tuple[str, ...] = option(
        COMMAND_LINE,
        (),
        "The command that starts the server, with `{port}` in place of its port. For a named engine, its "
        "path or extra arguments alone are enough.",
        IN_PROFILE_AND_MODEL,
    )
    model_path: str = option(
        MODEL_PATH,
        "",
        "The language model's file or folder, or its name on a hub. For the `openai` engine, the name that the server "
        "gives it.",
        IN_PROFILE_AND_MODEL,
    )
    url: str = option(
        URL,
        "",
        "For the `openai` engine, the address of the running server, such as http://HOST:8000/v1.",
        IN_PROFILE_AND_MODEL,
    )
    api_key_variable: str = option(
        VARIABLE,
        "",
        "The environment variable on the agent that holds the server's API key. If not given: the engine's own, "
        "such as VLLM_API_KEY, or else OPENAI_API_KEY.",
        IN_PROFILE_AND_MODEL,
    )
    max_starts: int = option(
        number(3, 1000, True),
        15,
        "The most times that one run starts a language-model server, for each model and hardware class. A brute or "
        "Optuna search is limited only if this is given.",
        IN_PROFILE_AND_MODEL,
    )
