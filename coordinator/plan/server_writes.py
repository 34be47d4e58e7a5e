"""Learns which of the files that a sweep names are the server's own, where no flag's name tells that.

A file is the server's if it appears while a sweep runs, or if it changes then and is named like an output or is open
for writing. Any other change may be the user's edit. The server's files keep the hash that they had before, in a note
beside the checkpoint.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import psutil

from tritune.coordinator.plan import files

_NOTE = "written-by-servers.json"
_SHORTEST_PAUSE_S = 0.25
_PAUSE_PER_LOOK = 200  # Looking must take next to nothing from a measurement.
_State = tuple[int, int]  # A file's size, and the time of its last change.
_Lister = Callable[[Path], list[Path] | None]


class _Written(msgspec.Struct):
    hash: str  # From before the server wrote to it. Empty for a file that did not exist.
    left_as: _State | None  # None if it is the server's for good. Else a change between sweeps makes it the user's.


class _Note(msgspec.Struct):
    files: dict[str, _Written] = {}
    spellings: dict[str, str] = {}  # By path: the word that named it before it existed.


class ServerWrites:
    def __init__(self, checkpoint_directory: Path) -> None:
        self._path = checkpoint_directory / _NOTE
        self._note = self._read()
        self._listers: dict[Path, _Lister] = {}  # By the file or folder that is named.
        self._absent: dict[Path, str] = {}
        self._hashes: dict[Path, str] = {}  # As the sweep began.
        self._states: dict[Path, _State] = {}  # At the last look.
        self._for_good: set[Path] = set()
        self._suspects: set[Path] = set()

    def first_spelling(self, word: str) -> str:
        return self._note.spellings.get(word, word)

    def hash_of(self, path: Path) -> str:
        """Returns the hash that counts for a file. It is empty for one that is empty, or that we may not read."""
        if path not in self._hashes:
            written, state = self._note.files.get(str(path)), _state(path)
            self._hashes[path], self._states[path] = "", state
            if written and written.left_as in (None, state):
                self._hashes[path] = written.hash
                if written.left_as is None:
                    self._for_good.add(path)
            elif state[0]:
                with contextlib.suppress(OSError):
                    self._hashes[path] = files.hash_of(path)
        return self._hashes[path]

    def expect(self, path: Path, word: str) -> None:
        self._absent.setdefault(path, word)

    def suspect(self, path: Path) -> None:
        """Takes any change to that file during a sweep for the server's."""
        self._suspects.add(path)

    def watch(self, path: Path, lister: _Lister) -> None:
        self._listers[path] = lister

    def look(self) -> None:
        """Notes the files that the server has written since the last look."""
        learnt, changed = _Note(), []
        for path, lister in list(self._listers.items()):
            if not os.path.exists(path):
                continue
            if path in self._absent:
                learnt.spellings[str(path)] = self._absent.pop(path)
            for one in lister(path) or ():
                if one not in self._for_good and (state := _state(one)) != self._states.get(one):
                    self._states[one] = state
                    changed.append(one)
        held_open = _open_for_writing() if changed else set()
        for one in changed:
            first_hash = self._hashes.setdefault(one, "")
            if one in self._suspects or os.path.realpath(one) in held_open:
                self._for_good.add(one)
                learnt.files[str(one)] = _Written(first_hash, None)
            elif not first_hash:
                learnt.files[str(one)] = _Written("", self._states[one])
        if learnt != _Note():
            self._save(learnt)

    def _read(self) -> _Note:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Note)
        except (OSError, msgspec.DecodeError):
            return _Note()  # At worst a point is measured again.

    def _save(self, learnt: _Note) -> None:
        stored = self._read()  # Other subjects of the sweep write to it too.
        note = _Note(stored.files | learnt.files, stored.spellings | learnt.spellings)
        with contextlib.suppress(OSError, UnicodeError):
            partial = self._path.with_suffix(".partial")
            partial.write_bytes(msgspec.json.encode(note))
            partial.replace(self._path)


@contextlib.contextmanager
def watching(all_writes: Sequence[ServerWrites]) -> Iterator[None]:
    """Looks again and again while a sweep runs, as the sweep may be killed, and a file is open only for a time."""
    stop = threading.Event()

    def keep_looking() -> None:
        pause_s, is_last = _SHORTEST_PAUSE_S, False
        while not is_last:
            is_last = stop.wait(pause_s)
            began = time.thread_time()
            for writes in all_writes:
                writes.look()
            pause_s = max(_SHORTEST_PAUSE_S, _PAUSE_PER_LOOK * (time.thread_time() - began))

    thread = threading.Thread(target=keep_looking, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _state(path: Path) -> _State:
    try:
        status = path.stat()
    except OSError:
        return (0, 0)
    return status.st_size, status.st_mtime_ns


def _open_for_writing() -> set[str]:
    """Returns the files that the local agent's servers have open for writing."""
    found = set()
    for one in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found |= {file.path for file in one.open_files() if file.mode != "r"}
    return found
