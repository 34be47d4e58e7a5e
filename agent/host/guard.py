"""Runs one program, and sees that nothing of it outlives the agent.

Run as a script: guard.py PARENT_PID DONE_FD CORES SHM_PREFIX PROGRAM [ARGUMENT...]. It adopts the program's orphans,
so a stub that is hung or frozen dies too. It writes to DONE_FD once nothing is left. It starts before every
measurement, so it imports next to nothing.
"""

import ctypes
import os
import signal
import sys
import time

# The program's variables carry this prefix up to the exec, so that a user's LD_PRELOAD never loads into Python.
VARIABLE_PREFIX = "TRITUNE_CHILD_"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STUB_GRACE_S = 1.0


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def _end_orphans(grace_s: float) -> None:
    deadline = time.monotonic() + grace_s
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        if time.monotonic() >= deadline:
            for pid in _children():
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _become(command: list[str], libc: ctypes.CDLL) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for name in [name for name in os.environ if name.startswith(VARIABLE_PREFIX)]:
        os.environ[name.removeprefix(VARIABLE_PREFIX)] = os.environ.pop(name)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", flush=True)
        os._exit(127)


def remove_shared_memory(prefix: str) -> None:
    for name in os.listdir("/dev/shm") if prefix else ():
        if name.startswith(prefix):
            os.unlink(f"/dev/shm/{name}")


def main(parent: str, done: str, cores: str, shm_prefix: str, *command: str) -> int:
    os.set_inheritable(int(done), False)
    watched = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != int(parent):
        return 1
    if cores:
        os.sched_setaffinity(0, [int(core) for core in cores.split(",")])
    child = os.fork()
    if child == 0:
        _become(list(command), libc)
    status = None
    while status is None:
        if signal.sigwait(watched) != signal.SIGCHLD:
            os.kill(child, signal.SIGKILL)
        # Only the program is reaped here. A dead stub that stays a zombie is how the agent sees it.
        pid, state = os.waitpid(child, os.WNOHANG)
        status = os.waitstatus_to_exitcode(state) if pid else None
    # Stubs that end by themselves remove their shared memory. Where we know its name, we need not wait.
    _end_orphans(0 if shm_prefix else _STUB_GRACE_S)
    remove_shared_memory(shm_prefix)
    if os.getppid() == int(parent):
        os.write(int(done), b".")
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
