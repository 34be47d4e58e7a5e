"""Tells a child when its parent has ended, even by SIGKILL. The parent holds the other end of its standard input."""

import asyncio
import ctypes
import os
import signal
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def on_parent_exit(callback: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    # A frozen child must wake to see that it is alone.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)

    def read() -> None:
        if not os.read(0, 4096):
            loop.remove_reader(0)
            callback()

    loop.add_reader(0, read)
