"""Starts a trial's models in a Triton, and checks that it serves what was asked for."""

from collections.abc import Sequence

from tritune.agent.failures import NO_GPU_FOR_TRITON, diagnose, failed
from tritune.agent.servers import progress, readback
from tritune.agent.servers.triton_client import TritonError
from tritune.agent.servers.triton_launcher import TritonLauncher
from tritune.common import completion, language, model_config, outcome
from tritune.common.hardware import Gpu
from tritune.common.model_config import ModelConfig
from tritune.common.trial import Purpose, Trial


def check_named_gpus(trial: Trial, gpus: Sequence[Gpu]) -> None:
    """Raises a failure if an instance group names a GPU that the server will not have."""
    for model in trial.models:
        if (needed := model_config.gpus_needed(model_config.parse(model.config))) > len(gpus):
            raise failed(
                outcome.LOAD_REFUSED,
                f"A group of '{model.name}' names GPU {needed - 1}, and its server gets only {len(gpus)}.",
                "A group's `gpus` counts from 0 among the server's. Give the server more, with fewer --slots or "
                "through --gpus and gpu_counts, or remove `gpus` from the group.",
            )


async def start_models(launcher: TritonLauncher, trial: Trial) -> dict[str, ModelConfig]:
    """Returns the configs as Triton serves them."""
    seconds = trial.settings.load_timeout_s
    try:
        configs = await progress.while_it_advances(seconds, launcher.load(trial.models), launcher)
    except TritonError as error:
        # Many refusals say only "failed to poll from model repository". The reason is in the log.
        message = f"Triton refused to load the model: {error}"
        raise diagnose(outcome.LOAD_REFUSED, message, await launcher.log()) from None
    for model in trial.models:
        asked, served = model_config.parse(model.config), configs[model.name]
        if launcher.local_gpus and completion.fell_back_to_cpu(asked, served):
            raise failed(
                outcome.HOST,
                f"Triton put '{model.name}' on the CPU, though this host has a GPU.",
                NO_GPU_FOR_TRITON,
            )
        # An inspection is there to learn what Triton makes of a config.
        if trial.purpose is not Purpose.INSPECT and (difference := readback.difference(asked, served)):
            raise failed(outcome.LOAD_REFUSED, f"Triton serves another config of '{model.name}': {difference}.")
    return configs


def placements(configs: dict[str, ModelConfig], gpu_count: int) -> dict[str, str]:
    """Returns where the instances of each model run. An ensemble has none."""
    return {name: _placement(one, gpu_count) for name, one in configs.items() if not model_config.is_ensemble(one)}


def _placement(config: ModelConfig, gpu_count: int) -> str:
    """TensorRT-LLM's models say that they are on the CPU, and take the GPUs by themselves."""
    placement = model_config.placement(config, gpu_count)
    return placement.replace("CPU", "MODEL") if gpu_count and language.is_engine(config) else placement
