"""Triton as an `Engine`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tritune.common import model_config
from tritune.common.errors import InputError
from tritune.common.hardware import Hardware
from tritune.common.model_config import CONFIG_FILE
from tritune.common.settings import Change
from tritune.common.trial import Server
from tritune.coordinator.config.options import DECLARED, Options
from tritune.coordinator.engines.engine import Engine
from tritune.coordinator.engines.triton import config_text
from tritune.coordinator.engines.triton.model_files import edited_files
from tritune.coordinator.engines.triton.paths import changed_server
from tritune.coordinator.ranking.goal import ModelGoal


class TritonEngine(Engine):
    title = "Triton"
    uses_perf_analyzer = True
    exports_repository = True
    config_columns = ("instance_group", "max_batch_size", "batch_limit", "dynamic_batching")
    request_counter, model_label = "nv_inference_request_success", "model"
    least_replay_s = 4.0

    def check_options(self, name: str, model: Options, sweep: Options) -> None:
        self._refuse(model, "Add `engine: openai`.", url=model.url)
        self._refuse(model, "Add `engine: command`.", command=model.command)
        self._refuse(model, "Name its engine, such as `engine: vllm`.", model_path=model.model_path)
        if not sweep.model_repository and sweep.triton_launch_mode != "remote":
            raise InputError("No model repository is named. Add -m PATH, or model_repository in the config file.")

    def why_unused(self, option: str, model: Options) -> str:
        if option == "api_key_variable":
            return "it is for engines other than Triton"
        if (modes := DECLARED[option].modes) and model.triton_launch_mode not in modes:
            return f"it is for triton_launch_mode {' or '.join(modes)}"
        return ""

    def default_goal(self, chooses_gpus: bool) -> ModelGoal:
        return ModelGoal()

    def where_it_runs(self, launch_mode: str) -> str:
        return "inside the image that was measured" if launch_mode == "docker" else "where tritonserver is on PATH"

    def versions(self, hardware: Hardware) -> list[str]:
        found = {"Triton": hardware.triton, "perf_analyzer": hardware.perf_analyzer}
        return [f"{name} {version}" for name, version in found.items() if version]

    def export(
        self, folder: Path | None, config_file: str, config: str, changes: Sequence[Change]
    ) -> Mapping[str, bytes]:
        files = edited_files(folder, changes) if folder else {}
        text = config_text.rewritten(folder / config_file if folder else None, model_config.parse(config)).encode()
        # The winner is then served with `model-config-name`, and without it.
        return files | dict.fromkeys((CONFIG_FILE, config_file), text)

    def command(self, server: Server, changes: Sequence[Change], repository: str) -> tuple[dict[str, str], list[str]]:
        server = changed_server(server, changes)
        flags = [f"--{flag.name}={flag.value}" if flag.value else f"--{flag.name}" for flag in server.flags]
        return server.environment, ["tritonserver", f"--model-repository={repository}", *flags]
