"""Errors that end a command with one message and no traceback."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterable

EXIT_INTERRUPTED = 130
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class RunError(Exception):
    """The input was fine, but the work could not be done."""

    exit_status = 1


class InputError(RunError):
    """Something that the user gave is wrong. The message names the cause and the mend."""

    exit_status = 2


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:100], by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns advice for an unknown name: the nearest known name, or else the choices."""
    names = sorted(known)
    if match := nearest(word, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}." if names else ""


def printable(text: str) -> str:
    """Replaces control characters, so that text from users, models and other hosts cannot steer the terminal."""
    return _CONTROL.sub("?", text)


def run_command(command: Callable[[], int]) -> int:
    try:
        return command()
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except RunError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(printable(f"error: {where}{error.strerror or error}. Mend that and run it again."), file=sys.stderr)
        return 1
