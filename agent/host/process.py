"""Starting and ending the programs that an agent runs."""

import asyncio
import contextlib
import os
import signal
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tritune.agent.host import guard
from tritune.common import tasks

Process = asyncio.subprocess.Process
DEAD_STUB = "a Python backend stub died"
_FAMILY = "TRITUNE_FAMILY"  # A variable that a program and all its descendants have, with a value of their own.


async def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    cores: Sequence[int] = (),
    output: int = asyncio.subprocess.PIPE,
    shm_prefix: str = "",
) -> Process:
    """Starts a program under a guard. Should the guard be killed, we end what it leaves."""
    family, loop = uuid.uuid4().hex, asyncio.get_running_loop()
    variables = {guard.VARIABLE_PREFIX + name: value for name, value in {**environment, _FAMILY: family}.items()}
    done, guards_end = os.pipe()
    orders = (str(os.getpid()), str(guards_end), ",".join(map(str, cores)), shm_prefix)
    try:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", guard.__file__, *orders, *command),
            env=os.environ | variables,
            cwd=folder,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=asyncio.subprocess.STDOUT,
            pass_fds=[guards_end],
            start_new_session=True,  # Ctrl-C in the agent's terminal is the agent's to handle.
            limit=1 << 20,
        )
    except BaseException:
        os.close(done)
        raise
    finally:
        os.close(guards_end)

    def after_guard() -> None:
        loop.remove_reader(done)
        has_cleaned_up = os.read(done, 1)
        os.close(done)
        if not has_cleaned_up:
            _kill_family(process.pid, family)
            guard.remove_shared_memory(shm_prefix)

    loop.add_reader(done, after_guard)
    return process


def _kill_family(session: int, family: str) -> None:
    """Kills all that a dead guard's program had started.

    A process may leave the session, and one that renames itself overwrites its variables, so either sign counts.
    """
    found: set[psutil.Process] = set()
    while new := _members(session, family) - found:
        found |= new
        for one in new:  # Frozen, they start no more, and their children stay theirs.
            with contextlib.suppress(psutil.Error):
                one.suspend()
    for one in found:
        with contextlib.suppress(psutil.Error):
            one.kill()


def _members(session: int, family: str) -> set[psutil.Process]:
    found = set()
    for one in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getsid(one.pid) == session or one.environ().get(_FAMILY) == family:
                found |= {one, *descendants(one.pid)}
    return found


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
