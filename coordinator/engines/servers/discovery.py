"""What this host has for serving a language model: engines, and memory."""

import contextlib
import shutil
import subprocess
from typing import NamedTuple

import psutil

GGUF_ENGINES = {"llamacpp": "llama-server", "ollama": "ollama"}  # Each with its program.
FOLDER_ENGINES = {"vllm": "vllm", "sglang": "sglang", "trtllm": "trtllm-serve"}
_FINDS_SGLANG = "import importlib.util, sys; sys.exit(importlib.util.find_spec('sglang') is None)"
_LOOKING_S = 20


class Memory(NamedTuple):
    gpus: int
    each_bytes: int  # Of the smallest GPU, or of the host if it has none.


def installed(engines: dict[str, str]) -> list[str]:
    """Returns those of the engines that agents would find here."""
    return [name for name, program in engines.items() if (_has_sglang() if name == "sglang" else shutil.which(program))]


def memory() -> Memory:
    import pynvml  # Only `init` asks on the coordinator.

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            if sizes := [pynvml.nvmlDeviceGetMemoryInfo(one).total for one in handles]:
                return Memory(len(sizes), min(sizes))
        finally:
            pynvml.nvmlShutdown()
    return Memory(0, psutil.virtual_memory().total)


def _has_sglang() -> bool:
    """It is a module of the Python on PATH, which need not be ours."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return not subprocess.run(["python3", "-c", _FINDS_SGLANG], capture_output=True, timeout=_LOOKING_S).returncode
    return False
