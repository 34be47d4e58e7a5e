"""Starting and ending the programs that an agent runs."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tritune.agent.host import guard
from tritune.common import tasks

Process = asyncio.subprocess.Process
DEAD_STUB = "a Python backend stub died"


async def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    cores: Sequence[int] = (),
    output: int = asyncio.subprocess.PIPE,
    shm_prefix: str = "",
) -> Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", guard.__file__, str(os.getpid()), ",".join(map(str, cores)), shm_prefix),
        *command,
        env={**os.environ, **{guard.VARIABLE_PREFIX + name: value for name, value in environment.items()}},
        cwd=folder,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=output,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C in the agent's terminal is the agent's to handle.
        limit=1 << 20,
    )


async def end(process: Process) -> None:
    """Ends a process and waits for it.

    Its guard answers SIGTERM with SIGKILL, because Triton takes 4 s or for ever to stop politely.
    """
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGTERM)
            os.kill(process.pid, signal.SIGCONT)
    await tasks.finish(process.communicate())


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def ailment(processes: Sequence[psutil.Process]) -> str:
    """Describes a frozen process or a dead stub, or returns "" if there is none.

    Triton does not notice these, and goes on calling its model ready.
    """
    for process in processes:
        with contextlib.suppress(psutil.Error):
            status = process.status()
            if status == psutil.STATUS_STOPPED:
                return f"{process.name()} was frozen by a signal"
            if status == psutil.STATUS_ZOMBIE and process.name().startswith("triton_python"):
                return DEAD_STUB
    return ""
