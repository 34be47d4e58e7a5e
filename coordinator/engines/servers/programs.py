"""How each named engine is started, and which of its flags are searched unasked. It follows each engine's own docs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tritune.common.engines import COMMAND, LLAMACPP, MODEL_PATH, OPENAI, SGLANG, VLLM

Values = tuple[str, ...]
_GPUS = ("1", "2", "4", "8")
SEQUENCES = ("16", "32", "64", "128", "256", "512", "1024", "2048")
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
    hub_words: tuple[str, ...] = ()  # In place of `model_words`, for a name on a hub.
    reads_config: bool = False  # It takes further flags from --config FILE.
    negatable: str = ""  # A pattern of the switches that are turned off by --no-NAME. The others are left out.
    spelt_out: str = ""  # A pattern of the flags that take `true` or `false` as their value.
    takes_one_gpu: bool = False  # Unless a flag gives it more.
    abbreviates: bool = False  # It takes the start of a flag for the whole, as argparse does.

    def name_of(self, flag: str) -> str:
        """Returns one name for all the ways to write a flag."""
        name, dot, keys = flag.lstrip("-").partition("=")[0].partition(".")
        name = name.replace("_", "-")
        if self.abbreviates and name not in self.aliases and not re.match(r"-[^-]", flag):
            name = self._written_out(name)
        return self.aliases.get(name, name) + dot + keys  # After a dot come JSON's keys, which keep their underscores.

    def _written_out(self, start: str) -> str:
        """Returns the one flag that begins so, of those that we set or read. The engine refuses an ambiguous start."""
        known = {*self.space, *self.aliases, *self.aliases.values(), "host", "port"}
        names = {self.aliases.get(name, name) for name in known if name.startswith(start)}
        return names.pop() if len(names) == 1 else start

    def words_for(self, flag: str, value: str | bool | None) -> list[str]:
        """Returns the words that give a flag a value, or turn a switch on or off. None leaves it out."""
        if not isinstance(value, bool):
            return [] if value is None else [flag, value]
        name = self.name_of(flag)
        if re.fullmatch(self.spelt_out, name):
            return [flag, str(value).lower()]
        if value:
            return [flag]
        return [f"--{opposite_of(name)}"] if re.fullmatch(self.negatable, name.removeprefix("no-")) else []


def opposite_of(switch: str) -> str:
    return switch.removeprefix("no-") if switch.startswith("no-") else f"no-{switch}"


def _aliases(**short_forms: str) -> dict[str, str]:
    """Takes the other names of each flag, with spaces between them."""
    return {short: name.replace("_", "-") for name, shorts in short_forms.items() for short in shorts.split()}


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
        _aliases(
            tensor_parallel_size="tp t",
            pipeline_parallel_size="pp",
            data_parallel_size="dp",
            prefill_context_parallel_size="pcp",
            decode_context_parallel_size="dcp",
            enable_expert_parallel="ep",
            api_server_count="asc",
            quantization="q",
            optimization_level="O",
            attention_config="ac",
            compilation_config="cc",
            speculative_config="sc",
        ),
        "VLLM_API_KEY",
        reads_config=True,
        negatable=r"(?!(disable-log-stats|aggregate-engine-logging|headless|grpc|.*-multi-port-external-lb)$).+",
        spelt_out=r".+\..+",
        abbreviates=True,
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
        _aliases(tp_size="tp tensor-parallel-size", dp_size="dp data-parallel-size", pp_size="pipeline-parallel-size"),
        reads_config=True,
        abbreviates=True,
        takes_one_gpu=True,
    ),
    LLAMACPP: Program(
        ("llama-server",),
        ("--model", MODEL_PATH),
        (),
        {
            "parallel": ("1", "2", "4", "8", "16", "32"),
            "ubatch-size": ("64", "128", "512", "2048"),
        },
        {"ubatch-size": "512", "cache-type-k": "f16", "cache-type-v": "f16"},
        _aliases(
            model="m",
            hf_repo="hf hfr",
            parallel="np",
            ctx_size="c",
            batch_size="b",
            ubatch_size="ub",
            threads="t",
            threads_batch="tb",
            flash_attn="fa",
            cache_type_k="ctk",
            cache_type_v="ctv",
            cache_ram="cram",
            n_gpu_layers="ngl gpu-layers",
            n_cpu_moe="ncmoe",
            split_mode="sm",
            tensor_split="ts",
            override_tensor="ot",
            cont_batching="cb",
            no_cont_batching="nocb",
            kv_offload="kvo",
            no_kv_offload="nkvo",
            kv_unified="kvu",
        ),
        "LLAMA_API_KEY",
        hub_words=("-hf", MODEL_PATH),
        negatable="cont-batching|kv-offload|kv-unified|op-offload|mmproj-offload|mmap|direct-io|repack|cache-prompt"
        "|cache-idle-slots|context-shift|warmup|jinja",
        spelt_out="flash-attn|fit",
    ),
    COMMAND: Program(),
    OPENAI: Program(),
}
