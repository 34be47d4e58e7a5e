"""How agents get an engine other than Triton, and which files decide its results."""

import os
from pathlib import Path

from tritune.common.engines import COMMAND, OPENAI
from tritune.common.errors import InputError
from tritune.common.tree import sent_copy_of
from tritune.common.trial import Server
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.servers.command_line import default_command
from tritune.coordinator.engines.servers.engine import ProgramEngine
from tritune.coordinator.engines.servers.programs import PROGRAMS
from tritune.coordinator.plan import files
from tritune.coordinator.plan.files import Source


def has_own_agent(options: Options) -> bool:
    return not (options.agent or options.discover or options.ray)


def server_of(model: Options) -> Server:
    local, is_running = local_model(model), model.engine == OPENAI
    return Server(
        launch_mode=OPENAI if is_running else COMMAND,
        protocol="http",
        environment={} if is_running else model.triton_server_environment,
        endpoint=model.url,
        gpus=() if is_running or model.gpus == ("all",) else model.gpus,
        local_folder=os.getcwd() if has_own_agent(model) else "",
        engine=model.engine,
        command=default_command(model),
        model_path=model.model_path if local is None else str(local) if has_own_agent(model) else local.name,
        key_variable=model.api_key_variable or PROGRAMS[model.engine].key_variable,
    )


def local_model(model: Options) -> Path | None:
    """Returns the model's file or folder if it is on this host. Anything else is for the engine to find."""
    written = model.model_path
    if not written or model.engine == OPENAI:
        return None
    path = Path(os.path.abspath(os.path.expanduser(written)))
    if os.path.exists(path):
        return path
    is_path = written.startswith(("/", ".", "~")) or written.lower().endswith(".gguf")
    if is_path and (has_own_agent(model) or not written.startswith("/")):
        raise InputError(f"{model.given['model_path']}: the model {path} does not exist. Check model_path.")
    return None


def model_sources(model: Options) -> dict[str, Source | None]:
    if (path := local_model(model)) is None:
        return {}
    if path.is_dir():
        return {path.name: None, **dict(files.walk(path, f"{path.name}/"))}
    # A GGUF model may be split into files that are numbered, of which the first is named.
    stem, is_split, _ = path.name.partition("-00001-of-")
    return {
        one.name: one for one in path.parent.iterdir() if one == path or (is_split and one.name.startswith(f"{stem}-0"))
    }


def config_sources(model: Options) -> dict[str, Source | None]:
    """Returns the engine's config files, by their places on an agent. They travel, so what we read is what runs."""
    names = ProgramEngine(model.engine).config_files(server_of(model), model.tune)
    return {sent_copy_of(name): Path(name) for name in names if os.path.isfile(name)}
