"""Checks the options of a model that an engine other than Triton serves."""

import re

from tritune.common import engines
from tritune.common.engines import COMMAND, OPENAI, TRITON
from tritune.common.errors import InputError
from tritune.coordinator.config.options import Options

_OF_A_STARTED_SERVER = ("triton_server_environment", "triton_output_path", "gpus", "slots")
_OF_TRITON = re.compile(
    r"triton_.*|model_repository|output_model_repository_path|override_output_model_repository|reload_model_disable"
    r"|perf_analyzer_(flags|path|max_auto_adjusts)|perf_output.*|client_(protocol|max_retries)|cpu_only.*"
    r"|.*_composing_models|token_output|prompt_count|.*_(instance_count|model_batch_size|queue_delay_microseconds)"
)


def check(options: Options) -> None:
    models = options.profile_models
    if len({model.engine for model in models.values()}) > 1:
        where = next(model.given["engine"] for model in models.values() if "engine" in model.given)
        raise InputError(f"{where}: these models have different engines. Give each engine a sweep of its own.")
    for name, model in models.items():
        if model.engine == TRITON:
            _refuse(model, "Add `engine: openai`.", url=model.url)
            _refuse(model, "Add `engine: command`.", command=model.command)
            _refuse(model, "Name its engine, such as `engine: vllm`.", model_path=model.model_path)
            continue
        _refuse(model, "List its flags under tune.", model_config_parameters=model.model_config_parameters)
        _refuse(model, "Tune a flag such as tensor-parallel-size.", gpu_counts=model.gpu_counts)
        _refuse(model, "An engine batches by itself.", batch_sizes=max(model.batch_sizes, default=1) > 1)
        is_shared = options.run_config_profile_models_concurrently_enable
        _refuse(model, "Its models are measured in turn.", run_config_profile_models_concurrently_enable=is_shared)
        _check_start(name, model)
        if model.engine == OPENAI and (options.discover or options.ray or len(options.agent) > 1):
            raise InputError("Several agents would disturb each other on one running server. Name one agent, or none.")


def why_unused(name: str, model: Options) -> str:
    if model.engine == TRITON:
        return "it is for engines other than Triton" * (name == "api_key_variable")
    if model.engine == OPENAI and name in (*_OF_A_STARTED_SERVER, "max_starts"):
        return "the server is already running"
    return "it is for Triton" * (name not in _OF_A_STARTED_SERVER and bool(_OF_TRITON.fullmatch(name)))


def _check_start(name: str, model: Options) -> None:
    where, text = model.given["engine"], " ".join(model.command)
    if model.engine == OPENAI:
        _refuse(model, "Use `engine: command` to have it started.", command=model.command, tune=model.tune)
        if not model.url:
            raise InputError(f"{where}: '{name}' has no address. Add `url: http://HOST:8000/v1`.")
        return
    _refuse(model, "An agent chooses the port. For a server that is running, use `engine: openai`.", url=model.url)
    if model.engine == COMMAND and engines.PORT not in text:
        mend = f'Write it as `command: [my-server, --port, "{engines.PORT}"]`, as each slot has a port of its own.'
        raise InputError(f"{model.given.get('command', where)}: '{name}' has no command with {engines.PORT}. {mend}")
    if model.engine == COMMAND and model.model_path and engines.MODEL_PATH not in text:
        raise InputError(f"{model.given['command']}: put {engines.MODEL_PATH} where the server takes its model_path.")
    if not model.model_path and (not model.command or engines.MODEL_PATH in text):
        raise InputError(f"{where}: '{name}' names no model. Add `model_path:` with its file, folder or name on a hub.")


def _refuse(model: Options, mend: str, **given: object) -> None:
    for name in (name for name, value in given.items() if value):
        raise InputError(f"{model.given[name]}: the engine {model.engine} takes no {name}. {mend}")
