"""What each of Triton's backends can be told, and what is worth trying. It follows each backend's own README."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tritune.common.model_config import ModelConfig
from tritune.coordinator.engines.triton.model import Model

_NUMBER, _TEXT = True, False


@dataclass(frozen=True)
class Suggestion:
    path: str
    values: str | tuple[str, ...]  # A list in YAML, or the lines of a group.
    why: str
    device: str = ""  # "cpu" or "gpu", where it helps only there.


@dataclass(frozen=True)
class Backend:
    names: tuple[str, ...] = ()  # As `backend` or `platform` has it.
    model_files: tuple[str, ...] = ()  # Patterns for the files that `default_model_filename` may name.
    parameters: Mapping[str, bool] = field(default_factory=dict)  # Each with whether it takes a number.
    file_keys: tuple[str, ...] = ()  # What it reads from the model's JSON or YAML file.
    suggestions: tuple[Suggestion, ...] = ()
    is_for_cpu: bool = False  # It refuses GPU instances, which is what KIND_AUTO becomes on a host with a GPU.

    @property
    def is_python(self) -> bool:
        return "python" in self.names


def _threads(path: str) -> Suggestion:
    return Suggestion(path, "[1, 2, 4, 8]", "Threads within one operation. Instances share the cores.", "cpu")


def _accelerator(label: str, device: str, name: str, precision: str = "") -> str:
    parameters = f", parameters: {{precision_mode: {precision}}}" if precision else ""
    path = f"optimization.execution_accelerators.{device}_execution_accelerator"
    return f"{label}: {{{path}: [{{name: {name}{parameters}}}]}}"


_BACKENDS = (
    Backend(
        ("onnxruntime", "onnxruntime_onnx"),
        ("*.onnx",),
        {
            **dict.fromkeys(("intra_op_thread_count", "inter_op_thread_count", "execution_mode"), _NUMBER),
            **dict.fromkeys(("enable_mem_arena", "enable_mem_pattern", "arena_extend_strategy"), _NUMBER),
            **dict.fromkeys(("cudnn_conv_algo_search", "gpu_mem_limit", "do_copy_in_default_stream"), _NUMBER),
            "session.use_device_allocator_for_initializers": _NUMBER,
            "memory.enable_memory_arena_shrinkage": _TEXT,
        },
        suggestions=(
            _threads("parameters.intra_op_thread_count"),
            Suggestion("parameters.execution_mode", "[0, 1]", "1 runs the graph's branches side by side."),
            Suggestion("accelerator", ("none: {}", _accelerator("openvino", "cpu", "openvino")), "On a CPU.", "cpu"),
            Suggestion(
                "gpu_accelerator",
                (
                    "none: {}",
                    _accelerator("tensorrt", "gpu", "tensorrt"),
                    _accelerator("tensorrt_fp16", "gpu", "tensorrt", "FP16"),
                ),
                "TensorRT builds its engine on each load, which can take minutes.",
                "gpu",
            ),
            Suggestion("parameters.cudnn_conv_algo_search", "[0, 1]", "1 guesses at convolutions' algorithms.", "gpu"),
        ),
    ),
    Backend(
        ("tensorrt", "tensorrt_plan"),
        ("*.plan", "*.engine"),
        suggestions=(
            Suggestion("optimization.cuda.graphs", "[false, true]", "Cuts the cost of launching many small kernels."),
            Suggestion("optimization.cuda.output_copy_stream", "[false, true]", "Copies outputs beside the compute."),
            Suggestion("optimization.eager_batching", "[false, true]", "Prepares the next batch during this one."),
        ),
    ),
    Backend(
        ("pytorch", "pytorch_libtorch"),
        ("*.pt",),
        {
            **dict.fromkeys(("INTRA_OP_THREAD_COUNT", "INTER_OP_THREAD_COUNT"), _NUMBER),
            **dict.fromkeys(("DISABLE_OPTIMIZED_EXECUTION", "INFERENCE_MODE", "DISABLE_CUDNN"), _TEXT),
            **dict.fromkeys(("ENABLE_WEIGHT_SHARING", "ENABLE_CACHE_CLEANING"), _TEXT),
        },
        suggestions=(
            _threads("parameters.INTRA_OP_THREAD_COUNT"),
            Suggestion("parameters.DISABLE_OPTIMIZED_EXECUTION", "[false, true]", "The optimiser slows some models."),
            Suggestion("parameters.ENABLE_WEIGHT_SHARING", "[false, true]", "Instances share one copy of the weights."),
            Suggestion("parameters.DISABLE_CUDNN", "[false, true]", "A few models are faster without cuDNN.", "gpu"),
        ),
    ),
    Backend(
        ("openvino",),
        ("*.xml",),
        {
            **dict.fromkeys(("INFERENCE_NUM_THREADS", "COMPILATION_NUM_THREADS"), _NUMBER),
            **dict.fromkeys(("PERFORMANCE_HINT", "NUM_STREAMS", "HINT_BF16"), _TEXT),
        },
        suggestions=(
            _threads("parameters.INFERENCE_NUM_THREADS"),
            Suggestion("parameters.PERFORMANCE_HINT", "[LATENCY, THROUGHPUT]", "OpenVINO's own presets."),
            Suggestion("precision", ("as_is: {}", 'bf16: {parameters.HINT_BF16: "YES"}'), "It changes the outputs."),
        ),
        is_for_cpu=True,
    ),
    Backend(
        ("tensorflow", "tensorflow_savedmodel", "tensorflow_graphdef"),
        ("*.savedmodel", "*.graphdef"),
        dict.fromkeys(("TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS"), _NUMBER),
        suggestions=(
            _threads("parameters.TF_NUM_INTRA_THREADS"),
            Suggestion(
                "accelerator",
                (
                    "none: {}",
                    _accelerator("mixed_precision", "gpu", "auto_mixed_precision"),
                    _accelerator("tensorrt_fp16", "gpu", "tensorrt", "FP16"),
                ),
                "Both change the outputs.",
                "gpu",
            ),
        ),
    ),
    Backend(
        ("vllm",),
        file_keys=(
            *("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "kv_cache_dtype", "max_model_len"),
            *("enforce_eager", "enable_prefix_caching", "tensor_parallel_size", "pipeline_parallel_size", "dtype"),
        ),
    ),
    Backend(
        ("tensorrtllm",),
        parameters={"kv_cache_free_gpu_mem_fraction": _NUMBER, "batch_scheduler_policy": _TEXT},
    ),
    Backend(
        ("python",),
        parameters=dict.fromkeys(("FORCE_CPU_ONLY_INPUT_TENSORS", "EXECUTION_ENV_PATH"), _TEXT),
        suggestions=(Suggestion("env:OMP_NUM_THREADS", "[1, 2, 4]", "Threads of numpy and PyTorch in each instance."),),
    ),
)


def backend_of(model: Model) -> Backend:
    return backend_for(model.served, model.folder)


def backend_for(config: ModelConfig, folder: Path | None) -> Backend:
    """Where the config names no backend, Triton goes by the model's files, and so does this."""
    named = config.backend or config.platform
    if named or folder is None:
        return next((backend for backend in _BACKENDS if named in backend.names), Backend())
    if any(folder.glob("*/model.py")) and not config.default_model_filename and not _has_native_file(folder):
        return _BACKENDS[-1]
    for backend in _BACKENDS:
        if any(any(folder.glob(f"*/{pattern}")) for pattern in backend.model_files):
            return backend
    return Backend()


def _has_native_file(folder: Path) -> bool:
    """Triton tries these names before model.py. Files of other names are the Python model's own."""
    return any(any(folder.glob(f"*/model{pattern[1:]}")) for backend in _BACKENDS for pattern in backend.model_files)
