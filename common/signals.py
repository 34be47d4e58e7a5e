"""The signals that end a command: Ctrl-C, SIGTERM, and SIGHUP, which comes when an ssh connection drops."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def handling(
    action: Callable[[], object], numbers: Iterable[signal.Signals] = ENDING, then_exits: bool = False
) -> Iterator[None]:
    """Takes the action on each of the signals while the block runs. Under nohup, SIGHUP stays ignored.

    If the program then exits, a shell's late SIGHUP must not replace its status. So from then on it is ignored,
    unless the calling program handles it itself.
    """

    def handle(number: int, _: object) -> None:
        if number == signal.SIGHUP:
            mute_lost_output()
        action()

    is_main = _is_main_thread()
    wanted = [one for one in numbers if is_main and (one, signal.getsignal(one)) != (signal.SIGHUP, signal.SIG_IGN)]
    before = {number: signal.signal(number, handle) for number in wanted}
    if then_exits and before.get(signal.SIGHUP) == signal.SIG_DFL:
        before[signal.SIGHUP] = signal.SIG_IGN
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()  # No other gets signals, or may set their handlers.


def interrupt() -> None:
    raise KeyboardInterrupt


def mute_lost_output() -> None:
    """Points the standard streams at nothing if their terminal or reader has gone, so that writing still works."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)  # Only hang-ups and errors are then reported.
    for descriptor, _ in poll.poll(0):
        os.dup2(nothing := os.open(os.devnull, os.O_WRONLY), descriptor)
        os.close(nothing)
