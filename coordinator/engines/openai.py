"""A server with OpenAI's API that is already running."""

from msgspec.structs import replace

from tritune.common.engines import OPENAI
from tritune.common.errors import InputError
from tritune.common.trial import Server
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.command import OwnCommand
from tritune.coordinator.engines.servers.engine import OF_A_STARTED_SERVER, ServerEngine


class RunningServer(ServerEngine):
    is_started = False
    errors, metrics = OwnCommand.errors, OwnCommand.metrics  # It may be any engine too.

    def check_options(self, name: str, model: Options, sweep: Options) -> None:
        super().check_options(name, model, sweep)
        if sweep.discover or sweep.ray or len(sweep.agent) > 1:
            raise InputError("Several agents would disturb each other on one running server. Name one agent, or none.")

    def check_start(self, name: str, model: Options) -> None:
        self._refuse(
            model, "Use `engine: command` to have it started.", command=model.command, tune=model.tune or model.builds
        )
        if not model.url:
            raise InputError(f"{model.given['engine']}: '{name}' has no address. Add `url: http://HOST:8000/v1`.")

    def why_unused(self, option: str, model: Options) -> str:
        if option in (*OF_A_STARTED_SERVER, "max_starts"):
            return "the server is already running"
        return super().why_unused(option, model)

    def local_model(self, model: Options) -> None:
        """Its `model_path` is only a name."""

    def server(self, model: Options) -> Server:
        return replace(super().server(model), launch_mode=OPENAI, environment={}, endpoint=model.url, gpus=())
