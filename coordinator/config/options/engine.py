"""The options for language-model servers other than Triton."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tritune.common.engines import CHAT, ENDPOINTS, TRITON
from tritune.coordinator.config.engine_kinds import COMMAND_LINE, EVALUATION, MODEL_PATH, URL, VARIABLE
from tritune.coordinator.config.engine_list import ENGINE_CLASSES
from tritune.coordinator.config.kinds import PATH, choice, number
from tritune.coordinator.config.nodes import Node
from tritune.coordinator.config.options.declaration import IN_PROFILE_AND_MODEL, OptionGroup, option

if TYPE_CHECKING:
    from tritune.coordinator.config.options import Options


class Builds(NamedTuple):
    """Holds the named alternatives under `tune` that set the engine, the weights or the command."""

    name: str
    options: "dict[str, Options]"  # By label.
    changes: dict[str, Node]  # Likewise, the flags and variables that each sets.
    default: str  # The one that stands for the model's own section, where that names no whole server.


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
    draft_model: str = option(
        MODEL_PATH,
        "",
        "A small model with the same vocabulary. Speculative decoding is then also tried with its drafts.",
        IN_PROFILE_AND_MODEL,
    )
    endpoint: str = option(
        choice(*ENDPOINTS), CHAT, "The kind of requests that a language-model server is sent.", IN_PROFILE_AND_MODEL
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
    quality_command: tuple[str, ...] = option(
        EVALUATION,
        (),
        "Your own evaluation of a server, with `{url}` in place of its address and `{model}` of its model's name. It "
        "runs against each finalist, and the number on its last line of output is the metric `quality`.",
        IN_PROFILE_AND_MODEL,
    )
    differing_answers_path: str = option(
        PATH, "", "A file in which to keep the answers that differ from the default's. Without it, they are only shown."
    )
    max_starts: int = option(
        number(3, 1000, True),
        15,
        "The most times that one run starts a language-model server, for each model and hardware class. A brute or "
        "Optuna search is limited only if this is given.",
        IN_PROFILE_AND_MODEL,
    )
    builds: Builds | None = None  # The loader takes them out of `tune`.
    has_real_prompts: bool = False  # The plan sets this, once it has read them.
