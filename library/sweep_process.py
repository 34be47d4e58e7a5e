"""Runs the library's sweep in a process of its own.

gRPC does not work in a process that was forked from one which had used it, as a worker of `multiprocessing` is. A
fresh process always works, and leaves the calling program's event loop, threads and environment alone.
"""

import contextlib
import io
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from tritune.common import signals
from tritune.common.errors import RunError
from tritune.common.grpc_environment import grpc_environment
from tritune.coordinator.config.options import Options
from tritune.coordinator.terminal import Terminal

_STREAMS = ("stdout", "stderr")


def run(command: str, options: Options, warnings: list[str]) -> Any:
    """Runs the function of a command, such as `profile`. It prints, returns and raises what that does."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd="/",  # Or files in the user's folder could shadow modules.
            start_new_session=True,  # Ctrl-C is passed on from here, once.
        )

    def interrupt() -> None:
        with contextlib.suppress(OSError):
            ours.send(None)

    with child, ours:
        terminals = {name: getattr(sys, name).isatty() for name in _STREAMS}
        ours.send((command, options, warnings, os.getcwd(), terminals))
        try:
            with signals.handling(interrupt, [signal.SIGINT]):
                ending = _print_until_it_ends(ours)
        except (EOFError, ConnectionError):
            raise RunError(
                f"The sweep's process ended with status {child.wait()}. What it measured is saved: call it again."
            ) from None
        except BaseException:
            interrupt()  # Whatever else ends the wait must not leave the sweep running.
            raise
    if isinstance(ending, BaseException):
        raise ending
    return ending


def _print_until_it_ends(child: Connection) -> Any:
    while True:
        stream, content = child.recv()
        if stream not in _STREAMS:
            return content
        with contextlib.suppress(OSError):  # Losing the reader must not end a sweep.
            print(content, end="", file=getattr(sys, stream), flush=True)


class _Caller:
    """The calling program, as the sweep's process sees it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()

    def send(self, stream: str, content: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._connection.send((stream, content))

    def pass_on_interrupts(self) -> None:
        """Any message is an interrupt, and so is the caller's end."""
        with contextlib.suppress(EOFError, OSError):
            self._connection.recv()
        os.kill(os.getpid(), signal.SIGINT)


class _Stream(io.TextIOBase):
    """Writes to a stream of the caller, which in a notebook is no file."""

    encoding = "utf-8"

    def __init__(self, caller: _Caller, name: str, is_terminal: bool) -> None:
        self._caller, self._name, self._is_terminal = caller, name, is_terminal

    def write(self, text: str) -> int:
        self._caller.send(self._name, text)
        return len(text)

    def isatty(self) -> bool:
        return self._is_terminal


def _main(connection: Connection) -> None:
    command, options, warnings, folder, terminals = connection.recv()
    # The caller has no need of gRPC and the search.
    function = pkgutil.resolve_name(f"tritune.coordinator.commands.{command}:{command}")
    os.chdir(folder)
    caller = _Caller(connection)
    for name in _STREAMS:
        setattr(sys, name, _Stream(caller, name, terminals[name]))
    try:
        with signals.handling(signals.interrupt):
            threading.Thread(target=caller.pass_on_interrupts, daemon=True).start()
            ending = function(options, Terminal.of(options.quiet, warnings))
    except (RunError, OSError, KeyboardInterrupt) as error:
        ending = error
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller hangs up once it has this.
    caller.send("", ending)


if __name__ == "__main__":
    with grpc_environment():
        _main(Connection(int(sys.argv[1])))
