"""How each named engine is started, and which of its flags are searched unasked. It follows each engine's own docs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tritune.common.engines import COMMAND, LLAMACPP, MODEL_PATH, OPENAI, SGLANG, VLLM

Values = tuple[str, ...]
_GPUS = ("1", "2", "4", "8")
SEQUENCES = ("16", "32", "64", "128", "256", "512")
TOKENS = ("1024", "2048", "4096", "8192", "16384")


@dataclass(frozen=True)
class Program:
    words: tuple[str, ...] = ()
    model_words: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()  # Switches without which it would not tell of its cache's hits.
    space: Mapping[str, Values] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # Those that depend on neither version nor hardware.
    aliases: Mapping[str, str] = field(default_factory=dict)
    key_variable: str = "OPENAI_API_KEY"
    negates: bool = False  # A switch is turned off by --no-NAME.
    takes_one_gpu: bool = False  # Unless a flag gives it more.

    def name_of(self, flag: str) -> str:
        """Returns one name for all the ways to write a flag."""
        name = flag.lstrip("-").partition("=")[0].replace("_", "-")
        return self.aliases.get(name, name)


PROGRAMS = {
    VLLM: Program(
        ("vllm", "serve"),
        (MODEL_PATH,),
        ("--enable-prompt-tokens-details",),
        {
            "max-num-seqs": SEQUENCES,
            "max-num-batched-tokens": TOKENS,
            "gpu-memory-utilization": ("0.85", "0.9", "0.95"),
            "kv-cache-dtype": ("auto", "fp8"),
            "tensor-parallel-size": _GPUS,
        },
        {"kv-cache-dtype": "auto", "tensor-parallel-size": "1"},
        {"tp": "tensor-parallel-size", "pp": "pipeline-parallel-size", "dp": "data-parallel-size"},
        "VLLM_API_KEY",
        negates=True,
        takes_one_gpu=True,
    ),
    SGLANG: Program(
        ("python3", "-m", "sglang.launch_server"),
        ("--model-path", MODEL_PATH),
        ("--enable-cache-report",),
        {
            "max-running-requests": SEQUENCES,
            "chunked-prefill-size": TOKENS,
            "mem-fraction-static": ("0.75", "0.82", "0.88"),
            "kv-cache-dtype": ("auto", "fp8_e4m3"),
            "tp-size": _GPUS,
        },
        {"kv-cache-dtype": "auto", "tp-size": "1"},
        {"tp": "tp-size", "tensor-parallel-size": "tp-size", "dp": "dp-size", "data-parallel-size": "dp-size"},
        takes_one_gpu=True,
    ),
    LLAMACPP: Program(
        ("llama-server",),
        ("--model", MODEL_PATH),
        (),
        {
            "parallel": ("1", "2", "4", "8", "16", "32"),
            "ubatch-size": ("64", "128", "512", "2048"),
            "flash-attn": ("on", "off"),
            "cache-type-k": ("f16", "q8_0"),
        },
        {"ubatch-size": "512", "cache-type-k": "f16"},
        {"np": "parallel", "c": "ctx-size", "ub": "ubatch-size", "b": "batch-size", "fa": "flash-attn", "m": "model"}
        | {"ctk": "cache-type-k", "t": "threads"},
        "LLAMA_API_KEY",
    ),
    COMMAND: Program(),
    OPENAI: Program(),
}
