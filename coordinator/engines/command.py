"""Any server with OpenAI's API, which agents start by the user's own command."""

from collections.abc import Sequence

from tritune.common.engines import MODEL_PATH, PORT
from tritune.common.errors import InputError
from tritune.coordinator.config.options import Options
from tritune.coordinator.engines.llama_cpp import LlamaCpp
from tritune.coordinator.engines.servers.engine import ServerEngine
from tritune.coordinator.engines.sglang import Sglang
from tritune.coordinator.engines.vllm import Vllm

# The command may start one of these. Add none: a version that is newly found would outdate stored measurements.
_LIKELY = (Vllm("vllm"), Sglang("sglang"), LlamaCpp("llamacpp"))


class OwnCommand(ServerEngine):
    version_pattern = "|".join(engine.version_pattern for engine in _LIKELY)
    metrics = {name: quantity for engine in _LIKELY for name, quantity in engine.metrics.items()}
    errors = {
        cause: "|".join(one.errors[cause] for one in _LIKELY if cause in one.errors)
        for engine in _LIKELY
        for cause in engine.errors
    }

    def version_command(self, words: Sequence[str]) -> Sequence[str]:
        return next(filter(None, (engine.version_command(words) for engine in _LIKELY)), ())

    def check_start(self, name: str, model: Options) -> None:
        text, where = " ".join(model.command), model.given.get("command", model.given["engine"])
        if PORT not in text and not model.url:
            mend = f'Write it as `command: [my-server, --port, "{PORT}"]`, as each slot has a port of its own.'
            raise InputError(f"{where}: '{name}' has no command with {PORT}. {mend}")
        super().check_start(name, model)
        if model.model_path and MODEL_PATH not in text:
            raise InputError(f"{where}: put {MODEL_PATH} where the server takes its model_path.")
