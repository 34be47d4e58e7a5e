"""Turns what Triton and perf_analyzer print into a failure that names its cause and its fix."""

import asyncio
import re
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from tritune.common import outcome, tasks
from tritune.common.outcome import Cause, Failure

Result = TypeVar("Result")

MOST_LOG_LINES = 12
_LOG_PREFIX = re.compile(r'^[IWEF]\d{4} [\d:.]+ +\d+ [\w.]+:\d+\] "?')
_TELLING = re.compile(r"^[EF]\d{4} |error|exception|fail|unable|invalid|out of memory|unrecognized", re.IGNORECASE)
# Printed on every start without a GPU.
_HARMLESS = re.compile(
    r"CudaDriverHelper|pinned system memory|CUDA driver version is insuff|initialize NVML|DCGM|exit_on_error|^[|+]"
)
OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|bad_alloc|ALLOC_FAILED|failed to allocate memory|\bOOM\b",
    re.IGNORECASE,
)
_RETRY = "The cause may be the host, so a first reading is tried again, on another host where there is one."
SOME_FAILED = "A first request worked, so the model fails only under this load or on some of its inputs. See its error."
NO_GPU_FOR_TRITON = (
    "Triton sees no GPU. Where nvidia-smi does, the driver is most often too old for this Triton's CUDA. Upgrade "
    "the driver, or start the image through its entrypoint, which sets up CUDA's compatibility libraries. To measure "
    "on the CPU, give cpu_only or KIND_CPU."
)
_KNOWN_ERRORS = (
    (r"KIND_GPU but (no GPUs are available|server does not support GPUs)", "", NO_GPU_FOR_TRITON),
    (
        r"unable to find backend library|Could not determine backend|unable to find '?libtriton_",
        outcome.LOAD_REFUSED,
        "This Triton lacks the model's backend, or cannot tell which it is. The embedded runtime has only the "
        "Python backend: run inside NVIDIA's Triton container, or use --triton-launch-mode docker.",
    ),
    (
        r"No module named",
        "",
        "Install that package where the agent runs, in the Python that serves the models. If the module is your own, "
        "give its folder on the agent's host as PYTHONPATH under triton_server_environment.",
    ),
    (
        r"Client shared memory is disabled",
        outcome.BAD_LOAD,
        "Start Triton with --allow-client-shm=true, or take shared-memory out of perf_analyzer_flags.",
    ),
    (
        r"Unable to open shared memory region",
        outcome.BAD_LOAD,
        "Triton must run on the agent's host to share memory, and in a container it needs --ipc=host.",
    ),
    (r"Failed to init manager inputs", outcome.BAD_LOAD, "Mend input-data or shape under perf_analyzer_flags."),
    (r"contains dynamic shape", outcome.BAD_LOAD, "Add `shape: NAME:1,2` under perf_analyzer_flags."),
    (
        r"batch-size must be <=|does not support batching|batch size.*sequence model|sequence model.*batch",
        outcome.BAD_LOAD,
        "Lower batch_sizes to what the model takes.",
    ),
    (r"Request for unknown model", outcome.CRASHED, _RETRY),
    (r"is not healthy|Socket closed|failed to connect|Connection re|Couldn't connect", outcome.CRASHED, _RETRY),
    (r"No space left on device", outcome.HOST, "Free some disk space, or /dev/shm, on the agent's host."),
    (
        r"Failed to obtain stable measurement",
        outcome.UNSTABLE,
        "Raise stability-percentage or measurement-interval under perf_analyzer_flags, or leave both out.",
    ),
    (
        r"doesn't match expected",
        outcome.BAD_OUTPUT,
        "An output is not, bit for bit, that of validation_data. Mend those rows, or remove them and rely on the "
        "output check.",
    ),
    (
        r"Model '.*' is not ready|Failed for execute the inference request",
        "",
        "If the model calls another, name that one under bls_composing_models.",
    ),
    (
        r"FileNotFoundError",
        "",
        "An agent gets the model's folder, and what the model names in quotes beside it in the repository. Put the "
        "file there, or give the model its absolute path on the agent's host.",
    ),
    (
        r"Poll failed for model directory",
        "",
        "In the c_api mode Triton takes every folder of the repository for a model. Use the local mode.",
    ),
    (r"Thread \[\d+\] had error", outcome.MODEL_ERROR, SOME_FAILED),
    (
        # The second is what perf_analyzer says when one member of an ensemble ended no request within a window.
        r"No valid requests recorded|failed to find the requested model version",
        outcome.UNSTABLE,
        "No request ended within a window. Raise measurement-interval, or leave it out.",
    ),
    (r"Usage: |unrecognized option|Invalid \w+ option", outcome.BAD_LOAD, "Check the flags in the config file."),
)


class TrialFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.explain())
        self.failure = failure


def failed(kind: str, message: str, hint: str = "", cause: Cause = Cause.NONE) -> TrialFailed:
    return TrialFailed(Failure(kind, message, hint=hint, cause=cause))


def diagnose(kind: str, message: str, log: Sequence[str], hint: str = "", cause: Cause = Cause.NONE) -> TrialFailed:
    """Returns a failure of `kind`, or of a more exact kind if the log shows the cause."""
    lines = telling_lines(log)
    text = "\n".join([message, *lines, *(line for line in log if line.startswith("Usage: "))])
    if OUT_OF_MEMORY.search(text):
        kind, hint = outcome.OUT_OF_MEMORY, "Fewer instances or a smaller batch may fit."
    elif known := next((known for known in _KNOWN_ERRORS if re.search(known[0], text)), None):
        kind, hint = known[1] or kind, known[2]
    return TrialFailed(Failure(kind, message.strip().split("\n")[0][:400], lines, hint, cause=cause))


def telling_lines(log: Sequence[str], or_last: bool = True) -> tuple[str, ...]:
    usage = next((index for index, line in enumerate(log) if line.startswith("Usage: ")), len(log))
    # Older releases of perf_analyzer give their reason before the usage text, and newer ones after it.
    log = [*log[:usage], *(line for line in log[usage:] if line.lower().startswith("error: "))]
    plain = [line.rstrip() for line in log if line.strip() and not _HARMLESS.search(line)]
    telling = [line for line in plain if _TELLING.search(line)] or (plain[-3:] if or_last else [])
    # Triton writes a Python traceback on one line, with escaped line ends.
    parts = (part.strip() for line in telling for part in _LOG_PREFIX.sub("", line).rstrip('"').split("\\n"))
    unique = dict.fromkeys(re.sub(r"^Thread \[\d+\]", "Thread [0]", part)[:300] for part in parts if part)
    return tuple(line for line in unique if line != "At:")[-MOST_LOG_LINES:]


async def within(seconds: float, work: Awaitable[Result], step: str, option: str, cause: Cause = Cause.NONE) -> Result:
    try:
        return await tasks.wait_for(work, seconds)
    except asyncio.TimeoutError:
        hint = f"If it is slow rather than hung, raise {option}."
        raise failed(outcome.TIMEOUT, f"{step} did not end within {seconds:g} s.", hint, cause) from None
